"""Playground's Panda picking up a cube, with a measure of success and a scripted expert.

    ppo-freeze collect envs/panda.py:expert --env envs/panda.py:PickCube --episodes 40
    ppo-freeze bc --demos demos.npz --out runs/clone
    ppo-freeze train --env envs/panda.py:PickCube --base runs/clone --freeze Encoder_0,BCModel_0

It needs the extra `playground`, and the robot's files.
"""

from typing import ClassVar

import jax
import jax.numpy as jnp
import mujoco
from brax.envs.base import State, Wrapper

import ppo_freeze

NEAR = 0.05  # of the target, in metres
# Where the observation has the joints, the cube, the gripper, the way from there to the cube and on
# to the target.
JOINTS, FINGER, CUBE, GRIPPER = slice(0, 7), 7, slice(9, 12), slice(31, 34)
TO_CUBE, TO_TARGET = slice(46, 49), slice(49, 52)


class PickCube(Wrapper):
    """Adds the metric `success`, which is all that an env needs for runs to report and seek it."""

    recipe: ClassVar = {"episode_length": 150}

    def __init__(self) -> None:
        super().__init__(ppo_freeze.load_env("PandaPickCube"))
        self._home = mujoco.MjData(self.mj_model)
        self._home.qpos = self.mj_model.keyframe("home").qpos
        mujoco.mj_kinematics(self.mj_model, self._home)

    def reset(self, rng: jax.Array) -> State:
        # Playground's first observation has zeros for the gripper and the cube. No robot's has.
        state = self.env.reset(rng)
        home, cube = self._home, self.mj_model.body("box").id
        data = state.data.replace(
            xpos=jnp.array(home.xpos).at[cube].set(state.data.qpos[CUBE]),
            xmat=jnp.array(home.xmat),
            site_xpos=jnp.array(home.site_xpos),
            site_xmat=jnp.array(home.site_xmat),
        )
        return _with_success(state.replace(obs=self.env._get_obs(data, state.info)))

    def step(self, state: State, action: jax.Array) -> State:
        return _with_success(self.env.step(state, action))


def _with_success(state: State) -> State:
    is_there = jnp.linalg.norm(state.obs[TO_TARGET]) < NEAR
    return state.replace(metrics={**state.metrics, "success": is_there.astype(float)})


def expert(obs: jax.Array) -> jax.Array:
    """Moves over the cube and down, closes the fingers, and carries the cube to the target."""
    gripper, to_cube = obs[GRIPPER], obs[TO_CUBE]
    aside, above = jnp.linalg.norm(to_cube[:2]), -to_cube[2]
    is_around = (aside < 0.025) & (above < 0.015)
    is_held = (aside < 0.04) & (above < 0.04) & (obs[FINGER] < 0.024)
    clearance = jnp.clip(3 * (aside - 0.025), 0, 0.1)
    way = jnp.where(is_held, obs[TO_TARGET], to_cube + jnp.array([0, 0, clearance]))
    turns = 4 * (_pose_at(gripper + way) - obs[JOINTS])
    turns /= jnp.maximum(jnp.abs(turns).max(), 1)
    return jnp.append(turns, jnp.where(is_around | is_held, -1.0, 1.0))


def _pose_at(place: jax.Array) -> jax.Array:
    """Returns the joints' angles at which the gripper is there. Far out, it tilts to reach."""
    upper_arm, forearm = jnp.array([0.0825, 0.316]), jnp.array([0.384, 0.0825])
    heading, radius = jnp.arctan2(place[1], place[0]), jnp.linalg.norm(place[:2])
    tilt = jnp.clip(3 * (radius - 0.6), 0, 0.8)
    hand = 0.225 * jnp.array([jnp.sin(tilt + 0.402), -jnp.cos(tilt + 0.402)])
    wrist = jnp.array([radius, place[2] - 0.333]) - hand
    a, b = jnp.linalg.norm(upper_arm), jnp.linalg.norm(forearm)
    c = jnp.clip(jnp.linalg.norm(wrist), 0.2, 0.998 * (a + b))
    at_shoulder = jnp.arccos((a**2 + c**2 - b**2) / (2 * a * c))
    at_elbow = jnp.arccos((a**2 + b**2 - c**2) / (2 * a * b))
    shoulder = _slope(upper_arm) - _slope(wrist) - at_shoulder
    elbow = at_elbow + _slope(upper_arm) - _slope(forearm) - 1.5 * jnp.pi
    bend, twist = shoulder - elbow + tilt, heading * jnp.cos(tilt) - jnp.pi / 4
    return jnp.array([heading, shoulder, 0, elbow, 0, bend, twist])


def _slope(link: jax.Array) -> jax.Array:
    return jnp.arctan2(link[1], link[0])
