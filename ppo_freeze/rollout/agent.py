"""A policy and its critic, with whatever is frozen at the front of each run only once."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import NamedTuple

import jax
from brax.training.agents.ppo.networks import PPONetworks

from ppo_freeze.networks.frozen import SplitNetwork, rows_interact
from ppo_freeze.networks.observations import Observation, ObservationSpec, Statistics
from ppo_freeze.networks.policy import Logits, Network, Policy
from ppo_freeze.params.tree import PPONetworkParams, Tree, leaves_of_network


class Inputs(NamedTuple):
    """Observations, and what the frozen front of each network makes of them, or None."""

    obs: Observation
    policy: Tree
    value: Tree
    terms: dict[str, Tree]  # what each loss term's `rollout_step` makes of them


class Memory(NamedTuple):
    """The state of each network, for each env. A feed-forward network's is empty."""

    policy: Tree
    value: Tree
    terms: dict[str, Tree]  # of each loss term that has a `rollout_step`


class Estimate(NamedTuple):
    value: jax.Array
    quantiles: jax.Array | None  # of a distributional critic

    @staticmethod
    def of(output: jax.Array | tuple[jax.Array, jax.Array]) -> "Estimate":
        """Returns a critic's output in this form."""
        return Estimate(*output) if isinstance(output, tuple) else Estimate(output, None)


@dataclasses.dataclass(frozen=True)
class Agent:
    """The networks that run in a rollout. All methods take a batch with one leading axis."""

    policy: Policy
    actor: SplitNetwork  # the policy, behind its frozen front
    critic: SplitNetwork
    terms: Mapping[str, Network]  # what loss terms run beside the policy, by name

    def initial_memory(self, batch_shape: tuple[int, ...]) -> Memory:
        return Memory(
            self.policy.initial_state(batch_shape),
            self.critic.whole.initial_state(batch_shape),
            {name: term.initial_state(batch_shape) for name, term in self.terms.items()},
        )

    def restart(self, memory: Memory, where: jax.Array) -> Memory:
        """Returns the memory, cleared for the envs that `where` marks."""
        return Memory(
            self.policy.restart(memory.policy, where),
            self.critic.whole.restart(memory.value, where),
            {name: term.restart(memory.terms[name], where) for name, term in self.terms.items()},
        )

    def inputs(
        self, statistics: Statistics, params: PPONetworkParams, obs: Observation, memory: Memory
    ) -> tuple[Inputs, Memory]:
        """Runs what training doesn't change, which moves its part of the memory on."""
        policy, policy_state = self.actor.features(statistics, params.policy, obs, memory.policy)
        value, value_state = self.critic.features(statistics, params.value, obs, memory.value)
        outputs, states = {}, {}
        for name, term in self.terms.items():
            outputs[name], states[name] = term.step(statistics, None, obs, memory.terms[name])
        return Inputs(obs, policy, value, outputs), Memory(policy_state, value_state, states)

    def logits(
        self, statistics: Statistics, params: PPONetworkParams, inputs: Inputs, state: Tree
    ) -> tuple[Logits, Tree]:
        """Returns the parameters of the action distribution, and the policy's next state."""
        return self.actor.finish(statistics, params.policy, inputs.obs, inputs.policy, state)

    def value(
        self, statistics: Statistics, params: PPONetworkParams, inputs: Inputs, state: Tree
    ) -> tuple[jax.Array, Tree]:
        """Returns the value, and the critic's next state."""
        output, state = self.critic.finish(
            statistics, params.value, inputs.obs, inputs.value, state
        )
        return Estimate.of(output).value, state


def make_agent(
    networks: PPONetworks,
    obs_spec: ObservationSpec,
    params: PPONetworkParams,
    trainable: Collection[str] | None,
    statistics: Statistics | None = None,
    costly_base: bool = False,
    terms: Mapping[str, Network] | None = None,
) -> Agent:
    """Cuts each network in front of its `trainable` leaves; with None, not at all.

    Given `statistics`, it first runs each network, and leaves whole one whose rows interact.
    `costly_base` says that the policy has a front with no weights, which is to be cut off too.
    """

    def split(root: str, network: Network, costly_front: bool = False) -> SplitNetwork:
        if trainable is None:
            return SplitNetwork(network, obs_spec, None)
        own = leaves_of_network(params, root)
        positions = frozenset(i for i, leaf in enumerate(own) if leaf.name in trainable)
        whole = len(positions) == len(own) or (
            statistics is not None
            and rows_interact(network, statistics, getattr(params, root), obs_spec)
        )
        return SplitNetwork(network, obs_spec, None if whole else positions, costly_front)

    policy = Policy.of(networks)
    critic = split("value", Network(networks.value_network))
    return Agent(policy, split("policy", policy, costly_base), critic, terms or {})
