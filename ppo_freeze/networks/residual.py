"""A base policy, with or without a residual, as Brax's `PPONetworks`."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from brax.training import distribution, networks, types
from brax.training.agents.ppo.networks import PPONetworks
from flax import struct, traverse_util

from ppo_freeze.config.options import checked
from ppo_freeze.errors import UsageError, unknown
from ppo_freeze.networks.graph.spec import GraphSpec
from ppo_freeze.networks.modules import CONSTANTS, Actor, Spec, spec_of
from ppo_freeze.params.tree import Tree

BASE_MODULES = ("Encoder_0", "BCModel_0")


@struct.dataclass
class BaseNetworks(PPONetworks):
    """Brax's three parts, and what it takes to make them again."""

    options: dict[str, Any] = struct.field(pytree_node=False)
    pretrained: bool = struct.field(pytree_node=False)  # whether `init` returns a trained base


class ClippedNormal(distribution.NormalDistribution):
    """A normal distribution whose samples are scored as drawn, then clipped to bounds."""

    def __init__(self, spec: Spec) -> None:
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
    shapes = shapes_of(observation_size)
    base = _fitted(spec_of(spec), shapes, action_size)
    base_keys = (base.obs_keys if isinstance(base, GraphSpec) else None) or [base.obs_key]
    policy_key, value_key = policy_obs_key or base.obs_key, value_obs_key or base.obs_key
    residual_sizes = None if policy_hidden_layer_sizes is None else tuple(policy_hidden_layer_sizes)
    actor = Actor(base, residual_sizes, activation, residual_scale, init_noise_std)
    policy_size, value_size = (math.prod(_shape(shapes, key)) for key in (policy_key, value_key))

    def rows(obs: Any, key: str, normalizer: Any = None, *, raw: bool = False) -> jax.Array:
        """Returns one key's observations, flat. As in Brax, pixels are not normalized."""
        if isinstance(obs, Mapping):
            obs, raw = entries(obs)[key], raw or key.startswith("pixels/")
        if not raw and normalizer and isinstance(normalizer.mean, Mapping):
            for name in [key] if key in normalizer.mean else key.split("/"):
                normalizer = networks.normalizer_select(normalizer, name)
        obs = obs if raw else preprocess_observations_fn(obs, normalizer)
        return jax.lax.collapse(jnp.asarray(obs), obs.ndim - len(_shape(shapes, key)))

    def init(key: jax.Array) -> Tree:
        blank = jnp.zeros((1, base.observation_size)), jnp.zeros((1, policy_size))
        variables, trained = actor.init(key, *blank), jax.tree.map(jnp.asarray, weights or {})
        return {name: {**modules, **trained.get(name, {})} for name, modules in variables.items()}

    def apply(normalizer: Any, variables: Tree, obs: Any) -> Any:
        keys = base_keys if isinstance(obs, Mapping) else base_keys[:1]
        raw = jnp.concatenate([rows(obs, key, raw=True) for key in keys], axis=-1)
        return actor.apply(variables, raw, rows(obs, policy_key, normalizer))

    flat_critic = networks.make_value_network(
        value_size,
        hidden_layer_sizes=value_hidden_layer_sizes,
        activation=networks.ACTIVATION[activation],
    )

    def estimate(normalizer: Any, variables: Tree, obs: Any) -> jax.Array:
        return flat_critic.apply(None, variables, rows(obs, value_key, normalizer))

    critic = networks.FeedForwardNetwork(flat_critic.init, estimate)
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


def _fitted(base: Spec, shapes: Any, action_size: int) -> Spec:
    """Returns the base as it reads this env's observations. One of other sizes raises."""
    if isinstance(base, GraphSpec):
        return checked("base", lambda spec: spec.fitted(shapes, action_size), base)
    size = math.prod(_shape(shapes, base.obs_key))
    if (size, action_size) != (base.observation_size, base.action_size):
        raise UsageError(
            f"`base`: it takes {base.observation_size} observations and gives {base.action_size} "
            f"actions, but the env has {size} and {action_size}"
        )
    return base


def shapes_of(observation_size: Any) -> Any:
    """Returns each array's shape as a tuple. Brax gives a number for a flat one, and JSON lists."""
    if isinstance(observation_size, Mapping):
        return {key: shapes_of(size) for key, size in observation_size.items()}
    return tuple(np.ravel(observation_size).tolist())


def entries(tree: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arrays or shapes of nested dicts by their paths, such as `arm/angle`."""
    return traverse_util.flatten_dict(dict(tree), sep="/")


def _shape(shapes: Any, key: str) -> tuple[int, ...]:
    if not isinstance(shapes, Mapping):
        return shapes
    if key not in (shapes := entries(shapes)):
        raise UsageError(f"in this env, {unknown('observation', key, shapes)}")
    return shapes[key]
