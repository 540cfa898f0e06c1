"""`collect_demos` and `clone_policy`: the commands `collect` and `bc`."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ppo_freeze.api.command import FileResult, command
from ppo_freeze.api.evaluate import evaluation_of
from ppo_freeze.api.run import Run
from ppo_freeze.bc.clone import Cloner
from ppo_freeze.bc.run import fit_and_save
from ppo_freeze.config.commands import Cloning, Recording, Scoring
from ppo_freeze.config.inputs import Inputs
from ppo_freeze.config.optimizers import AtLearningRate
from ppo_freeze.config.options import options_of
from ppo_freeze.config.policy_source import PolicySource
from ppo_freeze.config.references import anchored_arguments
from ppo_freeze.config.settings import Origin, Settings, checked_values, overlay
from ppo_freeze.config.train import TASK, Task
from ppo_freeze.console import Console, amount
from ppo_freeze.errors import UsageError
from ppo_freeze.networks.units import Units
from ppo_freeze.resolve.envs import EnvObject
from ppo_freeze.resolve.playback import Opened, callers, resolve_playback
from ppo_freeze.rollout.record import record
from ppo_freeze.sim.source import env_inputs
from ppo_freeze.store.files import arriving, check_destination, writing
from ppo_freeze.store.run_folder import RunFolder, check_unused, summary_record

MAX_ROWS = 50_000_000


@dataclasses.dataclass(frozen=True, repr=False)
class Demonstrations(FileResult):
    """A file of recorded episodes, which `clone_policy` takes."""

    path: Path
    steps: int
    episodes: int
    left_out: int  # episodes that ended in a NaN or an infinity
    mean_return: float
    noise: float
    successes: int | None = None  # episodes, if the env has a metric of success

    def show(self, console: Console) -> None:
        kind = f"stochastic, with action noise {self.noise:g}" if self.noise else "deterministic"
        line = f"{self.path}: {self.steps:,} steps of {self.episodes} episodes, "
        line += f"mean return {amount(self.mean_return)} ({kind})"
        if self.successes is not None:
            line += f"; {self.successes} succeed"
        if self.left_out:
            line += f"; {self.left_out} more were not finite, and are left out"
        console.say(line)


@command
def collect_demos(run: Any, out: Any = "demos.npz", **options: Any) -> Demonstrations:
    """Records a policy's episodes as `ppo-freeze collect` does, for `clone_policy`.

    It takes a run, a path, what `load_policy` returns, or a scripted expert: a JAX function from
    one observation to an action. The result has the file's `path`, its `steps` and `episodes`, and
    their `mean_return`, which includes the noise. Episodes that end in a NaN are left out.
    """
    recording = Recording.pick({"out": out, **options})
    path = Path(recording.out).expanduser()
    if path.suffix != ".npz":
        raise UsageError(f"`out`: {path} must end in .npz")
    check_destination(path, "out")
    playback = resolve_playback(Opened.read_or_wrap({"run": run, **options}))
    episodes = playback.options.episodes
    if episodes * playback.options.episode_length > MAX_ROWS:
        raise UsageError(f"that is past the limit of {MAX_ROWS:,} steps: lower `episodes`")
    models_key, key = jax.random.split(jax.random.PRNGKey(playback.options.seed))
    running = playback.simulation.run(playback.env, episodes, models_key)
    noise = recording.noise
    if noise is None:
        noise = 0.1 * Units.of_spec(playback.saved.description.base_spec).widest
    columns = record(running.episodes, playback.networks, *playback.weights, key, noise)
    with writing(path), arriving(path) as partial:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            np.savez(file, allow_pickle=False, **columns)
    steps, kept = len(columns["actions"]), len(np.unique(columns["episode"]))
    mean_return = float(columns["rewards"].sum() / kept)
    successes = None
    if "success" in columns:
        successes = len(np.unique(columns["episode"][columns["success"]]))
    return Demonstrations(path, steps, kept, episodes - kept, mean_return, noise, successes)


@command
def clone_policy(demos: Any = None, out: Any = None, **options: Any) -> Run:
    """Clones demonstrations into a base policy as `ppo-freeze bc` does, and returns the `Run`.

    The base has the modules Encoder_0 and BCModel_0. No env is needed. Given one, it checks the
    sizes and reports the clone's return.

    **Names** may be in any letter case. Observations are `observations`, `observation`, `obs`,
    `states` or `state`. Actions are `actions`, `action`, `acts` or `act`. Weights are `weights`,
    `weight`, `sample_weights` or `sample_weight`: there is one for each step, only their ratios
    matter, and steps of weight 0 are left out. A final observation that has no action is dropped.

    **Dicts.** An entry is `observations/KEY` or `obs/KEY`, in CSV `obs_KEY_0, obs_KEY_1, ...`, and
    in LeRobot `observation.KEY`. `obs_key` takes a nested entry by its path, and also any other
    array, such as `infos/goal`. An entry with several axes is flattened. Actions stored as
    `actions/KEY` are joined in Gymnasium's order, which is printed.

    **Episodes** that lie end to end may be marked in any of these ways. Without marks, the last
    tenth of the steps is held out.

    - An id for each step: `episode`, `episode_id` or `episode_index`.
    - A flag on each last step: `terminals`, `timeouts`, `dones`, `is_last` and the like.
    - A flag on each first step: `episode_starts` or `is_first`.
    - The steps at which to split: `episode_starts`, `episode_ends`, or `indices` with `terminal`.
    - A length for each episode: `episode_lengths` or `traj_lengths`.

    Every flag counts, so in D4RL's AntMaze each step near the goal is an episode, and the
    validation loss is optimistic.

    **Formats.** `mask=NAME` takes robomimic's `NAME_train` and `NAME_valid`, or else only the demos
    of `NAME`. Minari's Arrow storage and LeRobot's Lance storage are not read. A ManiSkill file
    without observations must first go through its `replay_trajectory`. A CSV file is UTF-8, with
    commas, semicolons or tabs, and its header in the first 100 lines. It may have a title, blank
    rows, other columns and decimal commas, but no row of units and no thousands separators. A NaN,
    an infinity or a ragged row is refused with its place, and so is data of over 16 GiB.

    **The fit.** Observations are standardized and clipped at 5 deviations. An action's unit is half
    of its range in the data, or 1 if it lies within ±1 and spans half of that. The clone ends in a
    tanh if all actions lie within ±1, and otherwise has the data's range as its bounds. It keeps
    the last epoch whose validation loss is within a quarter of the lowest, or less where the
    actions are mostly noise. `init_from` keeps that policy's statistics, units and bounds.
    """
    given = {"demos": demos, "out": out, **options}
    cloning, task = Cloning.pick(given), callers(given).only(TASK)
    if task and "env" not in task:
        raise UsageError(f"`{next(iter(task))}` needs `env`")
    for name in ("encoder_sizes", "activation", "chunk"):
        if name in given and cloning.init_from:
            raise UsageError(f"`{name}` can't be chosen with `init_from`, whose network is kept")
    if "learning_rate" in given and not isinstance(cloning.optimizer, AtLearningRate | None):
        raise UsageError("`learning_rate` can't be chosen, since `optimizer` has a rate of its own")
    path, console = Path(cloning.out or "").expanduser(), Console()
    check_unused(path)
    cloner = Cloner(cloning)
    playback = resolve_playback(Opened(cloner.policy(), task)) if task else None
    env_options, inputs = _env_of(playback.task) if playback else ({}, {})
    with RunFolder(path, new=True, keep=1) as folder:
        named = {name: value for name, value in env_options.items() if value}
        folder.write_config(_saved_options(given) | dict(task) | named)
        fit_and_save(cloner, folder, console, env_options, inputs)
    facts = {}
    if playback:
        playback = dataclasses.replace(playback, variables=cloner.policy().weights.policy)
        facts = evaluation_of(playback, Scoring()).facts()
    console.facts(facts | {"saved": f"{path}, for train --base"})
    objects = dict(task) if task and not env_options else {}
    source = PolicySource(str(path.absolute()), objects=objects)
    return Run(path.absolute(), summary_record(cloner.summary()), source, source)


def _env_of(task: Task) -> tuple[dict[str, Any], Inputs]:
    """Returns how to make the clone's env again, if a name can say that, and the env's files."""
    given = Settings.of(vars(task), Origin.CALLER)
    if env_object := EnvObject.of(given):
        given = overlay(given, env_object.settings())
    task = Task.pick(checked_values(given, TASK, Path()))
    args = anchored_arguments(task.env, task.env_args or {})
    record = dataclasses.replace(task, env_args=args).record()
    return (record, env_inputs(task.env, args)) if "env" in record else ({}, {})


def _saved_options(given: dict[str, Any]) -> dict[str, Any]:
    """Returns every option of cloning but `out`, with text where text named an object."""
    options = options_of([Cloning])
    del options["out"]
    return checked_values(
        {name: given.get(name, x.default) for name, x in options.items()}, options
    )
