"""The Go1 with one more observation, `onboard`, which lacks the trunk's linear velocity.

Playground's published policy reads that velocity, which no sensor of the real robot measures.
"""

from typing import Any, ClassVar

from brax.envs.base import Wrapper

import ppo_freeze


class Onboard(Wrapper):
    recipe: ClassVar[dict[str, Any]] = {
        "num_timesteps": 1_500_000,
        "reward_scaling": 10.0,
        "policy_obs_key": "onboard",
        "value_obs_key": "privileged_state",
    }

    def __init__(self) -> None:
        super().__init__(ppo_freeze.load_env("Go1JoystickFlatTerrain"))

    def reset(self, rng: Any) -> Any:
        return self._observed(self.env.reset(rng))

    def step(self, state: Any, action: Any) -> Any:
        own = {key: x for key, x in state.obs.items() if key != "onboard"}
        return self._observed(self.env.step(state.replace(obs=own), action))

    def _observed(self, state: Any) -> Any:
        return state.replace(obs={**state.obs, "onboard": state.obs["state"][3:]})
