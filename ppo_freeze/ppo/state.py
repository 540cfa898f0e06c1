"""What an iteration is a function of: the state, this step's scheduled values, and the plan."""

import dataclasses
from typing import Any, NamedTuple

import jax

from ppo_freeze.networks.normalizer import Normalizer
from ppo_freeze.networks.observations import Key
from ppo_freeze.optim.step import GradientStep, StepState
from ppo_freeze.params.tree import PPONetworkParams, Tree
from ppo_freeze.ppo.loss import Coefficients, LossOptions
from ppo_freeze.ppo.terms import LossTerm
from ppo_freeze.rollout.agent import Memory
from ppo_freeze.rollout.collect import Collector
from ppo_freeze.sim.episodes import Packed, Progress

AXIS = "devices"


class Learner(NamedTuple):
    """What gradient steps change."""

    params: PPONetworkParams
    optimizer: StepState
    learning_rate: Any


class TrainState(NamedTuple):
    """Everything on the devices. Each has its own envs and their memory, and a copy of the rest."""

    learner: Learner
    normalizer: Normalizer
    key: jax.Array
    env_state: Packed
    memory: Memory
    terms: dict[str, Tree]  # the state of each loss term, by name


class ScheduledValues(NamedTuple):
    """What the host decides for one iteration. They are inputs, so none causes a compilation."""

    coefficients: Coefficients
    priming: Any  # whether it only collects, to give a fresh normalizer its first statistics
    restart: Any  # whether all envs begin new episodes
    warming_up: Any  # whether only the critic learns
    easings: dict[str, Any]  # for each module in `unfreeze`, a factor on Adam's updates
    sparsity: Any
    progress: Progress  # for the envs


class AdaptiveRate(NamedTuple):
    desired_kl: float
    lowest: float
    highest: float


class UpdateOptions(NamedTuple):
    num_epochs: int
    num_minibatches: int
    max_kl: float | None
    adaptive_rate: AdaptiveRate | None
    reference_rate: float  # the rate that the optimizer runs at when left alone
    has_warm_up: bool
    augment_pixels: bool


class NormalizerOptions(NamedTuple):
    enabled: bool
    held: frozenset[Key]  # the keys whose statistics stay still
    until_count: float


@dataclasses.dataclass(frozen=True)
class Plan:
    """All that stays the same through a run, or until a module is unfrozen."""

    collect: Collector
    loss: LossOptions
    terms: dict[str, LossTerm]
    gradient_step: GradientStep
    update: UpdateOptions
    normalizer: NormalizerOptions
    pruned: frozenset[str]  # the names of the kernels
    held_envs: tuple[bool, ...] = ()  # for each of a device's envs, whether it acts as the base
