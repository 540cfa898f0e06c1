"""The scene's ground: all that is fixed and can be touched, and how high it is below a point.

Like the outlines, it is worked out from the geoms, so it is the same on any physics.
"""

import itertools
from typing import Any

import jax.numpy as jnp
import mujoco
import numpy as np
from scipy.spatial import ConvexHull

from ppo_freeze.errors import UsageError
from ppo_freeze.sim.legged.geometry import Outline, Shape, mesh_vertices
from ppo_freeze.sim.legged.parts import colliding

_UPRIGHT = 0.9999  # the cosine of a tilt that counts as none
_WALL = 1e-6  # the z of an upright face's normal, so that it is a very steep slope
_FAR = 1e9
_MOST_MARGIN = 0.25  # of the ground's width
_AROUND = np.linspace(0, 2 * np.pi, 32, endpoint=False)
_RIM = np.column_stack([np.cos(_AROUND), np.sin(_AROUND), 0 * _AROUND])
_UP = np.array([0.0, 0.0, 1.0])
_BALL = np.concatenate(
    [np.cos(x) * _RIM[::2] + np.sin(x) * _UP for x in np.linspace(-1, 1, 11) * np.pi / 2]
)
_CORNERS = np.array(list(itertools.product((-1.0, 1.0), repeat=3)))


class Ground:
    """Planes and boxes are exact, as are height fields. Any other shape is a convex hull.

    Attributes:
        geoms: their ids.
        level: its z if it is one level plane, or else None.
        patches: the lowest and the highest x and y of each geom that is no plane.
        extent: the same of them all, if no plane goes on beyond them, or else None.
    """

    def __init__(self, model: mujoco.MjModel, data: mujoco.MjData) -> None:
        self.geoms = colliding(model, moving=False)
        self.patches: list[np.ndarray] = []
        self._fields: list[_HeightField] = []
        solids: dict[int, list[np.ndarray]] = {}  # by their number of faces
        bottoms = []
        for geom in self.geoms:
            place, rotation = data.geom_xpos[geom].copy(), data.geom_xmat[geom].reshape(3, 3).copy()
            if model.geom_type[geom] == Shape.mjGEOM_PLANE:
                normal = rotation[:, 2]
                solids.setdefault(1, []).append(np.array([[*normal, -normal @ place]]))
                bottoms.append(-_FAR if normal[2] > _WALL else place[2])
                continue
            corners = place + _vertices(model, geom) @ rotation.T
            self.patches.append(np.array([corners.min(axis=0)[:2], corners.max(axis=0)[:2]]))
            bottoms.append(corners[:, 2].min())
            if model.geom_type[geom] == Shape.mjGEOM_HFIELD:
                self._fields.append(_HeightField(model, geom, place, rotation))
            else:
                faces = np.unique(ConvexHull(corners).equations.round(9), axis=0)
                solids.setdefault(len(faces), []).append(faces)
        self._solids = [np.array(alike) for alike in solids.values()]
        self._void = min(bottoms)  # where a robot that has walked off the edge has fallen
        self.extent = None
        if self.patches and self._void > -_FAR:
            self.extent = np.array([np.min(self.patches, (0, 1)), np.max(self.patches, (0, 1))])
        first = self.geoms[0]
        is_level = len(self.geoms) == 1 and not self.patches and data.geom_xmat[first, 8] > _UPRIGHT
        self.level = float(data.geom_xpos[first, 2]) if is_level else None

    def below(self, points: Any, xp: Any = jnp) -> Any:
        """Returns the z of the ground at each of the points, which are [point, 3].

        That is the highest top of what begins below it, so a roof is no ground.
        """
        if self.level is not None:
            return self.level
        heights = xp.full(len(points), self._void)
        for faces in self._solids:
            heights = xp.maximum(heights, _tops(faces, points, xp))
        for field in self._fields:
            heights = xp.maximum(heights, field.tops(points, xp))
        return heights

    def is_below(self, points: np.ndarray) -> bool:
        """Returns whether all the points are over some ground, and none is past its edge."""
        return bool(np.all(self.below(points, np) > self._void))

    def is_at_edge(self, place: Any, margin: float) -> Any:
        """Returns whether an x and y are within the margin of where all the ground ends."""
        if self.extent is None:
            return False
        low, high = self.extent
        kept = np.minimum(margin, (high - low) * _MOST_MARGIN)
        return ((place < low + kept) | (place > high - kept)).any()

    def gap(self, outline: Outline, data: Any, xp: Any = jnp) -> Any:
        """Returns how far the outline is above the ground, where it is nearest."""
        places = outline.places(data)
        return (places[:, 2] - outline.radii - self.below(places, xp)).min()


