"""What a real robot meets and a simulator leaves out, as shifts for any env that can have them."""

import contextlib
from collections.abc import Sequence

from brax.envs.base import Env

from ppo_freeze.errors import UsageError
from ppo_freeze.sim.shifts.applied import shifted
from ppo_freeze.sim.shifts.value import Shift

# Each has its amounts in the shifted envs, and then in the unshifted ones. Those are only to act as
# the base does, which is as easily learned from a push that fells the robot. All have the noise,
# or the policy would tell the two robots apart by it.
IN_TRAINING = (
    Shift("push", "", (0, 1), unshifted=(0, 10)),
    Shift("noise", "", (0, 1), unshifted=(0, 1)),
    Shift("standing", "", (0.1,), unshifted=(0.2, 0.2)),
    Shift("empty_history", "", (0.5,), unshifted=(0.5, 0.5)),
)


def disturbed(env: Env, disturbances: Sequence[Shift]) -> Env:
    """Returns the env with each of the disturbances that it can have, after its own shifts."""
    for shift in disturbances:
        with contextlib.suppress(UsageError):
            env = shifted(env, [shift])
    return env
