"""A copy of an env whose `pipeline_step` is a native kernel."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
from brax.envs.base import PipelineEnv
from brax.positional import pipeline as positional
from brax.spring import pipeline as spring

from ppo_freeze.sim.fused.graph import FusionError
from ppo_freeze.sim.fused.kernel import load_kernel
from ppo_freeze.sim.fused.physics import Physics


def fuse(env: Any, announce: Callable[[str], None] = lambda message: None) -> Any:
    """A copy of an unwrapped `PipelineEnv` that steps its physics in one native kernel.

    The kernel is built when the copy's `step` is first traced, since only then is it known which
    fields of `sys` differ by env. `announce` is told before a build. Both this function and that
    trace raise `FusionError` for physics that can't be fused.
    """
    if not isinstance(env, PipelineEnv) or not hasattr(env, "_pipeline"):
        raise FusionError("the env doesn't use Brax's physics pipelines")
    if env._pipeline not in (positional, spring):
        raise FusionError(f"only the positional and spring backends are fused, not {env.backend}")
    if env._debug:
        raise FusionError("the env was made with debug=True")
    cls: type = type(env)
    fused: Any = object.__new__(_fused_class(cls))
    vars(fused).update(vars(env), _nominal_sys=env.sys, _announce=announce, fused_kernels=set())
    return fused


class _FusedStep(PipelineEnv):
    fused_kernels: set[Callable[..., Any]]  # those traced so far; copies of the env share the set
    _nominal_sys: Any
    _announce: Callable[[str], None]

    def pipeline_step(self, pipeline_state: Any, action: jax.Array) -> Any:
        # `self.sys` is read now, because domain randomization swaps it while it traces.
        fields, sys_tree = jax.tree.flatten(self.sys)
        varying = tuple(i for i, field in enumerate(fields) if isinstance(field, jax.core.Tracer))
        state, state_tree = jax.tree.flatten(pipeline_state)
        args = [*state, jnp.asarray(action, float), *(fields[i] for i in varying)]
        nominal = jax.tree.leaves(self._nominal_sys)
        for i in varying:
            if len(nominal) != len(fields) or jnp.shape(nominal[i]) != fields[i].shape:
                raise FusionError("a field of the model changes its shape when it is randomized")
            fields[i] = nominal[i]
        shapes = tuple(jax.ShapeDtypeStruct(arg.shape, arg.dtype) for arg in args)
        sys = jax.tree.unflatten(sys_tree, fields)
        physics = Physics(self._pipeline, sys, varying, state_tree, shapes, self._n_frames)
        # Building runs real computations. A new thread is outside the trace that called us.
        with ThreadPoolExecutor(1) as outside:
            kernel = outside.submit(load_kernel, physics, self._announce).result()
        self.fused_kernels.add(kernel)
        return jax.tree.unflatten(state_tree, kernel(*args))


@functools.cache
def _fused_class(cls: type) -> type:
    """The kernel goes beneath `cls`, so that its own `pipeline_step`, if any, still runs."""
    return cls if issubclass(cls, _FusedStep) else type(cls.__name__, (cls, _FusedStep), {})
