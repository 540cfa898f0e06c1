"""The limits of a run's residual: how much it may add, and where its base's action is clipped."""

import numpy as np
from brax.envs.base import Env

from ppo_freeze.config.train import Config
from ppo_freeze.errors import UsageError, warn
from ppo_freeze.networks.description import Description
from ppo_freeze.networks.residual import (
    has_residual,
    residual_bound,
    residual_constants,
    with_residual_constants,
)
from ppo_freeze.params.tree import Tree
from ppo_freeze.training.action_range import action_range

# Deploy stacks clip actions here to stop a runaway. A working policy never comes near it.
_SAFETY_STOP = 100.0
_LARGEST = np.finfo(np.float32).max


def with_asked_bound(policy: Tree, config: Config, resumed: bool) -> Tree:
    """Returns the policy's variables with the option `residual_bound`, if that is set."""
    asked, own = config.networks.residual_bound, residual_bound(policy)
    if asked is None:
        if has_residual(policy) and own is None and not resumed:
            warn(
                "the residual was saved with no bound, and goes on without one so that it acts as "
                "it did. Set `residual_bound` before it runs on a robot"
            )
        return policy
    if not has_residual(policy):
        raise UsageError("`residual_bound`: the policy has no residual")
    bounded = with_residual_constants(
        policy, residual_constants(policy) | {"bound": np.float32(asked)}
    )
    if resumed and own != residual_bound(bounded):
        raise UsageError(
            f"`residual_bound`: the run was saved with {own or 'none'}, and {asked:g} would change "
            "what its policy does. Start a new run from it, with `init_from`"
        )
    return bounded


def with_range_of(env: Env, policy: Tree, description: Description) -> Tree:
    """Returns the variables of a new residual, which clips its base's action as the env would."""
    low, high = action_range(env)
    low = np.where(low > -_SAFETY_STOP, low, -_LARGEST)
    high = np.where(high < _SAFETY_STOP, high, _LARGEST)
    own_low = np.array(description.base_spec.get("low") or -_LARGEST)
    own_high = np.array(description.base_spec.get("high") or _LARGEST)
    cuts = (low > own_low) & ~np.isclose(low, own_low)
    cuts |= (high < own_high) & ~np.isclose(high, own_high)
    if not cuts.any():
        return policy
    ends = {"low": np.maximum(low, own_low), "high": np.minimum(high, own_high)}
    ends = {name: x.astype(np.float32) for name, x in ends.items()}
    return with_residual_constants(policy, residual_constants(policy) | ends)
