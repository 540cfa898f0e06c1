"""A copy of an env whose `reset` and `step` are traced as kernels."""

import types
from collections.abc import Callable
from typing import Any

import jax
from mujoco import mjx

from ppo_freeze.sim.fused.estimate import check_model
from ppo_freeze.sim.fused.graph import FusionError
from ppo_freeze.sim.fused.partition import as_kernels


def fuse(env: Any, worthwhile: bool = False) -> Any:
    """A copy of an unwrapped env that is traced as kernels. `link` makes its jaxprs run.

    Raises `FusionError` for physics that can't be fused, as may tracing and linking. With
    `worthwhile`, it also does for a model whose kernels would gain little or take long to build.
    """
    models = [x for x in vars(env).values() if isinstance(x, mjx.Model)]  # Brax's are, too
    if not models:
        raise FusionError("the env holds no model of Brax's or of MJX")
    if models[0].impl != mjx.Impl.JAX:
        raise FusionError(f"the env runs on MuJoCo's own {models[0].impl.value} physics")
    if getattr(env, "backend", "mjx") not in ("positional", "spring", "generalized"):
        check_model(models[0], worthwhile)
    elif getattr(env, "_debug", False):
        raise FusionError("the env was made with debug=True")
    fused: Any = object.__new__(type(env))
    vars(fused).update(vars(env))
    for name in ("reset", "step"):
        method = getattr(env, name)
        if isinstance(method, types.MethodType) and method.__self__ is env:
            setattr(fused, name, types.MethodType(_traced(method.__func__, name), fused))
        elif name == "step":
            raise FusionError("the env's `step` was replaced on the instance")
    return fused


def _traced(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    def traced(env: Any, *args: Any, **keywords: Any) -> Any:
        count = 1 if name == "reset" else 2  # any further arguments may be plain Python

        def call(*arrays: Any) -> Any:
            return method(env, *arrays, *args[count:], **keywords)

        # A wrapper may call it outside any trace, as Brax's `observation_size` does.
        tracing = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((args, keywords)))
        return as_kernels(call, name, *args[:count]) if tracing else call(*args[:count])

    return traced
