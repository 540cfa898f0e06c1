"""The engine that steps envs on native kernels. New ones are first run beside the env on XLA."""

import dataclasses
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from brax.envs.base import Env
from mujoco import mjx

from ppo_freeze._compat import quick_compiler_options
from ppo_freeze.sim.batched import Batched, Vectorized
from ppo_freeze.sim.dynamics import Dynamics
from ppo_freeze.sim.engine import Envs, UnsupportedError
from ppo_freeze.sim.fused.arrays import is_key
from ppo_freeze.sim.fused.estimate import SmallModelError, check_model
from ppo_freeze.sim.fused.graph import FusionError
from ppo_freeze.sim.fused.link import Linker, link
from ppo_freeze.sim.fused.partition import as_kernels
from ppo_freeze.sim.wrappers import copied, core_of, held_models, is_on_mjx

UNTRIED_ON_GPU = "on a GPU the kernel is untried, and needs `physics` fused"

_ENVS, _STEPS = 16, 24  # of random actions: long enough to fall and touch the ground
_BETWEEN_COMPARISONS = 4  # steps
# Rounding can tip a contact or a joint limit either way, so a few states may differ by more.
_QUANTILE, _TOLERANCE = 0.9, 1e-2


@dataclasses.dataclass(frozen=True)
class Fused:
    """Steps an env of Brax's or of MJX on kernels that are generated from its own step."""

    name = "fused"
    title = "a kernel"
    only_if_worthwhile: bool = False  # whether to refuse kernels that nobody would want unasked

    def dynamics(self, envs: Envs) -> Dynamics:
        try:
            fused = fuse(envs.env, self.only_if_worthwhile)
            if self.only_if_worthwhile and jax.default_backend() != "cpu":
                raise FusionError(UNTRIED_ON_GPU)
            return _on_kernels(envs.batch(fused), envs)
        except FusionError as error:
            raise UnsupportedError(str(error), isinstance(error, SmallModelError)) from error

    def note(self, reason: str) -> str:
        return "fused into one native kernel"


def _on_kernels(fused: Batched, envs: Envs) -> Dynamics:
    """Returns the dynamics of `fused`, or raises `FusionError` if the plain env's differ."""
    dynamics = Dynamics(fused, envs.size)

    def prepare_check() -> _Check:
        resizable = isinstance(fused, Vectorized)  # a user's wrappers may be made for one size
        return _Check(Dynamics(fused, _ENVS) if resizable else dynamics, envs.plain)

    return dynamics.changed(link(dynamics.jaxprs, prepare_check))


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


class _Check:
    """Making one compiles the plain env. Calling it compares the fused env with that."""

    def __init__(self, fused: Dynamics, plain: Batched) -> None:
        self._fused = fused
        reset = functools.partial(fused.reset_as, plain)
        step = functools.partial(fused.step_as, plain)
        self._reset = compiled_quickly(reset, fused.models, fused.keys)
        self._step = compiled_quickly(step, fused.state, fused.models, fused.action, fused.per_env)

    def __call__(self, with_kernels: Linker) -> None:
        ours = self._fused.changed(with_kernels)
        random = np.random.default_rng(0)
        models = [x[np.arange(ours.size) % len(x)] for x in ours.env.models]
        keys = random.integers(2**32, size=ours.keys.shape, dtype=np.uint32)
        state = compiled_quickly(ours.reset, models, keys)(models, keys)
        _check_agreement("reset", [(state, self._reset(models, keys))], ours.size)

        step = compiled_quickly(ours.step, state, models, ours.action, ours.per_env)
        pairs = []
        for number in range(1, _STEPS + 1):
            action = random.uniform(-1, 1, ours.action.shape).astype(ours.action.dtype)
            args = state, models, action, np.full(ours.size, number - 1, ours.per_env.dtype)
            state, _ = step(*args)
            if number % _BETWEEN_COMPARISONS == 0:
                pairs.append((state, self._step(*args)[0]))
        _check_agreement("step", pairs, ours.size)


def compiled_quickly(function: Callable[..., Any], *args: Any) -> Callable[..., Any]:
    """Compiles without optimizing, since compiling is nearly all the cost of a few calls."""
    options: dict[str, Any] = {"xla_backend_optimization_level": 0, **quick_compiler_options()}
    return jax.jit(function).lower(*args).compile(options)


def _check_agreement(what: str, pairs: list[tuple[Any, Any]], size: int) -> None:
    """Raises `FusionError` unless, in nearly all `size` envs of each pair, ours is as theirs."""
    errors = []
    for pair in pairs:
        leaves = zip(*map(jax.tree.leaves, pair), strict=True)
        errors.append(np.max([_error(a, b, size) for a, b in leaves], axis=0))
    error = np.quantile(errors, _QUANTILE, method="higher")
    if not error <= _TOLERANCE:
        raise FusionError(f"the kernel's {what} differs from XLA's (relative error {error:.2g})")


def _error(ours: Any, theirs: Any, size: int) -> np.ndarray:
    """Returns the largest difference in each env, relative to its largest value (or to 1)."""

    def rows(x: Any) -> np.ndarray:
        x = np.asarray(jax.random.key_data(x) if is_key(x) else x, float)
        return x.reshape(size, -1) if x.shape[:1] == (size,) else np.tile(x.ravel(), (size, 1))

    ours, theirs = rows(ours), rows(theirs)
    with np.errstate(invalid="ignore"):
        error = np.abs(ours - theirs).max(1, initial=0) / np.abs(theirs).max(1, initial=1)
    both_blew_up = ~np.isfinite(ours).all(1) & ~np.isfinite(theirs).all(1)
    return np.where(both_blew_up, 0, np.nan_to_num(error, nan=np.inf))
