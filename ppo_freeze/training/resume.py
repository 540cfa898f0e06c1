"""What a checkpoint keeps so that a run can go on exactly, and putting it back."""

import dataclasses
import inspect
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import jax

from ppo_freeze.config.inputs import Inputs
from ppo_freeze.config.train import Config
from ppo_freeze.errors import UsageError, warn
from ppo_freeze.networks.description import Description
from ppo_freeze.networks.function import compare_functions
from ppo_freeze.networks.normalizer import counts_of
from ppo_freeze.optim.stages import Stage
from ppo_freeze.params.tree import leaves_of, path_name
from ppo_freeze.ppo.state import Plan, TrainState
from ppo_freeze.sim.load import made_from, settings_of
from ppo_freeze.sim.packing import ADDED, STATES
from ppo_freeze.sim.shifts.episode import ShiftedEnv
from ppo_freeze.store.config_file import CHECKPOINTS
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

_KL = "terms/pretrained_kl"
_PARTS = {"env_state": "envs", _KL: "policy that `pretrained_kl_cost` stays near"}
_FORMAT_1_PARTS = {"fleets": "env_state", "anchor": _KL}


@dataclasses.dataclass
class History:
    """What the host knows of the run so far."""

    env_steps: int = 0
    priming_steps: int = 0
    seconds: float = 0.0  # in collection and learning
    broken_episodes: int = 0
    initial_return: float | None = None
    initial_unshifted_return: float | None = None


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
    try:
        return first_readable(steps, _read)
    except UsageError as error:
        raise UsageError(f"`resume`: {error}") from None


def _read(folder: Path) -> Checkpoint:
    policy, state = read_one(folder / "policy"), read_resume(folder / "resume")
    parts = {_FORMAT_1_PARTS.get(name, name): x for name, x in state.parts.items()}
    setting = state.record["setting"]
    if "physics" not in setting:  # there were only these two
        setting["physics"] = "fused" if setting["fused physics"] else "xla"
    return Checkpoint(policy, state._replace(parts=parts))


def _parts_of(state: TrainState) -> dict[str, Any]:
    """Returns the state's parts by name. Each loss term is one, so that it can be dropped."""
    parts = state._asdict()
    return {f"terms/{name}": x for name, x in parts.pop("terms").items()} | parts


def resume_state(
    state: TrainState,
    first_params: Any,
    history: History,
    plan: Plan,
    num_envs: int,
    setting: dict[str, Any],
) -> ResumeState:
    """Returns what is saved. An exact resume depends on `setting`: the devices and the physics."""
    record = {
        "history": dataclasses.asdict(history),
        "reference_rate": plan.update.reference_rate,
        "held": sorted(plan.normalizer.held, key=str),
        "frozen": plan.gradient_step.frozen,
        "num_envs": num_envs,
        "setting": setting,
    }
    parts = _parts_of(state) | {"first_params": first_params}
    return ResumeState({part: flatten(x) for part, x in parts.items()}, record)


def first_params(checkpoint: Checkpoint, params: Any) -> Any:
    """Returns the weights at step 0, or `params` if the checkpoint doesn't hold them."""
    state = checkpoint.state
    return state.restore("first_params", params) if "first_params" in state.parts else params


def traits_of(env: Any, config: Config, inputs: Inputs) -> dict[str, Any]:
    """Returns what tells this run's envs from others, beyond the `task` that it trains on.

    Of an env that `load_env` didn't make, that is its class and the arguments that it has kept.
    """
    other = config.evaluation.eval_env
    traits = {"randomization_fn": getattr(config.envs.randomization_fn, "__name__", None)}
    traits |= settings_of(env)
    # A robot's TOML file is told by its settings, which name the key that has changed.
    for option in ("model" if "model" in inputs else "env", "randomization_fn", "wrap_env_fn"):
        if option in inputs:
            traits[f"the digest of {option}"] = joint_digest(inputs[option])
    traits |= {f"eval_env.{name}": x for name, x in made_from(other).items() if name != "env"}
    for option, each in {"environment": env, "eval_env": other}.items():
        core = getattr(each, "unwrapped", each)
        while isinstance(core, ShiftedEnv):
            core = getattr(core.env, "unwrapped", core.env)
        traits[option] = None if each is None else type(core).__name__
        if not made_from(each):
            traits |= {f"{option}.{name}": x for name, x in _arguments(core).items()}
    return traits


