"""From a saved policy and the caller's options to that policy back in its env.

What the caller leaves out is as it was in the policy's run.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from brax.envs.base import Env

from ppo_freeze.config.commands import CheckRollouts, OwnCode, Rollouts, Saved
from ppo_freeze.config.options import checked, options_of
from ppo_freeze.config.references import names_robot
from ppo_freeze.config.settings import (
    Origin,
    Settings,
    checked_values,
    is_same_env,
    overlay,
    with_env_if_set,
)
from ppo_freeze.config.train import TASK, Architecture, Task
from ppo_freeze.console import Console
from ppo_freeze.errors import UsageError, warn
from ppo_freeze.evaluation.playback import Playback
from ppo_freeze.networks.description import Description, Factory
from ppo_freeze.networks.observations import entries
from ppo_freeze.policies import networks_of, policy_of_function
from ppo_freeze.resolve.architecture import own_factory
from ppo_freeze.resolve.envs import EnvObject, make_env, policy_of, shifts_inside
from ppo_freeze.resolve.tuning import recipe_for
from ppo_freeze.sim.legged.files import read_robot
from ppo_freeze.sim.shifts.applied import without
from ppo_freeze.sim.shifts.value import Shift, in_words, read_shifts
from ppo_freeze.sim.simulation import Simulation
from ppo_freeze.sim.source import EnvKind, EnvSource, listing_terms, settings_of, with_shifts
from ppo_freeze.sim.wrappers import core_of
from ppo_freeze.store.config_file import CONFIG, PYTHON_OBJECTS, read_config
from ppo_freeze.store.inputs import RobotFiles, check_code
from ppo_freeze.store.policy import SavedPolicy, read_policy, task_changes
from ppo_freeze.store.weights import Weights

_OPTIONS = options_of([Task, Architecture, OwnCode, Rollouts])
_OF_THE_ENV = ("randomization_fn", "wrap_env_fn")  # functions that go with the run's own env
_OF_THE_NETWORK = ("network_factory", "base")
_OWN_SOLVER = {"physics.solver": "model", "physics.iterations": "none", "physics.meshes": "model"}


@dataclasses.dataclass(frozen=True)
class Opened:
    """A saved policy, with what the caller says of it."""

    saved: SavedPolicy
    given: Settings
    objects: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # that came with it
    name: str = ""
    is_function: bool = False  # if so `given` has it as `base`, and only an env tells its sizes

    @classmethod
    def read(cls, keywords: Mapping[str, Any], option: str = "run") -> "Opened":
        """Reads the policy that the keywords name. `option` is what messages call it.

        A robot's file stands for the policy that it names, in that robot.
        """
        options = Saved.pick(keywords)
        args = callers(keywords).get("env_args") or {}
        if is_robot := names_robot(file := options.run.name):
            policy = policy_of(file, args)
            if not policy:
                raise UsageError(f"`{option}`: {file} names no policy. Give it as `env`, with one")
            keywords = {**keywords, "run": policy, "env": keywords.get("env") or file}
            options = Saved.pick(keywords)
        saved = read_policy(options.run, option, best=options.best, assume=options.assume)
        given = callers(keywords)
        in_robot = names_robot(given.get("env") or saved.task.get("env"))
        if in_robot and args.get("policy") and not is_robot:
            raise UsageError(
                f"`env_args`: policy can have no effect, since `{option}` is the policy"
            )
        saved = saved.executing(options.execute_steps)
        return cls(saved, given, options.run.objects, options.run.name)

    @classmethod
    def read_or_wrap(cls, keywords: Mapping[str, Any]) -> "Opened":
        """Does the same, but also takes a JAX function from one observation to an action."""
        function = keywords["run"]
        if not callable(function) or hasattr(function, "source"):
            source = Saved.pick(keywords).run
            if not source.is_function:
                return cls.read(keywords)
            function = source.load_function("run")
        for name in ("best", "assume", *_OF_THE_NETWORK):
            if keywords.get(name):
                raise UsageError(f"`{name}` is for a saved policy, and this one is a function")
        given = callers({**keywords, "base": function})
        if "env" not in given:
            raise UsageError("`env`: a function doesn't say which env it is for, so name one")
        unfitted = Description("base", {}, 1, 1, False)
        return cls(SavedPolicy(Weights(None, None, None), unfitted), given, is_function=True)

    def run_settings(self) -> Settings:
        """Returns the options of the run that the policy lies in, if it does."""
        values, run = {}, self.saved.run
        if run and self.saved.task and (run / CONFIG).is_file():
            config = read_config(run / CONFIG, "run")
            lost = set(config.get(PYTHON_OBJECTS, ())) - {*self.objects, *self.given}
            for name in sorted(lost & {*_OF_THE_ENV, "eval_env"}):
                warn(f"the run got {name} as a Python object, which is not used here")
            config["episodes"] = config.get("num_eval_envs", "none")
            config.pop("physics", None)  # which is fastest depends on the machine
            values = {k: x for k, x in config.items() if k in _OPTIONS and x != "none"}
        return Settings.of(checked_values(values | dict(self.objects), _OPTIONS), Origin.RUN, run)

    def own_code(self, settings: Settings) -> tuple[Factory | None, Callable[..., Any] | None]:
        """Returns the user's network factory and base function, each None if there is none."""
        code = OwnCode.pick(settings)
        base = code.base if code.base and code.base.is_function else None
        if self.given.get("base") and not base:
            raise UsageError("`base`: here it can only be a function, as in file.py:name")
        if code.network_factory and not self.given.get("base"):
            base = None  # the factory gets it
        factory = code.network_factory
        if factory:
            factory = own_factory(factory, Architecture.pick(settings))
        return factory, base.load_function("base") if base else None

    def networks(self) -> tuple[Any, Any]:
        """Returns the policy's networks and its variables, with no env.

        A run's config may name Python files, which are imported only if there is no other way.
        """
        settings = self.given
        if self.saved.description.needs_code:
            settings = overlay(self.run_settings(), self.given)
        check_code(self.saved.inputs, settings.only(_OF_THE_NETWORK), self.given)
        return networks_of(self.saved, *self.own_code(settings))


