"""A saved policy back in its env, for the commands that only run it."""

import dataclasses
import math
from pathlib import Path
from typing import Any, NamedTuple

from ppo_freeze.cli.architecture import ARCHITECTURE, base_function, network_factory
from ppo_freeze.cli.recipes import BRAX, GENERAL
from ppo_freeze.cli.task import Saved, Task, is_same_env, laid_over
from ppo_freeze.config import kinds
from ppo_freeze.config.options import Options, checked, fields_of, option, same_as
from ppo_freeze.config.references import names_robot
from ppo_freeze.config.toml_file import read_toml
from ppo_freeze.config.train import MAX_ENVS, OPTIONS
from ppo_freeze.console import Console
from ppo_freeze.errors import UsageError, warn
from ppo_freeze.imports import quietly
from ppo_freeze.store.config_file import CONFIG, PYTHON_OBJECTS, read_config
from ppo_freeze.store.inputs import RobotFiles, check_code

_CODE = ("env", "randomization_fn", "wrap_env_fn", "network_factory", "base")  # that playback runs


@dataclasses.dataclass(frozen=True)
class PlaybackOptions(Options):
    """The episodes. What isn't given, here and for the env, is as it was in the run"""

    episodes: int = option(128, kinds.integer(1, MAX_ENVS), "how many, side by side")
    seed: int = same_as(OPTIONS["seed"], help="decides the starts")
    episode_length: int = same_as(OPTIONS["episode_length"], default=GENERAL["episode_length"])
    action_repeat: int = same_as(OPTIONS["action_repeat"])
    physics: str = same_as(OPTIONS["physics"])
    fused_physics: str = same_as(OPTIONS["fused_physics"])
    randomization_fn: Any = same_as(OPTIONS["randomization_fn"])
    wrap_env_fn: Any = same_as(OPTIONS["wrap_env_fn"])
    network_factory: Any = same_as(
        OPTIONS["network_factory"], help="the policy's, if it is your own"
    )
    base: str | None = same_as(ARCHITECTURE["base"], help="the policy's, if it is a function")


class Playback(NamedTuple):
    env: Any
    simulation: Any
    networks: Any
    normalizer: Any
    policy: Any
    options: PlaybackOptions
    label: str
    saved: Any


def set_up(flags: dict[str, Any]) -> Playback:
    return playback_of(Saved.pick(flags).read(), flags)


def playback_of(saved: Any, flags: dict[str, Any]) -> Playback:
    with quietly():
        from ppo_freeze.config.train import python_values
        from ppo_freeze.policies import networks_of
        from ppo_freeze.sim.load import listing_terms, settings_of
        from ppo_freeze.sim.simulation import Simulation
        from ppo_freeze.store.policy import task_changes

    task, values = task_of(saved, flags), options_of(saved, flags)
    in_use = {name: values.get(name) for name in _CODE if task or name != "env"}
    check_code(saved.inputs, in_use, flags)
    factory, base = own_code(values, flags)

    functions = python_values({k: values.get(k) for k in ("randomization_fn", "wrap_env_fn")})
    options = PlaybackOptions.pick(values | functions | {"network_factory": factory})
    settings = options.episode_length, options.action_repeat, options.fused_physics
    simulation = Simulation(
        *settings,
        **functions,
        physics=options.physics,
        training_steps=_step_of(saved),
        saved="randomization_fn" not in flags,
        announce=Console().say,
    )
    chosen = Task.pick(values)
    as_saved = bool(task) and not flags.keys() & fields_of([Task])
    files = RobotFiles.to_restore(saved.inputs, saved.run, flags) if task else None
    made = chosen.make(as_saved, files)
    # A run of format 2 has no copy of its robot, but it has what the robot's file said.
    own_robot = task and not flags.keys() & {"env", "env_args"}
    if own_robot and (changes := task_changes(saved.traits, settings_of(made))):
        warn(f"`env`: the robot's file has changed since the run: {', '.join(changes)}")
    with listing_terms(made):
        saved = _fitted(saved, simulation.observation_shapes(made, 1), made.action_size)
    networks, policy = networks_of(saved, factory, base)
    label = ", ".join(filter(None, [chosen.env, chosen.backend, chosen.env_shift]))
    return Playback(
        made, simulation, networks, saved.weights.normalizer, policy, options, label, saved
    )


