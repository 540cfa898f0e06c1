"""Networks with an LSTM or a GRU in front of an MLP."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from brax.training import distribution, networks, types
from flax import linen as nn

from ppo_freeze.config import kinds
from ppo_freeze.config.options import checked
from ppo_freeze.errors import UsageError
from ppo_freeze.networks.modules import (
    BuiltInNetworks,
    Memory,
    MemorySpec,
    Noise,
    activation_name,
    checked_sizes,
    memory_spec,
)
from ppo_freeze.networks.observations import Observation, Preprocess, Reader, Statistics, shapes_of
from ppo_freeze.networks.policy import RecurrentNetwork
from ppo_freeze.params.tree import Tree


def make_recurrent_networks(
    observation_size: types.ObservationSize,
    action_size: int,
    preprocess_observations_fn: Preprocess = types.identity_observation_preprocessor,
    *,
    memory: str = "lstm",
    memory_size: int = 128,
    value_memory: bool = True,
    policy_hidden_layer_sizes: Sequence[int] = (128,),
    value_hidden_layer_sizes: Sequence[int] = (128,),
    activation: str | Callable[[jax.Array], jax.Array] = "swish",
    distribution_type: str = "tanh_normal",
    init_noise_std: float | None = None,
    policy_obs_key: str = "state",
    value_obs_key: str = "state",
) -> BuiltInNetworks:
    """A `network_factory` for `Memory_0`, then `MLP_0` on its output and the observation.

    Args:
        memory: "lstm" or "gru".
        memory_size: the width of its state.
        value_memory: whether the critic has a memory of its own. One that reads the whole state
            of the env needs none.
        distribution_type: "tanh_normal", or "normal" with a noise that is the same in all states.
        init_noise_std: the starting noise of "normal"; by default 1.
    """
    spec = memory_spec(memory, memory_size)
    shapes = shapes_of(observation_size)
    options: dict[str, Any] = {
        "memory": spec.cell,
        "memory_size": spec.size,
        "value_memory": checked("value_memory", kinds.switch, value_memory),
        **checked_sizes(policy_hidden_layer_sizes, value_hidden_layer_sizes),
        "activation": activation_name(activation),
        "distribution_type": checked(
            "distribution_type", kinds.choice("tanh_normal", "normal"), distribution_type
        ),
        "policy_obs_key": policy_obs_key,
        "value_obs_key": value_obs_key,
    }
    squashed = options["distribution_type"] == "tanh_normal"
    if init_noise_std is not None and squashed:
        raise UsageError("`init_noise_std` needs `distribution_type` normal")
    if squashed:
        actions = distribution.NormalTanhDistribution(action_size)
        outputs, noise = 2 * action_size, None  # the second half is the noise
    else:
        actions = distribution.NormalDistribution(action_size)
        given = 1.0 if init_noise_std is None else init_noise_std
        outputs, noise = action_size, checked("init_noise_std", kinds.real(above=True), given)
    sizes = (*options["policy_hidden_layer_sizes"], outputs)
    actor = _RecurrentMLP(spec, sizes, options["activation"], noise)
    critic = make_critic(
        Reader(shapes, value_obs_key, preprocess_observations_fn),
        options["value_hidden_layer_sizes"],
        options["activation"],
        spec if options["value_memory"] else None,
    )
    policy = _network(actor, Reader(shapes, policy_obs_key, preprocess_observations_fn))
    as_made = policy, actions, preprocess_observations_fn
    return BuiltInNetworks(policy, critic, actions, "recurrent", options, as_made)


def make_critic(
    read: Reader, sizes: Sequence[int], activation: str, memory: MemorySpec | None
) -> networks.FeedForwardNetwork | RecurrentNetwork:
    """Returns a critic with this memory, or without one Brax's MLP."""
    if memory:
        return _network(_RecurrentMLP(memory, (*sizes, 1), activation), read, lambda x: x[..., 0])
    flat = networks.make_value_network(
        read.size, hidden_layer_sizes=sizes, activation=networks.ACTIVATION[activation]
    )
    return networks.FeedForwardNetwork(
        flat.init,
        lambda statistics, variables, obs: flat.apply(None, variables, read(obs, statistics)),
    )


class _RecurrentMLP(nn.Module):
    memory: MemorySpec
    sizes: Sequence[int]
    activation: str
    init_noise_std: float | None = None

    @nn.compact
    def __call__(self, obs: jax.Array, state: Tree) -> tuple[Tree, Tree]:
        x, state = Memory(self.memory)(obs, state)
        x = networks.MLP(list(self.sizes), networks.ACTIVATION[self.activation])(x)
        if self.init_noise_std:
            return (x, Noise(self.init_noise_std)(x)), state
        return x, state


def _network(
    module: _RecurrentMLP, read: Reader, last: Callable[[Any], Any] = lambda x: x
) -> RecurrentNetwork:
    blank = jnp.zeros(read.size)

    def apply(
        statistics: Statistics, variables: Tree, obs: Observation, state: Tree
    ) -> tuple[Tree, Tree]:
        output, state = module.apply(variables, read(obs, statistics), state)
        return last(output), state

    initial_state = module.memory.initial_state
    return RecurrentNetwork(
        lambda key: module.init(key, blank, initial_state()), apply, initial_state
    )
