"""Two tasks whose observation hides part of the state, so that a policy needs a memory.

ppo-freeze train --env envs/partial.py:Cue --memory lstm
ppo-freeze train --env envs/partial.py:PositionsOnly --memory gru
"""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from brax import envs
from brax.envs.base import State, Wrapper


class Cue:
    """A sign is shown at the first step only. The last pays up to 1 for an action of that sign.

    A policy that forgets it can expect 0.
    """

    action_size = 1
    recipe: ClassVar[dict[str, Any]] = {
        "num_timesteps": 200_000,
        "episode_length": 100,
        "num_envs": 128,
        "batch_size": 32,
        "num_minibatches": 4,
        "unroll_length": 16,
        "num_updates_per_batch": 4,
        "learning_rate": 3e-3,
        "discounting": 0.97,
        "num_evals": 5,
        "policy_hidden_layer_sizes": (32,),
        "value_hidden_layer_sizes": (32,),
    }

    def __init__(self, steps: int = 10) -> None:
        self.steps = steps

    def reset(self, rng: jax.Array) -> State:
        sign, zero = jax.random.rademacher(rng, (), float), jnp.zeros(())
        return State(None, jnp.stack([sign, zero]), zero, zero, {}, {"sign": sign, "time": zero})

    def step(self, state: State, action: jax.Array) -> State:
        time = state.info["time"] + 1
        done = jnp.float32(time == self.steps)
        return state.replace(
            obs=jnp.stack([0.0, time / self.steps]),
            reward=done * state.info["sign"] * jnp.clip(action[0], -1, 1),
            done=done,
            info=state.info | {"time": time},
        )


class PositionsOnly(Wrapper):
    """Brax's inverted pendulum, or another of its robots, with no velocities in the observation."""

    recipe: ClassVar[dict[str, Any]] = {
        "num_timesteps": 1_000_000,
        "episode_length": 1000,
        "num_envs": 128,
        "batch_size": 32,
        "num_minibatches": 4,
        "unroll_length": 32,
        "num_updates_per_batch": 4,
        "learning_rate": 1e-3,
        "discounting": 0.99,
        "reward_scaling": 0.1,
        "normalize_observations": True,
        "num_evals": 5,
        "policy_hidden_layer_sizes": (64, 64),
        "value_hidden_layer_sizes": (64, 64),
    }

    def __init__(self, robot: str = "inverted_pendulum") -> None:
        super().__init__(envs.get_environment(robot, backend="positional"))

    def reset(self, rng: jax.Array) -> State:
        return self._hidden(self.env.reset(rng))

    def step(self, state: State, action: jax.Array) -> State:
        return self._hidden(self.env.step(state, action))

    def _hidden(self, state: State) -> State:
        return state.replace(obs=state.obs[: -self.env.sys.qd_size()])  # they come last
