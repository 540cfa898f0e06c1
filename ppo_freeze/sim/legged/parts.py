"""Finding a robot's parts in its model: the base, the joints and the feet."""

from collections.abc import Sequence

import mujoco
import numpy as np
from scipy.optimize import linprog

from ppo_freeze.errors import UsageError
from ppo_freeze.sim.legged.description import matching
from ppo_freeze.sim.legged.geometry import Shape, outline_of

_Joint = mujoco.mjtJoint
_NEAR, _AS_LOW = 0.1, 0.005  # of the robot's height: to the ground, and to a foot's lowest geom
_STEEPEST = 0.3  # the slope by which a robot may lean in its home pose
_ONLY_A_FRAME = 0.01  # of the mass that is fixed to it


def free_joint(model: mujoco.MjModel) -> int:
    (free,) = np.nonzero(model.jnt_type == _Joint.mjJNT_FREE)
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
    is_hinge = model.jnt_type == _Joint.mjJNT_HINGE
    is_slide = model.jnt_type == _Joint.mjJNT_SLIDE
    (ids,) = np.nonzero(is_hinge | is_slide)
    return [model.joint(i).name for i in ids]


def colliding(model: mujoco.MjModel, moving: bool) -> list[int]:
    """Returns the geoms that can touch anything: those that can move, or else the fixed ones."""
    touches = (model.geom_contype | model.geom_conaffinity) > 0
    touches[model.pair_geom1] = touches[model.pair_geom2] = True
    moves = model.body_weldid[model.geom_bodyid] > 0
    return np.flatnonzero(touches & (moves == moving)).tolist()


def geoms_of(model: mujoco.MjModel, key: str, patterns: Sequence[str]) -> dict[str, list[int]]:
    """Returns the colliding geoms of each body that is named. A geom may be named instead."""
    geoms = colliding(model, moving=True)
    known: dict[str, list[int]] = {model.geom(i).name: [i] for i in geoms}
    for body in range(1, model.nbody):
        if own := [i for i in geoms if model.geom_bodyid[i] == body]:
            known[model.body(body).name] = own
    known.pop("", None)
    every_name = [model.body(i).name for i in range(model.nbody)]
    every_name += [model.geom(i).name for i in range(model.ngeom)]
    for name in patterns:
        if name in every_name and name not in known:
            raise UsageError(f"{key}: {name!r} is no part of the robot that can collide")
    return {name: known[name] for name in matching(key, "body or geom", patterns, list(known))}


def lowest_parts(model: mujoco.MjModel, data: mujoco.MjData, trunk: int) -> dict[str, list[int]]:
    """Returns the likely feet: each limb's last body near the ground, with its sole's geoms."""
    outlines = {geom: outline_of(model, [geom]) for geom in colliding(model, moving=True)}
    if not outlines:
        raise UsageError("model: no geom of the robot can collide, so it has nothing to stand on")
    undersides = {geom: outline.undersides(data) for geom, outline in outlines.items()}
    points = np.concatenate(list(undersides.values()))
    level = np.array([0, 0, points[:, 2].min()])
    height = abs(trunk_point(data, trunk, level[2])[2] - level[2])
    planes = level, _resting_plane(points, data.subtree_com[model.body_rootid[trunk]])
    gaps = {geom: min(_gap(x, plane) for plane in planes) for geom, x in undersides.items()}
    low = {int(model.geom_bodyid[geom]) for geom in gaps if gaps[geom] <= _NEAR * height}
    above_another = {ancestor for body in low for ancestor in _ancestors(model, body)}

    feet = {}
    for body in sorted(low - above_another):
        own = [geom for geom in gaps if model.geom_bodyid[geom] == body]
        lowest = min(own, key=gaps.__getitem__)
        sole = [geom for geom in own if model.geom_type[geom] == model.geom_type[lowest]]
        # A heel may be another shape, or on the body that a toe hangs from. Meshes are slow.
        for geom, gap in gaps.items():
            on_the_limb = model.geom_bodyid[geom] in (body, *_ancestors(model, body))
            is_mesh = model.geom_type[geom] == Shape.mjGEOM_MESH
            wanted = not is_mesh or model.geom_type[lowest] == Shape.mjGEOM_MESH
            if on_the_limb and wanted and gap <= gaps[lowest] + _AS_LOW * height:
                sole.append(geom)
        feet[model.body(body).name or f"body {body}"] = sorted(set(sole))
    return feet


def _resting_plane(points: np.ndarray, centre_of_mass: np.ndarray) -> np.ndarray:
    """Returns `(a, b, c)` of the plane `z = a x + b y + c` that the robot would tip onto.

    Of the planes below all its points, that is the highest beneath its centre of mass.
    """
    rows = np.column_stack([points[:, :2], np.ones(len(points))])
    slopes = (-_STEEPEST, _STEEPEST)
    objective = -np.array([*centre_of_mass[:2], 1])
    return linprog(objective, rows, points[:, 2], bounds=[slopes, slopes, (None, None)]).x


def _gap(points: np.ndarray, plane: np.ndarray) -> float:
    return float((points[:, 2] - points[:, :2] @ plane[:2] - plane[2]).min())


def _ancestors(model: mujoco.MjModel, body: int) -> list[int]:
    parent = int(model.body_parentid[body])
    return [parent, *_ancestors(model, parent)] if body else []
