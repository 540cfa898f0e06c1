"""How far bodies are above the floor, from a few points on their geoms.

The env reads no contacts from the engine. So it sees a knee on the floor even if only the feet
collide, and sees the same on any physics.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import mujoco
import numpy as np

Shape = mujoco.mjtGeom
_DIRECTIONS = np.array([x for x in itertools.product((-1.0, 0.0, 1.0), repeat=3) if any(x)])


class Outline(NamedTuple):
    """Balls that reach about as far as some geoms do. Spheres, capsules and boxes are exact."""

    bodies: np.ndarray  # [ball]
    centres: np.ndarray  # [ball, 3], in its body's frame
    radii: np.ndarray  # [ball]

    def places(self, data: Any) -> Any:
        """Returns the centres in the world, for MuJoCo's data or MJX's."""
        turned = data.xmat[self.bodies].reshape(-1, 3, 3) * self.centres[:, None]
        return data.xpos[self.bodies] + turned.sum(axis=2)

    def undersides(self, data: mujoco.MjData) -> np.ndarray:
        """Returns each ball's lowest point in the world."""
        return self.places(data) - self.radii[:, None] * [0, 0, 1]

    def bottom(self, data: Any) -> Any:
        """Returns the world's z of the lowest point."""
        return (self.places(data)[:, 2] - self.radii).min()


def outline_of(
    model: mujoco.MjModel, geoms: Sequence[int], margins: Mapping[int, float] | None = None
) -> Outline:
    """Returns the geoms' outline, each grown by the margin at which the floor holds it up."""
    rows = []
    for geom in geoms:
        points, radius = _points(model, geom)
        radius += margins.get(geom, 0) if margins else 0
        rotation = np.zeros(9)
        mujoco.mju_quat2Mat(rotation, model.geom_quat[geom])
        points = model.geom_pos[geom] + np.unique(points, axis=0) @ rotation.reshape(3, 3).T
        rows += [(model.geom_bodyid[geom], point, radius) for point in points]
    return Outline(*map(np.array, zip(*rows, strict=True)))


def floor_margins(model: mujoco.MjModel, ground: Sequence[int], base_z: int) -> dict[int, float]:
    """Returns how far above the ground each geom's contact with it begins.

    That is as MuJoCo mixes it for a plane, or else the geom's own. `base_z` is the place in `qpos`
    of the robot's height.
    """
    planes = [geom for geom in ground if model.geom_type[geom] == Shape.mjGEOM_PLANE]
    if not planes:
        return dict(enumerate(model.geom_margin.tolist()))
    data = mujoco.MjData(model)
    data.qpos[base_z] -= 4 * model.stat.extent  # so that all of it is in contact
    mujoco.mj_kinematics(model, data)
    mujoco.mj_collision(model, data)
    margins = {}
    for geoms, margin in zip(data.contact.geom, data.contact.includemargin, strict=True):
        if geoms[0] == planes[0]:  # a plane always comes first
            margins[int(geoms[1])] = float(margin)
    return margins


def mesh_vertices(model: mujoco.MjModel, geom: int) -> np.ndarray:
    mesh = model.geom_dataid[geom]
    return model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]


def _points(model: mujoco.MjModel, geom: int) -> tuple[np.ndarray, float]:
    """Returns the geom's farthest points in several directions, and a radius around each."""
    shape, size = Shape(model.geom_type[geom]), model.geom_size[geom]
    if shape == Shape.mjGEOM_SPHERE:
        return np.zeros((1, 3)), size[0]
    if shape == Shape.mjGEOM_CAPSULE:
        return np.array([[0, 0, -size[1]], [0, 0, size[1]]]), size[0]
    if shape == Shape.mjGEOM_BOX:
        return _DIRECTIONS[_DIRECTIONS.all(axis=1)] * size, 0.0
    if shape == Shape.mjGEOM_CYLINDER:
        rims = _DIRECTIONS[_DIRECTIONS[:, :2].any(axis=1) & (_DIRECTIONS[:, 2] != 0)]
        rims[:, :2] /= np.linalg.norm(rims[:, :2], axis=1, keepdims=True)
        return rims * size[[0, 0, 1]], 0.0
    if shape == Shape.mjGEOM_ELLIPSOID:
        return _DIRECTIONS / np.linalg.norm(_DIRECTIONS, axis=1, keepdims=True) * size, 0.0
    vertices = mesh_vertices(model, geom)
    rotation = np.zeros(9)
    mujoco.mju_quat2Mat(rotation, model.geom_quat[geom])
    # The directions are the body's, since a sole is flat in that frame and not in the mesh's.
    return vertices[(vertices @ (_DIRECTIONS @ rotation.reshape(3, 3)).T).argmax(axis=0)], 0.0
