"""`train`: Brax's keywords in, Brax's result out."""

import inspect
from typing import Any

from ppo_freeze.config.options import empty_entries
from ppo_freeze.config.train import OPTIONS, Config, Output, python_values, with_both_physics
from ppo_freeze.errors import refusing_bad_paths, warn
from ppo_freeze.sim.load import made_from
from ppo_freeze.store.config_file import resumed_options
from ppo_freeze.training.run import Result, run
from ppo_freeze.training.schedule import RunSchedule


def train(environment: Any, num_timesteps: int, **options: Any) -> Result:
    """Trains a policy with PPO. It takes the keywords of Brax's `ppo.train`, and more.

    Returns `(make_policy, (normalizer, policy, value), metrics)`, as Brax does. With several
    `num_seeds`, the middle is a list of those, and the metrics are means. A mistake in the
    arguments raises `ValueError` or `TypeError` before training compiles.

    Args:
        environment: an env with `reset`, `step` and `action_size`, unwrapped. It is not changed.
    """
    given = with_both_physics({"num_timesteps": num_timesteps, **options})
    with refusing_bad_paths():
        output = Output.pick(given)
        saved = resumed_options(output.resume, output.out, {"env", *given})
    for message in empty_entries(given, OPTIONS):
        warn(message)
    if not saved:
        given.pop("resume", None)
    typed = {name: x for name, x in saved.items() if name not in given}
    source = made_from(environment) or {"env": environment}
    named = {"env", "base", *given}  # in Python, these two are inside objects that are given
    return run(environment, Config.of(python_values(typed) | given, typed | source, named))


def count_gradient_steps(num_timesteps: int, **options: Any) -> int:
    """Returns how many gradient steps `train` takes with these options; with `max_kl`, at most.

    A schedule inside an optimizer counts these, not env steps.
    """
    config = Config.of({"episode_length": 1, **options, "num_timesteps": num_timesteps})
    return RunSchedule(config).iterations * config.updates_per_iteration


def _publish_options() -> None:
    """Shows each option in `help(train)` and `inspect.signature(train)`."""
    kind = inspect.Parameter
    first = [kind(name, kind.POSITIONAL_OR_KEYWORD) for name in ("environment", "num_timesteps")]
    rest = [
        kind(name, kind.KEYWORD_ONLY, default=field.default)
        for name, field in OPTIONS.items()
        if name != "num_timesteps"
    ]
    train.__signature__ = inspect.Signature(first + rest)  # type: ignore[attr-defined]
    lines = [f"    {name}: {field.metadata['help']}." for name, field in OPTIONS.items()]
    train.__doc__ = "\n".join([inspect.cleandoc(train.__doc__ or ""), *lines])


_publish_options()
