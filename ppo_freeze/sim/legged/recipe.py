"""The command line's options for a robot that a TOML file describes. It imports nothing slow."""

from collections.abc import Mapping
from typing import Any

# The env's rewards are multiplied by the time step.
_ALWAYS = {"reward_scaling": 10.0, "max_grad_norm": 1.0, "num_eval_envs": 64}
# docs/your-robot.md has what this scores on a Go1.
_FROM_SCRATCH = {
    "num_timesteps": 3_000_000,
    "entropy_cost": 5e-3,
    "value_obs_key": "privileged_state",
    "distribution_type": "normal",  # a joint's target has no bounds
}
_NOISE, _RATES = 0.6, (7e-4, 1e-4)


def robot_recipe(chosen: Mapping[str, Any], fine_tuning: bool) -> dict[str, Any]:
    """Returns what changes in the general recipe, given the options that the user has chosen."""
    if fine_tuning:
        return dict(_ALWAYS)
    recipe: dict[str, Any] = _ALWAYS | _FROM_SCRATCH
    values = recipe | dict(chosen)
    if values["distribution_type"] == "normal":
        recipe["init_noise_std"] = _NOISE
    steps = values["num_timesteps"]
    if steps and not (chosen.get("optimizer") or chosen.get("learning_rate_schedule")):
        recipe["learning_rate"] = tuple(zip((steps // 2, steps), _RATES, strict=True))
    return recipe
