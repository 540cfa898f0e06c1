"""Refusing to fine-tune a policy that fails before any shift, since its env is probably wrong."""

from brax.envs.base import Env

from ppo_freeze.errors import UsageError
from ppo_freeze.sim.gauges import VELOCITY_ERROR, ends_by_falling, success_metric
from ppo_freeze.sim.legged.env import LeggedRobot
from ppo_freeze.sim.shifts.applied import shift_of
from ppo_freeze.sim.wrappers import core_of
from ppo_freeze.training.monitor import Metrics
from ppo_freeze.training.setup import Setup

_EARLY = 0.25  # of the time limit, which episodes must last on average,
_LONG_ENOUGH = 250  # unless they last this many steps
_DEAF = 0.85  # of the error of a robot that stands still, whatever it is told
_CAUSES = "the order of the joints, the scales of the observation or of the action"
_ROBOTS_CAUSES = (
    "the order of joints.names or of observation.terms, the terms' scales, joints.action_scale, "
    "joints.home, the gains, or gait.period"
)


class FailingBaseError(UsageError):
    """The policy that a run starts from fails in its unshifted env."""


def check_base(env: Env, setup: Setup, metrics: Metrics) -> None:
    """Raises unless the policy at step 0 works. `metrics` are those of its evaluation."""
    failure = _failure(env, setup, metrics)
    if not setup.devices.agree(bool(failure))[0]:
        return
    where = "without the shift" if shift_of(env).entries else "in this env"
    causes = _ROBOTS_CAUSES if isinstance(core_of(env), LeggedRobot) else _CAUSES
    raise FailingBaseError(
        f"the base fails {where}: {failure or 'see the first host'}.\n"
        f"  The env is probably not the one that it was trained for. Likely causes are {causes}.\n"
        "  If it is meant to fail, give `base_may_fail`"
    )


def _failure(env: Env, setup: Setup, metrics: Metrics) -> str | None:
    evaluator, core = setup.evaluator, core_of(env)
    if not evaluator or setup.config.evaluation.eval_env is not None:
        return None
    if shift_of(env).entries and not evaluator.shift.entries:
        return None  # the shift can't be undone
    length, limit = metrics["eval/avg_episode_length"], setup.config.envs.episode_length or 0
    may_succeed = success_metric(name.removeprefix("eval/episode_") for name in metrics)
    if ends_by_falling(env) and not may_succeed and length < min(_EARLY * limit, _LONG_ENOUGH):
        return f"it falls after {length:.0f} of {limit:,} steps, on average"
    if isinstance(core, LeggedRobot) and core.mean_speed > 0.2 and limit >= _LONG_ENOUGH:
        error = metrics[f"eval/episode_{VELOCITY_ERROR}"]
        if error > _DEAF * core.mean_speed:
            return (
                f"it is {error:.2f} m/s off its commands, where a robot that only stood would be "
                f"{core.mean_speed:.2f} off"
            )
    return None
