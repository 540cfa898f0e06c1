"""A base policy, with or without a residual, as Brax's `PPONetworks`."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from brax.training import distribution, networks, types
from jax.typing import ArrayLike

from ppo_freeze.networks.base import BaseFunction, asked_columns, fit_base
from ppo_freeze.networks.chunks import queue_for
from ppo_freeze.networks.modules import (
    Actor,
    BaseSpec,
    BuiltInNetworks,
    FunctionSpec,
    Spec,
    fields_of_spec,
    memory_spec,
)
from ppo_freeze.networks.observations import (
    Observation,
    ObservationShapes,
    Preprocess,
    Reader,
    Statistics,
    entries,
    has_keys,
    shapes_of,
)
from ppo_freeze.networks.policy import Logits, RecurrentNetwork
from ppo_freeze.networks.recurrent import make_critic
from ppo_freeze.networks.units import Units
from ppo_freeze.params.tree import BASE_MODULES, CONSTANTS, Tree, weights_of

RESIDUAL = "ResidualPolicy_0"
DEFAULT_BOUND = 1.0
BASE_HAS_TRAINED = "; but the base has trained too, and nothing bounds that"
# A critic that was trained with an imported policy: its hidden layers' `sizes` and `activation`,
# and the `mean` and `std` of each input.
CriticSpec = Mapping[str, Any]


class ClippedNormal(distribution.NormalDistribution):
    """A normal distribution whose samples are scored as drawn, then clipped to bounds."""

    def __init__(self, spec: Spec | FunctionSpec) -> None:
        super().__init__(spec.action_size)
        self._spec = spec
        self.units = Units.of_spec(vars(spec))

    def postprocess(self, event: jax.Array) -> jax.Array:
        if self._spec.low is None:
            return event
        return jnp.clip(event, jnp.array(self._spec.low), jnp.array(self._spec.high))


def units_of(actions: distribution.ParametricDistribution) -> Units:
    """Returns the units of a policy's actions, which are 1 unless it is a clone or built on one."""
    return actions.units if isinstance(actions, ClippedNormal) else Units.of_spec({})


