"""A policy and its critic, with whatever is frozen at the front of each run only once."""

import dataclasses
from collections.abc import Collection
from typing import Any, NamedTuple

import jax

from ppo_freeze.networks.dataflow import rows_interact
from ppo_freeze.networks.policy import Network, Policy
from ppo_freeze.networks.staged import StagedNetwork
from ppo_freeze.params.tree import PPONetworkParams, leaves_of


class Inputs(NamedTuple):
    """Observations, and what the frozen front of each network makes of them, or None."""

    obs: Any
    policy: Any
    value: Any
    teacher: Any = None  # its action, if there is one


class Memory(NamedTuple):
    """The state of each network, for each env. A feed-forward network's is empty."""

    policy: Any
    value: Any
    teacher: Any = ()


class Estimate(NamedTuple):
    value: jax.Array
    quantiles: jax.Array | None  # of a distributional critic

    @staticmethod
    def of(output: Any) -> "Estimate":
        """Returns a critic's output in this form."""
        return Estimate(*output) if isinstance(output, tuple) else Estimate(output, None)


@dataclasses.dataclass(frozen=True)
class Agent:
    """All methods take a batch with one leading axis."""

    policy: Policy
    actor: StagedNetwork  # the policy, cut
    critic: StagedNetwork
    teacher: Network | None = None  # from raw observations to actions, with its weights inside

    def initial_memory(self, batch_shape: tuple[int, ...]) -> Memory:
        return Memory(*(x.initial_state(batch_shape) for x in self._networks))

    def restart(self, memory: Memory, where: jax.Array) -> Memory:
        """Returns the memory, cleared for the envs that `where` marks."""
        pairs = zip(self._networks, memory, strict=False)
        return Memory(*(network.restart(state, where) for network, state in pairs))

    @property
    def _networks(self) -> list[Network]:
        return [self.policy, self.critic.whole, *filter(None, [self.teacher])]

    def inputs(
        self, normalizer: Any, params: PPONetworkParams, obs: Any, memory: Memory
    ) -> tuple[Inputs, Memory]:
        """Runs the frozen front of each network, which moves its part of the memory on."""
        policy, policy_state = self.actor.features(normalizer, params.policy, obs, memory.policy)
        value, value_state = self.critic.features(normalizer, params.value, obs, memory.value)
        action, state = None, ()
        if self.teacher:
            action, state = self.teacher.step(None, None, obs, memory.teacher)
        return Inputs(obs, policy, value, action), Memory(policy_state, value_state, state)

    def logits(
        self, normalizer: Any, params: PPONetworkParams, inputs: Inputs, state: Any
    ) -> tuple[Any, Any]:
        """Returns the parameters of the action distribution, and the policy's next state."""
        return self.actor.finish(normalizer, params.policy, inputs.obs, inputs.policy, state)

    def value(
        self, normalizer: Any, params: PPONetworkParams, inputs: Inputs, state: Any
    ) -> tuple[jax.Array, Any]:
        """Returns the value, and the critic's next state."""
        output, state = self.critic.finish(
            normalizer, params.value, inputs.obs, inputs.value, state
        )
        return Estimate.of(output).value, state


def make_agent(
    networks: Any,
    obs_shapes: Any,
    params: PPONetworkParams,
    trainable: Collection[str] | None,
    normalizer: Any = None,
    costly_base: bool = False,
    teacher: Network | None = None,
) -> Agent:
    """Cuts each network in front of its `trainable` leaves; with None, not at all.

    Given a `normalizer`, it first runs each network, and leaves whole one whose rows interact.
    `costly_base` says that the policy has a front with no weights, which is to be cut off too.
    """

    def staged(root: str, network: Network, costly_front: bool = False) -> StagedNetwork:
        if trainable is None:
            return StagedNetwork(network, obs_shapes, None)
        own = [leaf for leaf in leaves_of(params) if leaf.path[0] == root]
        positions = frozenset(i for i, leaf in enumerate(own) if leaf.name in trainable)
        whole = len(positions) == len(own) or (
            normalizer is not None
            and rows_interact(network, normalizer, getattr(params, root), obs_shapes)
        )
        return StagedNetwork(network, obs_shapes, None if whole else positions, costly_front)

    policy = Policy.of(networks)
    critic = staged("value", Network(networks.value_network))
    return Agent(policy, staged("policy", policy, costly_base), critic, teacher)
