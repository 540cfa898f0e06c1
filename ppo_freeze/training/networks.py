"""Making a run's networks: building them, checking them, and adding the adapters of `lora`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from brax.training.agents.ppo.networks import PPONetworks, make_ppo_networks
from flax.errors import FlaxError

from ppo_freeze.config.run import Config
from ppo_freeze.errors import UsageError, brief
from ppo_freeze.hardware import check_weights_fit
from ppo_freeze.networks import lora
from ppo_freeze.networks.base import Columns, compare_functions, widening
from ppo_freeze.networks.description import Description, Factory, build, describe, is_altered
from ppo_freeze.networks.normalizer import Normalizer
from ppo_freeze.networks.observations import (
    Key,
    Observation,
    ObservationSpec,
    Statistics,
    batch_spec,
    shapes_in,
    shapes_of,
)
from ppo_freeze.networks.policy import Network, Policy
from ppo_freeze.optim.step import GradientStep
from ppo_freeze.params.select import covering_paths, select
from ppo_freeze.params.tree import BASE_MODULES, PPONetworkParams, Tree, leaves_of, weights_of
from ppo_freeze.rollout.agent import Estimate
from ppo_freeze.store.policy import SavedPolicy

_ROWS = 7  # unlike any usual width, so that a misplaced axis shows
_ADAPTERS_KEY = 3  # apart from the keys that training and evaluation take of a seed


@dataclasses.dataclass
class Initialization:
    """A run's networks and their first weights, and where each of those came from."""

    networks: PPONetworks
    description: Description
    params: PPONetworkParams
    normalizer: Normalizer
    # For each leaf, and each key of the normalizer, that isn't fresh: where it came from.
    origins: dict[str, str] = dataclasses.field(default_factory=dict)
    normalizer_origins: dict[Key, str] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)  # for the run to print
    # For each key of the normalizer that is clipped: the entries that are spared.
    clipped_except: dict[Key, list[int]] = dataclasses.field(default_factory=dict)
    loaded_obs_keys: set[str] = dataclasses.field(default_factory=set)  # that saved policies read
    widened: frozenset[str] = frozenset()  # the weights that were given new inputs
    behind_adapters: frozenset[str] = frozenset()  # those that `lora` keeps frozen

    def network(self, root: str) -> Network:
        """Returns the network whose variables are "policy" or "value"."""
        return Network(getattr(self.networks, f"{root}_network"))


def make_networks(
    config: Config,
    factory: Factory | None,
    saved: SavedPolicy | None,
    obs_spec: ObservationSpec,
    action_size: int,
    columns: Columns | None,
    *,
    resumed: bool,
) -> Initialization:
    """Returns the networks with fresh weights, but for a base's, and a fresh normalizer.

    Args:
        factory: by default that of `saved`, or else Brax's MLPs.
        saved: the policy that will be loaded whole, if there is one.
        columns: under `widen`, what finds the entries that a narrower base knows.
        resumed: whether `saved` is this run's own checkpoint.
    """
    notes = []
    if saved and saved.assumed and (saved.is_graph_file or not factory):
        notes.append(saved.assumption_note())
    if not factory:
        factory = saved.description.factory() if saved else make_ppo_networks
    shapes = shapes_in(obs_spec)
    if columns and saved and saved.description.observation_size == shapes_of(shapes):
        columns = saved.description.columns
    normalized = config.normalization.normalize_observations
    with widening(columns):
        networks = build(factory, shapes, action_size, normalized)
    altered = saved.description.altered if saved and resumed else is_altered(networks, normalized)
    kind, options = describe(factory, networks)
    description = Description(kind, options, shapes, action_size, normalized, altered=altered)

    normalizer = Normalizer.fresh(obs_spec, config.normalization)
    params = _fresh_params(
        networks, normalizer.statistics, obs_spec, action_size, config.sizes.seed
    )
    initial = Initialization(networks, description, params, normalizer, notes=notes)
    if getattr(networks, "pretrained", False):
        has_critic = "imported_critic" in description.options
        for leaf in leaves_of(params):
            if leaf.path[1] in BASE_MODULES or (has_critic and leaf.path[0] == "value"):
                initial.origins[leaf.name] = "the base"
    initial.loaded_obs_keys = _obs_keys_in(description.base_spec)
    if saved:
        initial.loaded_obs_keys |= _obs_keys_in(saved.description.options)
        if not config.output.resume:
            compare_functions(saved.description.base_spec, description.base_spec)
    return initial


def _obs_keys_in(options: Mapping[str, Any]) -> set[str]:
    return {value for name, value in options.items() if name.endswith("obs_key")}


def _fresh_params(
    networks: PPONetworks,
    statistics: Statistics,
    obs_spec: ObservationSpec,
    action_size: int,
    seed: int,
) -> PPONetworkParams:
    """Returns the weights that Brax would draw for this seed, having checked their shapes first."""

    @jax.jit
    def init(key: jax.Array) -> PPONetworkParams:
        policy_key, value_key = jax.random.split(key)
        policy = networks.policy_network.init(policy_key)
        return PPONetworkParams(policy, networks.value_network.init(value_key))

    key = jax.random.split(jax.random.PRNGKey(seed))[0]
    shapes = init.eval_shape(key)
    check_weights_fit(shapes)
    _check_outputs(networks, statistics, shapes, obs_spec, action_size)
    return init(key)


