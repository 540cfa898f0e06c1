"""Where an env comes from, and making it from there."""

import contextlib
import dataclasses
import enum
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import mujoco
from brax import envs as brax_envs
from brax.envs.base import Env

from ppo_freeze._compat import keep_models_local
from ppo_freeze.config import kinds, references
from ppo_freeze.config.inputs import Inputs, code_inputs
from ppo_freeze.config.options import checked, is_plain
from ppo_freeze.config.train import BACKENDS, Task
from ppo_freeze.errors import UsageError, brief, unknown, warn
from ppo_freeze.imports import load_object, quietly
from ppo_freeze.sim import playground
from ppo_freeze.sim.legged import env as legged
from ppo_freeze.sim.legged.files import read_robot
from ppo_freeze.sim.legged.observation import Observer
from ppo_freeze.sim.reach import check_reach
from ppo_freeze.sim.shifts.applied import shift_of, shifted
from ppo_freeze.sim.shifts.senses import is_a_joystick
from ppo_freeze.sim.shifts.value import Shift, read_shifts
from ppo_freeze.sim.wrappers import core_of, model_of

_BAD_ARGUMENTS = (TypeError, ValueError, LookupError, AttributeError, NotImplementedError, OSError)
_SOURCE = "_env_source"  # the attribute of an env that was made here


class EnvKind(enum.StrEnum):
    BRAX = "brax"
    PLAYGROUND = "playground"
    ROBOT = "robot"  # a legged robot's TOML file or deploy config
    CODE = "code"  # the user's own class or function


@dataclasses.dataclass(frozen=True)
class EnvSource:
    """An env's name, with all else that is needed to make it."""

    name: str
    backend: str | None = None
    shift: str | None = None
    args: dict[str, Any] = dataclasses.field(default_factory=dict)
    # The user's files as they were read, once the env has been made.
    inputs: Inputs = dataclasses.field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def of(cls, task: Task) -> "EnvSource":
        return cls(task.env, task.backend, task.env_shift, task.env_args or {})

    def options(self) -> dict[str, Any]:
        """Returns the source as the options of a `Task`."""
        return {
            "env": self.name,
            "backend": self.backend,
            "env_shift": self.shift,
            "env_args": self.args,
        }

    @property
    def kind(self) -> EnvKind:
        """What the name refers to. One that refers to nothing is refused."""
        if references.names_robot(self.name):
            return EnvKind.ROBOT
        if ":" in self.name:
            return EnvKind.CODE
        if self.name in brax_envs._envs:
            return EnvKind.BRAX
        if self.name in playground.suites():
            return EnvKind.PLAYGROUND
        message = unknown("env", self.name, [*brax_envs._envs, *playground.suites()])
        message += "\n  Your own is file.py:Class, robot.toml or a deploy config.yaml"
        if not playground.suites():
            message += "; for MuJoCo Playground's, pip install '.[playground]'"
        raise UsageError(f"`env`: {message}")

    @property
    def suite(self) -> str | None:
        """Which of Playground's suites has the env, if any does."""
        return playground.suites()[self.name] if self.kind is EnvKind.PLAYGROUND else None

    @property
    def follows_velocity(self) -> bool:
        if self.kind is EnvKind.PLAYGROUND:
            return is_a_joystick(playground.class_of(self.name))
        return self.kind is EnvKind.ROBOT

    def constructor(self) -> Callable[..., Env]:
        match self.kind:
            case EnvKind.ROBOT:
                return functools.partial(legged.make, self.name)
            case EnvKind.CODE:
                return load_object(self.name, "env")
            case EnvKind.BRAX:
                return brax_envs._envs[self.name]
            case EnvKind.PLAYGROUND:
                return functools.partial(playground.make, self.name)

    def make(self, constructor: Callable[..., Env] | None = None) -> Env:
        """Returns the env, unwrapped and shifted. `source_of` gives this source back for it."""
        backend = self._backend()
        keywords = {"backend": backend} if backend else {}
        keywords |= self.args
        keep_models_local()
        constructor = constructor or self.constructor()
        try:
            with quietly(), _mujoco_quiet():
                env = constructor(**keywords)
        except UsageError:
            raise
        except _BAD_ARGUMENTS as error:
            given = ", ".join(f"{key}={value!r}" for key, value in keywords.items())
            raise UsageError(f"`env`: cannot make {self.name}({given}): {brief(error)}") from error
        check_env(env, "env")
        env = with_shifts(env, read_shifts(self.shift), self.kind)
        args = references.anchored_arguments(self.name, self.args)
        if is_plain(args):
            name = references.env.anchored(self.name, Path())
            mark(env, EnvSource(name, backend, self.shift, args, env_inputs(self.name, args)))
        return env

    def _backend(self) -> str | None:
        if self.backend and self.args.get("backend", self.backend) != self.backend:
            chosen = self.args["backend"]
            warn(f"the backend is {chosen}, as `env_args` says, and not {self.backend}")
            return None
        if self.backend not in (None, *BACKENDS):
            raise UsageError(f"`backend`: {unknown('backend', str(self.backend), BACKENDS)}")
        return self.backend


