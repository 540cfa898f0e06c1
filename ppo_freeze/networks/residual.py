"""A base policy, with or without a residual, as Brax's `PPONetworks`."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from brax.training import distribution, networks, types

from ppo_freeze.errors import UsageError
from ppo_freeze.networks.built_in import BuiltInNetworks
from ppo_freeze.networks.function import FunctionSpec, for_batches, function_spec
from ppo_freeze.networks.imported_critic import CriticSpec, fitting_keys, make_imported_critic
from ppo_freeze.networks.modules import (
    CONSTANTS,
    Actor,
    BaseSpec,
    Spec,
    fields_of_spec,
    memory_spec,
    spec_of,
)
from ppo_freeze.networks.policy import RecurrentNetwork
from ppo_freeze.networks.reading import Reader, shapes_of
from ppo_freeze.networks.recurrent import make_critic
from ppo_freeze.networks.wider import HINT, asked_columns, narrowed
from ppo_freeze.onnx.spec import GraphSpec
from ppo_freeze.params.tree import Tree, weights_of

BASE_MODULES = ("Encoder_0", "BCModel_0")
RESIDUAL = "ResidualPolicy_0"
DEFAULT_BOUND = 1.0
BASE_HAS_TRAINED = "; but the base has trained too, and nothing bounds that"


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
    residual_bound: float | None = None,
    init_noise_std: float = 0.1,
    policy_obs_key: str | None = None,
    value_obs_key: str | None = None,
    memory: str | None = None,
    memory_size: int = 128,
    imported_critic: CriticSpec | None = None,
    critic_weights: Tree = None,
    widen: bool = False,
    columns: Sequence[int] | None = None,
) -> BuiltInNetworks:
    """Returns networks on a base, with a residual if there are `policy_hidden_layer_sizes`.

    `spec` describes the base, or is a function that serves as one. An `imported_critic` is used
    if it fits the observations, in place of a new one with `value_hidden_layer_sizes`. With
    `widen`, the base may take only some entries of an observation: `columns`, or else the first.
    """
    shapes, preprocess = shapes_of(observation_size), preprocess_observations_fn
    find_columns = asked_columns()
    base, read_raw, raw_size = _base_for(spec, shapes, action_size, widen or bool(find_columns))
    widened = not isinstance(base, FunctionSpec) and raw_size > base.observation_size
    if widened and find_columns and not isinstance(base, FunctionSpec):
        columns = find_columns(base.obs_key, base.observation_size)
    read = Reader(shapes, policy_obs_key or base.obs_key, preprocess)
    read_for_critic = Reader(shapes, value_obs_key or base.obs_key, preprocess)
    residual_sizes = None if policy_hidden_layer_sizes is None else tuple(policy_hidden_layer_sizes)
    remembers = None if memory is None else memory_spec(memory, memory_size)
    bound = residual_bound or DEFAULT_BOUND
    constants = {"scale": np.array(residual_scale), "bound": np.array(bound)}
    if isinstance(base, BaseSpec) and base.squash == "none" and base.low:
        constants |= {"low": np.array(base.low), "high": np.array(base.high)}
    actor = Actor(base, residual_sizes, activation, constants, init_noise_std, remembers, columns)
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
        "spec": fields_of_spec(base),
        "policy_hidden_layer_sizes": residual_sizes,
        "value_hidden_layer_sizes": tuple(value_hidden_layer_sizes),
        "activation": activation,
        "init_noise_std": init_noise_std,
        "policy_obs_key": read.key,
        "value_obs_key": read_for_critic.key,
        **({"memory": remembers.cell, "memory_size": remembers.size} if remembers else {}),
    }
    if widened:
        options["widen"] = True
    if widened and columns:
        options["columns"] = list(columns)
    keys = fitting_keys(imported_critic, shapes, read_for_critic.key) if imported_critic else []
    keys = [key for key in keys if value_obs_key in (None, key)]
    if imported_critic and keys and not remembers:
        critic = make_imported_critic(imported_critic, Reader(shapes, keys[0]), critic_weights)
        options |= {"imported_critic": imported_critic, "value_obs_key": keys[0]}
    pretrained = weights is not None or callable(spec)
    actions = ClippedNormal(base)
    as_made = policy, actions, preprocess
    given = residual_bound is not None
    return BuiltInNetworks(policy, critic, actions, "base", options, as_made, pretrained, given)


def has_residual(policy: Tree) -> bool:
    return isinstance(policy, Mapping) and RESIDUAL in policy.get(CONSTANTS, {})


def residual_constants(policy: Tree) -> dict[str, jax.Array]:
    """Returns the constants that `ResidualPolicy` describes, or none if there is no residual."""
    return dict(policy[CONSTANTS][RESIDUAL]) if has_residual(policy) else {}


def with_residual_constants(policy: Tree, constants: Mapping[str, Any]) -> Tree:
    """Returns the policy's variables, in which the residual has these constants and no others."""
    return {**policy, CONSTANTS: {**policy[CONSTANTS], RESIDUAL: dict(constants)}}


def with_residual_of(saved: Tree, policy: Tree) -> Tree:
    """Returns `policy` with the constants of the residual in `saved`, if both have one."""
    if has_residual(saved) and has_residual(policy):
        return with_residual_constants(policy, residual_constants(saved))
    return policy


def residual_bound(policy: Tree) -> float | None:
    """Returns the most that the policy's residual adds to an action, or None if nothing says."""
    bound = residual_constants(policy).get("bound")
    return None if bound is None else float(str(np.float32(bound)))  # 0.3, not 0.30000001


def base_digest(policy: Tree) -> str:
    """Returns a digest of the base's weights."""
    digest = hashlib.sha256()
    for leaf in weights_of(policy):
        if leaf.path[0] in BASE_MODULES:
            digest.update(np.asarray(leaf.value, np.float32).tobytes())
    return digest.hexdigest()


def residual_in_words(policy: Tree, base_has_trained: bool = False) -> str:
    """Returns how far the policy can be from its base, or nothing if it has no residual."""
    constants, bound = residual_constants(policy), residual_bound(policy)
    if not constants:
        return ""
    if bound is None:
        return "has no bound, as it was saved"
    words = f"adds at most {bound:g} to each of the base's actions, on any input"
    if "low" in constants:
        low, high = np.min(constants["low"]), np.max(constants["high"])
        words += f", once that is clipped to its range, within {low:g} to {high:g}"
    if base_has_trained:
        words += BASE_HAS_TRAINED
    return words


def with_residual_scale(policy: Tree, scale: Any) -> Tree:
    """Returns the policy's variables with another scale, which is saved like any constant."""
    return with_residual_constants(policy, residual_constants(policy) | {"scale": scale})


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
