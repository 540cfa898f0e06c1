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

    Results differ from Brax's on purpose, in these ways:

    - Everything after `num_timesteps` is keyword-only, since Brax's order changes between versions.
    - The budget is rounded up once, so a short run may have fewer evaluations than `num_evals`.
    - Each episode has a new start and a new `info`. The first episodes' time limits are spread out,
      so that the envs don't all end together, and those are left out of `episode/...` metrics.
    - The step at the time limit is learned from, with the value of its real last observation.
    - Advantages are GAE's, where Brax takes one more step on top of the lambda returns. They are
      standardized over all devices, so the update is the same on any number of them.
    - The normalizer is updated after learning, and is held in front of frozen weights. A fresh one
      first sees one batch, outside the budget. Each array has its own count, and an entry that has
      never varied keeps a deviation of 1, where Brax's 1e-6 can stall Adam. Segments that it puts
      far off scale only update it. `normalize_until_count` works in both modes.
    - `num_resets_per_eval` leaves two episodes between restarts.
    - Wrappers still act under `randomization_fn`, and each device draws its own models.
    - A NaN ends its episode or skips its update.
    - Every evaluation uses the same starts, and `policy_params_fn` always precedes `progress_fn`.
      `episode/...` metrics are means since the last report.
    - With `restore_checkpoint_path` and no `network_factory`, the checkpoint's network is used.
      `save_checkpoint_path` moves an existing step's folder aside.
    - A table, progress and a summary are printed, unless `verbose` is false.

    Under `wrap_env_fn` or `wrap_env=False`, your wrappers own resets, time limits and
    randomization, as in Brax. With both `wrap_env_fn` and `randomization_fn`, `num_seeds` must be
    1. Don't use `bootstrap_on_timeout` on Brax's `inverted_pendulum`, which marks falls as that.

    An `optimizer` always gets `params`, and if it takes them, the loss as `value` and SAM's
    `grad_fn`. If it fails on None for a frozen leaf, it gets an empty array. `contrib.sam` is best
    used with `opaque_mode=True` and no `batch_axis_name`, since its other mode is refused with
    `unfreeze` and with scaled rates. A schedule-free optimizer's run evaluates and saves the
    weights that it trains at, and not their average. These optimizers are refused:

    - Line searches, and so `lbfgs` without `linesearch=None`, which evaluate the loss themselves.
    - `lookahead`, which needs two copies of the weights.
    - `contrib.sophia` and `contrib.dpsgd`, which need second derivatives or per-example gradients.
    - `optax.masked`, where it would hand a leaf its raw gradient as the update.

    A rate in `module_learning_rates` is that module's highest, and follows a schedule or the
    adaptive rate in proportion. If `learning_rate` is 0 throughout, only those modules move.

    A frozen front of a network also runs in the update if pixels are augmented, if its output is
    over 1,024 numbers and twice the observation, or if the rows of a batch interact, as under a
    BatchNorm that uses the batch's statistics. The update of a network with memory replays each
    segment from its stored state, which for `pretrained_kl_cost` is exact only if that is frozen.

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
