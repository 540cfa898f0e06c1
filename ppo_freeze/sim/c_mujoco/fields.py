"""What becomes of each field of `mjx.Data` when C MuJoCo takes the step."""

from collections.abc import Iterable
from typing import Any

import jax
import mujoco
from mujoco.batch import DATA_FIELDS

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
STATE += ("plastic",) * ("plastic" in DATA_FIELDS)  # from MuJoCo 4 on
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
    return name if name in (DATA_FIELDS if name == path else _ALIKE) else None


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
