"""Scores a saved policy, in its own env or another, and can film it beside its base.

With --sweep, it scores the policy and its base at each value of a shift, on the same starts.
"""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ppo_freeze.cli import sweep
from ppo_freeze.cli.playback import Playback, PlaybackOptions, set_up
from ppo_freeze.cli.task import Saved, Task
from ppo_freeze.config import kinds
from ppo_freeze.config.options import Options, option
from ppo_freeze.console import Console, amount
from ppo_freeze.errors import RunError, UsageError, warn
from ppo_freeze.imports import quietly
from ppo_freeze.report.encoder import CODECS, check_encoder
from ppo_freeze.report.gl import working_gl
from ppo_freeze.store.files import check_destination, write_whole


@dataclasses.dataclass(frozen=True)
class Scoring(Options):
    """The score"""

    stochastic: bool = option(False, kinds.switch, "sample actions, as in training")
    metrics: tuple[str, ...] = option(
        (), kinds.listed(kinds.text), "the env's to show; by default of error, tracking or success"
    )
    sweep: str | None = option(None, kinds.text, "a shift's values: strength:FR_calf=1/0.5/0.2")
    plot: str | None = option(
        None, kinds.text, "a new .png, .svg or .pdf for the sweep; by default in the run folder"
    )


def _size(value: Any) -> str:
    sides = kinds.text(value).lower().split("x")
    # H.264, as players take it, has no odd sizes.
    if len(sides) != 2 or not all(x.isdecimal() and int(x) in range(64, 4097, 2) for x in sides):
        raise UsageError(f"expected WIDTHxHEIGHT, each even and from 64 to 4096, got {value!r}")
    return "x".join(sides)


@dataclasses.dataclass(frozen=True)
class Filming(Options):
    """The video: one episode of the policy, beside the one that its run started from"""

    video: str | None = option(None, kinds.text, "a new .mp4 or .gif, or .html for Brax's viewer")
    video_seconds: float = option(5.0, kinds.real(0, 3600, above=True), "its length at most")
    video_size: str = option("400x300", _size, "WIDTHxHEIGHT of each panel, in pixels")

    @property
    def path(self) -> Path:
        return Path(self.video or "").expanduser()


GROUPS = [Saved, Task, PlaybackOptions, Scoring, Filming]
_BROKEN = "not finite"


def run(flags: dict[str, Any]) -> None:
    filming, scoring = Filming.pick(flags), Scoring.pick(flags)
    for name in sorted(flags.keys() & {"video_seconds", "video_size"}) if not filming.video else ():
        raise UsageError(f"`{name}` needs `video`")
    if scoring.sweep and filming.video:
        raise UsageError("`video` films one value: give it by `env_shift`, without `sweep`")
    if scoring.sweep:
        return _sweep(sweep.Sweep.read(scoring.sweep), scoring, flags)
    if scoring.plot:
        raise UsageError("`plot` needs `sweep`")
    gl = _check_video(filming.path, flags) if filming.video else None
    playback = set_up(flags)
    recorder = _recorder(playback, scoring.stochastic) if filming.video else None
    facts = score(playback, scoring.stochastic, scoring.metrics)
    Console().facts(facts)
    if recorder:
        _film(playback, recorder, filming, gl)
    if _BROKEN in facts:
        raise _broke(facts[_BROKEN])


def score(
    playback: Playback, stochastic: bool = False, metrics: Sequence[str] = ()
) -> dict[str, str]:
    from ppo_freeze.rollout.evaluate import Evaluator
    from ppo_freeze.rollout.measures import measures
    from ppo_freeze.sim.load import facts_of

    episodes, seed = playback.options.episodes, playback.options.seed
    evaluator = Evaluator(playback.simulation, playback.env, playback.networks, episodes, seed)
    totals, broken = evaluator.episodes(playback.normalizer, playback.policy, not stochastic)
    returns, own = totals["sum_reward"], list(measures(totals, metrics).items())[2:]
    kind = "stochastic" if stochastic else "deterministic"
    detail = f"standard deviation {amount(returns.std())}, {episodes} episodes"
    facts = {
        "env": playback.label,
        **facts_of(playback.env),
        "physics": evaluator.physics,
        "return": f"{amount(returns.mean())} ({detail}), {kind}",
        "length": f"{totals['length'].mean():,.0f} steps on average",
        **{name: sweep.with_error(*measure) for name, measure in own},
    }
    if broken.any():
        facts[_BROKEN] = f"{broken.sum()} of {episodes} episodes"
    if math.isnan(returns.mean()):
        facts["return"] = "none"
    return facts


def _broke(episodes: str) -> RunError:
    return RunError(
        f"{episodes} ended in a NaN or an infinity, from the physics or from the policy. Each "
        "counts as no better than the worst that didn't"
    )


def _sweep(values: sweep.Sweep, options: Scoring, flags: dict[str, Any]) -> None:
    saved = Saved.pick(flags).read()
    path = Path(options.plot).expanduser() if options.plot else sweep.default_plot(saved)
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError(f"`plot`: expected a name that ends in .png, .svg or .pdf, got {path}")
    check_destination(path, "plot")
    playback = values.playback(saved, flags)
    scores, breaks = sweep.scores_of(values, playback, options.stochastic, options.metrics)
    sweep.show(values, scores)
    sweep.plot(values, scores, path)
    kind = "stochastic" if options.stochastic else "deterministic"
    episodes = f"{playback.options.episodes} from the same starts, {kind}; mean ± standard error"
    Console().facts({"env": playback.label, "episodes": episodes, "plot": str(path)})
    if breaks:
        raise _broke(", ".join(breaks))


def _check_video(path: Path, flags: dict[str, Any]) -> str | None:
    """Checks what a video needs of this computer. Returns the OpenGL to use, if it needs one."""
    suffix = path.suffix.lower()
    if suffix not in (*CODECS, ".html"):
        raise UsageError(f"`video`: expected a name that ends in .mp4, .gif or .html, got {path}")
    check_destination(path, "video")
    if suffix != ".html":
        check_encoder(suffix)
        return working_gl()
    if "video_size" in flags:
        raise UsageError("`video_size` is for .mp4 and .gif; the viewer fills the browser's window")
    return None


def _recorder(playback: Playback, stochastic: bool) -> Any:
    from ppo_freeze.rollout.poses import PoseRecorder

    return PoseRecorder(
        playback.simulation, playback.env, playback.networks, playback.options.seed, stochastic
    )


def _film(playback: Playback, recorder: Any, options: Filming, gl: str | None) -> None:
    with quietly():
        from ppo_freeze.report.base import NoBaseError, base_of
        from ppo_freeze.report.video import video
        from ppo_freeze.report.viewer import viewer

    weights, panels = {"policy": (playback.normalizer, playback.policy)}, "the policy alone"
    try:
        if base := base_of(playback.saved, playback.policy):
            weights = {"base": base[:2], "fine-tuned": weights["policy"]}
            panels = f"the base ({base.origin}) and the fine-tuned policy"
    except NoBaseError as error:
        warn(f"`video` shows no base: {error}")
    clips = {label: recorder(*each, options.video_seconds) for label, each in weights.items()}
    if gl:
        width, height = map(int, options.video_size.split("x"))
        content = video(recorder.model, clips, (width, height), options.path.suffix.lower(), gl)
    else:
        content = viewer(recorder.model, clips)
    write_whole(options.path, content)
    seconds = max((len(clip.poses) - 1) * clip.interval for clip in clips.values())
    Console().say(f"{options.path}: {seconds:.3g} s of {panels}")