def load_env(name: str, backend: str | None = None, shift: str | None = None, **args: Any) -> Env:
    """Makes an env, unwrapped, as the command line does.

    Args:
        name: one of Brax's or MuJoCo Playground's envs, a legged robot's `file.toml` or deploy
            `config.yaml`, `file.py:Class` or `module:Class`.
        backend: Brax's physics: positional, spring, generalized or mjx. By default the env's own.
        shift: changes to the physics, such as `strength:hip_1+ankle_1=0.2,delay=2`.
        **args: for the env's constructor, or overrides of Playground's config or a robot's file.
    """
    return EnvSource(checked("env", kinds.text, name), backend, shift, args).make()


def env_inputs(name: str, args: dict[str, Any]) -> Inputs:
    """Returns the files that an env is made from. A library's env has none."""
    if references.names_robot(name):
        return read_robot(name, args).inputs()
    return code_inputs({"env": name})


def mark(env: Env, source: EnvSource) -> None:
    """Notes on an env that we have made where it came from."""
    setattr(env, _SOURCE, source)


def source_of(env: Env | None) -> EnvSource | None:
    """Returns what this very env was made from, if we made it. A wrapper makes it another env."""
    return getattr(env, "__dict__", {}).get(_SOURCE)


def with_shifts(env: Env, shifts: Sequence[Shift], kind: EnvKind = EnvKind.CODE) -> Env:
    """Returns the env under the shifts. It refuses a user's env that they don't reach."""
    env = shifted(env, shifts)
    if shifts and kind is EnvKind.CODE and shift_of(env).fields:  # others are spared the trace
        model = model_of(env, "env_shift")
        check_reach(env, shift_of(env).part_of(model), model, "env_shift")
    return env


def facts_of(env: Env) -> dict[str, str]:
    """Returns what a robot's env made of its files, for a run to print. Other envs say nothing."""
    core = core_of(env)
    return core.facts if isinstance(core, legged.LeggedRobot) else {}


def observer_of(env: Env) -> Observer | None:
    """Returns what lays out a robot's observation. Other envs have none."""
    core = core_of(env)
    return core.observer if isinstance(core, legged.LeggedRobot) else None


def settings_of(env: Env) -> dict[str, Any]:
    """Returns what a robot's file said when its env was made. Other envs have no such file."""
    core = core_of(env)
    return core.settings if isinstance(core, legged.LeggedRobot) else {}


@contextlib.contextmanager
def listing_terms(env: Env) -> Iterator[None]:
    """Adds the terms of a robot's observation to an error that says a policy doesn't fit it."""
    try:
        yield
    except UsageError as error:
        if not (re.search(r"\bobservations?\b", str(error)) and (facts := facts_of(env))):
            raise
        raise UsageError(f"{error}\n  The env's state is {facts['observation']}") from None


def check_env(env: object, option: str) -> None:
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


@contextlib.contextmanager
def _mujoco_quiet() -> Iterator[None]:
    """Silences MuJoCo's notices on Brax's models, which it prints and logs to a file."""
    previous = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(lambda message: None)
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(previous)
