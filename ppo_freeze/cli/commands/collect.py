"""Records a saved policy's episodes as demonstrations, for `bc`."""

import dataclasses
from pathlib import Path
from typing import Any

from ppo_freeze.cli.playback import PlaybackOptions, set_up
from ppo_freeze.cli.task import Saved, Task
from ppo_freeze.config import kinds
from ppo_freeze.config.options import Options, option
from ppo_freeze.console import Console, amount
from ppo_freeze.errors import UsageError
from ppo_freeze.store.files import arriving, check_destination, writing

MAX_ROWS = 50_000_000


@dataclasses.dataclass(frozen=True)
class Recording(Options):
    """The demonstrations"""

    out: str = option("demos.npz", kinds.text, "a new npz file")
    noise: float = option(
        0.1,
        kinds.real(),
        "added to the actions taken but not to those recorded, to show recoveries",
    )


GROUPS = [Saved, Task, PlaybackOptions, Recording]


def run(flags: dict[str, Any]) -> None:
    options = Recording.pick(flags)
    out = Path(options.out).expanduser()
    if out.suffix != ".npz":
        raise UsageError(f"`out`: {out} must end in .npz")
    check_destination(out, "out")
    playback = set_up({name: x for name, x in flags.items() if name != "out"})
    episodes = playback.options.episodes
    if episodes * playback.options.episode_length > MAX_ROWS:
        raise UsageError(f"that is past the limit of {MAX_ROWS:,} steps: lower `episodes`")
    import jax
    import numpy as np

    from ppo_freeze.rollout.record import record

    models_key, key = jax.random.split(jax.random.PRNGKey(playback.options.seed))
    running = playback.simulation.run(playback.env, episodes, models_key)
    columns = record(
        running.episodes,
        playback.networks,
        playback.normalizer,
        playback.policy,
        key,
        options.noise,
    )
    with writing(out), arriving(out) as partial:
        out.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            np.savez(file, allow_pickle=False, **columns)
    kept = len(np.unique(columns["episode"]))
    mean = amount(columns["rewards"].sum() / kept)
    broken = (
        f"; {episodes - kept} more were not finite, and are left out" if kept < episodes else ""
    )
    kind = f"stochastic, with action noise {options.noise:g}" if options.noise else "deterministic"
    Console().say(
        f"{out}: {len(columns['actions']):,} steps of {kept} episodes, "
        f"mean return {mean} ({kind}){broken}"
    )
