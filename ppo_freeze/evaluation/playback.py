"""A saved policy back in its env, and its score there."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from brax.envs.base import Env
from brax.training.agents.ppo.networks import PPONetworks

from ppo_freeze.config.commands import Rollouts
from ppo_freeze.config.train import Task
from ppo_freeze.errors import warn
from ppo_freeze.evaluation.base import NoBaseError, base_of
from ppo_freeze.params.tree import Tree
from ppo_freeze.rollout.evaluate import Evaluator
from ppo_freeze.rollout.measures import Measure, measures
from ppo_freeze.sim.simulation import Simulation
from ppo_freeze.store.policy import SavedPolicy

PolicyWeights = tuple[Any, Tree]  # a normalizer, and the variables of a policy


@dataclasses.dataclass(frozen=True)
class Score:
    """What a batch of episodes came to."""

    measures: dict[str, Measure]  # the return, the length, and the env's own
    returns: np.ndarray  # of each episode
    broken: int  # how many ended in a NaN or an infinity


@dataclasses.dataclass(frozen=True)
class Playback:
    """A policy, the env to run it in, and how."""

    saved: SavedPolicy
    networks: PPONetworks
    variables: Tree  # the policy's, in the containers that its network expects
    task: Task  # what the env was made from
    env: Env
    label: str  # the env and its shifts, in words
    simulation: Simulation
    options: Rollouts

    @property
    def weights(self) -> PolicyWeights:
        return self.saved.weights.normalizer, self.variables

    def evaluator(self) -> Evaluator:
        options = self.options
        return Evaluator(self.simulation, self.env, self.networks, options.episodes, options.seed)

    def beside_its_base(self, option: str) -> tuple[dict[str, PolicyWeights], str | None]:
        """Returns the weights to compare, by label, and where the base came from if there is one.

        `option` is what asks for the comparison.
        """
        try:
            base = base_of(self.saved, self.variables)
        except NoBaseError as error:
            warn(f"`{option}` shows no base: {error}")
            base = None
        if not base:
            return {"policy": self.weights}, None
        return {"base": (base.normalizer, base.policy), "fine-tuned": self.weights}, base.origin


def score(
    evaluator: Evaluator,
    weights: PolicyWeights,
    stochastic: bool = False,
    metrics: Sequence[str] = (),
    bounds: np.ndarray | None = None,
) -> Score:
    """Runs the evaluator's episodes. `bounds` replace those of the env's shift."""
    totals, broken = evaluator.episodes(*weights, not stochastic, bounds=bounds)
    return Score(measures(totals, metrics), totals["sum_reward"], int(broken.sum()))
