"""A peg of 6 mm and a hole of 7, with a reward only for success, and an expert with a shaky hand.

    ppo-freeze collect envs/peg.py:expert --env envs/peg.py:Peg --episodes 25 --noise 0.001
    ppo-freeze bc --demos demos.npz --out runs/clone
    ppo-freeze train --env envs/peg.py:Peg --base runs/clone --freeze Encoder_0,BCModel_0

An action moves the hand's target, in metres. A peg that misses by 2 mm sticks on the rim.
"""

from pathlib import Path
from typing import ClassVar

import jax
import jax.numpy as jnp
import mujoco
from brax.envs.base import State
from mujoco import mjx

SUBSTEPS = 4
LONGEST_STEP = 0.003
LEAD = 0.01  # how far the target may be from the hand, which limits the force to 5 N
RIM, SEATED = 0.03, 0.005  # heights of the peg's tip
HAND, HOLE, TARGET = slice(0, 3), slice(10, 12), slice(12, 15)  # in the observation


class Peg:
    """An episode ends when the peg is seated, with a reward of 1."""

    action_size = 3
    recipe: ClassVar = {"episode_length": 60}

    def __init__(self) -> None:
        self.mj_model = mujoco.MjModel.from_xml_path(str(Path(__file__).with_name("peg.xml")))
        self._mjx_model = mjx.put_model(self.mj_model, impl="jax")
        self.dt = SUBSTEPS * self.mj_model.opt.timestep

    def reset(self, rng: jax.Array) -> State:
        hole, hand = jax.random.uniform(rng, (2, 2), minval=-0.03, maxval=0.03)
        hand = jnp.append(hand, 2 * RIM)
        data = mjx.make_data(self.mj_model, impl="jax").replace(
            qpos=jnp.append(hand, jnp.zeros(2)), ctrl=hand, mocap_pos=jnp.append(hole, 0)[None]
        )
        zero = jnp.zeros(())
        return State(data, _observe(data), zero, zero, {"success": zero})

    def step(self, state: State, action: jax.Array) -> State:
        data = state.pipeline_state
        target = data.ctrl + jnp.clip(action, -LONGEST_STEP, LONGEST_STEP)
        data = data.replace(ctrl=jnp.clip(target, data.qpos[HAND] - LEAD, data.qpos[HAND] + LEAD))
        data = jax.lax.fori_loop(0, SUBSTEPS, lambda _, d: mjx.step(self._mjx_model, d), data)
        is_over_hole = jnp.linalg.norm(data.qpos[:2] - data.mocap_pos[0, :2]) < LEAD
        success = (is_over_hole & (data.qpos[2] < SEATED)).astype(float)
        return state.replace(
            pipeline_state=data,
            obs=_observe(data),
            reward=success,
            done=success,
            metrics={**state.metrics, "success": success},
        )


def _observe(data: mjx.Data) -> jax.Array:
    return jnp.concatenate([data.qpos, data.qvel, data.mocap_pos[0, :2], data.ctrl])


def expert(obs: jax.Array) -> jax.Array:
    """Moves over the hole and then down. It lifts the peg again if that lands on the rim."""
    miss = jnp.linalg.norm(obs[HOLE] - obs[HAND][:2])
    is_aligned = (miss < 0.0015) | (obs[HAND][2] < RIM - 0.003)
    height = jnp.where(is_aligned, -0.005, RIM + 0.004)
    return jnp.clip(0.3 * (jnp.append(obs[HOLE], height) - obs[TARGET]), -0.002, 0.002)
