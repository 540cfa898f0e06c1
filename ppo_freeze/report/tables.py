"""The tables of a report: the runs, the options that they differ in, and what was frozen."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from ppo_freeze.console import amount
from ppo_freeze.errors import UsageError, warn
from ppo_freeze.params.tree import Leaf, PPONetworkParams, by_module, count, weights_of
from ppo_freeze.report.groups import Group
from ppo_freeze.report.records import covers
from ppo_freeze.report.runs import EPOCH, STEPS, Run
from ppo_freeze.store.policy import read_policy

UNKNOWN = "\N{EN DASH}"


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: Sequence[int] = ()  # the columns that hold numbers


def overview(groups: Sequence[Group]) -> Table:
    """Returns a row for each run."""

    def row(run: Run) -> list[str]:
        config, summary = run.records.config, run.records.summary
        task = run.records.policy.get("task", {}) | config
        env = [str(task[name]) for name in ("env", "backend", "env_shift") if task.get(name)]
        done = run.metrics.index.max() if len(run.metrics) else 0
        length = f"{done:,.0f} {'steps' if run.clock == STEPS else 'epochs'}"
        numbers = run.initial_return, summary.get("final_return"), summary.get("steps_per_second")
        return [
            str(run.records.path),
            ", ".join(env) or UNKNOWN,
            str(config.get("seed", UNKNOWN)),
            length if summary else f"{length}, unfinished",
            *(amount(x) if isinstance(x, int | float) else UNKNOWN for x in numbers),
        ]

    header = "run", "env", "seed", "length", "return before", "return after", "steps a second"
    return Table(header, [row(run) for group in groups for run in group.runs], range(2, 7))


def differences(groups: Sequence[Group]) -> Table:
    """Returns a row for each option that isn't the same in all the groups."""

    def shown(value: Any) -> str:
        return value if isinstance(value, str) else json.dumps(value, default=str)

    names = sorted({name for group in groups for name in group.settings})
    rows = [[name, *(shown(each.settings.get(name, "none")) for each in groups)] for name in names]
    header = ["option", *(group.name for group in groups)]
    return Table(header, [row for row in rows if len(set(row[1:])) > 1])


def freezing(group: Group) -> Table:
    """Returns a row for each module.

    Seeds share all but the distance, which is given as a range.
    """
    modules = next(filter(None, map(_modules, group.runs)), {})
    frozen = next((x for run in group.runs if (x := run.records.frozen) is not None), None)
    moved = [run.records.summary.get("moved") or {} for run in group.runs]
    names = sorted({name for each in moved for name in each}) or list(modules)
    rows = [
        (
            name,
            f"{count(modules[name]):,}" if name in modules else UNKNOWN,
            _state(name, modules.get(name, []), frozen) + _since(group, name),
            _range([each[name] for each in moved if each.get(name) is not None]),
        )
        for name in names
    ]
    return Table(("module", "parameters", "state", "distance moved"), rows, (1, 3))


def _modules(run: Run) -> dict[str, list[Leaf]]:
    if not run.records.policy:
        return {}
    try:
        weights = read_policy(run.records.path.absolute(), "run").weights
    except UsageError as error:
        warn(f"parameters are not counted: {str(error).removeprefix('`run`: ')}")
        return {}
    tree = weights.policy if run.clock == EPOCH else PPONetworkParams(*weights[1:])
    return by_module(weights_of(tree))


def _state(module: str, leaves: list[Leaf], frozen: list[str] | None) -> str:
    if frozen is None:
        return UNKNOWN
    if covers(frozen, module):
        return "frozen"
    if not any(covers([module], path) for path in frozen):
        return "trained"
    training = count(leaf for leaf in leaves if not covers(frozen, leaf.name))
    return f"partly frozen, {training:,} trained" if training else "partly frozen"


def _since(group: Group, module: str) -> str:
    """Returns when the module began to train, if that was later than others did."""
    run, prefix = group.runs[0], "training/grad_norm/"
    logged = {key: run.series(key).index for key in group.keys_under(prefix)}
    starts = {key: steps[0] for key, steps in logged.items() if len(steps)}
    start = starts.get(prefix + module)
    return f" from step {start:,.0f}" if start and start > min(starts.values()) else ""


def _range(distances: list[float]) -> str:
    if not distances:
        return UNKNOWN
    return " to ".join(dict.fromkeys(f"{x:.3g}" for x in (min(distances), max(distances))))
