"""`inspect_policy`: the command `inspect`."""

import dataclasses
import json
from collections import Counter
from typing import Any

from ppo_freeze.api.command import Result, command
from ppo_freeze.config.commands import Inspecting, Saved
from ppo_freeze.config.references import names_robot
from ppo_freeze.console import Console, amount
from ppo_freeze.errors import UsageError
from ppo_freeze.networks.chunks import chunks_in_words
from ppo_freeze.networks.normalizer import DEVIATIONS, count_of
from ppo_freeze.networks.residual import residual_in_words
from ppo_freeze.onnx.spec import GraphSpec
from ppo_freeze.params.tree import Leaf, PPONetworkParams, by_module, count, weights_of
from ppo_freeze.report.check import verdict_line
from ppo_freeze.sim.legged.files import read_robot
from ppo_freeze.store import resume
from ppo_freeze.store.arrays import read_record
from ppo_freeze.store.policy import SavedPolicy, read_policy, step_folders


@dataclasses.dataclass(frozen=True, repr=False)
class Inspection(Result):
    """What a policy holds.

    Attributes:
        modules: the number of parameters in each, by the name that `freeze` takes.
        facts: how it was made, in words.
    """

    modules: dict[str, int]
    kernels: dict[str, str]
    facts: dict[str, str]
    note: str

    def show(self, console: Console) -> None:
        rows = [(name, f"{size:,}", self.kernels[name]) for name, size in self.modules.items()]
        console.table(("module", "parameters", "kernels"), rows)
        console.facts(self.facts)
        if self.note:
            console.note(self.note)


@dataclasses.dataclass(frozen=True, repr=False)
class RobotInspection(Result):
    """What a deploy config says, as the text of a robot's TOML file."""

    toml: str

    def show(self, console: Console) -> None:
        console.say(self.toml)


@command
def inspect_policy(run: Any, **options: Any) -> Inspection | RobotInspection:
    """Lists a policy's modules and how it was made, as `ppo-freeze inspect` does.

    It takes a run, a path, or what `load_policy` returns, and imports no code of the run's.
    Of a deploy config, it gives the same robot as a TOML file, to keep and edit.

    The result has `modules` and `facts`, or for a deploy config `toml`. Every function reads other
    tools' files by these rules. A file is told by its content, and not by its name.

    **Observations.** Several inputs read an env's array end to end, in the file's order, or a
    dict's keys by name and then by size. Only the batch axis may lack a size. An image must have
    the file's order of axes.

    **The action's bounds** come from a final Tanh, Sigmoid or Clip, and any scale and shift after
    it. Exploration and the residual are clipped to them.

    **ONNX.** The action may depend on Gemm, MatMul, Einsum, Conv, pooling, LSTM, GRU, the usual
    norms and activations, arithmetic, comparisons, reductions, and reshaping and indexing, but not
    on RNN, Resize or ConvTranspose. Constants may use any standard operator but a loop. A
    recurrent file takes its state as inputs and gives it back as outputs, and it starts at zero.
    The two are paired if their names differ only by a word such as `in`, `out` or `next`, or if
    they are the ends of one LSTM's or GRU's state. `state=none` makes every input an observation.
    An input that only clears the state, such as `episode_starts`, is no observation.

    **TorchScript** may be scripted, traced or frozen. Its state is each tensor that `forward`
    changes, and starts as `reset_memory()` or `reset()` leaves it. A module that keeps state in a
    number or a list, or that branches on the observation, is refused. Its code is read before
    torch runs any, and may be up to 4 MiB and 30,000 operations.

    **rsl_rl**, up to version 6. The actor or a distillation's student is an MLP, perhaps after an
    LSTM or a GRU. Other parts, such as a CNN or an estimator, are refused. `agent.yaml` gives
    `activation`, `last_activation` and `obs_groups`, but `clip_actions` belongs to the env. In
    `assume`, its `lrelu`, `crelu` and `identity` are `leaky_relu`, `celu` and `linear`. `init_from`
    starts at the file's noise. Its critic is used if it has no memory and an observation fits it.

    **Brax.** A folder of its PPO or BC may be one step, or the parent for the latest. The older
    layout with no config is read too. Layer sizes and the distribution come from the weights.
    """
    chosen, args = Saved.pick({"run": run, **options}), Inspecting.pick(options).env_args
    if names_robot(chosen.run.name):
        for name in ("best", "assume", "execute_steps"):
            if getattr(chosen, name):
                raise UsageError(f"`{name}` is for a policy, and {chosen.run} describes a robot")
        return RobotInspection(read_robot(chosen.run.name, args or {}).as_toml())
    if args:
        raise UsageError(f"`env_args` is for a robot's file, and {chosen.run} is a policy")
    saved = read_policy(chosen.run, "run", best=chosen.best, assume=chosen.assume)
    saved = saved.executing(chosen.execute_steps)
    modules = by_module(weights_of(PPONetworkParams(saved.weights.policy, saved.weights.value)))
    facts = _network_facts(saved) | _run_facts(saved)
    return Inspection(
        modules={name: count(leaves) for name, leaves in modules.items()},
        kernels={name: _kernel_shapes(leaves) for name, leaves in modules.items()},
        facts={name: value for name, value in facts.items() if value},
        note=saved.assumption_note() if saved.assumed else "",
    )


