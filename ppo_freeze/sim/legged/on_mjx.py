"""The robot's model in MJX's form, in which the env holds it on every engine."""

import copy
from typing import NamedTuple

import mujoco
from mujoco import mjx

from ppo_freeze.errors import UsageError


class OnMjx(NamedTuple):
    model: mjx.Model
    without_contacts: mujoco.MjModel | None  # to make data by, if MJX can't have the contacts
    needs_c_mujoco: str  # why, if so


def on_mjx(model: mujoco.MjModel) -> OnMjx:
    """MJX lacks some pairs of shapes. C MuJoCo steps such a model from its fields alone."""
    try:
        return OnMjx(mjx.put_model(model, impl="jax"), None, "")
    except NotImplementedError as error:
        cause = str(error).replace("mjtGeom.mjGEOM_", "").lower().rstrip(".")
    bare = copy.copy(model)
    bare.geom_contype = bare.geom_conaffinity = 0
    try:
        put = mjx.put_model(bare, impl="jax")
    except NotImplementedError as error:
        raise UsageError(f"model: MJX cannot run it: {error}") from None
    bits = {name: getattr(model, name).copy() for name in ("geom_contype", "geom_conaffinity")}
    return OnMjx(put.replace(**bits), bare, f"MJX can't step its contacts: {cause}")
