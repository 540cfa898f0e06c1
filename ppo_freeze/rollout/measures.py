"""What to show of a batch of episodes: the return, and the task's own measures."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ppo_freeze.errors import UsageError, unknown
from ppo_freeze.sim.gauges import success_metric

SUCCESS, SUCCESS_RATE = "success", "success_rate"  # among the measures, and among a run's metrics
_TASKS_OWN, _BY_STEP = re.compile("(?i)error|success|tracking"), re.compile("(?i)error|tracking")


class Measure(NamedTuple):
    mean: float
    error: float  # the standard error of that mean


def measures(totals: Mapping[str, np.ndarray], names: Sequence[str] = ()) -> dict[str, Measure]:
    """Returns the return, the length and the env's metrics of these `names`.

    If the env has a metric of success, the share of the episodes that succeed comes first.
    By default the names are those that speak of an error, tracking or success. The first two are
    averaged over an episode's steps, and any other is summed.
    """
    own = {name: x for name, x in totals.items() if name not in ("sum_reward", "length")}
    for name in sorted(set(names) - own.keys()):
        raise UsageError(f"`metrics`: in this env, {unknown('metric', name, own)}")
    success = success_metric(own)
    shown = {SUCCESS: own[success] > 0} if success else {}
    shown |= {"return": totals["sum_reward"], "length": totals["length"]}
    for name in names or filter(_TASKS_OWN.search, own):
        if name == SUCCESS:
            continue
        if _is_averaged(name):
            shown[f"{name} per step"] = own[name] / np.maximum(totals["length"], 1)
        else:
            shown[name] = own[name]
    return {name: _of(np.asarray(x, float)) for name, x in shown.items()}


def with_broken_as_worst(
    totals: Mapping[str, np.ndarray], broken: np.ndarray
) -> dict[str, np.ndarray]:
    """Returns the totals, in which no episode that broke looks better than any that didn't.

    One that stops early has had no time for errors or costs. If most broke, there is no score.
    """
    scored = dict(totals)
    if not broken.any():
        return scored
    for name in totals.keys() - {"length"}:
        values = totals[name]
        steps = np.maximum(totals["length"], 1) if _is_averaged(name) else 1
        whole = (values / steps)[~broken]
        if broken.mean() > 0.5:
            scored[name] = np.full_like(values, np.nan)
        elif name == success_metric(totals):
            scored[name] = np.where(broken, 0, values)
        elif name == "falls":
            scored[name] = np.where(broken, 1, values)
        elif "error" in name.lower():
            scored[name] = np.where(broken, np.fmax(values, whole.max() * steps), values)
        elif name == "sum_reward" or _TASKS_OWN.search(name):
            scored[name] = np.where(broken, np.fmin(values, whole.min() * steps), values)
    return scored


def _is_averaged(name: str) -> bool:
    """Returns whether the metric's total is a sum that is shown as a mean over the steps."""
    return bool(_BY_STEP.search(name)) and not name.endswith("per_step")


def _of(values: np.ndarray) -> Measure:
    error = values.std(ddof=1) / len(values) ** 0.5 if len(values) > 1 else np.nan
    return Measure(float(values.mean()), float(error))
