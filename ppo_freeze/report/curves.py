"""Which curves are drawn, from which keys: the sections of a report, and a run's `curve.png`."""

import dataclasses
import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ppo_freeze.report.plots import Line, Plot, draw, missing_glyphs_ignored
from ppo_freeze.report.runs import EPOCH, EVALUATION, STEPS, TRAINING, Group, grouped, read_run
from ppo_freeze.store.config_file import seed_folders
from ppo_freeze.store.files import write_whole
from ppo_freeze.store.run_folder import CURVE, SUCCESS, UNSHIFTED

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
_TRAINING_SUCCESS = "episode/success_rate"
_WIDE = (7.2, 4.0)


class Section(NamedTuple):
    title: str
    plots: list[Plot]
    note: str = ""


def sections(groups: Sequence[Group]) -> list[Section]:
    """Returns all that there is to show of the groups. A plot with no lines is left out."""
    ppo = [group for group in groups if group.clock == STEPS]
    clones = [group for group in groups if group.clock == EPOCH]
    sizes = {"training/residual_size": "residual", "training/base_action_size": "base's action"}
    residual = _wide("Root mean square, in the action's units", _pairs(ppo, sizes))
    every = [
        Section("Learning curves", _returns(ppo), _sampling_note(ppo)),
        Section("Residual", [residual]),
        Section("Losses", [*_each(ppo, _LOSSES), _cloning_loss(clones)]),
        Section("KL and updates", _each(ppo, _UPDATES)),
        _scheduled(ppo),
    ]
    colours: dict[str, int] = {}
    for name, title in _BY_MODULE.items():
        every.append(Section(title, list(_by_module(groups, name, colours))))
    kept = []
    for section in every:
        plots = [plot for plot in section.plots if plot.lines]
        if plots or section.note:
            kept.append(section._replace(plots=plots))
    return kept


def write_curve(run: Path) -> None:
    """Writes `curve.png` into a run folder: its `learning_curve`."""
    keys = [SUCCESS, _TRAINING_SUCCESS, EVALUATION, UNSHIFTED, TRAINING, "loss", "validation_loss"]
    folders = seed_folders(run) or [run]
    group = grouped([read_run(folder, keys) for folder in folders])[0]
    image = io.BytesIO()
    with missing_glyphs_ignored():
        draw(learning_curve(group)).savefig(image, format="png", dpi=130)
    write_whole(run / CURVE, image.getvalue())


def learning_curve(group: Group) -> Plot:
    """Returns one run's success or else its returns in one plot, or for cloning its losses."""
    if group.clock == EPOCH:
        lines = [
            _line(group, "loss", "training", 0),
            _line(group, "validation_loss", "held out", 1),
        ]
        return Plot(f"{group.name}: mean squared error", EPOCH, _drawn(lines), log=True, size=_WIDE)
    kind = "deterministic" if group.settings.get("deterministic_eval") else "stochastic"
    if group.keys_under(SUCCESS):
        training = _line(group, _TRAINING_SUCCESS, "training episodes (stochastic)", 1)
        evaluation = _line(group, SUCCESS, f"evaluation ({kind})", 0)
        lines = _drawn([dataclasses.replace(training, faint=True), evaluation])
        return _wide(f"{group.name}: share of episodes that succeed", lines)
    training = _line(group, TRAINING, "training episodes (stochastic)", 1)
    evaluation = _line(group, EVALUATION, f"evaluation ({kind})", 0)
    unshifted = _line(group, UNSHIFTED, "evaluation without the shift", 2)
    lines = _drawn([dataclasses.replace(training, faint=True), evaluation, unshifted])
    if group.base_return is not None:
        lines.append(Line("base (deterministic)", group.base_return, 7, "--"))
    return _wide(f"{group.name}: return", lines)


def _returns(groups: Sequence[Group]) -> list[Plot]:
    """Returns the plots of returns. A base's is drawn with the evaluations, if there are any."""
    evaluation = _lines(groups, EVALUATION)
    training = _lines(groups, TRAINING)
    if evaluation:
        evaluation += _bases(groups)
    else:
        training += _bases(groups)
    return [
        _wide("Share of evaluation episodes that succeed", _lines(groups, SUCCESS)),
        _wide("Evaluation return", evaluation),
        _wide("Return of the training episodes that ended", training),
        _wide("Evaluation return without the shift", _lines(groups, UNSHIFTED)),
    ]


def _wide(title: str, lines: list[Line]) -> Plot:
    return Plot(title, STEPS, lines, size=_WIDE)


def _line(group: Group, key: str, label: str, colour: int, style: str | None = None) -> Line:
    return Line(label, group.band(key), colour, style)


def _drawn(lines: list[Line]) -> list[Line]:
    return [line for line in lines if isinstance(line.data, float) or len(line.data)]


def _lines(groups: Sequence[Group], key: str) -> list[Line]:
    return _drawn([_line(group, key, group.name, group.colour) for group in groups])


def _pairs(groups: Sequence[Group], labels: dict[str, str]) -> list[Line]:
    """Returns two keys for each group, in its colour: the first solid and the second dashed."""
    lines = []
    for group in groups:
        for (key, label), style in zip(labels.items(), ("-", "--"), strict=True):
            lines.append(_line(group, key, f"{group.name}: {label}", group.colour, style))
    return _drawn(lines)


def _bases(groups: Sequence[Group]) -> list[Line]:
    return [
        Line(f"{group.name}: base", group.base_return, group.colour, "--")
        for group in groups
        if group.base_return is not None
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
    runs = [run for group in groups for run in group.runs]
    titles = {}
    constant = []
    for name in options:
        ends = []
        for run in runs:
            values = run.series(f"training/{name}")
            if len(values):
                ends += [values.min(), values.max()]
        # A mean over minibatches rounds a constant differently from row to row.
        if ends and max(ends) - min(ends) > 1e-5 * abs(max(ends)):
            titles[f"training/{name}"] = name
        elif ends:
            constant.append(f"{name} {ends[0]:.5g}")
    note = f"Constant throughout: {', '.join(constant)}." if constant else ""
    return Section("Scheduled values", _each(groups, titles), note)


def _by_module(groups: Sequence[Group], name: str, colours: dict[str, int]) -> Iterator[Plot]:
    """Yields a plot for each group, in all of which a module keeps its entry in `colours`."""
    for group in groups:
        prefix = f"training/{name}/" if group.clock == STEPS else f"{name}/"
        lines = []
        for key in group.keys_under(prefix):
            module = key.removeprefix(prefix)
            colour = colours.setdefault(module, len(colours))
            lines.append(_line(group, key, module, colour))
        yield Plot(group.name, group.clock, _drawn(lines), log=name != "sparsity")
