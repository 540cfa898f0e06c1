"""Scoring a policy and its base at several values of one shift, with one compiled program."""

import dataclasses
import io
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ppo_freeze.cli.playback import Playback, playback_of
from ppo_freeze.config import kinds
from ppo_freeze.config.options import checked
from ppo_freeze.console import Console, amount
from ppo_freeze.errors import UsageError, warn
from ppo_freeze.imports import quietly
from ppo_freeze.sim.shifts.value import Amount, doubt, read_amount
from ppo_freeze.store.config_file import CHECKPOINTS
from ppo_freeze.store.files import write_whole

MAX_VALUES, _AT_ONCE = 100, 4
Scores = dict[str, dict[float, dict[str, Any]]]  # by policy and value, each measure


@dataclasses.dataclass(frozen=True)
class Sweep:
    name: str  # KIND:TARGETS
    values: tuple[float, ...]

    @classmethod
    def read(cls, text: str) -> "Sweep":
        """Returns what `KIND:TARGETS=A/B/C` says."""
        head, equals, values = text.rpartition("=")
        if not equals or "," in text or values.count("/") >= MAX_VALUES:
            raise UsageError(
                f"`sweep`: expected one shift with up to {MAX_VALUES} values, as in "
                f"strength:FR_calf=1/0.5/0.2, got {kinds.shown(text)}"
            )
        amounts = [checked("sweep", _number, f"{head}={x}") for x in values.split("/")]
        return cls(amounts[0].name, tuple(dict.fromkeys(x.values[0] for x in amounts)))

    def playback(self, saved: Any, flags: dict[str, Any]) -> Playback:
        """Returns the policy in its env, with this shift last, in place of any namesake."""
        own = flags.get("env", saved.task.get("env")) == saved.task.get("env")
        shift = flags.get("env_shift", saved.task.get("env_shift") if own else None)
        others = [
            x for x in kinds.listed(kinds.text)(shift or ()) if read_amount(x).name != self.name
        ]
        # A delay's queue is as long as its first amount. Any other's changes no compiled program.
        largest = max(*self.values, 1)
        return playback_of(
            saved, flags | {"env_shift": ",".join([*others, f"{self.name}={largest}"])}
        )


def _number(entry: str) -> Amount:
    read = read_amount(entry)
    if len(read.values) > 1 or read.steps or doubt(entry):
        raise UsageError(doubt(entry) or f"expected plain numbers, got {entry!r}")
    return read


def scores_of(sweep: Sweep, playback: Playback, stochastic: bool, metrics: Sequence[str]) -> Scores:
    with quietly():
        from ppo_freeze.report.base import NoBaseError, base_of
        from ppo_freeze.rollout.evaluate import Evaluator
        from ppo_freeze.rollout.measures import measures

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

    def score(policy: Any, value: float) -> dict[str, Any]:
        bounds = evaluator.shift.bounds()
        bounds[-1] = value
        totals, _ = evaluator.episodes(policy[0], policy[1], not stochastic, bounds=bounds)
        return measures(totals, metrics)

    # One batch leaves cores idle. C MuJoCo and Warp have buffers that only one call may use.
    cores = min(os.cpu_count() or 1, _AT_ONCE) if evaluator.engine in ("fused", "xla") else 1
    evaluator.lower(playback.normalizer, playback.policy).compile()  # once, for all threads
    with ThreadPoolExecutor(cores) as pool:
        jobs = {
            k: {x: pool.submit(score, each, x) for x in sweep.values} for k, each in weights.items()
        }
    return {name: {x: job.result() for x, job in each.items()} for name, each in jobs.items()}


def show(sweep: Sweep, scores: Scores) -> None:
    names = list(next(iter(scores.values()))[sweep.values[0]])
    rows = [
        (f"{value:g}", policy, *(with_error(*by_value[value][name]) for name in names))
        for value in sweep.values
        for policy, by_value in scores.items()
    ]
    Console().table((sweep.name, "", *names), rows)


def with_error(mean: float, error: float) -> str:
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
