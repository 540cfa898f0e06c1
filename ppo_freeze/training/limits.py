"""The limits of a run's residual: how much it may add, and where its base's action is clipped."""

import numpy as np
from brax.envs.base import Env

from ppo_freeze.config.run import Config
from ppo_freeze.errors import UsageError, warn
from ppo_freeze.networks.description import Description
from ppo_freeze.networks.residual import (
    DEFAULT_BOUND,
    has_residual,
    residual_bound,
    residual_constants,
    with_residual_constants,
)
from ppo_freeze.optim.schedules import peak
from ppo_freeze.params.tree import Tree
from ppo_freeze.sim.action_range import Range, action_range
from ppo_freeze.sim.legged.env import LeggedRobot
from ppo_freeze.sim.wrappers import core_of

# Deploy stacks clip actions here to stop a runaway. A working policy never comes near it.
_SAFETY_STOP = 100.0
_LARGEST = np.finfo(np.float32).max
_NOISE_DEVIATIONS = 2.5  # the mean may go as far as the noise explores
_PLAIN_WRAPPERS = (  # they pass each action on as it is
    "brax.envs.wrappers.training.wrap",
    "mujoco_playground._src.wrapper.wrap_for_brax_training",
)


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


def range_of(env: Env, config: Config) -> Range:
    """Returns the range that the env clips actions to, unless a user's wrapper may rescale them."""
    wrap = config.envs.wrap_env_fn
    name = f"{getattr(wrap, '__module__', '')}.{getattr(wrap, '__name__', '')}"
    if not config.envs.wrap_env or (wrap and name not in _PLAIN_WRAPPERS):
        return Range(np.array(-_LARGEST), np.array(_LARGEST))
    return _without_safety_stops(action_range(env))


def with_range(policy: Tree, env_range: Range, description: Description) -> Tree:
    """Returns the variables of a new residual, which clips its base's action as the env would."""
    own = _base_range(description)
    low, high = _overlap(own, env_range)
    if np.allclose(low, own.low) and np.allclose(high, own.high):
        return policy
    ends = {"low": low.astype(np.float32), "high": high.astype(np.float32)}
    return with_residual_constants(policy, residual_constants(policy) | ends)


def with_default_bound(
    policy: Tree, env: Env, env_range: Range, description: Description, config: Config
) -> Tree:
    """Returns the variables of a new residual, with a bound that suits the action's units.

    Those show in the action's range, in the noise and in the residual's scale. A robot from a file
    has its own units, those of `action_scale`, whatever the range is.
    """
    constants, scale = residual_constants(policy), config.objective.residual_scale
    sizes = [
        DEFAULT_BOUND,
        _NOISE_DEVIATIONS * description.options["init_noise_std"],
        float(constants["scale"] if scale is None else peak(scale, config.sizes.num_timesteps)),
    ]
    if not isinstance(core_of(env), LeggedRobot):
        own = _base_range(description)
        low, high = _overlap(_without_safety_stops(own) if description.graph else own, env_range)
        half_widths = np.where((low > -_LARGEST) & (high < _LARGEST), high / 2 - low / 2, 0)
        sizes.append(half_widths.max())
    bound = np.float32(f"{max(sizes):.3g}")
    return with_residual_constants(policy, constants | {"bound": bound})


def _base_range(description: Description) -> Range:
    spec = description.base_spec
    return Range(np.array(spec.get("low") or -_LARGEST), np.array(spec.get("high") or _LARGEST))


def _overlap(a: Range, b: Range) -> Range:
    return Range(np.maximum(a.low, b.low), np.minimum(a.high, b.high))


def _without_safety_stops(ends: Range) -> Range:
    low = np.where(ends.low > -_SAFETY_STOP, ends.low, -_LARGEST)
    high = np.where(ends.high < _SAFETY_STOP, ends.high, _LARGEST)
    return Range(low, high)
