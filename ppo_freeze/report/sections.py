"""Which plots a report has, from which keys. One that no run has a key for is left out."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ppo_freeze.report.groups import Group
from ppo_freeze.report.plots import Line, Plot
from ppo_freeze.report.runs import EPOCH, EVALUATION, STEPS, TRAINING
from ppo_freeze.store.run_folder import UNSHIFTED

_LOSSES = {
    "training/total_loss": "Total loss",
    "training/policy_loss": "Policy loss",
    "training/v_loss": "Value loss",
    "training/entropy_loss": "Entropy loss",
}
_UPDATES = {
    "training/kl_mean": "KL from the policy before the update",
    "training/pretrained_kl": "KL from the pretrained policy",
    "training/teacher": "KL from the teacher",
    "training/clip_fraction": "Share of ratios clipped",
    "training/updates_taken": "Updates taken",
}
_LOGARITHMIC = (
    "training/total_loss",
    "training/v_loss",
    "training/kl_mean",
    "training/learning_rate",
)
_SCHEDULED = (
    "learning_rate",
    "discounting",
    "gae_lambda",
    "entropy_cost",
    "clipping_epsilon",
    "residual_scale",
    "teacher_cost",
)
_BY_MODULE = {
    "grad_norm": "Gradient norms, before clipping",
    "weight_norm": "Weight norms",
    "sparsity": "Sparsity",
}
_WIDE = (7.2, 4.0)


class Section(NamedTuple):
    title: str
    plots: list[Plot]
    note: str = ""


def sections(groups: Sequence[Group]) -> list[Section]:
    """Returns all that there is to show of the groups."""
    ppo = [group for group in groups if group.clock == STEPS]
    clones = [group for group in groups if group.clock == EPOCH]
    returns = [
        Plot("Evaluation return", STEPS, [*_lines(ppo, EVALUATION), *_bases(ppo)], size=_WIDE),
        Plot(
            "Return of the training episodes that ended", STEPS, _lines(ppo, TRAINING), size=_WIDE
        ),
    ]
    if not any(_lines(ppo, EVALUATION)):
        returns = [dataclasses.replace(returns[1], lines=returns[1].lines + _bases(ppo))]
    returns.append(
        Plot("Evaluation return without the shift", STEPS, _lines(ppo, UNSHIFTED), size=_WIDE)
    )
    sizes = {"training/residual_size": "residual", "training/base_action_size": "base's action"}
    residual = Plot(
        "Root mean square, in the action's units", STEPS, _pairs(ppo, sizes), size=_WIDE
    )
    colours: dict[str, int] = {}
    every = [
        Section("Learning curves", returns, _sampling_note(ppo)),
        Section("Residual", [residual]),
        Section("Losses", [*_each(ppo, _LOSSES), _cloning_loss(clones)]),
        Section("KL and updates", _each(ppo, _UPDATES)),
        _scheduled(ppo),
        *(
            Section(title, list(_by_module(groups, name, colours)))
            for name, title in _BY_MODULE.items()
        ),
    ]
    kept = [each._replace(plots=[plot for plot in each.plots if plot.lines]) for each in every]
    return [each for each in kept if each.plots or each.note]


def learning_curve(group: Group) -> Plot:
    """Returns one run's returns in one plot, or for cloning its losses."""
    if group.clock == EPOCH:
        lines = [
            _line(group, "loss", "training", 0),
            _line(group, "validation_loss", "held out", 1),
        ]
        return Plot(f"{group.name}: mean squared error", EPOCH, _drawn(lines), True, _WIDE)
    training = _line(group, TRAINING, "training episodes (stochastic)", 1)
    kind = "deterministic" if group.settings.get("deterministic_eval") else "stochastic"
    evaluation = _line(group, EVALUATION, f"evaluation ({kind})", 0)
    unshifted = _line(group, UNSHIFTED, "evaluation without the shift", 2)
    lines = _drawn([dataclasses.replace(training, faint=True), evaluation, unshifted])
    if group.base_return is not None:
        lines.append(Line("base (deterministic)", group.base_return, 7, "--"))
    return Plot(f"{group.name}: return", STEPS, lines, size=_WIDE)


def _line(group: Group, key: str, label: str, colour: int, style: str | None = None) -> Line:
    return Line(label, group.band(key), colour, style)


def _drawn(lines: list[Line]) -> list[Line]:
    return [line for line in lines if isinstance(line.data, float) or len(line.data)]


def _lines(groups: Sequence[Group], key: str) -> list[Line]:
    return _drawn([_line(group, key, group.name, group.colour) for group in groups])


def _pairs(groups: Sequence[Group], labels: dict[str, str]) -> list[Line]:
    """Returns two keys for each group, in its colour: the first solid and the second dashed."""
    return _drawn(
        [
            _line(group, key, f"{group.name}: {label}", group.colour, style)
            for group in groups
            for (key, label), style in zip(labels.items(), ("-", "--"), strict=True)
        ]
    )


def _bases(groups: Sequence[Group]) -> list[Line]:
    return [
        Line(f"{group.name}: base", level, group.colour, "--")
        for group in groups
        if (level := group.base_return) is not None
    ]


def _each(groups: Sequence[Group], titles: dict[str, str]) -> list[Plot]:
    return [Plot(x, STEPS, _lines(groups, key), key in _LOGARITHMIC) for key, x in titles.items()]


def _cloning_loss(groups: Sequence[Group]) -> Plot:
    lines = _pairs(groups, {"loss": "training", "validation_loss": "held out"})
    return Plot("Cloning: mean squared error", EPOCH, lines, log=True)


def _sampling_note(groups: Sequence[Group]) -> str:
    sampled = [
        group.name
        for group in groups
        if group.settings.get("deterministic_eval") is False and group.keys_under(EVALUATION)
    ]
    if not any(group.keys_under(key) for group in groups for key in (EVALUATION, TRAINING)):
        return ""
    others = f", and so are the evaluations of {'; '.join(sampled)}" if sampled else ""
    return (
        f"Training episodes are stochastic{others}: they sample their actions. "
        "Other evaluations, the returns in the table and a base's are deterministic."
    )


def _scheduled(groups: Sequence[Group]) -> Section:
    """Plots the options that changed during a run, and lists the others in a sentence."""
    options = dict.fromkeys([*_SCHEDULED, *(name for each in groups for name in each.settings)])
    titles, constant = {}, []
    for name in options:
        logged = [run.series(f"training/{name}") for group in groups for run in group.runs]
        ends = [end for values in logged if len(values) for end in (values.min(), values.max())]
        # A mean over minibatches rounds a constant differently from row to row.
        if ends and max(ends) - min(ends) > 1e-5 * abs(max(ends)):
            titles[f"training/{name}"] = name
        elif ends:
            constant.append(f"{name} {ends[0]:.5g}")
    note = f"Constant throughout: {', '.join(constant)}." if constant else ""
    return Section("Scheduled values", _each(groups, titles), note)


def _by_module(groups: Sequence[Group], name: str, colours: dict[str, int]) -> Iterator[Plot]:
    """Returns a plot for each group, in all of which a module keeps its entry in `colours`."""
    for group in groups:
        prefix = f"training/{name}/" if group.clock == STEPS else f"{name}/"
        modules = {key: key.removeprefix(prefix) for key in group.keys_under(prefix)}
        lines = [
            _line(group, key, module, colours.setdefault(module, len(colours)))
            for key, module in modules.items()
        ]
        yield Plot(group.name, group.clock, _drawn(lines), log=name != "sparsity")
