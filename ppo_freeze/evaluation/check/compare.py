"""The check itself: its conditions, both policies' episodes under each, and its record."""

import dataclasses
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import jax
import numpy as np
from brax.envs.base import Env

from ppo_freeze.evaluation.check import measures
from ppo_freeze.evaluation.check.measures import Measure
from ppo_freeze.evaluation.check.trials import Candidate, Trials
from ppo_freeze.evaluation.check.verdict import Row, judged, shortfall, verdict_of
from ppo_freeze.evaluation.playback import Playback
from ppo_freeze.report.check import figure
from ppo_freeze.sim.gauges import ends_by_falling
from ppo_freeze.sim.shifts.applied import shift_of
from ppo_freeze.sim.shifts.senses import follows_a_velocity
from ppo_freeze.sim.shifts.value import in_words

_HEALTHY = "without the shift"
_PUSHES = 0.25, 16.0  # the weakest and the strongest that are tried, in m/s
_NEAR = 2.0  # a factor
_FELLED = 0.35  # the share that pushes are sized to end, of the base's episodes that last
_PUSH_SECONDS = 4
_HARDER = 0.5  # the share by which a shifted robot's roughness and effort may grow
_SECOND_LOOK = 4  # times the episodes, for a condition in which a row is suspect
_SIZING = 2  # the batches that size the pushes, whose starts no condition has


@dataclasses.dataclass(frozen=True)
class Condition:
    """What one part of the table is measured under."""

    name: str
    batches: int
    seconds: float  # for a robot that follows a velocity. Other envs run whole episodes
    shifted: bool = False
    amounts: Mapping[str, float] = dataclasses.field(default_factory=dict)  # of disturbances
    only: tuple[Measure, ...] = ()  # its rows, if it hasn't all
    without: tuple[Measure, ...] = (measures.DRIFT,)
    scene: str | None = None  # if it is not the env's own

    def shows(self, measure: Measure) -> bool:
        if self.only:
            return measure in (measures.NOT_FINITE, *self.only)
        return measure not in self.without and (measure.is_judged or not self.amounts)


def compare(
    playback: Playback, base: Candidate, scenes: Mapping[str, Env], *, whole_episodes: bool = False
) -> dict[str, Any]:
    """Returns the check of the playback's policy against `base`, as summary.json holds it.

    `scenes` has the same robot on other ground, by name.
    """
    env, options = playback.env, playback.options
    trials = Trials(playback.simulation, env, options.episodes, options.seed)
    elsewhere = {
        name: Trials(playback.simulation, scene, options.episodes, options.seed)
        for name, scene in scenes.items()
    }
    tuned = Candidate(playback.networks, playback.weights)
    walks, falls = follows_a_velocity(env), ends_by_falling(env)

    def steps_of(condition: Condition) -> int:
        is_cut = walks and (condition.amounts or not whole_episodes)
        if is_cut or "push" in condition.amounts:
            return min(round(condition.seconds / float(env.dt)), options.episode_length)
        return options.episode_length

    shift = in_words([entry.shift for entry in shift_of(env).entries])
    conditions = [Condition(f"with {shift}" if shift else "in its env", 2, 6, shifted=True)]
    if trials.has_shift:
        conditions.append(Condition(_HEALTHY, 2, 6))
    if "push" in trials.disturbances:
        outcomes = measures.SUCCESS, measures.FALLS
        pushed = Condition("", 3, _PUSH_SECONDS, amounts={"push": 1}, only=outcomes)
        speed = _push_for(trials, base, steps_of(pushed))
        name = f"under pushes of up to {speed:g} m/s"
        conditions.append(dataclasses.replace(pushed, name=name, amounts={"push": speed}))
    conditions += _other_disturbances(trials.disturbances)
    conditions += [Condition(f"on {name}", 3, 6, scene=name) for name in scenes]

    def rows_of(condition: Condition) -> list[Row]:
        steps, where = steps_of(condition), elsewhere.get(condition.scene or "", trials)
        pair = [_values(where, each, condition, steps, falls) for each in (base, tuned)]
        return _rows(condition, *pair, works_harder=condition.shifted and bool(shift))

    rows = {condition.name: rows_of(condition) for condition in conditions}
    suspects = {row.condition for row in judged([*chain(*rows.values())]) if row.is_suspect}
    for condition in conditions:
        if condition.name in suspects:
            longer = dataclasses.replace(condition, batches=_SECOND_LOOK * condition.batches)
            rows[condition.name] = rows_of(longer)
    record = _record(judged([*chain(*rows.values())]), conditions[0].name)
    if len(conditions) == 1:
        record["reason"] += " The env can't be run with a disturbance or without its shift."
    elif "delay" not in trials.disturbances and trials.engine == "fused":
        record["reason"] += " This had no step of delay: `ppo-freeze check` adds that."
    return record | {"env": playback.label, "physics": trials.engine}