def _arguments(env: Any) -> dict[str, Any]:
    """Returns the numbers and words, but no paths, that it holds under its constructor's names."""
    names = inspect.signature(type(env).__init__).parameters
    held = {name.lstrip("_"): x for name, x in getattr(env, "__dict__", {}).items()}
    plain = {name: x for name, x in held.items() if isinstance(x, int | float | str)}
    return {name: x for name, x in plain.items() if name in names and "/" not in str(x)}


def task_changed(checkpoint: Checkpoint, task: dict[str, Any], done: bool) -> bool:
    """Returns whether the env is not the checkpoint's. It warns, or refuses if all is `done`."""
    changes = ", ".join(task_changes(checkpoint.policy.task | checkpoint.policy.traits, task))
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
    for name in (name for name in then if name != "options"):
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

    `dropped` names the fields of the envs that this run doesn't keep, which format 1 held. The
    envs' models are made again from the seed, since earlier formats saved them in other forms.
    """
    then = checkpoint.state.record["setting"]
    changes = {k: f"{k} was {then[k]} and is {x}" for k, x in setting.items() if x != then[k]}
    engines = {then["physics"], setting["physics"]}
    if engines == {"xla", "warp"}:  # the env chooses Warp, and older runs recorded it as XLA
        del changes["physics"]
    envs = {k: x for k, x in checkpoint.state.parts["env_state"].items() if k not in dropped}
    missing = {k: x for k, x in flatten(fresh.env_state).items() if k not in envs}
    unsaved = {k: x for k, x in missing.items() if k.startswith(STATES)}
    added = {k: x for k, x in missing.items() if k.startswith(ADDED)}
    # XLA keeps some fields that a kernel knows to have no effect, so there zeros will do.
    if unsaved and "physics" not in changes:
        changes["env"] = f"the env now reads {min(unsaved).partition('/')[2]}"
    stale = {k for k in envs if k.startswith(STATES)} - flatten(fresh.env_state).keys()
    if stale or any("/info/shift_" in k for k in unsaved):
        changes["env"] = "the env's state has other fields"
    drawn = [k for k in envs if k.startswith("models/")]
    if other_task and drawn:  # from the old env
        changes["env"] = "the env has changed"
    models = {k: x for k, x in flatten(fresh.env_state).items() if k.startswith("models/")}
    envs = {k: x for k, x in envs.items() if not k.startswith("models/")} | models
    learner = _without_moments_of_state(checkpoint.state.parts["learner"], fresh.learner)
    kept = {"env_state": added | unsaved | envs, "learner": learner}
    saved = checkpoint.state._replace(parts=checkpoint.state.parts | kept)
    parts = jax.tree.map(jax.numpy.asarray, _parts_of(fresh))  # with the types of a device
    other_engine = "physics" in changes and "mujoco" in engines  # more than the rounding differs
    new_episodes = other_engine or bool(changes.keys() & {"device count", "env"})
    left_fresh = dict.fromkeys(("env_state", "memory"), new_episodes)
    left_fresh["observation_counts"] = "observation_counts" not in saved.parts
    parts["observation_counts"] = jax.tree.map_with_path(  # a widened array's are by entry
        lambda path, x: saved.parts.get("observation_counts", {}).get(path_name(path), x),
        parts["observation_counts"],
    )
    for part in (part for part in parts if not left_fresh.get(part)):
        try:
            parts[part] = saved.restore(part, parts[part])
        except UsageError as error:
            raise _misfit(f"in the {_PARTS.get(part, part)}, {error}") from None
    if left_fresh["observation_counts"]:  # format 1 has only the normalizer's own
        parts["observation_counts"] = counts_of(parts["normalizer"])
    note = f"from step {checkpoint.history.env_steps:,}"
    if changes:
        how = "with fresh episodes" if new_episodes else "with other rounding"
        note += f", {how}, since {', '.join(changes.values())}"
    terms = {name: parts.pop(f"terms/{name}") for name in fresh.terms}
    return TrainState(**parts, terms=terms), note


def _without_moments_of_state(saved: dict[str, Any], learner: Any) -> dict[str, Any]:
    """Drops what an optimizer kept for nnx statistics, which earlier versions trained."""
    ends = tuple("/".join(x.path[1:]) for x in leaves_of(learner.params) if x.is_state)
    stale = {name for name in saved if name.endswith(ends)} - flatten(learner).keys()
    if stale:
        warn("`resume`: this run trained its nnx statistics as weights. From now on they stay put")
    return {name: x for name, x in saved.items() if name not in stale}


def _misfit(cause: str) -> UsageError:
    return UsageError(
        f"`resume`: this is not the run that was saved: {cause}.\n"
        "To take only the weights into a new run, use `init_from`."
    )
