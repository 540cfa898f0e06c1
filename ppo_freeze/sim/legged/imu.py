"""An IMU on any body of the robot, read from `qpos` and `qvel`.

The engine's own frames are a physics step old, and at an episode's start there are none.
"""

from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from brax import math

from ppo_freeze.errors import UsageError, unknown

_Joint = mujoco.mjtJoint


class Imu:
    """It is on the body or the site of that name, or else on the base."""

    def __init__(self, model: mujoco.MjModel, base: int, name: str | None) -> None:
        self._model, self._free = model, model.body_jntadr[base]
        body, self._mounting = _place(model, base, name) if name else (base, None)
        self._chain: list[int] = []  # the bodies after the base, up to its own
        while body != base:
            self._chain.insert(0, body)
            body = int(model.body_parentid[body])
        on_the_way = np.isin(model.jnt_bodyid, self._chain)
        if (model.jnt_type[on_the_way] == _Joint.mjJNT_BALL).any():
            raise UsageError(f"observation.imu: a ball joint lies between the base and {name!r}")

    def read(self, data: Any) -> tuple[jax.Array, jax.Array]:
        """Returns its orientation in the world, and its angular velocity in its own frame."""
        model = self._model
        orientation = data.qpos[model.jnt_qposadr[self._free] + 3 :][:4]
        rate = data.qvel[model.jnt_dofadr[self._free] + 3 :][:3]

        def turn(by: Any) -> tuple[jax.Array, jax.Array]:
            by = jnp.asarray(by)
            return math.quat_mul(orientation, by), into_frame(by, rate)

        is_hinge = model.jnt_type == _Joint.mjJNT_HINGE
        for body in self._chain:
            orientation, rate = turn(model.body_quat[body])
            for joint in np.flatnonzero(is_hinge & (model.jnt_bodyid == body)):
                axis, place = model.jnt_axis[joint], model.jnt_qposadr[joint]
                angle = data.qpos[place] - model.qpos0[place]
                orientation, rate = turn(math.quat_rot_axis(axis, angle))
                rate += axis * data.qvel[model.jnt_dofadr[joint]]
        return (orientation, rate) if self._mounting is None else turn(self._mounting)


def into_frame(quaternion: jax.Array, vector: jax.Array) -> jax.Array:
    """Returns a vector of the world in the frame that the quaternion gives."""
    twice = 2 * jnp.cross(vector, quaternion[1:])
    return vector + quaternion[0] * twice + jnp.cross(twice, quaternion[1:])


def euler_angles(quaternion: jax.Array) -> jax.Array:
    """Returns roll, pitch and yaw, which are about the world's x, y and z in that order."""
    w, x, y, z = quaternion
    roll = jnp.arctan2(2 * (w * x + y * z), 1 - 2 * (x * x + y * y))
    pitch = jnp.arcsin(jnp.clip(2 * (w * y - z * x), -1, 1))
    yaw = jnp.arctan2(2 * (w * z + x * y), 1 - 2 * (y * y + z * z))
    return jnp.stack([roll, pitch, yaw])


def _place(model: mujoco.MjModel, base: int, name: str) -> tuple[int, np.ndarray | None]:
    """Returns the body of that name, or that of the site with how the site is turned on it."""
    places: dict[str, tuple[int, np.ndarray | None]] = {}
    for site in range(model.nsite):
        places[model.site(site).name] = int(model.site_bodyid[site]), model.site_quat[site]
    places |= {model.body(body).name: (body, None) for body in range(model.nbody)}
    places = {k: x for k, x in places.items() if k and model.body_rootid[x[0]] == base}
    if name not in places:
        raise UsageError(f"observation.imu: {unknown('body or site of the robot', name, places)}")
    return places[name]
