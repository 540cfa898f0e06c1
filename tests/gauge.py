"""An env that shows its model and its `info`, and has no physics to compile."""

import jax
import jax.numpy as jnp
import mujoco
from brax.envs.base import State
from mujoco import mjx

XML = """<mujoco><worldbody><body name="cart"><joint name="rail" type="slide"/>
<geom size="0.1" mass="2"/></body></worldbody>
<actuator><motor name="motor" joint="rail"/></actuator></mujoco>"""


class Gauge:
    """Observes the motor's gain, the cart's mass and the action that arrived, and pays the gain."""

    action_size = 1

    def __init__(self, concrete=False):
        self.mj_model, self.concrete = mujoco.MjModel.from_xml_string(XML), concrete
        self._mjx_model = mjx.put_model(self.mj_model)

    def reset(self, rng):
        zero = jnp.zeros(())
        metrics = {"mass_error": zero, "success": zero, "other": zero}
        return State(None, self._obs(zero), zero, zero, metrics, {"luck": jax.random.normal(rng)})

    def step(self, state, action):
        obs = self._obs(action[0])
        metrics = {"mass_error": obs[1], "success": jnp.ones(()), "other": state.info["luck"]}
        return state.replace(obs=obs, reward=obs[0], metrics=metrics)

    def _obs(self, action):
        gain = self._mjx_model.actuator_gainprm
        gain = gain.tolist()[0][0] if self.concrete else gain[0, 0]
        return jnp.stack([gain, self._mjx_model.body_mass[1], action])


class School:
    """Pays for one entry of its `info`. Each step raises the two levels by one."""

    action_size = 1

    def __init__(self, pays="level"):
        self.pays = pays

    def reset(self, rng):
        info = {"level": 100.0, "AutoResetWrapper_preserve_info": 100.0, "training_steps": 0}
        zero = jnp.zeros(())
        return State(None, jnp.zeros(1), zero, zero, {}, jax.tree.map(jnp.asarray, info))

    def step(self, state, action):
        info = {name: x + 1 for name, x in state.info.items()}
        return state.replace(reward=state.info[self.pays] * 1.0, info=info)
