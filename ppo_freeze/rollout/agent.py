"""A policy and its critic, with whatever is frozen at the front of each run only once."""

import dataclasses
from collections.abc import Collection
from typing import Any, NamedTuple

import jax

from ppo_freeze.networks.dataflow import StagedNetwork, rows_interact
from ppo_freeze.params.tree import PPONetworkParams, leaves_of


class Inputs(NamedTuple):
    """Observations, and what the frozen front of each network makes of them, or None."""

    obs: Any
    policy: Any
    value: Any


@dataclasses.dataclass(frozen=True)
class Agent:
    """All methods take a batch with one leading axis."""

    distribution: Any
    actor: StagedNetwork
    critic: StagedNetwork

    def inputs(self, normalizer: Any, params: PPONetworkParams, obs: Any) -> Inputs:
        policy = self.actor.features(normalizer, params.policy, obs)
        return Inputs(obs, policy, self.critic.features(normalizer, params.value, obs))

    def logits(self, normalizer: Any, params: PPONetworkParams, inputs: Inputs) -> Any:
        """The parameters of the action distribution."""
        return self.actor.finish(normalizer, params.policy, inputs.obs, inputs.policy)

    def estimate(
        self, normalizer: Any, params: PPONetworkParams, inputs: Inputs
    ) -> tuple[Any, Any]:
        """The value, and the quantiles of a distributional critic or else None."""
        result = self.critic.finish(normalizer, params.value, inputs.obs, inputs.value)
        return result if isinstance(result, tuple) else (result, None)

    def value(self, normalizer: Any, params: PPONetworkParams, inputs: Inputs) -> jax.Array:
        return self.estimate(normalizer, params, inputs)[0]


def make_agent(
    networks: Any,
    obs_shapes: Any,
    params: PPONetworkParams,
    trainable: Collection[str] | None,
    normalizer: Any = None,
) -> Agent:
    """Cuts each network in front of its `trainable` leaves; with None, not at all.

    Given a `normalizer`, it first runs each network, and leaves whole one whose rows interact.
    """

    def staged(root: str, network: Any) -> StagedNetwork:
        if trainable is None:
            return StagedNetwork(network.apply, obs_shapes, None)
        own = [leaf for leaf in leaves_of(params) if leaf.path[0] == root]
        positions = frozenset(i for i, leaf in enumerate(own) if leaf.name in trainable)
        whole = len(positions) == len(own) or (
            normalizer is not None
            and rows_interact(network.apply, normalizer, getattr(params, root), obs_shapes)
        )
        return StagedNetwork(network.apply, obs_shapes, None if whole else positions)

    return Agent(
        networks.parametric_action_distribution,
        staged("policy", networks.policy_network),
        staged("value", networks.value_network),
    )
