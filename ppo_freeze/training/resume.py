"""What a checkpoint keeps so that a run can go on exactly, and putting it back."""

import dataclasses
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import jax
from brax.envs.base import Env

from ppo_freeze.config.run import Config
from ppo_freeze.errors import UsageError, warn
from ppo_freeze.networks.base import compare_functions
from ppo_freeze.networks.description import Description
from ppo_freeze.networks.normalizer import Normalizer
from ppo_freeze.optim.stages import Stage
from ppo_freeze.params.tree import PPONetworkParams, Tree, leaves_of, path_name
from ppo_freeze.ppo.state import Learner, Plan, TrainState
from ppo_freeze.sim.episodes import STATES
from ppo_freeze.sim.shifts.episode import ShiftedEnv
from ppo_freeze.sim.source import settings_of, source_of
from ppo_freeze.sim.wrappers import kept_arguments
from ppo_freeze.store import migrations
from ppo_freeze.store.config_file import CHECKPOINTS, CONFIG, read_config
from ppo_freeze.store.inputs import joint_digest
from ppo_freeze.store.policy import (
    SavedPolicy,
    first_readable,
    read_one,
    step_folders,
    task_changes,
)
from ppo_freeze.store.resume import ResumeState, flatten, read_resume
from ppo_freeze.store.run_folder import check_unstarted
from ppo_freeze.training.schedule import Unshifted

_KL = "terms/pretrained_kl"
_PARTS = {"env_state": "envs", _KL: "policy that `pretrained_kl_cost` stays near"}
_MODELS = "models/"  # the leaves of the envs' state that a `randomization_fn` drew


@dataclasses.dataclass
class History:
    """What the host knows of the run so far."""

    env_steps: int = 0
    priming_steps: int = 0
    seconds: float = 0.0  # in collection and learning
    broken_episodes: int = 0
    initial_return: float | None = None
    initial_unshifted_return: float | None = None
    initial_success: float | None = None


class Checkpoint(NamedTuple):
    policy: SavedPolicy
    state: ResumeState

    @property
    def history(self) -> History:
        return History(**self.state.record["history"])


def latest_checkpoint(run: Path) -> Checkpoint | None:
    """Returns the newest that isn't damaged, or None if the run was stopped before its first."""
    steps = step_folders(run / CHECKPOINTS)
    if not steps:
        check_unstarted(run)
        return None
    options = read_config(run / CONFIG, "resume")

    def read(folder: Path) -> Checkpoint:
        return Checkpoint(read_one(folder / "policy"), read_resume(folder / "resume", options))

    try:
        return first_readable(steps, read)
    except UsageError as error:
        raise UsageError(f"`resume`: {error}") from None


def _parts_of(state: TrainState) -> dict[str, Any]:
    """Returns the state's parts by name. Each loss term is one, so that it can be dropped."""
    parts = {f"terms/{name}": term_state for name, term_state in state.terms.items()}
    return parts | {
        "learner": state.learner,
        "normalizer": state.normalizer.statistics,
        "observation_counts": state.normalizer.counts,
        "key": state.key,
        "env_state": state.env_state,
        "memory": state.memory,
    }


def _state_of(parts: dict[str, Tree], terms: Collection[str]) -> TrainState:
    """Undoes `_parts_of`, for a run that has these loss terms."""
    return TrainState(
        learner=parts["learner"],
        normalizer=Normalizer(parts["normalizer"], parts["observation_counts"]),
        key=parts["key"],
        env_state=parts["env_state"],
        memory=parts["memory"],
        terms={name: parts[f"terms/{name}"] for name in terms},
    )


def resume_state(
    state: TrainState,
    first_params: PPONetworkParams,
    history: History,
    plan: Plan,
    num_envs: int,
    setting: dict[str, Any],
    unshifted: Unshifted,
) -> ResumeState:
    """Returns what is saved. An exact resume depends on `setting`: the devices and the physics."""
    record = {
        "history": dataclasses.asdict(history),
        "reference_rate": plan.update.reference_rate,
        "held": sorted(plan.normalizer.held, key=str),
        "frozen": plan.gradient_step.frozen,
        "num_envs": num_envs,
        "setting": setting,
        "unshifted": dataclasses.asdict(unshifted),
    }
    parts = _parts_of(state) | {"first_params": first_params}
    return ResumeState({part: flatten(x) for part, x in parts.items()}, record)


