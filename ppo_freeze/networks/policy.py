"""The one way to call a policy or a critic: with a state, which is empty if it has no memory."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from brax.training.agents.ppo.networks import PPONetworks
from brax.training.distribution import ParametricDistribution
from brax.training.networks import FeedForwardNetwork
from jax.typing import ArrayLike

from ppo_freeze.config.policy_source import PolicySource
from ppo_freeze.errors import UsageError, unknown
from ppo_freeze.networks.observations import (
    Observation,
    ObservationShapes,
    Statistics,
    leading_axes,
)
from ppo_freeze.params.tree import Tree

Apply = Callable[..., Any]  # (statistics, variables, obs), and with a memory also the state
Logits = Tree  # the parameters of a distribution of actions: an array, or a mean and a deviation


@dataclasses.dataclass(frozen=True)
class RecurrentNetwork:
    """A network with memory. It stands in `PPONetworks` where a `FeedForwardNetwork` would.

    Attributes:
        init: from a random key to the variables.
        apply: `(normalizer, variables, obs, state) -> (output, state)`, for one step of a batch.
        initial_state: returns one env's state at the start of an episode, as any tree of arrays.
    """

    init: Callable[[jax.Array], Tree]
    apply: Callable[[Statistics, Tree, Any, Tree], tuple[Any, Tree]]
    initial_state: Callable[[], Tree]


@dataclasses.dataclass(frozen=True)
class Network:
    """A `FeedForwardNetwork` or a `RecurrentNetwork`, behind the same methods."""

    network: FeedForwardNetwork | RecurrentNetwork

    @property
    def has_memory(self) -> bool:
        return isinstance(self.network, RecurrentNetwork)

    def initial_state(self, batch_shape: tuple[int, ...] = ()) -> Tree:
        """Returns the state at the start of an episode, for each of a batch of envs."""
        if not self.has_memory:
            return ()

        def for_batch(x: ArrayLike) -> jax.Array:
            array = jnp.asarray(x, jnp.result_type(x))
            return jnp.broadcast_to(array, batch_shape + array.shape)

        return jax.tree.map(for_batch, self.network.initial_state())

    def step(
        self, statistics: Statistics, variables: Tree, obs: Observation, state: Tree
    ) -> tuple[Tree, Tree]:
        """Returns the output for a batch of observations, and the next state."""
        apply: Apply = self.network.apply
        if self.has_memory:
            return apply(statistics, variables, obs, state)
        return apply(statistics, variables, obs), state

    def first_step(
        self, statistics: Statistics, variables: Tree, obs: Observation
    ) -> tuple[Tree, Tree]:
        """Like `step`, for a batch of observations that each begin an episode."""
        state = self.initial_state(jax.tree.leaves(obs)[0].shape[:1])
        return self.step(statistics, variables, obs, state)

    def restart(self, state: Tree, where: jax.Array) -> Tree:
        """Returns a batch of states, with the initial one in the rows that `where` marks."""
        return jax.tree.map(
            lambda first, x: jnp.where(jnp.expand_dims(where, range(1, x.ndim)), first, x),
            self.initial_state(),
            state,
        )

    def unroll(
        self,
        statistics: Statistics,
        variables: Tree,
        obs: Observation,
        state: Tree,
        ended: jax.Array,
    ) -> tuple[Tree, Tree]:
        """Returns the outputs for [segment, time] observations as [step], and the last state.

        `state` is each segment's first. It restarts after each step at which an episode `ended`.
        """
        if not self.has_memory:
            return self.step(statistics, variables, as_steps(obs), state)
        return self.scan(lambda *x: self.step(statistics, variables, *x), obs, state, ended)

    def scan(
        self,
        step: Callable[[Any, Any], tuple[Any, Any]],
        inputs: Tree,
        state: Tree,
        ended: jax.Array,
    ) -> tuple[Tree, Tree]:
        """Like `unroll`, for any `step(inputs, state)` that moves this network's state on."""

        def once(state: Tree, now: tuple[Any, jax.Array]) -> tuple[Tree, Tree]:
            inputs, ended = now
            output, state = step(inputs, state)
            return self.restart(state, ended), output

        state, outputs = jax.lax.scan(once, state, _swapped((inputs, ended)))
        return as_steps(_swapped(outputs)), state


