"""The env of a job: what the caller's env object is, its own recipe, and making it."""

import dataclasses
import functools
import importlib
import inspect
import math
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from brax import envs as brax_envs
from brax.envs.base import Env

from ppo_freeze.config.inputs import Inputs
from ppo_freeze.config.options import is_plain
from ppo_freeze.config.references import anchored_arguments
from ppo_freeze.config.settings import Origin, Settings
from ppo_freeze.config.train import TASK, Task, steps_per_iteration
from ppo_freeze.errors import UsageError
from ppo_freeze.resolve.recipe import Recipe
from ppo_freeze.sim import playground
from ppo_freeze.sim.fused import opaque_engines
from ppo_freeze.sim.fused.digest import digest
from ppo_freeze.sim.gauges import success_metric
from ppo_freeze.sim.legged.files import read_robot
from ppo_freeze.sim.shifts.applied import shift_of
from ppo_freeze.sim.shifts.value import read_shifts
from ppo_freeze.sim.source import (
    EnvKind,
    EnvSource,
    check_env,
    env_inputs,
    mark,
    source_of,
    with_shifts,
)
from ppo_freeze.sim.wrappers import copied, core_of, kept_arguments, with_wrappers_info
from ppo_freeze.store.inputs import RobotFiles

_NOISE_IN_RADIANS, _BOUND_IN_RADIANS = 0.125, 0.75


@dataclasses.dataclass(frozen=True)
class EnvObject:
    """An env that the caller has made.

    Attributes:
        source: what it most likely was made from. That decides its recipe.
        is_exact: whether the source makes this very env again, so that a run can name it.
    """

    env: Env
    source: EnvSource | None
    is_exact: bool

    @classmethod
    def of(cls, given: Settings) -> "EnvObject | None":
        """Returns the object among the caller's options, if `env` is one."""
        env = given.get("env")
        if env is None or isinstance(env, str):
            return None
        cls.check(env, given)
        if source := source_of(env):
            return cls(env, source, _makes_the_same(source, source.constructor(), env))
        candidates = _candidates(core_of(env))
        for source, constructor in candidates:
            if core_of(env) is env and _makes_the_same(source, constructor, env):
                return cls(env, source, is_exact=True)
        return cls(env, candidates[0][0] if candidates else None, is_exact=False)

    @staticmethod
    def check(env: Env, given: Settings) -> None:
        """Refuses an object that is no env, and the options that it is too late for."""
        check_env(env, "env")
        for name in ("backend", "env_args"):
            if given.get(name):
                raise UsageError(f"`{name}` is for making an env, and `env` is made already")
        if given.get("env_shift") and (inside := shifts_inside(env)):
            raise UsageError(
                f"`env_shift`: the env has the shift {inside} already. Give all its shifts in one "
                "place"
            )

    def settings(self) -> Settings:
        """Returns the options that stand for the object: its name and arguments, or itself."""
        values = dict.fromkeys(TASK) | {"env": self.env}
        if self.source and self.is_exact:
            values = self.source.options()
        if not shifts_inside(self.env):  # so one may come from the caller, a file or a resumed run
            del values["env_shift"]
        return Settings.of(values, Origin.CALLER)

    def shifted(self, shift: str | None) -> Env:
        """Returns the env under the run's shift, which it may have come with."""
        if shifts_inside(self.env):
            return self.env
        kind = self.source.kind if self.source and self.is_exact else EnvKind.CODE
        return with_shifts(self.env, read_shifts(shift), kind)

    def inputs(self) -> Inputs:
        if not (self.source and self.is_exact):
            return {}
        return self.source.inputs or env_inputs(self.source.name, self.source.args)


def shifts_inside(env: Env) -> str:
    """Returns the shifts that an env object has come with, in words."""
    return ",".join(str(entry.shift) for entry in shift_of(env).entries)


def make_env(task: Task, files: RobotFiles | None = None) -> Env:
    """Makes the env that is named, and a robot from its `files` as a run had them."""
    source = EnvSource.of(task)
    if not files:
        return source.make()
    with files.restored(source.args) as (name, args):
        env = dataclasses.replace(source, name=name, args=args).make()
        inputs = env_inputs(name, args) | files.inputs
    args = anchored_arguments(source.name, source.args)
    mark(env, dataclasses.replace(source, args=args, inputs=inputs))
    return env


def policy_of(file: str, args: Mapping[str, Any]) -> str | None:
    """Returns the policy that a robot's file names, if it names one."""
    policy = read_robot(file, args).description.robot.policy
    if policy and not os.path.exists(policy):
        raise UsageError(
            f"{Path(file).name} names the policy {policy}, which is not there. Put it there, or "
            "name another with `env_args` policy=PATH"
        )
    return policy