def _check_outputs(
    networks: PPONetworks,
    statistics: Statistics,
    params: PPONetworkParams,
    obs_spec: ObservationSpec,
    action_size: int,
) -> None:
    """Refuses networks that don't give one continuous action and one value. It only traces them."""
    distribution = networks.parametric_action_distribution

    def outputs(params: PPONetworkParams, obs: Observation) -> tuple[jax.Array, jax.Array]:
        logits = _output(Policy.of(networks), statistics, params.policy, obs)
        value = _output(Network(networks.value_network), statistics, params.value, obs)
        drawn = distribution.sample_no_postprocessing(logits, jax.random.PRNGKey(0))
        return distribution.postprocess(drawn), Estimate.of(value).value

    obs = batch_spec(obs_spec, _ROWS)
    shapes = shapes_in(obs_spec)
    try:
        action, value = jax.eval_shape(outputs, params, obs)
    except UsageError:
        raise
    except (TypeError, ValueError, LookupError, AttributeError, FlaxError) as error:
        raise UsageError(
            f"`network_factory`: its networks fail on observations of shape {shapes}: "
            f"{brief(error)}\n  A module with memory goes in a ppo_freeze.RecurrentNetwork"
        ) from error
    if not jnp.issubdtype(action.dtype, jnp.floating):
        raise UsageError(
            f"`network_factory`: its distribution draws {action.dtype} actions, and only "
            "continuous ones are supported"
        )
    if (action.shape, value.shape) != ((_ROWS, action_size), (_ROWS,)):
        raise UsageError(
            f"`network_factory`: for an observation of shape {shapes}, the networks give an action "
            f"of shape {action.shape[1:]} and a value of shape {value.shape[1:]}, not "
            f"({action_size},) and (). Actions are continuous, and Brax's MLPs read one flat array"
        )


def _output(network: Network, statistics: Statistics, variables: Tree, obs: Observation) -> Any:
    """Returns the first step's output, having checked that the state keeps its form."""
    result = network.first_step(statistics, variables, obs)
    if not (isinstance(result, tuple) and len(result) == 2):
        raise UsageError("`network_factory`: a RecurrentNetwork must return (output, state)")
    output, state = result
    given = jax.tree.map(_form_of_a_row, network.initial_state((_ROWS,)))
    returned = jax.tree.map(_form_of_a_row, state)
    if given != returned:
        raise UsageError(
            f"`network_factory`: a RecurrentNetwork's initial state is {given}, but it returns "
            f"{returned}"
        )
    return output


def _form_of_a_row(x: jax.Array) -> str:
    return f"{x.dtype}{list(x.shape[1:])}"


def with_lora(initial: Initialization, config: Config) -> Initialization:
    """Returns the networks that train. What is saved and evaluated has the adapters merged."""
    options = config.networks
    if not options.lora:
        return initial
    weights = weights_of(initial.params)
    dense = {leaf.name for leaf in weights if lora.is_dense(leaf)}
    for name in options.lora:
        if dense.isdisjoint(select(initial.params, [name], "lora")):
            raise UsageError(f"`lora`: {name} has no dense layer")
    chosen = select(initial.params, options.lora, "lora") & {leaf.name for leaf in weights}
    for option in ("freeze", "unfreeze"):
        if both := chosen & select(initial.params, getattr(options, option) or (), option):
            raise UsageError(
                f"{', '.join(covering_paths(weights, both))} is in both `{option}` and `lora`. "
                f"Take it out of `{option}`: `lora` already keeps its own weights frozen"
            )
    kernels = chosen & dense
    # Where only a kernel is named, its layer's bias stays too.
    layers = {name.rpartition("/kernel")[0] for name in kernels}
    chosen |= {leaf.name for leaf in weights if leaf.name.rpartition("/bias")[0] in layers - {""}}

    def renamed(name: str) -> str:
        return f"{name}/{lora.PRETRAINED}" if name in kernels else name

    key = jax.random.fold_in(jax.random.PRNGKey(config.sizes.seed), _ADAPTERS_KEY)
    return dataclasses.replace(
        initial,
        networks=lora.merging(initial.networks),
        params=lora.with_adapters(initial.params, kernels, options.lora_rank, key),
        origins={renamed(name): origin for name, origin in initial.origins.items()},
        behind_adapters=frozenset(map(renamed, chosen)),
        widened=frozenset(f"{x}/{lora.FACTORS[0]}" if x in kernels else x for x in initial.widened),
    )


def check_adapters(initial: Initialization, step: GradientStep) -> None:
    """Refuses an optimizer whose labels freeze an adapter along with its module."""
    weights = weights_of(initial.params)
    idle = {x.name for x in weights if x.path[-1] in lora.FACTORS} - step.trainable
    if idle and initial.behind_adapters:
        modules = ", ".join(dict.fromkeys(x.module for x in weights if x.name in idle))
        raise UsageError(
            f"`lora`: `optimizer` never moves the adapters of {modules}. Give that module a label "
            "that trains: its own weights stay frozen all the same"
        )
