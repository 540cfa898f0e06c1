"""The toy env with a MuJoCo model, so that it can be drawn: a red ball on a plane."""

from typing import NamedTuple

import jax
import mujoco
import toy

MODEL = """
<mujoco><worldbody>
  <geom type="plane" size="20 20 1"/>
  <body name="ball" pos="0 0 0.1">
    <joint type="slide" axis="1 0 0"/><joint type="slide" axis="0 1 0"/>
    <geom size="0.1" rgba="1 0 0 1"/>
  </body>
</worldbody></mujoco>
"""


class Joints(NamedTuple):
    q: jax.Array


class Poseless(toy.Point):
    mj_model = mujoco.MjModel.from_xml_string(MODEL)


class Puck(Poseless):
    dt = 0.05

    def reset(self, rng):
        state = super().reset(rng)
        return state.replace(pipeline_state=Joints(state.pipeline_state))

    def step(self, state, action):
        state = super().step(state.replace(pipeline_state=state.pipeline_state.q), action)
        return state.replace(pipeline_state=Joints(state.pipeline_state))
