"""Checking that a pair of networks gives one continuous action and one value for each env."""

from typing import Any

import jax
import jax.numpy as jnp
from flax.errors import FlaxError

from ppo_freeze.errors import UsageError, brief
from ppo_freeze.networks.policy import Network, Policy
from ppo_freeze.params.tree import PPONetworkParams

_ROWS = 7  # unlike any usual width, so that a misplaced axis shows


def check_outputs(
    networks: Any, normalizer: Any, params: PPONetworkParams, obs_shapes: Any, action_size: int
) -> None:
    """Traces the networks on a batch, so `params` may be only shapes."""
    distribution = networks.parametric_action_distribution

    def outputs(params: PPONetworkParams, obs: Any) -> tuple[jax.Array, jax.Array]:
        logits = _output(Policy.of(networks), normalizer, params.policy, obs)
        value = _output(Network(networks.value_network), normalizer, params.value, obs)
        drawn = distribution.sample_no_postprocessing(logits, jax.random.PRNGKey(0))
        return distribution.postprocess(drawn), value[0] if isinstance(value, tuple) else value

    obs = jax.tree.map(lambda x: jax.ShapeDtypeStruct((_ROWS, *x.shape), x.dtype), obs_shapes)
    shapes = jax.tree.map(lambda x: x.shape, obs_shapes)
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


def _output(network: Network, normalizer: Any, variables: Any, obs: Any) -> Any:
    """Returns the first step's output, having checked that the state keeps its form."""
    result = network.first_step(normalizer, variables, obs)
    if not (isinstance(result, tuple) and len(result) == 2):
        raise UsageError("`network_factory`: a RecurrentNetwork must return (output, state)")
    states = network.initial_state((_ROWS,)), result[1]
    given, returned = (jax.tree.map(lambda x: f"{x.dtype}{list(x.shape[1:])}", x) for x in states)
    if given != returned:
        raise UsageError(
            f"`network_factory`: a RecurrentNetwork's initial state is {given}, but it returns "
            f"{returned}"
        )
    return result[0]
