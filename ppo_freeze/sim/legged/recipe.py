"""The command line's options for a robot that a TOML file describes. It imports nothing slow."""

from collections.abc import Mapping
from typing import Any

# The env's rewards are multiplied by the time step.
_ALWAYS = {"reward_scaling": 10.0, "max_grad_norm": 1.0}


def robot_recipe(chosen: Mapping[str, Any], fine_tuning: bool) -> dict[str, Any]:
    """Returns what changes in the general recipe, given the options that the user has chosen."""
    return _ALWAYS | ({} if fine_tuning else {"value_obs_key": "privileged_state"})
