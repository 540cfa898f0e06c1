"""Replacing a foot's mesh, whose contacts are slow, by a sphere at each corner of its sole."""

import itertools
from collections.abc import Mapping

import mujoco
import numpy as np
from scipy.spatial import ConvexHull

from ppo_freeze.sim.legged.geometry import Shape, mesh_vertices

_RADIUS, _FLAT = 0.002, 0.001  # metres: of a sphere, and by which a sole may leave its plane
_STEEPEST = np.radians(20)  # by which a sole may lean at home
# A round foot rolls, and keeps its mesh. Its sole is short beside it, or soon grows as it sinks in.
_SHORTEST, _SUNK, _MOST_GROWTH = 0.7, 0.004, 1.3
_OF_CONTACTS = (
    *("contype", "conaffinity", "condim", "priority"),
    *("friction", "solref", "solimp", "margin", "gap"),
)


def fit_spheres(
    feet: Mapping[int, mujoco.MjsGeom], model: mujoco.MjModel, home: mujoco.MjData
) -> bool:
    """Makes spheres collide in place of the meshes among `feet`, if all of those have flat soles.

    `feet` are by their ids in the model. It is for level ground, which only a sole touches.
    Returns whether it did.
    """
    meshes = [geom for geom in feet if model.geom_type[geom] == Shape.mjGEOM_MESH]
    paired = np.isin(meshes, [model.pair_geom1, model.pair_geom2]).any()
    centres = {geom: _corners(model, home, geom) for geom in meshes}
    if not meshes or paired or not all(map(len, centres.values())):
        return False
    for geom in meshes:
        mesh, body = feet[geom], home.body(int(model.geom_bodyid[geom]))
        contacts = {name: getattr(mesh, name) for name in _OF_CONTACTS}
        for centre in centres[geom]:
            place = (centre - body.xpos) @ body.xmat.reshape(3, 3)
            sphere = mesh.parent.add_geom(
                mesh.classname, type=Shape.mjGEOM_SPHERE, pos=place, mass=0, **contacts
            )
            sphere.size, sphere.meshname = (_RADIUS, 0, 0), ""  # or it would be fitted to the mesh
        mesh.contype = mesh.conaffinity = 0
    return True


def _corners(model: mujoco.MjModel, home: mujoco.MjData, geom: int) -> np.ndarray:
    """Returns the spheres' centres in the world, or none if the mesh has no flat sole."""
    rotation = home.geom_xmat[geom].reshape(3, 3)
    hull = ConvexHull(home.geom_xpos[geom] + mesh_vertices(model, geom) @ rotation.T)
    first, second, third = hull.points[hull.simplices].transpose(1, 0, 2)
    areas = np.linalg.norm(np.cross(second - first, third - first), axis=1)
    faces_down = hull.equations[:, 2] < -np.cos(_STEEPEST)
    plane = hull.equations[np.argmax(areas * faces_down)]
    down, points = plane[:3], hull.points[hull.vertices]
    heights = -(points @ down + plane[3])
    sole, sunk = points[heights < _FLAT], points[heights < _SUNK]

    axes = np.linalg.svd(sole - sole.mean(axis=0))[2][:2]  # along the sole, and across it
    flat = sole @ axes.T
    size = np.ptp(flat, axis=0)
    is_short = size[0] < _SHORTEST * np.ptp(points @ axes[0])
    grows = np.any(np.ptp(sunk @ axes.T, axis=0) > _MOST_GROWTH * size)
    if is_short or grows or not faces_down.any():
        return np.zeros((0, 3))
    diagonals = np.array(list(itertools.product((-1, 1), repeat=2))) / size
    corners = sole[np.unique((flat @ diagonals.T).argmax(axis=0))]
    return corners - np.outer(corners @ down + plane[3] + _RADIUS, down)  # each touches the plane
