"""What the check measures of each episode, and how large a difference has to be to matter."""

import dataclasses
import re

import numpy as np

from ppo_freeze.evaluation.check.trials import Results
from ppo_freeze.sim.gauges import SQUARED_EFFORT, TRAVEL, TURN_ERROR, VELOCITY_ERROR, success_metric


@dataclasses.dataclass(frozen=True)
class Measure:
    """One thing that is measured. A difference matters if it passes `share` and `least` too."""

    name: str
    share: float = 0.0  # of the base's value
    least: float = 0.0
    higher_is_better: bool = False
    of_the_task: bool = True  # or else of how the robot goes about it
    is_count: bool = False  # whether it is 0 or 1 in each episode
    is_judged: bool = True


NOT_FINITE = Measure("not finite", is_count=True)
SUCCESS = Measure("success", least=0.03, higher_is_better=True, is_count=True)
FALLS = Measure("falls", least=0.03, is_count=True)
EARLY_ENDINGS = Measure("early endings", is_count=True, is_judged=False)
VELOCITY = Measure("velocity error", share=0.1)
TURN = Measure("turn error", share=0.2)
RETURN = Measure("return", share=0.05, higher_is_better=True)
DRIFT = Measure("drift", least=0.03)
ROUGHNESS = Measure("roughness", share=0.1, of_the_task=False)
EFFORT = Measure("effort", share=0.1, of_the_task=False)

_ERROR = re.compile("(?i)error")


def measured(results: Results, *, falls: bool) -> dict[Measure, np.ndarray]:
    """Returns each episode's values, of the measure that says most about the task first.

    `falls` says whether an early end is a fall. The return is judged only where nothing else
    says how well the task is done, since it is what training has raised.
    """
    totals = results.totals
    steps = np.maximum(totals["length"], 1)
    values: dict[Measure, np.ndarray] = {NOT_FINITE: results.broken}
    if success := success_metric(totals):
        values[SUCCESS] = (totals[success] > 0) & ~results.broken
    values[FALLS if falls and not success else EARLY_ENDINGS] = results.ended_early
    named = {VELOCITY_ERROR: VELOCITY, TURN_ERROR: TURN}
    errors = [name for name in named if name in totals]
    errors += sorted(set(filter(_ERROR.search, totals)) - named.keys())
    for name in errors:
        mean = totals[name] if name.endswith("per_step") else totals[name] / steps
        values[named.get(name, Measure(name, share=0.1))] = np.abs(mean)
    says_more = bool(success) or VELOCITY in values
    values[dataclasses.replace(RETURN, is_judged=not says_more)] = totals["sum_reward"]
    if TRAVEL[0] in totals:
        values[DRIFT] = np.hypot(*(totals[name] for name in TRAVEL))
    values[ROUGHNESS] = np.sqrt(results.squared_changes / steps)
    if SQUARED_EFFORT in totals:
        values[EFFORT] = np.sqrt(totals[SQUARED_EFFORT] / steps)
    return {measure: np.asarray(x, float) for measure, x in values.items()}
