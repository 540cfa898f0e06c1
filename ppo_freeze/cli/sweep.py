"""Scoring a policy and its base at several values of one shift, with one compiled program."""

import dataclasses
import io
import math
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ppo_freeze.cli.playback import Playback, options_of, playback_of
from ppo_freeze.config import kinds
from ppo_freeze.config.options import checked
from ppo_freeze.console import Console, amount
from ppo_freeze.errors import UsageError, warn
from ppo_freeze.imports import quietly
from ppo_freeze.store.config_file import CHECKPOINTS
from ppo_freeze.store.files import write_whole

if TYPE_CHECKING:  # it imports JAX, which `--help` must not wait for
    from ppo_freeze.sim.shifts.value import Shift

MAX_VALUES, _AT_ONCE = 100, 4
Scores = dict[str, dict[float, dict[str, Any]]]  # by policy and value, each measure


@dataclasses.dataclass(frozen=True)
class Sweep:
    shift: "Shift"  # at its largest value, which sizes a delay's queue
    values: tuple[float, ...]

    @property
    def name(self) -> str:
        return self.shift.name

    @classmethod
    def read(cls, text: str) -> "Sweep":
        """Returns what `KIND:TARGETS=A/B/C` says."""
        head, equals, values = text.rpartition("=")
        if not equals or "," in text or values.count("/") >= MAX_VALUES:
            raise UsageError(
                f"`sweep`: expected one shift with up to {MAX_VALUES} values, as in "
                f"strength:FR_calf=1/0.5/0.2, got {kinds.shown(text)}"
            )
        shifts = [checked("sweep", _fixed_shift, f"{head}={x}") for x in values.split("/")]
        amounts = tuple(dict.fromkeys(shift.values[0] for shift in shifts))
        return cls(dataclasses.replace(shifts[0], values=(max(amounts),)), amounts)

    def playback(self, saved: Any, flags: dict[str, Any]) -> Playback:
        """Returns the policy in its env, where this shift comes last and sets its targets.

        The run's other shifts stay, as does what they do to other targets.
        """
        from ppo_freeze.sim.load import shift_env
        from ppo_freeze.sim.shifts.applied import without
        from ppo_freeze.sim.shifts.value import read_shifts

        in_force = options_of(saved, flags)
        given = read_shifts(in_force.get("env_shift") or "", saved="env_shift" not in flags)
        playback = playback_of(saved, flags | {"env_shift": None})
        others = checked("sweep", lambda shift: without(playback.env, given, shift), self.shift)
        env = shift_env(playback.env, in_force["env"], [*others, self.shift])
        label = ", ".join([playback.label, *map(str, others)])
        return playback._replace(env=env, label=label)


def _fixed_shift(entry: str) -> "Shift":
    with quietly():
        from ppo_freeze.sim.shifts.value import doubt, read_shift

    shift = read_shift(entry)
    if len(shift.values) > 1 or shift.steps or doubt(entry):
        raise UsageError(doubt(entry) or f"expected plain numbers, got {entry!r}")
    return shift


def scores_of(
    sweep: Sweep, playback: Playback, stochastic: bool, metrics: Sequence[str]
) -> tuple[Scores, list[str]]:
    """Returns the scores, and a phrase for each of them in which episodes broke."""
    with quietly():
        from ppo_freeze.report.base import NoBaseError, base_of
        from ppo_freeze.rollout.evaluate import Evaluator
        from ppo_freeze.rollout.measures import measures
        from ppo_freeze.sim.c_mujoco.simulator import thread_count

    options, weights = playback.options, {"policy": (playback.normalizer, playback.policy)}
    try:
        if base := base_of(playback.saved, playback.policy):
            weights = {"base": base[:2], "fine-tuned": weights["policy"]}
    except NoBaseError as error:
        warn(f"`sweep` shows no base: {error}")
    evaluator = Evaluator(
        playback.simulation, playback.env, playback.networks, options.episodes, options.seed
    )
    if not evaluator.shift.entries:
        raise UsageError(
            "`sweep`: the env's own wrappers batch it, or it needs its model's fields as plain "
            "numbers. Give each value to an `env_shift` of its own"
        )

    def score(policy: Any, value: float) -> tuple[dict[str, Any], int]:
        bounds = evaluator.shift.bounds()
        bounds[-1] = value
        totals, broken = evaluator.episodes(policy[0], policy[1], not stochastic, bounds=bounds)
        return measures(totals, metrics), int(broken.sum())

    # One batch leaves cores idle. C MuJoCo and Warp have buffers that only one call may use.
    cores = min(thread_count(), _AT_ONCE) if evaluator.engine in ("fused", "xla") else 1
    evaluator.lower(playback.normalizer, playback.policy).compile()  # once, for all threads
    with ThreadPoolExecutor(cores) as pool:
        jobs = {
            k: {x: pool.submit(score, each, x) for x in sweep.values} for k, each in weights.items()
        }
    scores: Scores = {name: {} for name in jobs}
    breaks = []
    for name, by_value in jobs.items():
        for value, job in by_value.items():
            scores[name][value], count = job.result()
            if count:
                breaks.append(f"{count} episodes at {value:g} ({name})")
    return scores, breaks


def show(sweep: Sweep, scores: Scores) -> None:
    names = list(next(iter(scores.values()))[sweep.values[0]])
    rows = [
        (f"{value:g}", policy, *(with_error(*by_value[value][name]) for name in names))
        for value in sweep.values
        for policy, by_value in scores.items()
    ]
    Console().table((sweep.name, "", *names), rows)


def with_error(mean: float, error: float) -> str:
    if math.isnan(mean):
        return "none"
    return f"{amount(mean)} ± {error:.2g}" if error < 10 else f"{amount(mean)} ± {error:,.0f}"


def default_plot(saved: Any) -> Path:
    """Returns a new file's path: in the policy's run folder, or else in the working directory."""
    folder = saved.path.absolute().parent.parent
    folder = folder.parent if folder.name == CHECKPOINTS else Path()
    return folder / f"sweep-{time.strftime('%Y%m%d-%H%M%S')}.png"


def plot(sweep: Sweep, scores: Scores, path: Path) -> None:
    import pandas as pd

    from ppo_freeze.report.plots import draw_sweep

    names = [x for x in next(iter(scores.values()))[sweep.values[0]] if x != "length"]
    tables = {
        name: {
            policy: pd.DataFrame([each[name] for each in by_value.values()], index=list(by_value))
            for policy, by_value in scores.items()
        }
        for name in names
    }
    image = io.BytesIO()
    draw_sweep(sweep.name, tables).savefig(image, format=path.suffix[1:].lower(), dpi=130)
    write_whole(path, image.getvalue())
