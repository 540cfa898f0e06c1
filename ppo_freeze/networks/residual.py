"""A base policy, with or without a residual, as Brax's `PPONetworks`."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from brax.training import distribution, networks, types
from brax.training.agents.ppo.networks import PPONetworks
from flax import struct

from ppo_freeze.errors import UsageError, unknown
from ppo_freeze.networks.modules import CONSTANTS, Actor, BaseSpec
from ppo_freeze.params.tree import Tree

BASE_MODULES = ("Encoder_0", "BCModel_0")


@struct.dataclass
class BaseNetworks(PPONetworks):
    """Brax's three parts, and what it takes to make them again."""

    options: dict[str, Any] = struct.field(pytree_node=False)
    pretrained: bool = struct.field(pytree_node=False)  # whether `init` returns a trained base


class ClippedNormal(distribution.NormalDistribution):
    """A normal distribution whose samples are scored as drawn, then clipped to bounds."""

    def __init__(self, spec: BaseSpec) -> None:
        super().__init__(spec.action_size)
        self._spec = spec

    def postprocess(self, event: jax.Array) -> jax.Array:
        if self._spec.low is None:
            return event
        return jnp.clip(event, jnp.array(self._spec.low), jnp.array(self._spec.high))


def make_base_networks(
    observation_size: types.ObservationSize,
    action_size: int,
    preprocess_observations_fn: Callable[..., Any] = types.identity_observation_preprocessor,
    *,
    spec: Mapping[str, Any],
    weights: Tree = None,
    policy_hidden_layer_sizes: Sequence[int] | None = None,
    value_hidden_layer_sizes: Sequence[int] = (128, 128),
    activation: str = "swish",
    residual_scale: float = 1.0,
    init_noise_std: float = 0.1,
    policy_obs_key: str | None = None,
    value_obs_key: str | None = None,
) -> BaseNetworks:
    """The base that `spec` describes, under a residual if it has `policy_hidden_layer_sizes`."""
    base = BaseSpec.of(spec)
    policy_key, value_key = policy_obs_key or base.obs_key, value_obs_key or base.obs_key
    sizes = [_size(observation_size, key) for key in (base.obs_key, policy_key, value_key)]
    if (sizes[0], action_size) != (base.observation_size, base.action_size):
        raise UsageError(
            f"`base`: it takes {base.observation_size} observations and gives {base.action_size} "
            f"actions, but the env has {sizes[0]} and {action_size}"
        )
    residual_sizes = None if policy_hidden_layer_sizes is None else tuple(policy_hidden_layer_sizes)
    actor = Actor(base, residual_sizes, activation, residual_scale, init_noise_std)

    def init(key: jax.Array) -> Tree:
        variables = actor.init(key, jnp.zeros((1, sizes[0])), jnp.zeros((1, sizes[1])))
        trained = jax.tree.map(jnp.asarray, weights or {})
        return {name: {**modules, **trained.get(name, {})} for name, modules in variables.items()}

    def apply(normalizer: Any, variables: Tree, obs: Any) -> Any:
        raw = obs
        if isinstance(obs, Mapping):
            raw, obs = obs[base.obs_key], obs[policy_key]
            normalizer = normalizer and networks.normalizer_select(normalizer, policy_key)
        return actor.apply(variables, raw, preprocess_observations_fn(obs, normalizer))

    critic = networks.make_value_network(
        observation_size,
        preprocess_observations_fn,
        value_hidden_layer_sizes,
        networks.ACTIVATION[activation],
        value_key,
    )
    options = {
        "spec": dataclasses.asdict(base),
        "policy_hidden_layer_sizes": residual_sizes,
        "value_hidden_layer_sizes": tuple(value_hidden_layer_sizes),
        "activation": activation,
        "init_noise_std": init_noise_std,
        "policy_obs_key": policy_key,
        "value_obs_key": value_key,
    }
    policy = networks.FeedForwardNetwork(init, apply)
    return BaseNetworks(policy, critic, ClippedNormal(base), options, weights is not None)


def has_residual(policy: Tree) -> bool:
    return isinstance(policy, Mapping) and "ResidualPolicy_0" in policy.get(CONSTANTS, {})


def with_residual_scale(policy: Tree, scale: Any) -> Tree:
    """The policy's variables with another scale, which is saved with them like any constant."""
    return {**policy, CONSTANTS: {**policy[CONSTANTS], "ResidualPolicy_0": {"scale": scale}}}


def _size(observation_size: types.ObservationSize, key: str) -> int:
    if isinstance(observation_size, Mapping):
        if key not in observation_size:
            raise UsageError(f"in this env, {unknown('observation', key, observation_size)}")
        observation_size = observation_size[key]
    return int(np.ravel(observation_size)[-1])
