"""The engine that steps envs on native kernels. New ones are first run beside the plain env."""

import contextlib
import dataclasses
import inspect
import types
from collections.abc import Callable
from typing import Any

import jax
from brax.envs.base import Env
from mujoco import mjx

from ppo_freeze.sim.batched import Batched, Vectorized
from ppo_freeze.sim.dynamics import Dynamics
from ppo_freeze.sim.engine import Engine, Envs, UnsupportedError
from ppo_freeze.sim.fused.check import Compiled, difference
from ppo_freeze.sim.fused.estimate import SmallModelError, check_model, has_round_contacts
from ppo_freeze.sim.fused.graph import FusionError
from ppo_freeze.sim.fused.link import Linker, link
from ppo_freeze.sim.fused.partition import as_kernels
from ppo_freeze.sim.wrappers import copied, core_of, held_models, is_on_mjx

UNTRIED_ON_GPU = "on a GPU the kernel is untried, and needs `physics` fused"
_CHECKED_ENVS = 16


@dataclasses.dataclass(frozen=True)
class Fused:
    """Steps an env of Brax's or of MJX on kernels that are generated from its own step."""

    name = "fused"
    title = "a kernel"
    judge: Engine | None = None  # C MuJoCo, whose word spares XLA from compiling the physics
    only_if_worthwhile: bool = False  # whether to refuse kernels that nobody would want unasked

    def dynamics(self, envs: Envs) -> Dynamics:
        try:
            fused = fuse(envs.env, self.only_if_worthwhile)
            if self.only_if_worthwhile and jax.default_backend() != "cpu":
                raise FusionError(UNTRIED_ON_GPU)
            return _on_kernels(envs.batch(fused), envs, self.judge)
        except FusionError as error:
            raise UnsupportedError(str(error), isinstance(error, SmallModelError)) from error

    def note(self, reason: str) -> str:
        return "fused into one native kernel"


def _on_kernels(fused: Batched, envs: Envs, judge: Engine | None) -> Dynamics:
    """Returns the dynamics of `fused`, or raises `FusionError` if the plain env's differ."""
    dynamics = Dynamics(fused, envs.size)
    return dynamics.changed(link(dynamics.jaxprs, lambda: _Check(dynamics, envs, judge)))


class _Check:
    """Making one compiles the plain env. Calling it compares the fused env with that."""

    def __init__(self, fused: Dynamics, envs: Envs, judge: Engine | None) -> None:
        if isinstance(fused.env, Vectorized):  # a user's wrappers may be made for one size
            fused = Dynamics(fused.env, _CHECKED_ENVS)
            envs = dataclasses.replace(envs, size=_CHECKED_ENVS)
        self._fused, self._envs = fused, envs
        self._judged = None
        if judge and _is_alike_on_c_mujoco(envs.env):
            with contextlib.suppress(Exception):  # whatever C MuJoCo can't do, XLA checks
                self._judged = Compiled(judge.dynamics(envs))
        self._plain = None if self._judged else self._on_xla()

    def __call__(self, with_kernels: Linker) -> None:
        ours = Compiled(self._fused.changed(with_kernels))
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # a call of C MuJoCo has failed
            if self._judged and not difference(ours, self._judged):
                return
        # MJX itself may differ from C MuJoCo, so only XLA can refuse a kernel.
        if differs := difference(ours, self._plain or self._on_xla()):
            raise FusionError(f"the kernel differs from XLA's physics: {differs}")

    def _on_xla(self) -> Compiled:
        return Compiled(Dynamics(self._envs.plain, self._envs.size))


def _is_alike_on_c_mujoco(env: Env) -> bool:
    """Returns whether C MuJoCo is likely to take the same steps as the env's own engine."""
    if jax.default_backend() != "cpu" or not is_on_mjx(env):
        return False
    return has_round_contacts(held_models(core_of(env))[0])


def fuse(env: Env, worthwhile: bool = False) -> Env:
    """Returns a copy of the env whose core is traced as kernels. `link` makes its jaxprs run.

    Raises `FusionError` for physics that can't be fused, as may tracing and linking. With
    `worthwhile`, it also does for a model whose kernels would gain little or take long to build.
    """
    env = copied(env)
    core = core_of(env)
    models = held_models(core)
    if not models:
        raise FusionError("the env holds no model of Brax's or of MJX")
    model = models[0]
    if model.impl != mjx.Impl.JAX:
        raise FusionError(f"the env runs on MuJoCo's own {model.impl.value} physics")
    if is_on_mjx(core):
        check_model(model, worthwhile)
    elif getattr(core, "_debug", False):
        raise FusionError("the env was made with debug=True")
    swaps = []
    for name in ("reset", "step"):
        # The function itself is swapped, since a wrapper may have stored or jitted the method.
        function = inspect.getattr_static(type(core), name, None)
        if callable(function) and not isinstance(function, staticmethod):
            vars(core).setdefault(name, types.MethodType(function, core))
            swaps.append((function, _traced(function, name)))
        elif name == "step":
            raise FusionError("the env's `step` is not a method")
    return copied(env, *swaps)


def _traced(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    def traced(env: Env, *args: Any, **keywords: Any) -> Any:
        count = 1 if name == "reset" else 2  # any further arguments may be plain Python

        def call(*arrays: Any) -> Any:
            return method(env, *arrays, *args[count:], **keywords)

        # A wrapper may call it outside any trace, as Brax's `observation_size` does.
        tracing = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((args, keywords)))
        return as_kernels(call, name, *args[:count]) if tracing else call(*args[:count])

    return traced
