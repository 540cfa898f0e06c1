"""A copy of an env whose physics step is a native kernel."""

import dataclasses
import functools
import types
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from brax.envs.base import PipelineEnv
from brax.generalized import pipeline as generalized
from brax.positional import pipeline as positional
from brax.spring import pipeline as spring
from mujoco import mjx

from ppo_freeze.sim.fused import engines
from ppo_freeze.sim.fused.graph import FusionError
from ppo_freeze.sim.fused.kernel import load_kernel
from ppo_freeze.sim.fused.physics import Physics


def fuse(env: Any, announce: Callable[[str], None] = lambda message: None) -> Any:
    """A copy of an unwrapped env whose `pipeline_step`, or whose calls of `mjx.step`, are a kernel.

    The kernel is built when the copy's `step` is first traced, since only then is it known which
    fields of the model differ by env. `announce` is told before a build. Both this function and
    that trace raise `FusionError` for physics that can't be fused.
    """
    models = [x for x in vars(env).values() if isinstance(x, mjx.Model)]  # Brax's are, too
    if not models:
        raise FusionError("the env holds no model of Brax's or of MJX")
    cls: Any = type(env)
    on_brax = getattr(env, "_pipeline", None) in (positional, spring, generalized)
    if on_brax and env._debug:
        raise FusionError("the env was made with debug=True")
    if not on_brax and models[0].impl != mjx.Impl.JAX:
        raise FusionError(f"the env runs on MuJoCo's own {models[0].impl.value} physics")
    if not on_brax and "fusion" not in vars(env) and vars(env).keys() & {"reset", "step"}:
        raise FusionError("the env's `reset` or `step` was replaced on the instance")
    fused: Any = object.__new__(_fused_class(cls) if on_brax else cls)
    nominal = env.sys if on_brax else models[0]
    vars(fused).update(vars(env), fusion=Fusion(nominal, announce))
    if not on_brax:  # `reset` too, which may let the model settle for hundreds of steps
        fused.reset = types.MethodType(_on_fused_mjx(cls.reset), fused)
        fused.step = types.MethodType(_on_fused_mjx(cls.step), fused)
    return fused


@dataclasses.dataclass
class Fusion:
    """What all copies of a fused env share."""

    nominal: Any  # the env's own model
    announce: Callable[[str], None]
    used: bool = False

    def step(self, engine: engines.Engine, model: Any, state: Any, action: Any, frames: int) -> Any:
        """`model` has tracers where domain randomization has swapped its fields."""
        fields, model_tree = jax.tree.flatten(model)
        varying = tuple(i for i, field in enumerate(fields) if isinstance(field, jax.core.Tracer))
        leaves, state_tree = jax.tree.flatten(state)
        args = [*map(jnp.asarray, leaves), jnp.asarray(action, float)]
        args += [fields[i] for i in varying]
        nominal = jax.tree.leaves(self.nominal)
        for i in varying:
            if len(nominal) != len(fields) or jnp.shape(nominal[i]) != fields[i].shape:
                raise FusionError("a field of the model changes its shape when it is randomized")
            fields[i] = nominal[i]
        shapes = tuple(jax.ShapeDtypeStruct(arg.shape, arg.dtype) for arg in args)
        model = jax.tree.unflatten(model_tree, fields)
        physics = Physics(engine, model, varying, state_tree, shapes, frames)
        # Building runs real computations. A new thread is outside the trace that called us.
        with ThreadPoolExecutor(1) as outside:
            kernel = outside.submit(load_kernel, physics, self.announce).result()
        self.used = True
        return jax.tree.unflatten(state_tree, kernel(*args))


class _FusedStep(PipelineEnv):
    fusion: Fusion

    def pipeline_step(self, pipeline_state: Any, action: jax.Array) -> Any:
        engine = engines.of_brax(self._pipeline)
        return self.fusion.step(engine, self.sys, pipeline_state, action, self._n_frames)


@functools.cache
def _fused_class(cls: type) -> type:
    """The kernel goes beneath `cls`, so that its own `pipeline_step`, if any, still runs."""
    return cls if issubclass(cls, _FusedStep) else type(cls.__name__, (cls, _FusedStep), {})


def _on_fused_mjx(method: Callable[..., Any]) -> Callable[..., Any]:
    """Envs call MJX as a function, so there is no method to override."""

    def patched(env: Any, *args: Any, **keywords: Any) -> Any:
        def fused(m: Any, d: Any) -> Any:
            return env.fusion.step(engines.MJX, m, d, d.ctrl, 1)

        with mock.patch.object(mjx, "step", fused):
            return method(env, *args, **keywords)

    return patched