def callers(keywords: Mapping[str, Any]) -> Settings:
    """Returns those of the keywords that say how a policy is run."""
    values = {name: value for name, value in keywords.items() if name in _OPTIONS}
    return with_env_if_set(Settings.of(checked_values(values, _OPTIONS), Origin.CALLER))


def resolve_playback(
    opened: Opened, swept: Shift | None = None, *, for_the_check: bool = False
) -> Playback:
    """Returns the policy in its env.

    A `swept` shift comes last and sets its targets. What other shifts do to other targets stays.
    The check has its own number of episodes, and gives C MuJoCo a robot's own solver settings.
    """
    saved, given, is_own_env = opened.saved, opened.given, _is_own_env(opened)
    settings = overlay(_own_env(opened) if is_own_env else _other_env(opened), given)
    check_code(saved.inputs, settings if is_own_env else settings.without(["env"]), given)
    factory, base = opened.own_code(settings)
    options = Rollouts.pick(settings)
    if for_the_check:
        options = CheckRollouts.pick(overlay(settings.without(["episodes"]), given))
    simulation = Simulation(
        options.episode_length,
        options.action_repeat,
        options.physics,
        options.randomization_fn,
        wrap_env_fn=options.wrap_env_fn,
        training_steps=saved.step,
        announce=Console().say,
    )
    task = Task.pick(settings)
    own_solver = for_the_check and options.physics in ("auto", "mujoco")
    env, label = _env(opened, task, is_own_env, swept, own_solver)
    with listing_terms(env):
        shapes = simulation.observation_shapes(env, 1)
        if opened.is_function and base:
            saved = policy_of_function(base, jax.tree.map(jnp.shape, shapes), env.action_size)
            saved = saved.executing(given.get("execute_steps"))
        else:
            saved = fitted_to(saved, shapes, env.action_size)
    networks, variables = networks_of(saved, factory, base)
    return Playback(saved, networks, variables, task, env, label, simulation, options)


def _is_own_env(opened: Opened) -> bool:
    """Returns whether the env is that of the policy's run. The caller's object never counts."""
    own = {**opened.saved.task, **opened.objects}
    if "env" not in own or not isinstance(opened.given.get("env", ""), str):
        return False
    return is_same_env(own, opened.given)


def _own_env(opened: Opened) -> Settings:
    """Returns the run's options, with its env as it was at the policy's checkpoint."""
    # An earlier checkpoint may have had no shift where the run's config now has one.
    task = {k: x for k, x in opened.saved.task.items() if x is not None or k == "env_shift"}
    of_checkpoint = Settings.of(checked_values(task, _OPTIONS), Origin.RUN)
    return overlay(opened.run_settings().without(task), of_checkpoint)


def _other_env(opened: Opened) -> Settings:
    """Returns what carries over from the run to the env that the caller gives."""
    env = opened.given.get("env")
    if env is None:
        raise UsageError(f"`env`: {opened.saved.path} doesn't say which env it is for, so name one")
    of_run = opened.run_settings().without(_OF_THE_ENV)
    if not isinstance(env, str):  # an object is used as it is
        return of_run.without(TASK)
    args = of_run.get("env_args")
    if args and names_robot(env) and "model" in read_robot(env, {}).table:
        # Another robot, which the run's own model must not stand in for.
        of_run = of_run.changed("env_args", {k: x for k, x in args.items() if k != "model"})
    recipe = recipe_for(EnvSource(env), None, Settings())
    return overlay(recipe.only(["backend", "episode_length", "action_repeat"]), of_run)


