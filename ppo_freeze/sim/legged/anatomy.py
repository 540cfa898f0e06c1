"""Finding a robot's parts in its model: the base, the floor, the joints and the feet."""

from collections.abc import Sequence

import mujoco
import numpy as np

from ppo_freeze.errors import UsageError
from ppo_freeze.sim.legged.outlines import Shape, outline_of
from ppo_freeze.sim.legged.values import matching

Kind = mujoco.mjtJoint
_NEAR_THE_LOWEST = 0.1  # of the robot's height
_ONLY_A_FRAME = 0.01  # of the mass that is fixed to it


def free_joint(model: mujoco.MjModel) -> int:
    (free,) = np.nonzero(model.jnt_type == Kind.mjJNT_FREE)
    if len(free) != 1:
        raise UsageError(f"model: expected one free joint, on the robot's base, not {len(free)}")
    return int(free[0])


def trunk_of(model: mujoco.MjModel, base: int) -> int:
    """Returns the base, or the heaviest body that is fixed to it if the base is only a frame."""
    masses = np.where(model.body_weldid == base, model.body_mass, 0)
    return base if masses[base] >= _ONLY_A_FRAME * masses.sum() else int(masses.argmax())


def trunk_point(data: mujoco.MjData, trunk: int, soles: float) -> np.ndarray:
    """Returns the point whose height and velocity are the robot's, in the world.

    That is the trunk's origin, or its centre of mass if the origin is down near the `soles`.
    """
    origin, centre = data.xpos[trunk], data.xipos[trunk]
    return (origin if origin[2] - soles > (centre[2] - soles) / 2 else centre).copy()


def mimic_joints(model: mujoco.MjModel) -> list[str]:
    """Returns the names of the joints that an equality makes follow another."""
    follows = (model.eq_type == mujoco.mjtEq.mjEQ_JOINT) & model.eq_active0.astype(bool)
    return [model.joint(i).name for i in model.eq_obj1id[follows]]


def movable_joints(model: mujoco.MjModel) -> list[str]:
    """Returns the names of the hinges and slides."""
    (ids,) = np.nonzero((model.jnt_type == Kind.mjJNT_HINGE) | (model.jnt_type == Kind.mjJNT_SLIDE))
    return [model.joint(i).name for i in ids]


def colliding(model: mujoco.MjModel, moving: bool) -> list[int]:
    """Returns the geoms that can touch anything: those that can move, or else the fixed ones."""
    touches = (model.geom_contype | model.geom_conaffinity) > 0
    touches[model.pair_geom1] = touches[model.pair_geom2] = True
    return np.flatnonzero(touches & ((model.body_weldid[model.geom_bodyid] > 0) == moving)).tolist()


def floor_of(model: mujoco.MjModel, data: mujoco.MjData) -> int:
    fixed = colliding(model, moving=False)
    level = [
        i
        for i in fixed
        if model.geom_type[i] == Shape.mjGEOM_PLANE and data.geom_xmat[i, 8] > 0.9999
    ]
    for other in (i for i in fixed if i not in level[:1]):
        shape = Shape(model.geom_type[other]).name.removeprefix("mjGEOM_").lower()
        raise UsageError(
            f"model: the ground must be one level plane, but it has the {shape} "
            f"{model.geom(other).name or other!r}. Give the robot's own file, without its scene"
        )
    return level[0]


def geoms_of(model: mujoco.MjModel, key: str, patterns: Sequence[str]) -> dict[str, list[int]]:
    """Returns the colliding geoms of each body that is named. A geom may be named instead."""
    geoms = colliding(model, moving=True)
    known: dict[str, list[int]] = {model.geom(i).name: [i] for i in geoms}
    for body in range(1, model.nbody):
        if own := [i for i in geoms if model.geom_bodyid[i] == body]:
            known[model.body(body).name] = own
    known.pop("", None)
    bare = {
        x(i).name
        for x, n in ((model.body, model.nbody), (model.geom, model.ngeom))
        for i in range(n)
    }
    for name in sorted(bare.difference(known).intersection(patterns)):
        raise UsageError(f"{key}: {name!r} is no part of the robot that can collide")
    return {name: known[name] for name in matching(key, "body or geom", patterns, list(known))}


def lowest_parts(model: mujoco.MjModel, data: mujoco.MjData, trunk: int) -> dict[str, list[int]]:
    """Returns the likely feet: of each limb's last body near the ground, the lowest geom and those
    of its shape.
    """
    bottoms = {i: outline_of(model, [i]).bottom(data) for i in colliding(model, moving=True)}
    if not bottoms:
        raise UsageError("model: no geom of the robot can collide, so it has nothing to stand on")
    lowest = min(bottoms.values())
    height = trunk_point(data, trunk, lowest)[2] - lowest
    limit = lowest + _NEAR_THE_LOWEST * abs(height)
    low = {int(model.geom_bodyid[i]) for i, z in bottoms.items() if z <= limit}
    feet = {}
    for body in sorted(low.difference(*(_ancestors(model, x) for x in low))):
        own = [i for i in bottoms if model.geom_bodyid[i] == body]
        shape = model.geom_type[min(own, key=bottoms.__getitem__)]
        feet[model.body(body).name or f"body {body}"] = [
            i for i in own if model.geom_type[i] == shape
        ]
    return feet


def _ancestors(model: mujoco.MjModel, body: int) -> list[int]:
    parent = int(model.body_parentid[body])
    return [parent, *_ancestors(model, parent)] if body else []