def _tops(faces: np.ndarray, points: Any, xp: Any) -> Any:
    """`faces` is [solid, face, 4]. A solid is where all its `a x + b y + c z + d` are below 0."""
    a, b, c, d = np.moveaxis(faces, -1, 0)
    c = np.where(np.abs(c) < _WALL, _WALL, c)
    x, y, z = points.T
    crossings = (a * x[:, None, None] + b * y[:, None, None] + d) * (-1 / c)  # by a plumb line
    tops = xp.where(c > 0, crossings, _FAR).min(axis=2)
    bottoms = xp.where(c < 0, crossings, -_FAR).max(axis=2)
    return xp.where((bottoms <= tops) & (bottoms <= z[:, None]), tops, -_FAR).max(axis=1)


class _HeightField:
    def __init__(
        self, model: mujoco.MjModel, geom: int, place: np.ndarray, rotation: np.ndarray
    ) -> None:
        if rotation[2, 2] < _UPRIGHT:
            name = model.geom(geom).name or geom
            raise UsageError(f"model: the height field {name!r} must have its z axis up")
        field = model.hfield(model.geom_dataid[geom])
        self._heights = place[2] + field.size[2] * field.data  # [y, x]
        self._centre, self._to_own = place[:2], rotation[:2, :2] / field.size[:2]

    def tops(self, points: Any, xp: Any) -> Any:
        """Each cell is two triangles, which meet on the diagonal from its first corner."""
        own = (points[:, :2] - self._centre) @ self._to_own  # from -1 to 1
        cells = np.array(self._heights.shape[::-1]) - 1
        place = (own + 1) / 2 * cells
        corner = xp.clip(xp.floor(place), 0, cells - 1)
        (column, row), (u, v) = corner.astype(int).T, (place - corner).T
        heights = xp.asarray(self._heights)
        first, last = heights[row, column], heights[row + 1, column + 1]
        between = xp.where(u > v, heights[row, column + 1], heights[row + 1, column])
        tops = first + xp.maximum(u, v) * (between - first) + xp.minimum(u, v) * (last - between)
        return xp.where((xp.abs(own) <= 1).all(axis=1), tops, -_FAR)


def _vertices(model: mujoco.MjModel, geom: int) -> np.ndarray:
    """Returns points whose hull is the geom, in its own frame."""
    shape, size = Shape(model.geom_type[geom]), model.geom_size[geom]
    match shape:
        case Shape.mjGEOM_BOX:
            return _CORNERS * size
        case Shape.mjGEOM_HFIELD:
            x, y, top, depth = model.hfield_size[model.geom_dataid[geom]]
            return _CORNERS * [x, y, (top + depth) / 2] + (top - depth) / 2 * _UP
        case Shape.mjGEOM_SPHERE:
            return _BALL * size[0]
        case Shape.mjGEOM_ELLIPSOID:
            return _BALL * size
        case Shape.mjGEOM_CAPSULE | Shape.mjGEOM_CYLINDER:
            end = size[0] * (_BALL if shape == Shape.mjGEOM_CAPSULE else _RIM)
            return np.concatenate([end - size[1] * _UP, end + size[1] * _UP])
        case Shape.mjGEOM_MESH:
            return mesh_vertices(model, geom)
    word = shape.name.removeprefix("mjGEOM_").lower()
    raise UsageError(f"model: the {word} {model.geom(geom).name or geom!r} can't be the ground")
