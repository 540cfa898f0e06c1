"""Saved policies put to use: on their own, or as the base of a residual."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any

import jax
import jax.numpy as jnp
from brax.training import types
from brax.training.agents.ppo.networks import PPONetworks

from ppo_freeze.config import kinds
from ppo_freeze.config.options import checked
from ppo_freeze.config.policy_source import PolicySource
from ppo_freeze.console import Console
from ppo_freeze.errors import UsageError, warn
from ppo_freeze.export.controller import Controller
from ppo_freeze.networks.base import BaseFunction, compare_functions
from ppo_freeze.networks.description import Description, Factory
from ppo_freeze.networks.mlp import as_base
from ppo_freeze.networks.modules import BuiltInNetworks, activation_name, checked_sizes
from ppo_freeze.networks.observations import (
    Observation,
    Preprocess,
    checked_observations,
    has_keys,
    is_shape,
    shapes_of,
)
from ppo_freeze.networks.policy import BoundPolicy, Policy
from ppo_freeze.networks.precision import at_precision
from ppo_freeze.networks.residual import make_base_networks, why_critic_is_unused, with_residual_of
from ppo_freeze.networks.units import Units
from ppo_freeze.params.load import load_into
from ppo_freeze.params.tree import Tree, leaves_of
from ppo_freeze.store.policy import SavedPolicy, read_policy
from ppo_freeze.store.weights import Weights


def load_policy(
    path: str | PathLike[str] | PolicySource,
    network_factory: Factory | None = None,
    *,
    best: bool = False,
    assume: Mapping[str, Any] | str | None = None,
    base: BaseFunction | None = None,
    execute_steps: int | None = None,
) -> BoundPolicy:
    """Returns a function from raw observations, with any leading axes, to deterministic actions.

    A policy with memory is not called but stepped, which any policy can be:
    `state = policy.initial_state()`, then `action, state = policy.step(obs, state)`.

    Args:
        path: a run or its folder, a checkpoint, a bundled name, or a file of another tool.
        network_factory: needed only for a network of your own: the one that it was trained with.
        best: take a run's best checkpoint, not its latest.
        assume: what other tools' files may not record, such as `{"activation": "tanh"}`.
        base: needed only if the policy's base is a function: that function.
        execute_steps: if it plans a chunk of actions, how many are used before the next.
    """
    source = checked("path", PolicySource.of, path)
    saved = read_policy(source, "path", best=best, assume=assume).executing(execute_steps)
    if saved.path:  # the caller may change its directory while it holds the policy
        saved = dataclasses.replace(saved, path=saved.path.absolute())
    objects = dict(source.objects)
    if network_factory or base:
        objects |= {"network_factory": network_factory, "base": base}
    policy = bound_policy(saved, objects.get("network_factory"), objects.get("base"))
    policy.source = PolicySource(source.name, opened=saved, objects=objects)
    return policy


def bound_policy(
    saved: SavedPolicy,
    factory: Factory | None = None,
    base: BaseFunction | None = None,
) -> BoundPolicy:
    """Returns a saved policy as a function that a user can call."""
    networks, variables = networks_of(saved, factory, base)
    shapes = saved.description.observation_size
    arrange = _arranging(saved, networks, variables)
    return BoundPolicy(Policy.of(networks), saved.weights.normalizer, variables, shapes, arrange)


def policy_of_function(
    function: BaseFunction, observation_size: types.ObservationSize, action_size: int
) -> SavedPolicy:
    """Returns a JAX function from one observation to an action as a policy, to run in an env."""
    try:
        networks = make_base_networks(observation_size, action_size, spec=function)
    except UsageError as error:
        raise UsageError(str(error).replace("`base`", "`run`", 1)) from None
    variables = networks.policy_network.init(jax.random.PRNGKey(0))
    description = Description("base", networks.options, observation_size, action_size, False)
    return SavedPolicy(Weights(None, variables, None), description)


def make_residual_networks(
    observation_size: types.ObservationSize,
    action_size: int,
    preprocess_observations_fn: Preprocess = types.identity_observation_preprocessor,
    *,
    base: str | PathLike[str] | PolicySource | BaseFunction,
    residual_scale: float | None = None,
    residual_bound: float | None = None,
    init_noise_std: float | None = None,
    execute_steps: int | None = None,
    policy_hidden_layer_sizes: Sequence[int] = (128, 128),
    value_hidden_layer_sizes: Sequence[int] = (128, 128),
    activation: str | Callable[[jax.Array], jax.Array] = "swish",
    policy_obs_key: str | None = None,
    value_obs_key: str | None = None,
    assume: Mapping[str, Any] | str | None = None,
    memory: str | None = None,
    memory_size: int = 128,
) -> BuiltInNetworks:
    """A `network_factory` for `ResidualPolicy_0` on a pretrained `Encoder_0` and `BCModel_0`.

    Actions are drawn from `Normal(base + residual, std)` and clipped to the base's bounds. The
    residual starts at zero. The base trains too, unless it is frozen. The critic is new, unless the
    base is a checkpoint of rsl_rl's with one that fits.

    Args:
        base: a cloned or imported policy or an MLP, as any path or name that `load_policy` takes.
            Or a JAX function from one raw observation to an action, which has no weights or bounds.
        residual_scale: a factor on the residual, before it is bounded. By default 1.
        residual_bound: the most that it adds to an action, on any input, in the action's units.
            By default 1, which `train` raises if the actions are in larger units.
        init_noise_std: the starting `std`, in the action's units. By default 0.3. On a clone these
            three are for the entry with the widest range, and their defaults grow with that range.
        execute_steps: if the base plans a chunk of actions, how many are used before the next.
        policy_hidden_layer_sizes: of the residual, which `activation` is for too.
        policy_obs_key: what the residual reads of dict observations; by default as the base.
        value_obs_key: the same, for the critic.
        assume: as for `load_policy`.
        memory: "lstm" or "gru", to give the residual and the critic a memory of `memory_size`.
    """
    spec: Any = base
    weights = critic = critic_weights = None
    unit = 1.0
    if not callable(base):
        saved = read_policy(base, "base", assume=assume)
        spec, weights = as_base(saved.description, saved.weights.normalizer, saved.weights.policy)
        unit = Units.of_spec(spec).widest
        if execute_steps is None:
            execute_steps = saved.description.options.get("execute_steps")
        if critic := saved.description.options.get("imported_critic"):
            critic_weights = saved.weights.value
        if saved.assumed:
            Console().note(saved.assumption_note())
    elif assume:
        raise UsageError("`assume`: `base` is a function, so nothing is assumed of it")
    if memory is None and memory_size != 128:
        raise UsageError("`memory_size` needs `memory`")
    if residual_bound is not None:
        residual_bound = checked("residual_bound", kinds.real(1e-6, 1e6), residual_bound)
    if residual_scale is not None:
        residual_scale = checked("residual_scale", kinds.real(), residual_scale)
    if init_noise_std is None:
        init_noise_std = 0.3 * unit
    made = make_base_networks(
        observation_size,
        action_size,
        preprocess_observations_fn,
        spec=spec,
        weights=weights,
        **checked_sizes(policy_hidden_layer_sizes, value_hidden_layer_sizes),
        memory=memory,
        memory_size=memory_size,
        activation=activation_name(activation),
        residual_scale=residual_scale,
        execute_steps=execute_steps,
        residual_bound=residual_bound,
        init_noise_std=checked("init_noise_std", kinds.real(above=True), init_noise_std),
        policy_obs_key=policy_obs_key,
        value_obs_key=value_obs_key,
        imported_critic=critic,
        critic_weights=critic_weights,
    )
    if critic and "imported_critic" not in made.options:
        warn(f"`base`: {why_critic_is_unused(critic, shapes_of(observation_size), made.options)}")
    return made


def networks_of(
    saved: SavedPolicy, factory: Factory | None, base: BaseFunction | None = None
) -> tuple[PPONetworks, Tree]:
    """Returns a saved policy's networks, and its variables in the containers that they expect."""
    description = saved.description
    if base and factory:
        raise UsageError("`base`: `network_factory` makes the whole network, so give only one")
    if factory and not description.action_size:
        description = _with_action_size(saved, factory)
    networks = at_precision(description.build(factory or description.factory(base)), "auto")
    if isinstance(networks, BuiltInNetworks):
        compare_functions(description.base_spec, networks.options.get("spec", {}))
    assumed = [name for name in saved.assumed if not factory or name == "normalize_observations"]
    if assumed:
        Console().note(saved.assumption_note(assumed))
    if saved.is_graph_file and not factory:  # it gets the noise that it would train with
        fresh = jax.jit(networks.policy_network.init)(jax.random.PRNGKey(0))
        return networks, {k: {**x, **saved.weights.policy.get(k, {})} for k, x in fresh.items()}
    shapes = jax.eval_shape(networks.policy_network.init, jax.random.PRNGKey(0))
    shapes = with_residual_of(saved.weights.policy, shapes)
    loaded = load_into(shapes, saved.weights.policy)
    odd = [leaf.name for leaf in leaves_of(shapes) if leaf.name not in loaded.names]
    if odd or loaded.unused:
        raise UsageError(
            f"`network_factory`: its policy is not the one in {saved.path}: only one of them has "
            f"{(odd or sorted(loaded.unused))[0]}"
        )
    return networks, loaded.tree


