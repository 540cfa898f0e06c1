"""A call of C MuJoCo as a JAX primitive, and the callback to the host that it becomes.

JAX's own removal of dead code prunes its results. So only the fields that the env reads are copied
back, and it is known before anything runs whether C MuJoCo can supply them.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import batching, partial_eval

from ppo_freeze.sim.c_mujoco.errors import UnsupportedError
from ppo_freeze.sim.c_mujoco.fields import c_name, unsupplied
from ppo_freeze.sim.c_mujoco.simulator import Simulator
from ppo_freeze.sim.fused.engines import parameters_in
from ppo_freeze.sim.fused.regions import calling, with_inner


@dataclasses.dataclass(frozen=True)
class Call:
    """Its operands are the simulator's `inputs`, then its `varying` fields."""

    simulator: Simulator
    steps: int  # none for `forward`
    results: tuple[tuple[str, jax.ShapeDtypeStruct], ...]  # by their paths in one env's data
    batch: tuple[int, ...] = ()


def calls_in(jaxpr: Any) -> Iterator[Call]:
    return parameters_in(jaxpr, mujoco_p, "call")


def check_results(calls: Sequence[Call]) -> None:
    """Raises `UnsupportedError` if any call is asked for a field that C MuJoCo can't supply."""
    asked = {(call.simulator, tuple(dict(call.results))) for call in calls}
    missing = {path for each, paths in asked for path in unsupplied(paths, each.model)}
    if not missing:
        return
    names = sorted({path.removeprefix("_impl.").partition(".")[0] for path in missing})
    listed = ", ".join(f"data.{name}" for name in names[:3]) + " and more" * (len(names) > 3)
    raise UnsupportedError(
        f"the env reads {listed}, which C MuJoCo lays out otherwise than MJX or doesn't compute "
        "for this model. A sensor in the model, such as <contact>, works on both"
    )


def with_callbacks(jaxpr: Any) -> Any:
    """Returns the jaxpr with a callback in place of each call."""

    def linked(eqn: Any) -> Any:
        if eqn.primitive is mujoco_p:
            return calling(lambda *operands: _callback(eqn.params["call"], operands), eqn)
        return with_inner(eqn, with_callbacks)

    return jaxpr.replace(eqns=list(map(linked, jaxpr.eqns))) if any(calls_in(jaxpr)) else jaxpr


def _callback(call: Call, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """Fields cross side by side in one array, since each array of a callback costs time."""
    dtype, count = jnp.result_type(float), len(call.simulator.inputs)
    outputs = [c_name(path) or path for path, _ in call.results]
    sizes = [like.size for _, like in call.results]

    def packed(fields: Sequence[jax.Array]) -> jax.Array:
        rows = [x.reshape(*call.batch, -1).astype(dtype) for x in fields]
        return jnp.concatenate([jnp.zeros((*call.batch, 0), dtype), *rows], axis=-1)

    def on_host(*arrays: Any) -> np.ndarray:
        batch = arrays[0].shape[:-1]  # a `vmap` over seeds adds to the call's own
        data, models = (np.asarray(x).reshape(math.prod(batch), x.shape[-1]) for x in arrays)
        return call.simulator(data, models, call.steps, outputs).reshape(*batch, -1)

    shape = jax.ShapeDtypeStruct((*call.batch, sum(sizes)), dtype)
    arrays = packed(operands[:count]), packed(operands[count:])
    rows = _from_host(on_host, shape, arrays)
    return [
        x.reshape(*call.batch, *like.shape).astype(like.dtype)
        for x, (_, like) in zip(
            jnp.split(rows, np.cumsum(sizes)[:-1], -1), call.results, strict=True
        )
    ]


def _from_host(function: Callable[..., np.ndarray], shape: Any, arrays: Sequence[Any]) -> jax.Array:
    """Returns the function's result. On a CPU, it reads XLA's own buffers.

    `pure_callback` may leave a copy of its arguments to one of XLA's threads, and then waits for
    ever if all of them are in callbacks, as the only one is on a single core.
    """
    if jax.default_backend() != "cpu":
        return jax.pure_callback(function, shape, *arrays, vmap_method="broadcast_all")

    def fill(context: Any, result: Any, *buffers: Any) -> None:
        np.asarray(result)[...] = function(*map(np.asarray, buffers))

    return buffer_callback(fill, shape, vmap_method="broadcast_all")(*arrays)


def _pruned(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    eqn = rest[-1]  # JAX 0.12 passes one more argument before it
    if not any(used):
        return [False] * len(eqn.invars), None
    call = eqn.params["call"]
    call = dataclasses.replace(call, results=tuple(compress(call.results, used)))
    pruned = eqn.replace(params={"call": call}, outvars=list(compress(eqn.outvars, used)))
    return [True] * len(eqn.invars), pruned


def _batched(operands: Sequence[Any], axes: Any, *, call: Call) -> tuple[Any, list[int]]:
    pairs = list(zip(operands, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    rows = [batching.bdim_at_front(x, axis, size) for x, axis in pairs]
    mapped = dataclasses.replace(call, batch=(size, *call.batch))
    return mujoco_p.bind(*rows, call=mapped), [0] * len(call.results)


mujoco_p = Primitive("mujoco")
mujoco_p.multiple_results = True
mujoco_p.def_abstract_eval(
    lambda *_, call: [
        jax.core.ShapedArray((*call.batch, *like.shape), like.dtype) for _, like in call.results
    ]
)
partial_eval.dce_rules[mujoco_p] = _pruned
batching.primitive_batchers[mujoco_p] = _batched
