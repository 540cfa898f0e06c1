"""What an iteration is a function of: the state, the host's orders, and the plan."""

import dataclasses
from typing import Any, NamedTuple

import jax

from ppo_freeze.config.train import Config
from ppo_freeze.networks import normalizer
from ppo_freeze.optim.step import GradientStep, StepState
from ppo_freeze.params.tree import PPONetworkParams
from ppo_freeze.ppo.loss import Coefficients, Loss
from ppo_freeze.rollout.collect import Collector
from ppo_freeze.sim.packing import Packed

AXIS = "devices"


class Learner(NamedTuple):
    """What gradient steps change."""

    params: PPONetworkParams
    optimizer: StepState
    learning_rate: Any


class TrainState(NamedTuple):
    """Everything on the devices. Each has its own envs, and a copy of the rest."""

    learner: Learner
    normalizer: Any
    key: jax.Array
    fleets: Packed
    observation_counts: Any  # how many observations each array of the normalizer has seen
    anchor: Any  # under a KL penalty, the normalizer and policy that the run started with


class ScheduledValues(NamedTuple):
    """What the host decides for one iteration. They are inputs, so none causes a compilation."""

    coefficients: Coefficients
    epochs: Any  # 0 only collects, which primes a fresh normalizer
    restart: Any  # whether all envs begin new episodes
    warming_up: Any  # whether only the critic learns
    paces: dict[str, Any]  # by module, a factor on its updates
    sparsity: Any


@dataclasses.dataclass(frozen=True)
class Plan:
    """All that stays the same through a run, or until a module is unfrozen."""

    config: Config
    collect: Collector
    loss: Loss
    step: GradientStep
    reference_rate: float  # the rate that the optimizer runs at when left alone
    held: frozenset[normalizer.Key]
    pruned: frozenset[str]  # the names of the kernels