def _kernel_shapes(leaves: list[Leaf]) -> str:
    shapes = [leaf.value.shape for leaf in leaves if leaf.path[-1] == "kernel"]
    return ", ".join("x".join(map(str, shape)) for shape in shapes)


def _network_facts(saved: SavedPolicy) -> dict[str, str]:
    description, policy = saved.description, saved.weights.policy
    seen = f"on, from {float(count_of(saved.weights.normalizer)):,.0f} observations"
    if description.clipped_except is not None:
        seen += f"; clipped at {DEVIATIONS:g} deviations"
    options = {name: x for name, x in description.options.items() if name != "spec"}
    facts = {
        "checkpoint": str(saved.path or ""),
        "network": f"{description.kind} {_listed(options)}",
        "observations": json.dumps(description.observation_size),
        "actions": str(description.action_size or "not recorded"),
        "chunks": chunks_in_words(description.options),
        "normalizer": seen if description.normalize_observations else "off",
        "residual": residual_in_words(policy, description.base_has_trained(policy)),
        "env": _listed(saved.task),
        "success": "" if saved.success is None else f"{saved.success:.1%} (deterministic)",
        "return": "" if saved.score is None else f"{amount(saved.score)} (deterministic)",
        "check": verdict_line(saved.check) if saved.check else "",
    }
    if description.graph:
        facts |= _imported(description.graph)
    return facts


def _run_facts(saved: SavedPolicy) -> dict[str, str]:
    if not saved.path:
        return {}
    checkpoint = saved.path.absolute().parent
    record = checkpoint / "resume" / resume.RECORD
    if not record.is_file():
        return {}
    steps = [f"{int(each.name):,}" for each in step_folders(checkpoint.parent)]
    return {
        "frozen": ", ".join(read_record(record)["frozen"]) or "nothing",
        "saved steps": "; ".join(reversed(steps)),
    }


def _imported(graph: GraphSpec) -> dict[str, str]:
    def port(each: Any) -> str:
        return f"{each['name']} {each['shape']}"

    reads = f", from {'+'.join(graph.obs_keys)}" if graph.obs_keys else ""
    counts = Counter(node["op"] for node in graph.nodes)
    return {
        "imported graph": f"{', '.join(map(port, graph.inputs))}{reads}, to {port(graph.output)}",
        "operators": ", ".join(f"{count} {op}" for op, count in counts.most_common()),
        "bounds": f"{min(graph.low):.3g} to {max(graph.high):.3g}"
        if graph.low and graph.high
        else "none",
    }


def _listed(values: dict[str, Any]) -> str:
    return " ".join(f"{name}={x}" for name, x in values.items() if x not in (None, {}))
