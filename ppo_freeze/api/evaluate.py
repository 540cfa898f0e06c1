"""`evaluate_policy`: the command `eval`."""

import dataclasses
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ppo_freeze.api.command import Result, command
from ppo_freeze.config.commands import Filming, Scoring
from ppo_freeze.console import Console, amount, interval_of, with_error, with_interval
from ppo_freeze.errors import UsageError
from ppo_freeze.evaluation.film import Film
from ppo_freeze.evaluation.playback import Playback, score
from ppo_freeze.evaluation.sweep import Scores, Sweep
from ppo_freeze.resolve.playback import Opened, resolve_playback
from ppo_freeze.rollout.measures import SUCCESS, Measure
from ppo_freeze.sim.source import facts_of
from ppo_freeze.store.files import check_destination

_BROKE = (
    "ended in a NaN or an infinity, from the physics or from the policy. Each counts as no better "
    "than the worst that didn't"
)


@command
def evaluate_policy(run: Any, **options: Any) -> "Evaluation | SweepEvaluation":
    """Scores a policy as `ppo-freeze eval` does: a run, a path, or what `load_policy` returns.

    It also takes a JAX function from one observation to an action. What you leave out is as it was
    in the policy's run. An `env` that is an object is used as it is, without the run's shift. With
    `sweep` it returns a `SweepEvaluation`, else an `Evaluation`.

    An `Evaluation` has `measures[name].mean` and `.error`, `returns`, `broken` and `video`. A
    `SweepEvaluation` has `plot`, and such a score in `scores["base"][value]` and in
    `scores["fine-tuned"][value]`. The swept value replaces what the run's shifts of that kind do to
    the same targets, and the other shifts stay.

    The base, in a sweep or a video, is the policy without its residual if the run added one to a
    frozen base, and otherwise the run's checkpoint at step 0. A run from scratch has none.

    To be filmed, an env needs a `mujoco.MjModel` as `mj_model` or `sys.mj_model`, and `q` or `qpos`
    in its state's `pipeline_state` or `data`. Only what is in the model is drawn, so make a target
    a mocap body. `MUJOCO_GL` chooses the OpenGL, or else the first that works is used. Brax's
    viewer draws no ellipsoids or height fields.
    """
    scoring, filming = Scoring.pick(options), Filming.pick(options)
    _check_filming(filming, scoring, options)
    if scoring.sweep:
        sweep = Sweep.read(scoring.sweep)
        return _sweep(sweep, Opened.read_or_wrap({"run": run, **options}), scoring)
    film = Film(filming) if filming.video else None
    playback = resolve_playback(Opened.read_or_wrap({"run": run, **options}))
    if not film:
        return evaluation_of(playback, scoring)
    shows = film.shoot(playback, scoring.stochastic)
    return dataclasses.replace(evaluation_of(playback, scoring), video=film.path, video_shows=shows)


def _check_filming(filming: Filming, scoring: Scoring, given: Mapping[str, Any]) -> None:
    for name in ("video_seconds", "video_size"):
        if name in given and not filming.video:
            raise UsageError(f"`{name}` needs `video`")
    if filming.video and scoring.sweep:
        raise UsageError("`video` films one value: give it by `env_shift`, without `sweep`")
    if "video_size" in given and str(filming.video).lower().endswith(".html"):
        raise UsageError("`video_size` is for .mp4 and .gif; the viewer fills the browser's window")