def unshifted_count(checkpoint: Checkpoint, share: float, size: int) -> int | None:
    """Returns how many of a device's `size` envs the run has kept unshifted, at this same share."""
    kept = checkpoint.state.record["unshifted"]
    if kept and (kept["share"], kept["size"]) == (share, size):
        return kept["count"]
    return None


def env_details(env: Env, config: Config) -> dict[str, Any]:
    """Returns what tells this run's envs from others, beyond the `task` that it trains on.

    Of an env that `load_env` didn't make, that is its class and the arguments that it has kept.
    """
    other = config.evaluation.eval_env
    inputs = config.inputs
    details = {"randomization_fn": getattr(config.envs.randomization_fn, "__name__", None)}
    details |= settings_of(env)
    # A robot's TOML file is told by its settings, which name the key that has changed.
    for option in ("model" if "model" in inputs else "env", "randomization_fn", "wrap_env_fn"):
        if option in inputs:
            details[f"the digest of {option}"] = joint_digest(inputs[option])
    if source := source_of(other):
        details |= {f"eval_env.{name}": x for name, x in source.options().items() if name != "env"}
    for option, each in {"environment": env, "eval_env": other}.items():
        core = getattr(each, "unwrapped", each)
        while isinstance(core, ShiftedEnv):
            core = getattr(core.env, "unwrapped", core.env)
        details[option] = None if each is None else type(core).__name__
        if not source_of(each):
            details |= {f"{option}.{name}": x for name, x in _plain_arguments(core).items()}
    return details


def _plain_arguments(env: Env) -> dict[str, Any]:
    """Returns the numbers and words, but no paths, that it holds under its constructor's names."""
    plain = {}
    for name, value in kept_arguments(env).items():
        if isinstance(value, int | float | str) and "/" not in str(value):
            plain[name] = value
    return plain


def task_changed(checkpoint: Checkpoint, task: dict[str, Any], done: bool) -> bool:
    """Returns whether the env is not the checkpoint's. It warns, or refuses if all is `done`."""
    changes = ", ".join(task_changes(checkpoint.policy.task | checkpoint.policy.env_details, task))
    if changes and done:
        raise _misfit(f"{changes}, and no steps are left to train")
    if changes:
        warn(
            f"`resume`: the env has changed: {changes}. Returns after step "
            f"{checkpoint.history.env_steps:,} are not compared with those before"
        )
    return bool(changes)


def stage_of(checkpoint: Checkpoint, stages: list[Stage]) -> int:
    """Returns the index of the stage that was in force. One that is due may not have begun."""
    due = [i for i, each in enumerate(stages) if each.first_step <= checkpoint.history.env_steps]
    frozen = checkpoint.state.record["frozen"]
    return max((i for i in due if stages[i].step.frozen == frozen), default=due[-1])


def check_fit(
    checkpoint: Checkpoint, description: Description, frozen: list[str], num_envs: int
) -> None:
    """Refuses a run of another shape, before anything is built for it."""
    saved, record = checkpoint.policy.description, checkpoint.state.record
    then = {
        **vars(saved),
        **saved.options,
        "frozen": record["frozen"],
        "num_envs": record["num_envs"],
    }
    now = {**vars(description), **description.options, "frozen": frozen, "num_envs": num_envs}
    del then["options"]
    for side in (then, now):
        if "spec" in side:  # how a script calls the base's file matters only to an export
            side["spec"] = side["spec"] | {"script": None}
    for name in then:
        if name == "spec" and "function" in then[name].keys() & description.base_spec.keys():
            compare_functions(then[name], description.base_spec)
        elif then[name] != now.get(name):
            change = f"{name} was {then[name]}, and is now {now.get(name)}"
            raise _misfit("the base is another" if name == "spec" else change)


