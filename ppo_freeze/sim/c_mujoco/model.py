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

from ppo_freeze.sim.engine import UnsupportedError

# The fields that the compiler takes for fixed in a simple body.
_FRAMES = frozenset({"body_ipos", "body_iquat", "jnt_pos", "jnt_axis"})
_LAST_ARRAYS = (
    *("M_rownnz", "M_rowadr", "M_colind", "mapM2M"),
    *("D_rownnz", "D_rowadr", "D_diag", "D_colind", "mapM2D", "mapD2M"),
)
_ALIGNMENT = 64  # bytes, of each array in a model's memory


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
    if any(map(_is_traced, jax.tree.leaves(model._impl.mesh_convex))):
        shared.append("meshes")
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
    candidates = [(original, _changes(model, original)) for original in alike]
    nearest, changes = min(candidates, key=lambda candidate: len(candidate[1]))
    result = copy.copy(nearest)
    if not _FRAMES.isdisjoint([*changes, *traced_fields(model)]):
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


def without_simple_bodies(model: mujoco.MjModel) -> mujoco.MjModel:
    """Returns the model as if every body had `simple="false"`. The argument is changed too.

    For a body such as a free cube, whose centre of mass is its origin, MuJoCo stores only the
    diagonal of the inertia matrix. Randomizing that centre needs the whole matrix. The XML is no
    longer at hand, and no function resizes a compiled model, so this edits its binary form, in
    which the matrix's indices come last.
    """
    model.body_simple[:] = 0
    model.dof_simplenum[:] = 0
    if model.nC == model.nM:
        return model
    old = {name: getattr(model, name) for name in _LAST_ARRAYS}
    new = old | {name: np.array(x, np.int32) for name, x in _whole_indices(model).items()}
    sizes = dict(zip(model._size_fields, model._sizes, strict=True))
    sizes |= {"nC": model.nM, "nbuffer": model.nbuffer + _span(new) - _span(old)}

    buffer = np.empty(mujoco.mj_sizeModel(model), np.uint8)
    mujoco.mj_saveModel(model, None, buffer)
    saved = buffer.tobytes()
    header = model._sizes.tobytes()
    tail = _joined(old)
    if header not in saved or not saved.endswith(tail):
        raise UnsupportedError(
            "the env moves the frames of a body that MuJoCo compiled as simple. Give its free "
            'bodies simple="false"'
        )
    resized = np.array(list(sizes.values()), model._sizes.dtype).tobytes()
    edited = saved.removesuffix(tail).replace(header, resized, 1) + _joined(new)
    return mujoco.MjModel.from_binary_path("model.mjb", {"model.mjb": edited})


def _whole_indices(model: mujoco.MjModel) -> dict[str, list[int]]:
    """Returns the indices of an inertia matrix with an entry for each dof and each ancestor."""
    rows: list[list[int]] = []
    for dof, parent in enumerate(model.dof_parentid):
        rows.append([*(rows[parent] if parent >= 0 else []), dof])
    lengths = list(map(len, rows))
    entries = [(dof, other) for dof, row in enumerate(rows) for other in row]
    both_halves = list(zip(np.repeat(range(model.nv), model.D_rownnz), model.D_colind, strict=True))
    in_m = {pair: index for index, pair in enumerate(entries)}
    in_d = {pair: index for index, pair in enumerate(both_halves)}
    return {
        "M_rownnz": lengths,
        "M_rowadr": np.cumsum([0, *lengths[:-1]]).tolist(),
        "M_colind": [other for _, other in entries],
        "mapM2M": [model.dof_Madr[i] + lengths[i] - lengths[j] for i, j in entries],
        "mapM2D": [in_m[max(pair), min(pair)] for pair in both_halves],
        "mapD2M": [in_d[pair] for pair in entries],
    }


def _span(arrays: dict[str, np.ndarray]) -> int:
    """Returns the bytes from the start of the first array to the end of the last, in memory."""
    *padded, last = (x.nbytes for x in arrays.values())
    return sum(size + -size % _ALIGNMENT for size in padded) + last


def _joined(arrays: dict[str, np.ndarray]) -> bytes:
    return b"".join(x.tobytes() for x in arrays.values())
