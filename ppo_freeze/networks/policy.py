"""The one way to call a policy or a critic: with a state, which is empty if it has no memory."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from brax.training.agents.ppo.networks import PPONetworks
from brax.training.networks import FeedForwardNetwork

from ppo_freeze.params.tree import Tree

Apply = Callable[..., Any]  # (normalizer, variables, obs), and with a memory also the state


@dataclasses.dataclass(frozen=True)
class RecurrentNetwork:
    """A network with memory. It stands in `PPONetworks` where a `FeedForwardNetwork` would.

    Attributes:
        init: from a random key to the variables.
        apply: `(normalizer, variables, obs, state) -> (output, state)`, for one step of a batch.
        initial_state: returns one env's state at the start of an episode, as any tree of arrays.
    """

    init: Callable[[jax.Array], Tree]
    apply: Callable[[Any, Tree, Any, Any], tuple[Any, Any]]
    initial_state: Callable[[], Any]


@dataclasses.dataclass(frozen=True)
class Network:
    """A `FeedForwardNetwork` or a `RecurrentNetwork`, behind the same methods."""

    network: Any

    @property
    def has_memory(self) -> bool:
        return isinstance(self.network, RecurrentNetwork)

    def initial_state(self, batch_shape: tuple[int, ...] = ()) -> Any:
        """Returns the state at the start of an episode, for each of a batch of envs."""
        one = self.network.initial_state() if self.has_memory else ()
        return jax.tree.map(
            lambda x: jnp.broadcast_to(
                jnp.asarray(x, jnp.result_type(x)), batch_shape + jnp.shape(x)
            ),
            one,
        )

    def step(self, normalizer: Any, variables: Tree, obs: Any, state: Any) -> tuple[Any, Any]:
        """Returns the output for a batch of observations, and the next state."""
        if self.has_memory:
            return self.network.apply(normalizer, variables, obs, state)
        return self.network.apply(normalizer, variables, obs), state

    def first_step(self, normalizer: Any, variables: Tree, obs: Any) -> tuple[Any, Any]:
        """Like `step`, for a batch of observations that each begin an episode."""
        state = self.initial_state(jax.tree.leaves(obs)[0].shape[:1])
        return self.step(normalizer, variables, obs, state)

    def restart(self, state: Any, where: jax.Array) -> Any:
        """Returns a batch of states, with the initial one in the rows that `where` marks."""
        return jax.tree.map(
            lambda first, x: jnp.where(jnp.expand_dims(where, range(1, x.ndim)), first, x),
            self.initial_state(),
            state,
        )

    def unroll(
        self, normalizer: Any, variables: Tree, obs: Any, state: Any, ended: jax.Array
    ) -> tuple[Any, Any]:
        """Returns the outputs for [segment, time] observations as [step], and the last state.

        `state` is each segment's first. It restarts after each step at which an episode `ended`.
        """
        if not self.has_memory:
            return self.step(normalizer, variables, as_steps(obs), state)
        return self.scan(lambda *x: self.step(normalizer, variables, *x), obs, state, ended)

    def scan(
        self, step: Callable[[Any, Any], tuple[Any, Any]], inputs: Any, state: Any, ended: jax.Array
    ) -> tuple[Any, Any]:
        """Like `unroll`, for any `step(inputs, state)` that moves this network's state on."""

        def once(state: Any, now: tuple[Any, jax.Array]) -> tuple[Any, Any]:
            output, state = step(now[0], state)
            return self.restart(state, now[1]), output

        state, outputs = jax.lax.scan(once, state, _swapped((inputs, ended)))
        return as_steps(_swapped(outputs)), state


@dataclasses.dataclass(frozen=True)
class Policy(Network):
    """A network whose output, the logits, parametrizes a distribution of actions."""

    distribution: Any

    @classmethod
    def of(cls, networks: Any) -> Self:
        """Returns the policy of Brax's `PPONetworks`."""
        return cls(networks.policy_network, networks.parametric_action_distribution)

    def act(
        self, normalizer: Any, variables: Tree, obs: Any, state: Any, key: jax.Array | None = None
    ) -> tuple[jax.Array, Any]:
        """Returns the actions, which are sampled if there is a `key`, and the next state."""
        logits, state = self.step(normalizer, variables, obs, state)
        if key is None:
            return self.distribution.mode(logits), state
        return self.distribution.sample(logits, key), state


def with_applies(networks: PPONetworks, apply: Apply) -> PPONetworks:
    """Returns the networks, each of which now runs `apply(its_own_apply, *arguments)`."""

    def wrapped(network: Any) -> Any:
        if network is None:  # a policy that is only loaded needs no critic
            return None
        outer = functools.partial(apply, network.apply)
        if isinstance(network, RecurrentNetwork):
            return dataclasses.replace(network, apply=outer)
        return FeedForwardNetwork(network.init, outer)

    policy = wrapped(networks.policy_network)
    critic = wrapped(getattr(networks, "value_network", None))
    if isinstance(networks, PPONetworks):
        return networks.replace(policy_network=policy, value_network=critic)
    return PPONetworks(policy, critic, networks.parametric_action_distribution)


def as_steps(tree: Any) -> Any:
    """Returns [segment, time, ...] arrays as [step, ...], one segment after the other."""
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), tree)


def _swapped(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.swapaxes(0, 1), tree)
