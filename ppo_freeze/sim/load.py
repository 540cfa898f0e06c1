"""Making an env from its name or its file."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import mujoco
from brax import envs as brax_envs

from ppo_freeze.config import references
from ppo_freeze.config.inputs import env_inputs
from ppo_freeze.config.options import is_plain
from ppo_freeze.errors import UsageError, brief, unknown, warn
from ppo_freeze.imports import load_object, quietly
from ppo_freeze.sim import BACKENDS, playground
from ppo_freeze.sim.legged import env as legged
from ppo_freeze.sim.placement import keep_models_local
from ppo_freeze.sim.reach import check_reach
from ppo_freeze.sim.shifts.applied import shift_of, shifted
from ppo_freeze.sim.shifts.value import Shift, read_shifts
from ppo_freeze.sim.wrappers import core_of, model_of

_BAD_ARGUMENTS = (TypeError, ValueError, LookupError, AttributeError, NotImplementedError, OSError)


def load_env(name: str, backend: str | None = None, shift: str | None = None, **args: Any) -> Any:
    """Makes an env, unwrapped, as the command line does.

    Args:
        name: one of Brax's or MuJoCo Playground's envs, a legged robot's `file.toml`,
            `file.py:Class` or `module:Class`.
        backend: Brax's physics: positional, spring, generalized or mjx. By default the env's own.
        shift: changes to the physics, such as `strength:hip_1+ankle_1=0.2,delay=2`.
        **args: for the env's constructor, or overrides of Playground's config or a robot's file.
    """
    return make_env(name, backend, shift, args)


def make_env(
    name: str, backend: str | None, shift: str | None, args: dict[str, Any], saved: bool = False
) -> Any:
    """Does what `load_env` does, for `args` of any name. A `saved` run's shift is not refused."""
    if backend and args.get("backend", backend) != backend:
        warn(f"the backend is {args['backend']}, as `env_args` says, and not {backend}")
        backend = None
    if backend not in (None, *BACKENDS):
        raise UsageError(f"`backend`: {unknown('backend', str(backend), BACKENDS)}")
    keep_models_local()
    make, keywords = _constructor(name), {"backend": backend} if backend else {}
    try:
        with quietly(), _mujoco_quiet():
            env = make(**keywords | args)
    except UsageError:
        raise
    except _BAD_ARGUMENTS as error:
        given = ", ".join(f"{key}={value!r}" for key, value in (keywords | args).items())
        raise UsageError(f"`env`: cannot make {name}({given}): {brief(error)}") from error
    check_env(env, "env")
    env = shift_env(env, name, read_shifts(shift or "", saved), saved)
    # A run keeps this, so that `eval` and `collect` can make the env again.
    if is_plain(args := references.anchored_arguments(name, args)):
        env.made_from = {
            "env": references.env.anchored(name, Path()),
            "backend": backend,
            "env_shift": shift,
            "env_args": args,
        }
        env.inputs = env_inputs(name, args)
    return env


def shift_env(env: Any, name: str, shifts: Sequence[Shift], saved: bool = False) -> Any:
    """Returns the env of this name under the shifts. It refuses one that they don't reach."""
    env = shifted(env, shifts)
    if ":" in name and shift_of(env).fields:  # the libraries' envs are spared a trace
        model = model_of(env, "env_shift")
        check_reach(env, shift_of(env).part_of(model), model, "env_shift", saved)
    return env


def made_from(env: Any) -> dict[str, Any]:
    """Returns what `load_env` made this very env from, or nothing.

    A wrapper makes it another env.
    """
    return getattr(env, "__dict__", {}).get("made_from", {})


def facts_of(env: Any) -> dict[str, str]:
    """Returns what a robot's env made of its files, for a run to print. Other envs say nothing."""
    core = core_of(env)
    return core.facts if isinstance(core, legged.LeggedRobot) else {}


def settings_of(env: Any) -> dict[str, Any]:
    """Returns what a robot's file said when its env was made. Other envs have no such file."""
    core = core_of(env)
    return core.settings if isinstance(core, legged.LeggedRobot) else {}


@contextlib.contextmanager
def listing_terms(env: Any) -> Iterator[None]:
    """Adds the terms of a robot's observation to an error that says a policy doesn't fit it."""
    try:
        yield
    except UsageError as error:
        if not (re.search(r"\bobservations?\b", str(error)) and (facts := facts_of(env))):
            raise
        raise UsageError(f"{error}\n  The env's state is {facts['observation']}") from None


def check_env(env: Any, option: str) -> None:
    """Asks no more of an env than training needs."""
    if isinstance(env, str):
        raise UsageError(f"`{option}`: got a name, not an env. Pass ppo_freeze.load_env({env!r})")
    if isinstance(env, type):
        raise UsageError(f"`{option}`: got a class, not an env. Call it: {env.__name__}()")
    missing = [name for name in ("reset", "step", "action_size") if not hasattr(env, name)]
    if missing:
        raise UsageError(
            f"`{option}`: {type(env).__name__} is no env: it lacks {', '.join(missing)}"
        )


def playground_suite(name: str) -> str | None:
    """Returns which of Playground's suites has the env, if Playground is installed and any does."""
    return None if ":" in name or name in brax_envs._envs else playground.suites().get(name)


@contextlib.contextmanager
def _mujoco_quiet() -> Iterator[None]:
    """Silences MuJoCo's notices on Brax's models, which it prints from C and writes to
    MUJOCO_LOG.TXT.
    """
    previous = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(lambda message: None)
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(previous)


def _constructor(name: str) -> Callable[..., Any]:
    if references.names_robot(name):
        return functools.partial(legged.make, name)
    if ":" in name:
        return load_object(name, "env")
    if name in brax_envs._envs:
        return brax_envs._envs[name]
    if playground_suite(name):
        return functools.partial(playground.make, name)
    message = unknown("env", name, [*brax_envs._envs, *playground.suites()])
    hint = "" if playground.suites() else "; for MuJoCo Playground's, pip install '.[playground]'"
    raise UsageError(f"`env`: {message}\n  Your own is file.py:Class or robot.toml{hint}")