def _with_action_size(saved: SavedPolicy, factory: Factory) -> Description:
    """Finds the action size, which a pickle lacks: some layer is that wide, or twice as wide."""

    def shapes(variables: Tree) -> dict[str, Any]:
        return {leaf.name: leaf.value.shape for leaf in leaves_of(variables)}

    wanted = shapes(saved.weights.policy)
    widths = {shape[-1] for shape in wanted.values() if shape}
    widths |= {width // 2 for width in widths}
    for size in sorted(widths - {0}):
        description = dataclasses.replace(saved.description, action_size=size)
        init = description.build(factory).policy_network.init
        if shapes(jax.eval_shape(init, jax.random.PRNGKey(0))) == wanted:
            return description
    raise UsageError(f"`network_factory`: its policy is not the one in {saved.path}")


def _arranging(
    saved: SavedPolicy, networks: PPONetworks, variables: Tree
) -> Callable[[Any], Observation]:
    """Returns a function from a caller's observations to those that the networks take."""
    shapes, graph = saved.description.observation_size, saved.description.graph

    @functools.cache
    def keys_read() -> list[str]:
        return list(Controller(networks, saved.weights.normalizer, variables, shapes).inputs)

    def arranged(obs: Tree) -> Observation:
        if graph and saved.is_graph_file:
            rows = graph.joined(obs)
            return rows.reshape(*rows.shape[:-1], *shapes)
        if has_keys(shapes) and not has_keys(obs):
            key, *others = keys_read() if len(shapes) > 1 else shapes
            if others or has_keys(shapes.get(key, shapes)):
                raise UsageError(f"the policy takes a dict of observations: {', '.join(shapes)}")
            obs = checked_observations(obs, shapes[key])
            leading = obs.shape[: obs.ndim - len(shapes[key])]
            blank = jax.tree.map(lambda x: jnp.zeros(leading + x), shapes, is_leaf=is_shape)
            return blank | {key: obs}
        return checked_observations(obs, shapes)

    return arranged
