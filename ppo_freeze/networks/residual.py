"""A base policy, with or without a residual, as Brax's `PPONetworks`."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from brax.training import distribution, networks, types

from ppo_freeze.errors import UsageError
from ppo_freeze.networks.built_in import BuiltInNetworks
from ppo_freeze.networks.function import FunctionSpec, for_batches, function_spec
from ppo_freeze.networks.graph.spec import GraphSpec
from ppo_freeze.networks.imported_critic import CriticSpec, fitting_keys, make_imported_critic
from ppo_freeze.networks.modules import CONSTANTS, Actor, Spec, memory_spec, spec_of
from ppo_freeze.networks.policy import RecurrentNetwork
from ppo_freeze.networks.reading import Reader, shapes_of
from ppo_freeze.networks.recurrent import make_critic
from ppo_freeze.networks.wider import HINT, is_widening, narrowed
from ppo_freeze.params.tree import Tree

BASE_MODULES = ("Encoder_0", "BCModel_0")


class ClippedNormal(distribution.NormalDistribution):
    """A normal distribution whose samples are scored as drawn, then clipped to bounds."""

    def __init__(self, spec: Spec | FunctionSpec) -> None:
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
    spec: Mapping[str, Any] | Callable[[Any], Any],
    weights: Tree = None,
    policy_hidden_layer_sizes: Sequence[int] | None = None,
    value_hidden_layer_sizes: Sequence[int] = (128, 128),
    activation: str = "swish",
    residual_scale: float = 1.0,
    init_noise_std: float = 0.1,
    policy_obs_key: str | None = None,
    value_obs_key: str | None = None,
    memory: str | None = None,
    memory_size: int = 128,
    imported_critic: CriticSpec | None = None,
    critic_weights: Tree = None,
    widen: bool = False,
) -> BuiltInNetworks:
    """Returns networks on a base, with a residual if there are `policy_hidden_layer_sizes`.

    `spec` describes the base, or is a function that serves as one. An `imported_critic` is used
    if it fits the observations, in place of a new one with `value_hidden_layer_sizes`. With
    `widen`, the base may take only the first entries of an observation.
    """
    shapes, preprocess = shapes_of(observation_size), preprocess_observations_fn
    base, read_raw, raw_size = _base_for(spec, shapes, action_size, widen or is_widening())
    read = Reader(shapes, policy_obs_key or base.obs_key, preprocess)
    read_for_critic = Reader(shapes, value_obs_key or base.obs_key, preprocess)
    residual_sizes = None if policy_hidden_layer_sizes is None else tuple(policy_hidden_layer_sizes)
    remembers = None if memory is None else memory_spec(memory, memory_size)
    actor = Actor(base, residual_sizes, activation, residual_scale, init_noise_std, remembers)
    blank, first = (jnp.zeros(raw_size), jnp.zeros(read.size)), actor.initial_state()

    def init(key: jax.Array) -> Tree:
        variables = actor.init(key, *blank, first)
        trained = jax.tree.map(jnp.asarray, weights or {})
        return {name: {**modules, **trained.get(name, {})} for name, modules in variables.items()}

    def step(normalizer: Any, variables: Tree, obs: Any, state: Any) -> Any:
        return actor.apply(variables, read_raw(obs), read(obs, normalizer), state)

    policy: Any = RecurrentNetwork(init, step, lambda: first)
    if not jax.tree.leaves(first):
        policy = networks.FeedForwardNetwork(
            init, lambda normalizer, variables, obs: step(normalizer, variables, obs, first)[0]
        )
    critic = make_critic(read_for_critic, value_hidden_layer_sizes, activation, remembers)
    options: dict[str, Any] = {
        "spec": dataclasses.asdict(base),
        "policy_hidden_layer_sizes": residual_sizes,
        "value_hidden_layer_sizes": tuple(value_hidden_layer_sizes),
        "activation": activation,
        "init_noise_std": init_noise_std,
        "policy_obs_key": read.key,
        "value_obs_key": read_for_critic.key,
        **({"memory": remembers.cell, "memory_size": remembers.size} if remembers else {}),
    }
    if not isinstance(base, FunctionSpec) and raw_size > base.observation_size:
        options["widen"] = True
    keys = fitting_keys(imported_critic, shapes, read_for_critic.key) if imported_critic else []
    keys = [key for key in keys if value_obs_key in (None, key)]
    if imported_critic and keys and not remembers:
        critic = make_imported_critic(imported_critic, Reader(shapes, keys[0]), critic_weights)
        options |= {"imported_critic": imported_critic, "value_obs_key": keys[0]}
    pretrained = weights is not None or callable(spec)
    return BuiltInNetworks(policy, critic, ClippedNormal(base), "base", options, pretrained)


def has_residual(policy: Tree) -> bool:
    return isinstance(policy, Mapping) and "ResidualPolicy_0" in policy.get(CONSTANTS, {})


def with_residual_scale(policy: Tree, scale: Any) -> Tree:
    """Returns the policy's variables with another scale, which is saved like any constant."""
    return {**policy, CONSTANTS: {**policy[CONSTANTS], "ResidualPolicy_0": {"scale": scale}}}


def _base_for(
    spec: Any, shapes: Any, action_size: int, widen: bool
) -> tuple[Spec | FunctionSpec, Any, int]:
    """Returns the base in this env, what reads `Actor`'s raw input, and that input's size."""
    if callable(spec):
        return function_spec(spec, shapes, action_size), for_batches(spec, shapes), action_size
    base = spec_of(spec)
    key, *others = getattr(base, "obs_keys", None) or [base.obs_key]
    narrow = None if others else narrowed(shapes, key, base.observation_size)
    try:
        base = _fitted(base, narrow if widen and narrow else shapes, action_size)
    except UsageError as error:
        hint = f".\n  {HINT}" if narrow and action_size == base.action_size else ""
        raise UsageError(f"`base`: {error}{hint}") from None
    keys = getattr(base, "obs_keys", None) or [base.obs_key]

    def read(obs: Any) -> jax.Array:
        own = keys if isinstance(obs, Mapping) else keys[:1]
        return jnp.concatenate([Reader(shapes, key)(obs) for key in own], axis=-1)

    wide = widen and narrow and keys == [key]
    return base, read, Reader(shapes, key).size if wide else base.observation_size


def _fitted(base: Spec, shapes: Any, action_size: int) -> Spec:
    if isinstance(base, GraphSpec):
        return base.fitted(shapes, action_size)
    size = Reader(shapes, base.obs_key).size
    if (size, action_size) != (base.observation_size, base.action_size):
        raise UsageError(
            f"it takes {base.observation_size} observations and gives {base.action_size} "
            f"actions, but the env has {size} and {action_size}"
        )
    return base