def _other_disturbances(kinds: Sequence[str]) -> list[Condition]:
    """Returns the conditions beside pushes, of those disturbances that the env can have."""
    others = measures.DRIFT, measures.TURN, measures.EFFORT
    brief = measures.FALLS, measures.VELOCITY
    at_rest = {kind: 1 for kind in ("standing", "empty_history") if kind in kinds}
    conditions = {
        "noise": Condition("with sensor noise", 1, 3, amounts={"noise": 1}, without=others),
        "delay": Condition("with a step of delay", 1, 3, amounts={"delay": 1}, without=others),
        "empty_history": Condition(
            "from an empty history", 1, 2, amounts={"empty_history": 1}, only=brief
        ),
        "standing": Condition(
            "when told to stand", 1, 5, amounts=at_rest, only=(measures.FALLS, measures.DRIFT)
        ),
    }
    return [condition for kind, condition in conditions.items() if kind in kinds]


def _push_for(trials: Trials, base: Candidate, steps: int) -> float:
    """Returns the push at which the base falls in some episodes and not in most.

    Each episode tries another speed: first of all that there are, and then near the best so far.
    Up to the right one the base falls less often than it should, so there the running sum of its
    excess falls is lowest.
    """
    speeds, fell, (low, high) = np.zeros(0), np.zeros(0), _PUSHES
    for batch in range(_SIZING):
        tried = np.geomspace(low, high, trials.size)
        results = trials.run(base, batch, steps, amounts={"push": tried})
        speeds, fell = np.append(speeds, tried), np.append(fell, results.ended_early)
        anyway = fell[: 1 + trials.size // 4].mean()  # it may fall under the weakest too
        order = np.argsort(speeds)
        excess = fell[order] - (anyway + _FELLED * (1 - anyway))
        best = speeds[order][np.argmin(np.cumsum(excess))]
        low, high = np.clip([best / _NEAR, best * _NEAR], *_PUSHES)
    return float(f"{best:.2g}")


def _values(
    trials: Trials, candidate: Candidate, condition: Condition, steps: int, falls: bool
) -> dict[Measure, np.ndarray]:
    batches = []
    for batch in range(_SIZING, _SIZING + condition.batches):
        shifted, amounts = condition.shifted, condition.amounts
        batches.append(trials.run(candidate, batch, steps, shifted=shifted, amounts=amounts))
    results = jax.tree.map(lambda *parts: np.concatenate(parts), *batches)
    return measures.measured(results, falls=falls)


def _rows(
    condition: Condition,
    base: Mapping[Measure, np.ndarray],
    tuned: Mapping[Measure, np.ndarray],
    *,
    works_harder: bool,
) -> list[Row]:
    """Returns a condition's rows. A pair in which an episode broke is only counted."""
    whole = (base[measures.NOT_FINITE] + tuned[measures.NOT_FINITE]) == 0
    rows = []
    for measure in filter(condition.shows, base):
        pair = base[measure], tuned[measure]
        if measure is measures.NOT_FINITE and whole.all():
            continue
        if not measure.is_count:
            pair = pair[0][whole], pair[1][whole]
        if works_harder and not measure.of_the_task:
            measure = dataclasses.replace(measure, share=_HARDER)
        if len(pair[0]):
            rows.append(Row(condition.name, measure, *pair))
    return rows


def _record(rows: Sequence[Row], job: str) -> dict[str, Any]:
    sentences = []
    for result in ("better", "worse"):
        places: dict[str, list[str]] = {}
        for row in rows:
            if row.result == result and (result == "worse" or row.condition == job):
                places.setdefault(row.condition, []).append(row.measure.name)
        if places:
            listed = "; ".join(f"{', '.join(names)} {place}" for place, names in places.items())
            sentences.append(f"{result.capitalize()}: {listed}.")
    repaired = None
    if any(row.condition == _HEALTHY for row in rows):
        far = shortfall(rows, job, _HEALTHY)
        repaired = not far
        if far:
            now, goal = figure(far[0].record(), "tuned"), figure(far[1].record(), "base")
            sentences.append(
                f"It is not repaired in {far[0].measure.name}: {now}, where the base {_HEALTHY} "
                f"has {goal}."
            )
    return {
        "verdict": verdict_of(rows, job),
        "reason": " ".join(sentences) or "In this many episodes, it is no better and no worse.",
        "repaired": repaired,
        "rows": [row.record() for row in rows],
    }
