"""Pushing a robot every few seconds, by adding to the velocity of its base."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from brax.envs.base import Env, State
from mujoco import mjx

from ppo_freeze.errors import UsageError
from ppo_freeze.sim.fused.opaque import opaque_engines
from ppo_freeze.sim.shifts.delay import Physics, physics_of, with_physics
from ppo_freeze.sim.wrappers import mujoco_model_of

SECONDS_BETWEEN = (2.0, 4.0)


class Push(NamedTuple):
    """An episode's next push."""

    steps_left: jax.Array
    velocity: jax.Array  # along the floor, as a share of the shift's amount
    key: jax.Array  # of the one after


class Pusher:
    """Pushes depend on the episode's key alone, so two policies get the same ones."""

    def __init__(self, env: Env) -> None:
        model, seconds = mujoco_model_of(env), getattr(env, "dt", None)
        if model is None or seconds is None:
            raise UsageError("push needs an env with a `mujoco.MjModel`, and a `dt` in seconds")
        base = floating_base(model)
        if base is None:
            raise UsageError(
                "push needs a robot whose base has a free joint, and this one's has none"
            )
        with opaque_engines():
            start = jax.eval_shape(env.reset, jax.random.PRNGKey(0))
        if physics_of(start) is None:
            raise UsageError("push needs the env's physics in its `data` or `pipeline_state`")
        self._dof = int(model.body_dofadr[base])
        self._links = model.body_rootid[1:] == base
        self._steps_between = np.maximum(np.array(SECONDS_BETWEEN) / float(seconds), 1)

    def first_push(self, key: jax.Array) -> Push:
        """Returns one that may come at any time, so that short episodes have their share."""
        key, own = jax.random.split(key)
        push = self._next_push(key)
        return push._replace(steps_left=(push.steps_left * jax.random.uniform(own)).astype(int))

    def _next_push(self, key: jax.Array) -> Push:
        key, own = jax.random.split(key)
        wait, size, turn = jax.random.uniform(own, (3,))
        least, most = self._steps_between
        direction = jnp.stack([jnp.cos(2 * np.pi * turn), jnp.sin(2 * np.pi * turn)])
        return Push((least + wait * (most - least)).astype(int), size * direction, key)

    def step(self, state: State, push: Push, speed: jax.Array) -> tuple[State, Push]:
        """Returns the state before an env step, pushed if that is due, and the next push."""
        is_due = push.steps_left == 0
        velocity = jnp.where(is_due, speed * push.velocity, 0)
        state = with_physics(state, lambda physics: self._pushed(physics, velocity))
        push = jax.tree.map(lambda x, y: jnp.where(is_due, x, y), self._next_push(push.key), push)
        return state, push._replace(steps_left=push.steps_left - 1)

    def _pushed(self, physics: Physics, velocity: jax.Array) -> Physics:
        level = slice(self._dof, self._dof + 2)
        if isinstance(physics, mjx.Data):
            return physics.replace(qvel=physics.qvel.at[level].add(velocity))
        physics = physics.replace(qd=physics.qd.at[level].add(velocity))
        if not hasattr(physics, "xd_i"):
            return physics
        # This backend moves each link on its own.
        of_links = self._links[:, None] * jnp.append(velocity, 0)
        return physics.replace(
            xd=physics.xd.replace(vel=physics.xd.vel + of_links),
            xd_i=physics.xd_i.replace(vel=physics.xd_i.vel + of_links),
        )


def floating_base(model: mujoco.MjModel | None) -> int | None:
    """Returns the free body that carries the most joints, if there is one.

    One that carries none is a loose object, unless it is all that moves, as a drone is.
    """
    if model is None:
        return None
    free = model.jnt_bodyid[model.jnt_type == mujoco.mjtJoint.mjJNT_FREE]
    roots = model.body_rootid[model.jnt_bodyid]
    joints = {int(body): int(np.sum(roots == body)) for body in free}
    is_one_body = len(joints) == model.njnt == 1
    if not is_one_body and max(joints.values(), default=0) < 2:
        return None
    return max(joints, key=joints.__getitem__)
