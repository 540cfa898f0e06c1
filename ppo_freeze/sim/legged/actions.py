"""From the policy's action to the servos' targets: clips, a filter, the scale and the offset."""

import jax
import jax.numpy as jnp
import numpy as np

from ppo_freeze.errors import UsageError
from ppo_freeze.sim.legged.description import Clip, Joints
from ppo_freeze.sim.legged.robot import Robot


class Actions:
    """Its methods are the stages that an action passes, in their order."""

    def __init__(self, joints: Joints, robot: Robot) -> None:
        self._joints, self._robot = joints, robot
        self._action_clip = _ends("joints.action_clip", joints.action_clip, len(robot.qpos))
        self._target_clip = _ends("joints.target_clip", joints.target_clip, len(robot.qpos))

    def clipped(self, action: jax.Array) -> jax.Array:
        return jnp.clip(action, *self._action_clip) if self._action_clip else action

    def filtered(self, action: jax.Array, before: jax.Array) -> jax.Array:
        """Returns the action, mixed with what this gave a step `before`."""
        share = self._joints.action_filter
        return share * before + (1 - share) * action if share else action

    def controls(self, action: jax.Array, qpos: jax.Array) -> jax.Array:
        """Returns each actuator's target: a position, or for a wheel a velocity."""
        robot = self._robot
        offsets = robot.targets[robot.actuators]
        if self._joints.relative_to == "position":
            offsets = jnp.where(robot.is_wheel, 0, qpos[robot.qpos])
        targets = offsets + robot.action_scale * action
        if self._target_clip:
            targets = jnp.clip(targets, *self._target_clip)
        return jnp.asarray(robot.targets).at[robot.actuators].set(targets)


def _ends(key: str, clip: Clip | None, joints: int) -> tuple[np.ndarray, np.ndarray] | None:
    if clip is None:
        return None
    if isinstance(clip, tuple) and len(clip) != joints:
        raise UsageError(f"{key}: expected one number or {joints} ranges, got {len(clip)}")
    ranges = np.array(clip if isinstance(clip, tuple) else [(-clip, clip)] * joints)
    return ranges[:, 0], ranges[:, 1]
