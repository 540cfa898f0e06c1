"""Undoing the compiler's shortcut for simple bodies, in a model whose XML is no longer at hand.

For a body such as a free cube, whose centre of mass is its origin, MuJoCo stores only the diagonal
of the inertia matrix. Randomizing that centre needs the whole matrix, as `simple="false"` gives
it. No function resizes a compiled model, so this edits its binary form, in which the matrix's
indices come last.
"""

import mujoco
import numpy as np

from ppo_freeze.sim.c_mujoco.errors import UnsupportedError

FRAMES = frozenset({"body_ipos", "body_iquat", "jnt_pos", "jnt_axis"})  # what the shortcut assumes
_LAST_ARRAYS = (
    *("M_rownnz", "M_rowadr", "M_colind", "mapM2M"),
    *("D_rownnz", "D_rowadr", "D_diag", "D_colind", "mapM2D", "mapD2M"),
)
_ALIGNMENT = 64  # bytes, of each array in a model's memory


def without_simple_bodies(model: mujoco.MjModel) -> mujoco.MjModel:
    """Returns the model as if every body had `simple="false"`. The argument is changed too."""
    model.body_simple[:], model.dof_simplenum[:] = 0, 0
    if model.nC == model.nM:
        return model
    old = {name: getattr(model, name) for name in _LAST_ARRAYS}
    new = old | {name: np.array(x, np.int32) for name, x in _whole_indices(model).items()}
    sizes = dict(zip(model._size_fields, model._sizes, strict=True))
    sizes |= {"nC": model.nM, "nbuffer": model.nbuffer + _span(new) - _span(old)}

    buffer = np.empty(mujoco.mj_sizeModel(model), np.uint8)
    mujoco.mj_saveModel(model, None, buffer)
    saved, header, tail = buffer.tobytes(), model._sizes.tobytes(), _joined(old)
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
    in_m, in_d = ({x: i for i, x in enumerate(each)} for each in (entries, both_halves))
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
