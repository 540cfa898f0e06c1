"""What keeps a policy within limits: its residual's bound and range, and clipped observations."""

import dataclasses

import numpy as np
from brax.envs.base import Env
from brax.training.agents.ppo.networks import PPONetworks

from ppo_freeze.config.run import Config
from ppo_freeze.errors import UsageError, warn
from ppo_freeze.networks.description import Description
from ppo_freeze.networks.modules import BuiltInNetworks
from ppo_freeze.networks.normalizer import ClippedExcept
from ppo_freeze.networks.observations import from_keys
from ppo_freeze.networks.residual import (
    DEFAULT_BOUND,
    base_digest,
    has_residual,
    residual_bound,
    residual_constants,
    with_residual_constants,
)
from ppo_freeze.networks.units import Units
from ppo_freeze.optim.schedules import peak
from ppo_freeze.params.tree import Tree
from ppo_freeze.sim.action_range import Range, action_range
from ppo_freeze.store.policy import SavedPolicy
from ppo_freeze.training.loading import has_new_residual
from ppo_freeze.training.networks import Initialization

# Deploy stacks clip actions here to stop a runaway. A working policy never comes near it.
_SAFETY_STOP = 100.0
_LARGEST = np.finfo(np.float32).max
_NOISE_DEVIATIONS = 2.5  # the mean may go as far as the noise explores
_PLAIN_WRAPPERS = (  # they pass each action on as it is
    "brax.envs.wrappers.training.wrap",
    "mujoco_playground._src.wrapper.wrap_for_brax_training",
)


def limit_residual(
    initial: Initialization,
    config: Config,
    env: Env,
    saved: SavedPolicy | None,
    *,
    is_robot: bool,
    resumed: bool,
) -> None:
    """Gives the residual its limits. One that was loaded, from `saved`, keeps the range it had."""
    policy = initial.params.policy
    if has_new_residual(initial):
        env_range = _env_range(env, config)
        policy = _with_range(policy, env_range, initial.description)
        if isinstance(initial.networks, BuiltInNetworks) and not initial.networks.bound_given:
            policy = _with_default_bound(policy, env_range, initial.description, config, is_robot)
    policy = _with_asked_bound(policy, config, resumed)
    initial.params = initial.params.replace(policy=policy)

    # The base may train too, so note which one the bound is measured from.
    digest = saved.description.base_digest if saved else None
    if not (digest or resumed) and residual_bound(policy) is not None:
        digest = base_digest(policy)
    initial.description = dataclasses.replace(initial.description, base_digest=digest)


def clips_by_default(config: Config, networks: PPONetworks, is_robot: bool) -> bool:
    """Returns whether the networks clip what a new normalizer gives them.

    Brax's networks and the user's are left as Brax would run them, unless they are meant for a
    robot or learn from a teacher, and are not saved for Brax.
    """
    if isinstance(networks, BuiltInNetworks):
        return True
    beyond_brax = is_robot or config.teaching.teacher is not None
    return beyond_brax and not config.output.save_checkpoint_path


def clip_observations(initial: Initialization, resumed: SavedPolicy | None) -> None:
    """Makes the networks clip, and their description say so. A resumed run clips as it did."""
    if residual_bound(initial.params.policy) is not None:  # wherever its statistics came from
        initial.clipped_except = {key: [] for key in initial.normalizer.obs_keys}
    clipped_except: ClippedExcept = None
    if resumed:
        clipped_except = resumed.description.clipped_except
    elif initial.description.normalize_observations and initial.clipped_except:
        clipped_except = from_keys(dict(sorted(initial.clipped_except.items())))
    initial.description = dataclasses.replace(initial.description, clipped_except=clipped_except)
    initial.networks = initial.description.clipping(initial.networks)


def _with_asked_bound(policy: Tree, config: Config, resumed: bool) -> Tree:
    """Returns the policy's variables with the option `residual_bound`, if that is set."""
    asked = config.networks.residual_bound
    own = residual_bound(policy)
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


def _env_range(env: Env, config: Config) -> Range:
    """Returns the range that the env clips actions to, unless a user's wrapper may rescale them."""
    wrap = config.envs.wrap_env_fn
    name = f"{getattr(wrap, '__module__', '')}.{getattr(wrap, '__name__', '')}"
    if not config.envs.wrap_env or (wrap and name not in _PLAIN_WRAPPERS):
        return Range(np.array(-_LARGEST), np.array(_LARGEST))
    return _without_safety_stops(action_range(env))


def _with_range(policy: Tree, env_range: Range, description: Description) -> Tree:
    """Returns the variables of a new residual, which clips its base's action as the env would."""
    own = _base_range(description)
    low, high = _overlap(own, env_range)
    if np.allclose(low, own.low) and np.allclose(high, own.high):
        return policy
    ends = {"low": low.astype(np.float32), "high": high.astype(np.float32)}
    return with_residual_constants(policy, residual_constants(policy) | ends)


def _with_default_bound(
    policy: Tree, env_range: Range, description: Description, config: Config, is_robot: bool
) -> Tree:
    """Returns the variables of a new residual, with a bound that suits the action's units.

    A clone knows those. Otherwise they show in the action's range, in the noise and in the
    residual's scale. A robot from a file has its own units, those of `action_scale`, whatever the
    range is.
    """
    constants = residual_constants(policy)
    scale = config.objective.residual_scale
    units = Units.of_spec(description.base_spec)
    sizes = [
        DEFAULT_BOUND * units.widest,
        _NOISE_DEVIATIONS * description.options["init_noise_std"],
        float(constants["scale"] if scale is None else peak(scale, config.sizes.num_timesteps)),
    ]
    if not is_robot and units.are_plain:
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