def reports_success(env: Env) -> bool:
    """Returns whether the env has a metric of success. It only traces a reset."""
    try:
        with opaque_engines():
            state = jax.eval_shape(copied(env).reset, jax.random.PRNGKey(0))
        scalars = [name for name, x in state.metrics.items() if getattr(x, "shape", 0) == ()]
        return success_metric(scalars) is not None
    except Exception:  # setting the run up meets the same fault, and names it
        return False


def own_recipe(source: EnvSource | None, given: EnvObject | None = None) -> Recipe | None:
    """Returns the recipe that an env brings: Playground's, a robot's, or its class's `recipe`."""
    if source and source.suite:
        return Recipe("20-playground's own", _playground_recipe(source.name, source.suite))
    if source and source.kind is EnvKind.ROBOT:
        return Recipe("45-the robot's action_scale", _robots_recipe(source))
    if source and source.kind is not EnvKind.CODE:
        return None
    owner: Any
    if given and not source_of(given.env):
        owner = core_of(given.env)
    else:
        assert source
        owner = source.constructor()
    table = getattr(owner, "recipe", {})
    if not (inspect.isclass(owner) or inspect.isfunction(owner)):
        owner = type(owner)
    if not isinstance(table, Mapping):
        raise UsageError(f"`env`: the `recipe` of {owner.__name__} must be a dict of options")
    file = _file_of(owner)
    return Recipe("60-the env's own", table, file.parent if file else Path())


def _robots_recipe(source: EnvSource) -> dict[str, Any]:
    """Returns a repair's noise and bound, which are meant in radians, in the action's units."""
    try:
        scale = read_robot(source.name, source.args).description.widest_scale
    except UsageError:
        return {}  # making the env says what is wrong, or takes a resumed run's copy of the file
    return {
        "when": {"job": "repair", "base": True, "own_network": False},
        "init_noise_std": float(f"{_NOISE_IN_RADIANS / scale:.3g}"),
        "residual_bound": float(f"{_BOUND_IN_RADIANS / scale:.3g}"),
    }


def _playground_recipe(name: str, suite: str) -> dict[str, Any]:
    """It was tuned for Brax's trainer, so what it leaves out takes Brax's defaults, as ours do."""
    tuned = importlib.import_module(f"mujoco_playground.config.{suite}_params")
    recipe = tuned.brax_ppo_config(name, "jax").to_dict()
    network = recipe.pop("network_factory", {})
    # It makes up for Brax's wrapper, whose episodes all start from the env's first state.
    resets = recipe.pop("num_resets_per_eval", 0)
    # Brax rounds up to whole iterations between any two resets, which can add half to the budget.
    unit = max(recipe["num_evals"] - 1, 1) * max(resets, 1) * steps_per_iteration(recipe)
    recipe["num_timesteps"] = math.ceil(recipe["num_timesteps"] / unit) * unit
    return recipe | network


def _candidates(core: Env) -> list[tuple[EnvSource, Callable[..., Env]]]:
    """Returns the sources that may have made an env of this class, each with its constructor."""
    kind = type(core)
    if kind.__module__.startswith("mujoco_playground."):
        found = playground.names_and_overrides(core)
        sources = [EnvSource(name, args=overrides) for name, overrides in found.items()]
        return [(source, source.constructor()) for source in sources]
    parameters = inspect.signature(kind.__init__).parameters
    args = {}
    for name, value in kept_arguments(core).items():
        if is_plain(value, inside=True) and value != parameters[name].default:
            args[name] = value
    for name, known in brax_envs._envs.items():
        if known is kind:
            return [(EnvSource(name, args.pop("backend", None), args=args), kind)]
    # Importing a script or a notebook again would run it again.
    if kind.__module__ == "__main__" or "." in kind.__qualname__ or not _file_of(kind):
        return []
    place = kind.__module__ if "." in kind.__module__ else _file_of(kind)
    return [(EnvSource(f"{place}:{kind.__name__}", args=args), kind)]


def _file_of(definition: type | Callable[..., Any]) -> Path | None:
    file = getattr(sys.modules.get(definition.__module__), "__file__", None)
    return Path(file).resolve() if file else None


def _makes_the_same(source: EnvSource, constructor: Callable[..., Env], env: Env) -> bool:
    """Returns whether the source gives an env whose `reset` and `step` compute what these do."""
    if not is_plain(source.args):
        return False
    try:
        return _fingerprint(source.make(constructor)) == _fingerprint(env)
    except Exception:  # a wrong guess at a constructor's arguments can fail in any way
        return False


def _fingerprint(env: Env) -> str:
    """Returns a digest of an episode's first step as JAX traces it, with all its constants."""
    with opaque_engines():
        first_step = functools.partial(_first_step, copied(env))
        return digest(jax.make_jaxpr(first_step)(jax.random.PRNGKey(0), jnp.zeros(env.action_size)))


def _first_step(env: Env, key: jax.Array, action: jax.Array) -> Any:
    state = with_wrappers_info(env.reset(key))
    return state, env.step(state, action)
