"""`train`: Brax's keywords in, Brax's result out."""

from collections.abc import Callable
from typing import Any

from brax.envs.base import Env

from ppo_freeze.api.command import check_keywords, publish
from ppo_freeze.config.options import options_of
from ppo_freeze.config.run import Config
from ppo_freeze.config.train import TRAIN_GROUPS
from ppo_freeze.errors import refusing_bad_paths
from ppo_freeze.resolve.run import resolve_train
from ppo_freeze.sim.source import check_env
from ppo_freeze.training.run import run

_OPTIONS = options_of(TRAIN_GROUPS)


def train(
    environment: Env, num_timesteps: int, **options: Any
) -> tuple[Callable[..., Any], Any, dict[str, float]]:
    """Trains a policy with PPO. It takes the keywords of Brax's `ppo.train`, and more.

    The defaults are Brax's. For those of the command line, with its recipes, use `finetune`.

    Returns `(make_policy, (normalizer, policy, value), metrics)`, as Brax does. With several
    `num_seeds`, the middle is a list of those, and the metrics are means. A mistake in the
    arguments raises `UsageError`, which is a `ValueError`, before training compiles.

    Args:
        environment: an env with `reset`, `step` and `action_size`, unwrapped. It is not changed.
    """
    check_keywords("train", options, _OPTIONS)
    check_env(environment, "environment")
    with refusing_bad_paths():
        config = resolve_train(environment, {"num_timesteps": num_timesteps, **options})
    trained = run(environment, config, lambda sources: config.networks.network_factory)
    return trained.make_policy, trained.params, trained.metrics


def count_gradient_steps(num_timesteps: int, **options: Any) -> int:
    """Returns how many gradient steps `train` takes with these options; with `max_kl`, at most.

    A schedule inside an optimizer counts these, not env steps.
    """
    check_keywords("count_gradient_steps", options, _OPTIONS)
    values = {"episode_length": 1, **options, "num_timesteps": num_timesteps}
    return Config.of(values).gradient_steps


publish(train, _OPTIONS)
