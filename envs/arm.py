"""An arm that reaches for a target, on MJX, from its own MJCF file. Copy it to start your own.

    ppo-freeze train --env envs/arm.py:Arm

Each env has its own link masses and joint damping. Only the critic is told what they are.
"""

from pathlib import Path
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import mujoco
from brax.envs.base import State
from mujoco import mjx

SUBSTEPS = 2
TARGETS = (0.2, -0.3, 0.1), (0.4, 0.3, 0.4)  # the corners of the box that they are drawn from


class Arm:
    """An env needs `reset`, `step` and `action_size`, each for one env: the trainer batches it."""

    action_size = 3
    # The command line's defaults for this env. Paths are relative to this file.
    recipe: ClassVar = {
        "num_timesteps": 1_000_000,
        "episode_length": 100,
        "policy_obs_key": "state",
        "value_obs_key": "privileged_state",
        "randomization_fn": "arm.py:randomize",
    }

    def __init__(self) -> None:
        self.mj_model = mujoco.MjModel.from_xml_path(str(Path(__file__).with_name("arm.xml")))
        # Randomization and --env-shift swap this attribute, so read it anew in every call.
        self._mjx_model = mjx.put_model(self.mj_model, impl="jax")

    def reset(self, rng: jax.Array) -> State:
        pose_key, target_key = jax.random.split(rng)
        pose = jnp.array([0.0, -0.8, 1.4]) + jax.random.uniform(
            pose_key, (3,), minval=-0.3, maxval=0.3
        )
        low, high = jnp.array(TARGETS)
        target = jax.random.uniform(target_key, (3,), minval=low, maxval=high)
        data = mjx.make_data(self.mj_model, impl="jax").replace(qpos=pose)
        data = mjx.kinematics(self._mjx_model, data)
        zero = jnp.zeros(())
        metrics = {"distance_per_step": zero}  # a name that ends in per_step is averaged
        return State(data, self._observe(data, target), zero, zero, metrics, {"target": target})

    def step(self, state: State, action: jax.Array) -> State:
        data = state.pipeline_state.replace(ctrl=action)
        data = jax.lax.fori_loop(0, SUBSTEPS, lambda _, d: mjx.step(self._mjx_model, d), data)
        distance = jnp.linalg.norm(data.site_xpos[0] - state.info["target"])
        return state.replace(
            pipeline_state=data,
            obs=self._observe(data, state.info["target"]),
            reward=jnp.exp(-10 * distance) - 0.01 * jnp.sum(action**2),
            metrics={**state.metrics, "distance_per_step": distance},
        )

    def _observe(self, data: mjx.Data, target: jax.Array) -> dict[str, jax.Array]:
        state = jnp.concatenate([data.qpos, data.qvel, target, target - data.site_xpos[0]])
        hidden = [self._mjx_model.body_mass[1:], self._mjx_model.dof_damping]
        return {"state": state, "privileged_state": jnp.concatenate([state, *hidden])}


def randomize(model: mjx.Model, rng: jax.Array) -> tuple[mjx.Model, Any]:
    """A model for each key in `rng`, and which of its fields have that leading axis."""

    def draw(key: jax.Array) -> dict[str, jax.Array]:
        mass, damping = jax.random.uniform(key, (2,), minval=0.6, maxval=1.4)
        return {
            "body_mass": model.body_mass * mass,
            "body_inertia": model.body_inertia * mass,
            "dof_damping": model.dof_damping * damping,
        }

    fields = jax.vmap(draw)(rng)
    in_axes = jax.tree.map(lambda _: None, model).tree_replace(dict.fromkeys(fields, 0))
    return model.tree_replace(fields), in_axes
