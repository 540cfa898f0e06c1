"""Training as the command line would, in this process, with a score every so often."""

import contextlib
from collections.abc import Callable
from typing import Any

import ppo_freeze
from ppo_freeze.cli.flags import parse
from ppo_freeze.config.options import options_of
from ppo_freeze.config.run import Config
from ppo_freeze.config.train import TRAIN_GROUPS
from ppo_freeze.console import Console
from ppo_freeze.resolve.architecture import choose_factory
from ppo_freeze.resolve.run import resolve_finetune
from ppo_freeze.training.loading import read_sources
from ppo_freeze.training.recorder import Recorder
from ppo_freeze.training.runner import Seed
from ppo_freeze.training.schedule import RunSchedule
from ppo_freeze.training.setup import set_up, simulation_of

Curve = list[tuple[int, float]]
# Makes a repair plain PPO on the env's own reward, to compare methods by that reward.
REWARD_ALONE = (
    "--hold-cost 0 --change-cost 0 --roughness-cost 0 --tracking-bonus 0 --no-disturbances"
)


class _EnoughError(Exception):
    pass


def config_of(flags: list[str]) -> Config:
    """Returns what these flags of `train` and their recipe come to. It makes no env."""
    return ppo_freeze.finetune(**parse("train", flags), dry_run=True).config


class Job:
    """A `train` command that writes no folder, from its flags and any keywords of `finetune`."""

    def __init__(self, flags: str = "", **keywords: Any) -> None:
        self._keywords = parse("train", flags.split()) | keywords | {"out": None, "check": False}
        self.env, self.config = resolve_finetune(self._keywords).start()
        self.last: Any = None  # the params that were last scored

    def train_keywords(self) -> dict[str, Any]:
        """Returns the job as keywords of `ppo_freeze.train`, or of Brax's if it has them all."""
        values = self.config.values()
        chosen = self.config.settings.only(options_of(TRAIN_GROUPS)).without(["out"])
        keywords = {name: values[name] for name in chosen}
        if factory := choose_factory(self.config, read_sources(self.config)):
            keywords["network_factory"] = factory
        return keywords

    def ready(self, **changes: Any) -> Seed:
        """Returns the job with some options changed, set up and not yet compiled."""
        config = self.config.replace(**changes)
        sources, simulation = read_sources(config), simulation_of(config, Console(False))
        made = set_up(self.env, config, choose_factory(config, sources), sources, None, simulation)
        return Seed(*made, Recorder(config, None, True))

    def scorer(self, episodes: int, seed: int) -> Callable[..., float]:
        """The mean deterministic return of params on the job's env, or on that env `unshifted`."""
        ready = self.ready(run_evals=True, num_evals=1, num_eval_envs=episodes, seed=seed)
        evaluator = ready.setup.evaluator

        def score(params: Any, unshifted: bool = False) -> float:
            bounds = evaluator.shift.neutral() if unshifted else None
            return evaluator(*params[:2], bounds=bounds)["eval/episode_reward"]

        return score

    def curve(
        self,
        score: Callable[[Any], float],
        due: Callable[[int], bool],
        enough: Callable[[Curve], bool] = lambda curve: False,
    ) -> Curve:
        """Scores after each iteration whose number is `due`, and after the last."""
        schedule, points = RunSchedule(self.config), []

        def note(step: int, _: Any, params: Any) -> None:
            if step in (0, schedule.last_step) or due(step // schedule.steps_per_iteration):
                self.last = params
                points.append((step, score(params)))
                if enough(points):
                    raise _EnoughError

        quiet = {"num_evals": schedule.iterations + 1, "run_evals": False, "verbose": False}
        with contextlib.suppress(_EnoughError):
            ppo_freeze.finetune(policy_params_fn=note, **self._keywords | quiet)
        return points