def make_base_networks(
    observation_size: types.ObservationSize,
    action_size: int,
    preprocess_observations_fn: Preprocess = types.identity_observation_preprocessor,
    *,
    spec: Mapping[str, Any] | BaseFunction,
    weights: Tree = None,
    policy_hidden_layer_sizes: Sequence[int] | None = None,
    value_hidden_layer_sizes: Sequence[int] = (128, 128),
    activation: str = "swish",
    residual_scale: float | None = None,
    residual_bound: float | None = None,
    init_noise_std: float | None = None,
    execute_steps: int | None = None,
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
    base, read_raw, raw_size = fit_base(spec, shapes, action_size, widen or bool(find_columns))
    widened = False
    if not isinstance(base, FunctionSpec) and raw_size > base.observation_size:
        widened = True
        if find_columns:
            columns = find_columns(base.obs_key, base.observation_size)
    read = Reader(shapes, policy_obs_key or base.obs_key, preprocess)
    read_for_critic = Reader(shapes, value_obs_key or base.obs_key, preprocess)
    residual_sizes = None if policy_hidden_layer_sizes is None else tuple(policy_hidden_layer_sizes)
    remembers = None if memory is None else memory_spec(memory, memory_size)
    actions = ClippedNormal(base)
    units = actions.units
    init_noise_std = init_noise_std or 0.1 * units.widest
    scale = units.widest if residual_scale is None else residual_scale
    bound = residual_bound or DEFAULT_BOUND * units.widest
    constants = {"scale": np.array(scale), "bound": np.array(bound)}
    if not units.are_plain:
        constants |= {"center": units.center, "unit": units.size, "share": units.shares}
    if isinstance(base, BaseSpec) and base.squash == "none" and base.low:
        constants |= {"low": np.array(base.low), "high": np.array(base.high)}
    queue = queue_for(base.chunk, execute_steps, action_size)
    noise = init_noise_std * units.shares
    actor = Actor(base, residual_sizes, activation, constants, noise, remembers, queue, columns)
    policy = _policy_network(actor, weights, read_raw, raw_size, read)
    critic = make_critic(read_for_critic, value_hidden_layer_sizes, activation, remembers)
    options: dict[str, Any] = {
        "spec": fields_of_spec(base),
        "policy_hidden_layer_sizes": residual_sizes,
        "value_hidden_layer_sizes": tuple(value_hidden_layer_sizes),
        "activation": activation,
        "init_noise_std": init_noise_std,
        "policy_obs_key": read.key,
        "value_obs_key": read_for_critic.key,
    }
    if remembers:
        options |= {"memory": remembers.cell, "memory_size": remembers.size}
    if base.chunk > 1:
        options["execute_steps"] = queue.steps
    if widened:
        options["widen"] = True
    if widened and columns:
        options["columns"] = list(columns)
    if imported_critic and not remembers:
        keys = _fitting_keys(imported_critic, shapes, read_for_critic.key)
        keys = [key for key in keys if value_obs_key in (None, key)]
        if keys:
            critic = _imported_critic(imported_critic, Reader(shapes, keys[0]), critic_weights)
            options |= {"imported_critic": imported_critic, "value_obs_key": keys[0]}
    return BuiltInNetworks(
        policy,
        critic,
        actions,
        kind="base",
        options=options,
        as_made=(policy, actions, preprocess),
        pretrained=weights is not None or callable(spec),
        bound_given=residual_bound is not None,
    )


def _policy_network(
    actor: Actor,
    base_weights: Tree,
    read_raw: Callable[[Observation], jax.Array],
    raw_size: int,
    read: Reader,
) -> networks.FeedForwardNetwork | RecurrentNetwork:
    """Returns the actor as a network, whose first variables include the base's weights."""
    blank_inputs = jnp.zeros(raw_size), jnp.zeros(read.size)
    first_state = actor.initial_state()

    def init(key: jax.Array) -> Tree:
        variables = actor.init(key, *blank_inputs, first_state)
        trained = jax.tree.map(jnp.asarray, base_weights or {})
        return {name: {**modules, **trained.get(name, {})} for name, modules in variables.items()}

    def step(
        statistics: Statistics, variables: Tree, obs: Observation, state: Tree
    ) -> tuple[Logits, Tree]:
        return actor.apply(variables, read_raw(obs), read(obs, statistics), state)

    def apply(statistics: Statistics, variables: Tree, obs: Observation) -> Logits:
        return step(statistics, variables, obs, first_state)[0]

    if jax.tree.leaves(first_state):
        return RecurrentNetwork(init, step, lambda: first_state)
    return networks.FeedForwardNetwork(init, apply)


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
    if "share" in constants:
        words += f" ({', '.join(f'{x:.3g}' for x in bound * np.asarray(constants['share']))})"
    if "low" in constants:
        low, high = np.min(constants["low"]), np.max(constants["high"])
        words += f", once that is clipped to its range, within {low:g} to {high:g}"
    if base_has_trained:
        words += BASE_HAS_TRAINED
    return words


def with_residual_scale(policy: Tree, scale: ArrayLike) -> Tree:
    """Returns the policy's variables with another scale, which is saved like any constant."""
    return with_residual_constants(policy, residual_constants(policy) | {"scale": scale})


def _fitting_keys(critic: CriticSpec, shapes: ObservationShapes, first: str) -> list[str]:
    """Returns the observations as wide as an imported critic's input, the likeliest first."""
    keys = list(entries(shapes)) if has_keys(shapes) else [first]
    keys.sort(key=lambda key: (key != "privileged_state", key != first))
    return [key for key in keys if Reader(shapes, key).size == len(critic["mean"])]


def _imported_critic(
    critic: CriticSpec, read: Reader, weights: Tree
) -> networks.FeedForwardNetwork:
    """Returns an imported critic as Brax's value MLP, behind its own fixed statistics."""
    mean = np.array(critic["mean"], np.float32)
    std = np.array(critic["std"], np.float32)
    mlp = networks.make_value_network(
        read.size,
        hidden_layer_sizes=critic["sizes"],
        activation=networks.ACTIVATION[critic["activation"]],
    )
    return networks.FeedForwardNetwork(
        lambda key: jax.tree.map(jnp.asarray, weights) if weights else mlp.init(key),
        lambda _, variables, obs: mlp.apply(None, variables, (read(obs) - mean) / std),
    )


def why_critic_is_unused(
    critic: CriticSpec, shapes: ObservationShapes, options: Mapping[str, Any]
) -> str:
    """Returns why a network with these `options` has a new critic in an imported one's place."""
    if "spec" not in options or options.get("memory"):
        return "its critic is left out, since this network has another sort"
    keys = _fitting_keys(critic, shapes, options["value_obs_key"])
    remedy = f"`value_obs_key` {keys[0]} has them" if keys else "no observation has them"
    return f"its critic is left out, since it takes {len(critic['mean'])} inputs: {remedy}"