@dataclasses.dataclass(frozen=True)
class Policy(Network):
    """A network whose output, the logits, parametrizes a distribution of actions."""

    distribution: ParametricDistribution

    @classmethod
    def of(cls, networks: PPONetworks) -> Self:
        """Returns the policy of Brax's `PPONetworks`."""
        return cls(networks.policy_network, networks.parametric_action_distribution)

    def act(
        self,
        statistics: Statistics,
        variables: Tree,
        obs: Observation,
        state: Tree,
        key: jax.Array | None = None,
    ) -> tuple[jax.Array, Tree]:
        """Returns the actions, which are sampled if there is a `key`, and the next state."""
        logits, state = self.step(statistics, variables, obs, state)
        if key is None:
            return self.distribution.mode(logits), state
        return self.distribution.sample(logits, key), state


def with_applies(networks: PPONetworks, apply: Apply) -> PPONetworks:
    """Returns the networks, each of which now runs `apply(its_own_apply, *arguments)`."""

    def wrapped(network: FeedForwardNetwork | None) -> FeedForwardNetwork | None:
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


def as_steps(tree: Tree) -> Tree:
    """Returns [segment, time, ...] arrays as [step, ...], one segment after the other."""
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), tree)


def _swapped(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: x.swapaxes(0, 1), tree)


class BoundPolicy:
    """A policy with its weights, from raw observations with any leading axes to actions.

    `policy(obs)` gives the actions of a policy with no memory. `initial_state` and `step` work for
    any policy.
    """

    source: PolicySource  # if `load_policy` made it: how other functions take it up

    def __init__(
        self,
        policy: Policy,
        statistics: Statistics,
        variables: Tree,
        obs_shapes: ObservationShapes,
        arrange: Callable[[Any], Observation] = lambda obs: obs,
        deterministic: bool = True,
    ) -> None:
        """`arrange` turns a caller's observations into those that the network takes."""
        self._policy = policy
        self._arrange = arrange
        self.obs_shapes = obs_shapes
        self.distribution = policy.distribution
        self._deterministic = deterministic
        self._act = jax.jit(lambda *inputs: policy.act(statistics, variables, *inputs))

    def __call__(self, obs: Tree, key: jax.Array | None = None) -> jax.Array:
        if self._policy.has_memory:
            raise UsageError(
                "this policy has a memory. Begin each episode with state = policy.initial_state(), "
                "then call action, state = policy.step(obs, state)"
            )
        return self.step(obs, (), key)[0]

    def initial_state(self, batch_shape: int | Sequence[int] = ()) -> Tree:
        """Returns the state at the start of an episode, for a batch of this shape."""
        shape = (batch_shape,) if isinstance(batch_shape, int) else tuple(batch_shape)
        return self._policy.initial_state(shape)

    def step(self, obs: Tree, state: Tree, key: jax.Array | None = None) -> tuple[jax.Array, Tree]:
        """Returns the actions and the next state. A policy that samples needs a random `key`."""
        if key is None and not self._deterministic:
            raise UsageError("this policy samples, so it needs step(obs, state, key)")
        try:
            return self._step(self._arrange(obs), state, None if self._deterministic else key)
        except KeyError as error:
            raise UsageError(unknown("observation", error.args[0], obs)) from None

    def _step(self, obs: Observation, state: Tree, key: jax.Array | None) -> tuple[jax.Array, Tree]:
        if not self._policy.has_memory:
            return self._act(obs, (), key)[0], state
        leading = leading_axes(obs, self.obs_shapes)

        def as_rows(x: jax.Array) -> jax.Array:
            return jnp.reshape(x, (math.prod(leading), *jnp.shape(x)[len(leading) :]))

        obs, state = jax.tree.map(as_rows, (obs, self._broadcast(state, leading)))
        results = self._act(obs, state, key)
        return jax.tree.map(lambda x: x.reshape(*leading, *x.shape[1:]), results)

    def _broadcast(self, state: Tree, leading: tuple[int, ...]) -> Tree:
        """Returns a state for each observation. One env's stands for all."""
        wanted = self.initial_state(leading)
        try:
            return jax.tree.map(lambda like, x: jnp.broadcast_to(x, like.shape), wanted, state)
        except (TypeError, ValueError):
            raise UsageError(
                f"these observations need the state that initial_state({leading}) gives, of shapes "
                f"{jax.tree.map(jnp.shape, wanted)}, but got {jax.tree.map(jnp.shape, state)}"
            ) from None


def recurrent_inference_fn(
    policy: Policy, obs_shapes: ObservationShapes
) -> Callable[..., BoundPolicy]:
    """Returns a `make_policy` like Brax's, whose policies have `initial_state` and `step`."""

    def make_policy(params: Sequence[Tree], deterministic: bool = False) -> BoundPolicy:
        return BoundPolicy(policy, params[0], params[1], obs_shapes, deterministic=deterministic)

    return make_policy