def options_of(saved: Any, flags: dict[str, Any]) -> dict[str, Any]:
    """Returns the options in force: the flags, over those of the policy's run."""
    config, task = config_of(saved), task_of(saved, flags)
    env = flags.get("env") or task.get("env")
    if not env:
        raise UsageError(f"`env`: {saved.path} doesn't say which env it is for, so name one")
    if not task:
        config = BRAX.get(env, {}) | config | dict.fromkeys(("randomization_fn", "wrap_env_fn"))
        if names_robot(env) and "model" in read_toml(Path(env).expanduser(), "env"):
            # Another robot, which the run's own model must not stand in for.
            config["env_args"] = dict(config.get("env_args") or {})
            config["env_args"].pop("model", None)
    values = laid_over({"episodes": config.get("num_eval_envs", 128), **config, **task}, flags)
    return values | {name: flags.get(name, "auto") for name in ("physics", "fused_physics")}


def task_of(saved: Any, flags: dict[str, Any]) -> dict[str, Any]:
    """Returns how the policy's run made its env, or nothing if the flags name another env."""
    if not (saved.task.get("env") and is_same_env(saved.task, flags)):
        return {}
    # An earlier checkpoint may have had no shift where the run's config now has one.
    return {name: x for name, x in saved.task.items() if x is not None or name == "env_shift"}


def _step_of(saved: Any) -> int:
    """Returns the step of the checkpoint that the policy lies in, or 0 if it lies in none."""
    names = (saved.path.name, saved.path.absolute().parent.name) if saved.task else ()
    return next((int(name) for name in names if name.isdecimal()), 0)


def own_code(values: dict[str, Any], flags: dict[str, Any]) -> tuple[Any, Any]:
    """Returns the user's network factory and base function, each None if there is none."""
    if flags.get("base") and not base_function(flags):
        raise UsageError("`base`: here it can only be a function, as in file.py:name")
    if values.get("network_factory"):
        return network_factory(values), base_function(flags)
    return None, base_function(values)


def _fitted(saved: Any, obs_shapes: Any, action_size: int) -> Any:
    """Returns the policy as it runs in this env. An imported graph finds the keys that fit."""
    import jax

    from ppo_freeze.networks.reading import entries

    shapes = jax.tree.map(lambda x: x.shape, obs_shapes)
    ours = saved.description
    if ours.graph and not ours.options.get("widen"):
        checked("env", lambda graph: graph.fitted(shapes, action_size), ours.graph)
    else:
        key = ours.options.get("policy_obs_key")
        read = entries(shapes).get(key) if isinstance(shapes, dict) else shapes
        # A clone flattens the one array that it reads, so only that array's size must fit.
        clone = ours.kind == "base" and not isinstance(ours.observation_size, dict)
        sizes = None if read is None else (math.prod(read), action_size)
        if not (clone and sizes == (math.prod(ours.observation_size), ours.action_size)):
            _check_sizes(ours, shapes, action_size)
            return saved
    description = dataclasses.replace(saved.description, observation_size=shapes)
    return dataclasses.replace(saved, description=description)


def _check_sizes(description: Any, shapes: Any, action_size: int) -> None:
    """Refuses an env that doesn't fit the key that the policy reads, or all keys if unknown."""
    key = description.options.get("policy_obs_key") or "state"
    ours, theirs = description.observation_size, shapes
    if isinstance(ours, dict) and isinstance(theirs, dict) and key not in ours:
        theirs = {name: theirs.get(name) for name in ours}
    else:
        ours = ours.get(key) if isinstance(ours, dict) else ours
        theirs = theirs.get(key, f"no {key!r}") if isinstance(theirs, dict) else theirs
    if (ours, description.action_size) != (theirs, action_size):
        raise UsageError(
            f"`env`: the policy takes observations of shape {ours} and gives "
            f"{description.action_size} actions, but the env has {theirs} and {action_size}"
        )


def config_of(saved: Any) -> dict[str, Any]:
    """Returns the options of the run that the policy lies in, if it does."""
    run = saved.run if saved.path else None
    if not (run and saved.task and (run / CONFIG).is_file()):
        return {}
    config = read_config(run / CONFIG, "run")
    for name in set(config.pop(PYTHON_OBJECTS, ())) & {
        "randomization_fn",
        "wrap_env_fn",
        "eval_env",
    }:
        warn(f"the run got {name} as a Python object, which is not used here")
    return {name: x for name, x in config.items() if x != "none"}
