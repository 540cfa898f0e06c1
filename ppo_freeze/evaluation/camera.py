"""Where a camera must be to follow the robot through a clip, and a floor that lasts that far."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import mujoco
import numpy as np
import pandas as pd

from ppo_freeze.evaluation.poses import Clip

_STEADYING_SECONDS = 1.0
_MARGIN = 1.2
_ROAMING = 1.8  # a robot that stays within this many of its own radii gets a still camera


def placed(model: mujoco.MjModel, clip: Clip) -> Iterator[mujoco.MjData]:
    """MuJoCo's data at each pose. It is one object, which each step overwrites."""
    data = mujoco.MjData(model)
    for pose in clip.poses:
        for name, value in pose.items():
            setattr(data, name, value)
        mujoco.mj_kinematics(model, data)
        yield data


def cameras(model: mujoco.MjModel, clips: Sequence[Clip], aspect: float) -> list[list[Any]]:
    """Returns the fields of a free camera, at each pose of each clip.

    All clips are at the same scale.
    """
    moves = (model.body_weldid > 0) | (model.body_mocapid >= 0)
    geoms = moves[model.geom_bodyid] if moves[model.geom_bodyid].any() else slice(None)
    radii = model.geom_rbound[geoms]
    # Each is [time, geom, 3].
    tracks = [np.array([x.geom_xpos[geoms].copy() for x in placed(model, clip)]) for clip in clips]

    def reach(paths: list[np.ndarray], share: float) -> float:
        """Returns how far the geoms get from the point looked at, for that share of the time."""
        offsets = (track - path[:, None] for track, path in zip(tracks, paths, strict=True))
        farthest = ((np.linalg.norm(each, axis=2) + radii).max(axis=1) for each in offsets)
        return max(float(np.quantile(each, share)) for each in farthest)

    following = [_steadied(_middle(track, axis=1), clips[0].interval) for track in tracks]
    centre = _middle(np.concatenate(tracks), axis=(0, 1))
    still = [np.broadcast_to(centre, path.shape) for path in following]
    # Not all of the time, or a dropped object would shrink the robot for the whole clip.
    near, whole = reach(following, 0.9), reach(still, 1)
    paths, radius = (still, whole) if whole < _ROAMING * near else (following, near)

    half_angle = np.arctan(np.tan(np.radians(model.vis.global_.fovy) / 2) * min(aspect, 1))
    *across, height = np.ptp(np.concatenate(tracks), axis=1).max(axis=0)
    flat = height < 0.1 * min(across)  # as a reacher or a swimmer is, which is best seen from above
    view = {
        "distance": _MARGIN * radius / np.sin(half_angle),
        "azimuth": 90,
        "elevation": -65 if flat else -20,
    }
    return [[{"lookat": point, **view} for point in path] for path in paths]


def staged(model: mujoco.MjModel) -> mujoco.MjModel:
    """Returns a copy to draw. A plane has no edge in the physics, so a large one gets none here."""
    model = copy.copy(model)
    for geom in np.flatnonzero(model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE):
        size, material = model.geom_size[geom, :2], model.geom_matid[geom]
        if size.min() >= 10:
            if material >= 0 and not model.mat_texuniform[material]:
                model.mat_texrepeat[material] /= size
                model.mat_texuniform[material] = True
            size[:] = 0
    return model


def _middle(places: np.ndarray, axis: int | tuple[int, int]) -> np.ndarray:
    return (places.min(axis=axis) + places.max(axis=axis)) / 2


def _steadied(path: np.ndarray, interval: float) -> np.ndarray:
    """Returns a moving mean, so that the camera doesn't bob with the gait.

    It keeps both ends in place.
    """
    half = min(round(_STEADYING_SECONDS / interval / 2), len(path) - 1)
    padded = np.pad(path, ((half, half), (0, 0)), "reflect", reflect_type="odd")
    return pd.DataFrame(padded).rolling(2 * half + 1).mean().to_numpy()[2 * half :]