@dataclasses.dataclass(frozen=True, repr=False)
class Evaluation(Result):
    """A policy's score.

    Attributes:
        measures: the `mean` and its standard `error`, of the "return", of the "length", and of the
            env's own metrics. That of "success" is the share of the episodes that succeed.
        returns: of each episode.
        broken: how many episodes ended in a NaN or an infinity.
        video: the file, if one was asked for.
    """

    measures: dict[str, Measure]
    returns: np.ndarray
    broken: int
    setting: dict[str, str]  # the env and its physics, in words
    stochastic: bool
    video: Path | None = None
    video_shows: str = ""

    def facts(self) -> dict[str, str]:
        own, episodes = dict(self.measures), len(self.returns)
        mean, length = own.pop("return").mean, own.pop("length").mean
        spread = f"standard deviation {amount(self.returns.std())}, {episodes} episodes"
        facts = dict(self.setting)
        if success := own.pop(SUCCESS, None):
            share = with_interval(success.mean, interval_of(success.mean, episodes))
            facts[SUCCESS] = f"{share} of {episodes} episodes, with its 95% interval"
        facts["return"] = f"{amount(mean)} ({spread}), {_actions(self.stochastic)}"
        if math.isnan(mean):
            facts["return"] = "none"
        facts["length"] = f"{length:,.0f} steps on average"
        for name, measure in own.items():
            facts[name] = with_error(*measure)
        if self.broken:
            facts["not finite"] = f"{self.broken} of {episodes} episodes"
        return facts

    def show(self, console: Console) -> None:
        console.facts(self.facts())
        if self.video:
            console.say(f"{self.video}: {self.video_shows}")

    @property
    def pictures(self) -> list[Path]:
        return [self.video] if self.video else []

    @property
    def failure(self) -> str | None:
        return f"{self.broken} of {len(self.returns)} episodes {_BROKE}" if self.broken else None


def evaluation_of(playback: Playback, scoring: Scoring) -> Evaluation:
    evaluator = playback.evaluator()
    result = score(evaluator, playback.weights, scoring.stochastic, scoring.metrics)
    setting = {"env": playback.label, **facts_of(playback.env), "physics": evaluator.physics}
    return Evaluation(result.measures, result.returns, result.broken, setting, scoring.stochastic)


@dataclasses.dataclass(frozen=True, repr=False)
class SweepEvaluation(Result):
    """The scores of a policy and of its base, at each value of a shift.

    Attributes:
        scores: by "base" and "fine-tuned", or by "policy" where there is no base, and then by the
            shift's value. Each has `measures`, `returns` and `broken`, as an `Evaluation` does.
        plot: the file.
    """

    sweep: Sweep
    scores: Scores
    plot: Path
    setting: dict[str, str]

    def show(self, console: Console) -> None:
        rows = []
        for value in self.sweep.values:
            for policy, by_value in self.scores.items():
                measures = by_value[value].measures
                rows.append((f"{value:g}", policy, *(with_error(*x) for x in measures.values())))
        console.table((self.sweep.shift.name, "", *measures), rows)
        console.facts(self.setting | {"plot": str(self.plot)})

    @property
    def pictures(self) -> list[Path]:
        return [self.plot]

    @property
    def failure(self) -> str | None:
        breaks = []
        for policy, by_value in self.scores.items():
            for value, result in by_value.items():
                if result.broken:
                    breaks.append(f"{result.broken} episodes at {value:g} ({policy})")
        return f"{', '.join(breaks)} {_BROKE}" if breaks else None


def _sweep(sweep: Sweep, opened: Opened, scoring: Scoring) -> SweepEvaluation:
    path = (opened.saved.run or Path()) / f"sweep-{time.strftime('%Y%m%d-%H%M%S')}.png"
    if scoring.plot:
        path = Path(scoring.plot).expanduser()
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError(f"`plot`: expected a name that ends in .png, .svg or .pdf, got {path}")
    check_destination(path, "plot")
    playback = resolve_playback(opened, sweep.shift)
    scores = sweep.scores(playback, scoring.stochastic, scoring.metrics)
    sweep.plot(scores, path)
    episodes = f"{playback.options.episodes} from the same starts, {_actions(scoring.stochastic)}"
    setting = {"env": playback.label, "episodes": f"{episodes}; mean ± standard error"}
    return SweepEvaluation(sweep, scores, path, setting)


def _actions(stochastic: bool) -> str:
    return "stochastic" if stochastic else "deterministic"
