"""C MuJoCo's form of an `mjx.Model`, with all that was changed after `mjx.put_model`."""

import copy
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import mujoco
import numpy as np
from mujoco import mjx
from mujoco.batch import MODEL_FIELDS

from ppo_freeze.sim.c_mujoco.errors import UnsupportedError
from ppo_freeze.sim.c_mujoco.simple_bodies import FRAMES, without_simple_bodies


def fields_of(model: mjx.Model) -> Iterator[tuple[str, Any]]:
    """Returns the arrays and options that both kinds of model have, by their names in C MuJoCo."""
    for field in mjx.Model.fields():
        value = getattr(model, field.name)
        if isinstance(value, np.ndarray | jax.Array) and not field.name.startswith("_"):
            yield field.name, value
    for prefix, owner in (("opt", model.opt), ("opt", model.opt._impl), ("stat", model.stat)):
        in_c = mujoco.MjOption if prefix == "opt" else mujoco.MjStatistic
        for field in owner.fields():
            if hasattr(in_c, field.name):
                yield f"{prefix}.{field.name}", getattr(owner, field.name)


def traced_fields(model: mjx.Model) -> dict[str, jax.Array]:
    """Returns the fields that are known only at run time, and so may differ by env."""
    traced = {name: x for name, x in fields_of(model) if _is_traced(x) and x.size}
    shared = sorted(traced.keys() - MODEL_FIELDS)
    shared += ["meshes"] * any(map(_is_traced, jax.tree.leaves(model._impl.mesh_convex)))
    if shared:
        raise UnsupportedError(
            f"the env varies its model's {', '.join(shared)}, which C MuJoCo shares among all envs"
        )
    return traced


def c_model(model: mjx.Model, held: Sequence[mujoco.MjModel]) -> mujoco.MjModel:
    """Returns a copy of the nearest of the `held` models, with the constant fields of `model`.

    A number that is equal to float32's precision keeps its original, in float64.
    """
    held = [getattr(model, "mj_model", None), *held]  # Brax's model holds its own
    sizes = operator.attrgetter("names", "nq", "nv", "nu", "nbody", "ngeom", "npair", "nsensor")
    alike = [x for x in held if x is not None and sizes(x) == sizes(model)]
    if not alike:
        raise UnsupportedError(
            "the env doesn't hold the `mujoco.MjModel` that its `mjx.Model` was made from. Keep "
            "it in an attribute"
        )
    nearest, changes = min(((x, _changes(model, x)) for x in alike), key=lambda x: len(x[1]))
    result = copy.copy(nearest)
    if not FRAMES.isdisjoint([*changes, *traced_fields(model)]):
        result = without_simple_bodies(result)
    if changes:
        _write(result, changes)
        mujoco.mj_setConst(result, mujoco.MjData(result))
        _write(result, changes)  # where the env gives a derived constant itself, that one holds
    return result


def _write(model: mujoco.MjModel, values: dict[str, np.ndarray]) -> None:
    for name, value in values.items():
        prefix, _, field = name.rpartition(".")
        setattr(getattr(model, prefix) if prefix else model, field, value[()])


def _changes(model: mjx.Model, original: mujoco.MjModel) -> dict[str, np.ndarray]:
    """Returns the new value of each constant field that differs from the original's."""
    changes = {}
    for name, value in fields_of(model):
        if _is_traced(value):
            continue
        ours, theirs = np.asarray(value), np.asarray(operator.attrgetter(name)(original))
        if ours.size != theirs.size:
            raise UnsupportedError(f"the env's `mjx.Model` and `mujoco.MjModel` differ in {name}")
        ours = ours.reshape(theirs.shape)
        with np.errstate(over="ignore"):
            same = ours == (theirs.astype(ours.dtype) if ours.dtype.kind == "f" else theirs)
        if not same.all():
            changes[name] = np.where(same, theirs, ours).astype(theirs.dtype)
    return changes


def _is_traced(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer)
