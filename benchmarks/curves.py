"""Training as the command line would, in this process, with a score every so often."""

import contextlib
from collections.abc import Callable
from typing import Any

from ppo_freeze.cli.task import Task

import ppo_freeze
from ppo_freeze.cli import precedence
from ppo_freeze.cli.commands import train
from ppo_freeze.cli.flags import parse
from ppo_freeze.config.run import Config
from ppo_freeze.config.train import python_values
from ppo_freeze.resolve.architecture import fine_tuning_factory, network_factory
from ppo_freeze.rollout.evaluate import Evaluator
from ppo_freeze.sim.simulation import Simulation
from ppo_freeze.training.schedule import RunSchedule
from ppo_freeze.training.setup import settled
from ppo_freeze.training.start import begin, read_sources

Curve = list[tuple[int, float]]


class _EnoughError(Exception):
    pass


def typed_of(flags: str) -> dict[str, Any]:
    return precedence.resolve(parse("train", train, flags.split()), None)[0]


def options_of(flags: str) -> dict[str, Any]:
    """The keywords of `train` that these flags and their recipe come to."""
    typed = typed_of(flags)
    options = python_values(typed)
    if typed.get("base") or typed.get("init_from"):
        factory = fine_tuning_factory(typed, read_sources(Config.of(options).networks))
    else:
        factory = network_factory(typed)
    return options | ({"network_factory": factory} if factory else {})


class Job:
    """A `train` command, without its name."""

    def __init__(self, flags: str) -> None:
        self.typed, self.options = typed_of(flags), options_of(flags)
        self.env = Task.pick(self.typed).make()
        self.last: Any = None  # the params that were last scored

    def scorer(self, episodes: int, seed: int) -> Callable[..., float]:
        """The mean deterministic return of params on the job's env, or on that env `unshifted`."""
        sources = read_sources(Config.of(self.options).networks)
        config = settled(Config.of(self.options), sources)
        env = self.env
        simulation = Simulation(config.envs.episode_length, config.envs.action_repeat)
        start = begin(config, sources, simulation.observation_shapes(env, 1), env.action_size)
        evaluator = Evaluator(simulation, env, start.networks, episodes, seed)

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
        schedule, points = RunSchedule(Config.of(self.options)), []

        def note(step: int, _: Any, params: Any) -> None:
            if step in (0, schedule.last_step) or due(step // schedule.steps_per_iteration):
                self.last = params
                points.append((step, score(params)))
                if enough(points):
                    raise _EnoughError

        quiet = {"num_evals": schedule.iterations + 1, "run_evals": False, "verbose": False}
        with contextlib.suppress(_EnoughError):
            ppo_freeze.train(self.env, policy_params_fn=note, **self.options | quiet)
        return points
