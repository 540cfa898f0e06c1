"""A call of C MuJoCo as a JAX primitive, and the callback to the host that it becomes.

JAX's own removal of dead code prunes its results. So only the fields that the env reads are copied
back, and it is known before anything runs whether C MuJoCo can supply them.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import batching
from mujoco.batch import DATA_FIELDS

from ppo_freeze._compat import newer_state_fields, register_dce_rule
from ppo_freeze.jaxprs import calling, parameters_in, with_inner
from ppo_freeze.sim.c_mujoco.simulator import Simulator
from ppo_freeze.sim.engine import UnsupportedError

# C MuJoCo reads these, and a step advances them.
STATE: tuple[str, ...] = (
    "time",
    "qpos",
    "qvel",
    "act",
    "history",
    "qacc_warmstart",
    "plugin_state",
)
STATE += newer_state_fields()
# It reads these, and leaves them as they are.
CONTROLS = (
    *("ctrl", "qfrc_applied", "xfrc_applied", "eq_active"),
    *("mocap_pos", "mocap_quat", "userdata"),
)
# Of the fields in `data._impl`, these mean the same in both engines. The rest are contacts and
# constraints, for which MJX has fixed places, or are stored in another layout.
_ALIKE = (
    *("cinert", "crb", "ten_velocity", "actuator_velocity"),
    *("cacc", "cfrc_int", "cfrc_ext", "subtree_linvel", "subtree_angmom"),
)
_UNTOUCHED = 12345.6789


def fields_by_path(data: Any) -> dict[str, Any]:
    """Returns the leaves of an `mjx.Data`, by paths such as `qpos` or `_impl.contact.dist`."""
    leaves = jax.tree.leaves_with_path(data)
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in leaves}


def c_name(path: str) -> str | None:
    """Returns C MuJoCo's name for the field at a path such as `_impl.cinert`, if it has one."""
    name = path.removeprefix("_impl.")
    shared = DATA_FIELDS if name == path else _ALIKE
    return name if name in shared else None


def unsupplied(paths: Iterable[str], model: mujoco.MjModel) -> list[str]:
    """Returns those of the fields that C MuJoCo lacks, or doesn't compute for this model.

    It computes some, such as `cfrc_ext`, only if a sensor needs them. A trial shows which.
    """
    names = {path: c_name(path) for path in paths if path not in STATE}
    data = mujoco.MjData(model)
    data.warning.number[:] = 1  # only a first warning is printed
    for name in filter(None, names.values()):
        getattr(data, name)[:] = _UNTOUCHED
    mujoco.mj_forward(model, data)
    return [
        path
        for path, name in names.items()
        if not name or (getattr(data, name) == _UNTOUCHED).all()
    ]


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
    missing: set[str] = set()
    for simulator, paths in asked:
        missing.update(unsupplied(paths, simulator.model))
    if not missing:
        return
    names = sorted({path.removeprefix("_impl.").partition(".")[0] for path in missing})
    listed = ", ".join(f"data.{name}" for name in names[:3])
    if len(names) > 3:
        listed += " and more"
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

    if not any(calls_in(jaxpr)):
        return jaxpr
    return jaxpr.replace(eqns=[linked(eqn) for eqn in jaxpr.eqns])


def _callback(call: Call, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """Fields cross side by side in one array, since each array of a callback costs time."""
    dtype = jnp.result_type(float)
    count = len(call.simulator.inputs)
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
    columns = jnp.split(rows, np.cumsum(sizes)[:-1], -1)
    results = []
    for field, (_, like) in zip(columns, call.results, strict=True):
        results.append(field.reshape(*call.batch, *like.shape).astype(like.dtype))
    return results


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


def _pruned(used: list[bool], eqn: Any) -> tuple[list[bool], Any]:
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
register_dce_rule(mujoco_p, _pruned)
batching.primitive_batchers[mujoco_p] = _batched