def restored(
    checkpoint: Checkpoint,
    fresh: TrainState,
    setting: dict[str, Any],
    dropped: Collection[str],
    other_task: bool,
) -> tuple[TrainState, str]:
    """Returns the saved state, and a note on how exact it is.

    `dropped` names the fields of the envs that this run doesn't keep.
    """
    then = checkpoint.state.record["setting"]
    changes = {}
    for name, now in setting.items():
        if now != then[name]:
            changes[name] = f"{name} was {then[name]} and is {now}"
    envs = {k: x for k, x in checkpoint.state.parts["env_state"].items() if k not in dropped}
    fresh_envs = flatten(fresh.env_state)
    if change := _env_change(envs, fresh_envs, "physics" in changes, other_task):
        changes["env"] = change
    # Between the kernels and XLA, only the rounding differs.
    other_engine = "physics" in changes and "mujoco" in (then["physics"], setting["physics"])
    new_episodes = other_engine or "device count" in changes or "env" in changes

    saved_parts = dict(checkpoint.state.parts)
    saved_parts["env_state"] = _env_state(envs, fresh_envs)
    saved_parts["learner"] = _learner(saved_parts["learner"], fresh.learner)
    saved = checkpoint.state._replace(parts=saved_parts)
    parts = jax.tree.map(jax.numpy.asarray, _parts_of(fresh))  # with the types of a device
    parts["observation_counts"] = jax.tree.map_with_path(  # a widened array's are by entry
        lambda path, x: saved_parts["observation_counts"].get(path_name(path), x),
        parts["observation_counts"],
    )
    for part, like in parts.items():
        if new_episodes and part in ("env_state", "memory"):
            continue
        try:
            parts[part] = saved.restore(part, like)
        except UsageError as error:
            raise _misfit(f"in the {_PARTS.get(part, part)}, {error}") from None
    note = f"from step {checkpoint.history.env_steps:,}"
    if changes:
        how = "with fresh episodes" if new_episodes else "with other rounding"
        note += f", {how}, since {', '.join(changes.values())}"
    return _state_of(parts, fresh.terms), note


def _env_change(
    saved: Collection[str], fresh: Collection[str], other_physics: bool, other_task: bool
) -> str | None:
    """Returns why envs with the `saved` leaves can't go on as envs with the `fresh` ones."""
    unsaved = [name for name in fresh if name.startswith(STATES) and name not in saved]
    stale = [name for name in saved if name.startswith(STATES) and name not in fresh]
    if other_task and any(name.startswith(_MODELS) for name in saved):
        return "the env has changed"
    if stale or any("/info/shift_" in name for name in unsaved):
        return "the env's state has other fields"
    # XLA keeps some fields that a kernel knows to have no effect, so there zeros will do.
    if unsaved and not other_physics:
        return f"the env now reads {min(unsaved).partition('/')[2]}"
    return None


def _env_state(saved: dict[str, Any], fresh: dict[str, Any]) -> dict[str, Any]:
    """Returns the saved leaves, filled up with fresh ones. Models are drawn again from the seed."""
    may_lack = (*STATES, *migrations.LATER_LEAVES_OF_ENVS, _MODELS)
    leaves = {name: x for name, x in fresh.items() if name.startswith(may_lack)}
    for name, leaf in saved.items():
        if not name.startswith(_MODELS):
            leaves[name] = leaf
    return leaves


def _learner(saved: dict[str, Any], fresh: Learner) -> dict[str, Any]:
    statistics = ["/".join(leaf.path[1:]) for leaf in leaves_of(fresh.params) if leaf.is_state]
    return migrations.without_moments_of_statistics(saved, statistics, flatten(fresh))


def _misfit(cause: str) -> UsageError:
    return UsageError(
        f"`resume`: this is not the run that was saved: {cause}.\n"
        "To take only the weights into a new run, use `init_from`."
    )