def _env(
    opened: Opened, task: Task, is_own_env: bool, swept: Shift | None, own_solver: bool
) -> tuple[Env, str]:
    """Returns the env under its shifts, and words for it."""
    if isinstance(task.env, str):
        words, kind = [task.env, task.backend], EnvSource.of(task).kind
        make = _on_own_solver if own_solver and kind is EnvKind.ROBOT else _named_env
        env = make(opened, dataclasses.replace(task, env_shift=None), is_own_env)
    else:
        EnvObject.check(task.env, opened.given)
        env, kind = task.env, EnvKind.CODE
        words = [type(core_of(env)).__name__, shifts_inside(env)]
        if swept and shifts_inside(env):
            raise UsageError("`sweep`: the env is shifted already. Give that by `env_shift`")
    shifts = read_shifts(task.env_shift)
    if swept:
        others = checked("sweep", lambda shift: without(env, shifts, shift), swept)
        shifts, words = [*others, swept], [*words, in_words(others)]
    else:
        words.append(in_words(shifts))
    return with_shifts(env, shifts, kind), ", ".join(filter(None, words))


def _on_own_solver(opened: Opened, task: Task, is_own_env: bool) -> Env:
    """Returns a robot with its model's solver settings, unless the env can't have those."""
    args = (task.env_args or {}) | _OWN_SOLVER | (opened.given.get("env_args") or {})
    try:
        return _named_env(opened, dataclasses.replace(task, env_args=args), is_own_env, _OWN_SOLVER)
    except UsageError:
        return _named_env(opened, task, is_own_env)


def _named_env(opened: Opened, task: Task, is_own_env: bool, replaced: Collection[str] = ()) -> Env:
    """Returns the env. Of a robot's keys, those that are `replaced` are meant to differ."""
    saved, given = opened.saved, opened.given
    if not is_own_env:
        return make_env(task)
    env = make_env(task, RobotFiles.to_restore(saved.inputs, saved.run or Path(), given))
    # Where a run has no copy of its robot, it still has what the robot's file said.
    settings = {name: x for name, x in settings_of(env).items() if name not in replaced}
    changes = task_changes(saved.env_details, settings)
    if changes and not given.keys() & {"env", "env_args"}:
        warn(f"`env`: the robot's file has changed since the run: {', '.join(changes)}")
    return env


def fitted_to(saved: SavedPolicy, obs_shapes: Any, action_size: int) -> SavedPolicy:
    """Returns the policy as it runs in this env. An imported graph finds the keys that fit."""
    shapes, ours = jax.tree.map(lambda x: x.shape, obs_shapes), saved.description
    if ours.graph and not ours.options.get("widen"):
        checked("env", lambda graph: graph.fitted(shapes, action_size), ours.graph)
    elif not _is_clone_that_fits(ours, shapes, action_size):
        _check_sizes(ours, shapes, action_size)
        return saved
    description = dataclasses.replace(ours, observation_size=shapes, action_size=action_size)
    return dataclasses.replace(saved, description=description)


def _is_clone_that_fits(ours: Description, shapes: Any, action_size: int) -> bool:
    """A clone flattens the one array that it reads, so only that array's size must fit."""
    if ours.kind != "base" or isinstance(ours.observation_size, dict):
        return False
    key = ours.options.get("policy_obs_key", "")
    read = entries(shapes).get(key) if isinstance(shapes, dict) else shapes
    if read is None:
        return False
    return (math.prod(read), action_size) == (math.prod(ours.observation_size), ours.action_size)


def _check_sizes(description: Description, shapes: Any, action_size: int) -> None:
    """Refuses an env that doesn't fit the key that the policy reads, or all keys if unknown."""
    key = description.options.get("policy_obs_key") or "state"
    ours, theirs = description.observation_size, shapes
    if isinstance(ours, dict) and isinstance(theirs, dict) and key not in ours:
        theirs = {name: theirs.get(name) for name in ours}
    else:
        if isinstance(ours, dict):
            ours = ours.get(key)
        if isinstance(theirs, dict):
            theirs = theirs.get(key, f"no {key!r}")
    if (ours, description.action_size) != (theirs, action_size):
        raise UsageError(
            f"`env`: the policy takes observations of shape {ours} and gives "
            f"{description.action_size} actions, but the env has {theirs} and {action_size}"
        )
