"""Scores a saved policy, in its own env or another."""

import dataclasses
from typing import Any

from ppo_freeze import kinds
from ppo_freeze.cli.scene import Playing, Scene, set_up
from ppo_freeze.cli.task import Saved, Task
from ppo_freeze.console import Console, amount
from ppo_freeze.options import Options, option


@dataclasses.dataclass(frozen=True)
class Scoring(Options):
    """The score"""

    stochastic: bool = option(False, kinds.switch, "sample actions, as in training")


GROUPS = [Saved, Task, Playing, Scoring]


def run(flags: dict[str, Any]) -> None:
    Console().facts(score(set_up(flags), Scoring.pick(flags).stochastic))


def score(scene: Scene, stochastic: bool = False) -> dict[str, str]:
    from ppo_freeze.rollout.evaluate import Evaluator

    episodes, seed = scene.options.episodes, scene.options.seed
    evaluator = Evaluator(scene.simulation, scene.env, scene.networks, episodes, seed)
    metrics = evaluator(scene.normalizer, scene.policy, not stochastic)
    mean, spread = metrics["eval/episode_reward"], metrics["eval/episode_reward_std"]
    facts = {
        "env": scene.label,
        "physics": evaluator.physics,
        "return": f"{amount(mean)} (standard deviation {amount(spread)}, {episodes} episodes)",
        "length": f"{metrics['eval/avg_episode_length']:,.0f} steps on average",
    }
    if broken := metrics["eval/broken_episodes"]:
        facts["not finite"] = f"{broken:.0f} episodes, which count up to that step"
    return facts
