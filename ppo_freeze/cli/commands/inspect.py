"""Shows what a run folder, a checkpoint or an imported file holds."""

import json
from collections import Counter
from typing import Any

from ppo_freeze.cli.task import Saved
from ppo_freeze.console import Console, amount

GROUPS = [Saved]


def run(flags: dict[str, Any]) -> None:
    saved = Saved.pick(flags).read()
    from ppo_freeze.networks.clipping import DEVIATIONS
    from ppo_freeze.networks.normalizer import count_of
    from ppo_freeze.networks.residual import residual_in_words
    from ppo_freeze.params.tree import PPONetworkParams, by_module, count, weights_of
    from ppo_freeze.store.arrays import read_record
    from ppo_freeze.store.policy import step_folders
    from ppo_freeze.store.resume import RECORD

    def layers(leaves: list[Any]) -> str:
        shapes = [leaf.value.shape for leaf in leaves if leaf.path[-1] == "kernel"]
        return ", ".join("x".join(map(str, shape)) for shape in shapes)

    console, description = Console(), saved.description
    modules = by_module(weights_of(PPONetworkParams(*saved.weights[1:])))
    rows = [(name, f"{count(leaves):,}", layers(leaves)) for name, leaves in modules.items()]
    console.table(("module", "parameters", "kernels"), rows)
    seen = f"on, from {float(count_of(saved.weights.normalizer)):,.0f} observations"
    if description.clipped_except is not None:
        seen += f"; clipped at {DEVIATIONS:g} deviations"
    options = {name: x for name, x in description.options.items() if name != "spec"}
    policy = saved.weights.policy
    facts = {
        "checkpoint": str(saved.path),
        "network": f"{description.kind} {_listed(options)}",
        "observations": json.dumps(description.observation_size),
        "actions": str(description.action_size or "not recorded"),
        "normalizer": seen if description.normalize_observations else "off",
        "residual": residual_in_words(policy, description.base_has_trained(policy)),
        "env": _listed(saved.task),
        "return": "" if saved.score is None else f"{amount(saved.score)} (deterministic)",
    }
    if graph := description.graph:
        facts |= _imported(graph)
    resume = saved.path.absolute().parent / "resume" / RECORD
    if resume.is_file():
        facts["frozen"] = ", ".join(read_record(resume)["frozen"]) or "nothing"
        steps = [f"{int(each.name):,}" for each in step_folders(resume.parents[2])]
        facts["saved steps"] = "; ".join(reversed(steps))
    console.facts({name: value for name, value in facts.items() if value})
    if saved.assumed:
        console.note(saved.assumption_note())


def _imported(graph: Any) -> dict[str, str]:
    def port(each: Any) -> str:
        return f"{each['name']} {each['shape']}"

    reads = f", from {'+'.join(graph.obs_keys)}" if graph.obs_keys else ""
    counts = Counter(node["op"] for node in graph.nodes)
    return {
        "imported graph": f"{', '.join(map(port, graph.inputs))}{reads}, to {port(graph.output)}",
        "operators": ", ".join(f"{count} {op}" for op, count in counts.most_common()),
        "bounds": f"{min(graph.low):.3g} to {max(graph.high):.3g}" if graph.low else "none",
    }


def _listed(values: dict[str, Any]) -> str:
    return " ".join(f"{name}={x}" for name, x in values.items() if x not in (None, {}))
