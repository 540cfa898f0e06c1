"""A copy of an env whose `reset` and `step` are traced as kernels."""

import inspect
import types
from collections.abc import Callable
from typing import Any

import jax
from mujoco import mjx

from ppo_freeze.sim.copying import reached
from ppo_freeze.sim.fused.estimate import check_model
from ppo_freeze.sim.fused.graph import FusionError
from ppo_freeze.sim.fused.partition import as_kernels
from ppo_freeze.sim.wrappers import backend_of, copied, core_of


def fuse(env: Any, worthwhile: bool = False) -> Any:
    """Returns a copy of the env whose core is traced as kernels. `link` makes its jaxprs run.

    Raises `FusionError` for physics that can't be fused, as may tracing and linking. With
    `worthwhile`, it also does for a model whose kernels would gain little or take long to build.
    """
    env = copied(env)
    core = core_of(env)
    model = _held_model(core)
    if model is None:
        raise FusionError("the env holds no model of Brax's or of MJX")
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


def is_on_mjx(env: Any) -> bool:
    """Returns whether the env's physics is MJX in JAX, and not Warp or one of Brax's own."""
    core = core_of(env)
    model, backend = _held_model(core), backend_of(core)
    of_brax = backend in ("positional", "spring", "generalized")
    return model is not None and model.impl == mjx.Impl.JAX and not of_brax


def _held_model(core: Any) -> mjx.Model | None:
    return next((x for x in reached(core) if isinstance(x, mjx.Model)), None)  # Brax's are, too


def _traced(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    def traced(env: Any, *args: Any, **keywords: Any) -> Any:
        count = 1 if name == "reset" else 2  # any further arguments may be plain Python

        def call(*arrays: Any) -> Any:
            return method(env, *arrays, *args[count:], **keywords)

        # A wrapper may call it outside any trace, as Brax's `observation_size` does.
        tracing = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((args, keywords)))
        return as_kernels(call, name, *args[:count]) if tracing else call(*args[:count])

    return traced
