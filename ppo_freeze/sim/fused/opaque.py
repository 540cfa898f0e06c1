"""The engines' own functions as one JAX primitive, so that an env is traced without them.

Tracing MJX's step takes seconds. A kernel that is already cached needs only to know which function
was called on which model.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from brax.generalized import pipeline as generalized
from brax.positional import pipeline as positional
from brax.spring import pipeline as spring
from jax.extend.core import Primitive, jaxprs_in_params
from jax.interpreters import batching, mlir
from mujoco import mjx

from ppo_freeze.sim.fused.digest import Keyed, digest
from ppo_freeze.sim.fused.graph import FusionError

# Each takes a model and a state, and returns a state like it.
_FUNCTIONS = {
    (module, name): getattr(module, name)
    for module, name in [
        (mjx, "step"),
        (mjx, "forward"),
        (positional, "step"),
        (spring, "step"),
        (generalized, "step"),
    ]
}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class EngineCall(Keyed):
    """One of those functions, with the arguments that are constant filled in."""

    function: Callable[..., Any]
    arguments: Callable[[Sequence[Any]], Any]  # from one row's operands to `(args, keywords)`
    run: Callable[..., list[jax.Array]]
    results: tuple[jax.ShapeDtypeStruct, ...]
    mapped: tuple["EngineCall", Any] | None = None  # under `vmap`: one row's call, and the axes

    def jaxpr(self, operands: Sequence[Any]) -> Any:
        shapes = (jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in operands)
        return jax.make_jaxpr(self.run)(*shapes)


@contextlib.contextmanager
def opaque_engines() -> Iterator[None]:
    """Traces each call of an engine as one `engine_p`, while it lasts."""
    with contextlib.ExitStack() as stack:
        for (module, name), function in _FUNCTIONS.items():
            stand_in: Callable[..., Any] = functools.partial(_opaque, function)
            if isinstance(current := getattr(module, name), _Intercepted):
                stand_in = _Intercepted(current.handler, stand_in)
            stack.enter_context(mock.patch.object(module, name, stand_in))
        yield


def engines_are_opaque() -> bool:
    """Returns whether this is inside `opaque_engines`."""
    return mjx.forward is not _FUNCTIONS[mjx, "forward"]


@contextlib.contextmanager
def intercepted_steps(handler: Callable[..., Any]) -> Iterator[None]:
    """Makes each engine's `step(...)` a call of `handler(step, ...)`, while it lasts.

    The handler stays outside of the opaque call, whichever of the two was asked for first.
    """
    with contextlib.ExitStack() as stack:
        for module, name in _FUNCTIONS:
            if name == "step":
                stand_in = _Intercepted(handler, getattr(module, name))
                stack.enter_context(mock.patch.object(module, name, stand_in))
        yield


@dataclasses.dataclass(frozen=True)
class _Intercepted:
    handler: Callable[..., Any]
    step: Callable[..., Any]

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self.handler(self.step, *args, **keywords)


def count_calls(eqn: Any) -> int:
    """Returns how many calls of an engine it holds.

    One in a loop counts once, and a mapped one as two.

    A kernel holds one call, so the number also says whether the equation must be taken apart.
    """
    if eqn.primitive is engine_p:
        return 2 if eqn.params["call"].mapped else 1
    inner = (each for jaxpr in jaxprs_in_params(eqn.params) for each in jaxpr.eqns)
    return sum(map(count_calls, inner))


def _opaque(function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    if len(args) < 2 or args[0].impl != mjx.Impl.JAX:
        return function(*args, **keywords)
    leaves, tree = jax.tree.flatten((args, keywords))
    operands = [x for x in leaves if isinstance(x, jax.core.Tracer)]
    constants = [None if isinstance(x, jax.core.Tracer) else x for x in leaves]
    state, state_tree = jax.tree.flatten(args[1])
    shapes = tuple(jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x)) for x in state)

    def arguments(operands: Sequence[Any]) -> Any:
        given = iter(operands)
        return jax.tree.unflatten(tree, [next(given) if x is None else x for x in constants])

    def run(*operands: Any) -> list[jax.Array]:
        args, keywords = arguments(operands)
        results = jax.tree.leaves(function(*args, **keywords))
        if _forms(results) != _forms(shapes):
            raise FusionError("the step changes the shape or type of its state")
        return [jnp.asarray(x, like.dtype) for x, like in zip(results, shapes, strict=True)]

    key = digest(function.__module__, function.__name__, jax.tree.unflatten(tree, constants))
    engine = EngineCall(key, function, arguments, run, shapes)
    call = jax.custom_jvp(lambda *x: engine_p.bind(*x, call=engine))
    call.defjvp(lambda primals, tangents: jax.jvp(run, primals, tangents))
    return jax.tree.unflatten(state_tree, call(*operands))


def _forms(arrays: Sequence[Any]) -> list[tuple[Any, bool]]:
    return [(jnp.shape(x), jnp.issubdtype(jnp.result_type(x), jnp.floating)) for x in arrays]


def _batched(operands: Any, axes: Any, *, call: EngineCall) -> tuple[Any, list[int]]:
    axes = tuple(axes)
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    shapes = tuple(jax.ShapeDtypeStruct((size, *x.shape), x.dtype) for x in call.results)
    key, run = digest(call.key, axes), jax.vmap(call.run, axes)
    mapped = dataclasses.replace(call, key=key, run=run, results=shapes, mapped=(call, axes))
    return engine_p.bind(*operands, call=mapped), [0] * len(shapes)


engine_p = Primitive("engine")
engine_p.multiple_results = True
engine_p.def_abstract_eval(
    lambda *_, call: [jax.core.ShapedArray(x.shape, x.dtype) for x in call.results]
)
batching.primitive_batchers[engine_p] = _batched
# A helper that an env has jitted keeps the primitive in its cache, so XLA must know it too.
engine_p.def_impl(lambda *operands, call: call.run(*operands))
mlir.register_lowering(engine_p, mlir.lower_fun(engine_p.impl))
