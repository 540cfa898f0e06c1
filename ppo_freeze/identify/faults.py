"""What makes a log unfit to identify a robot from, each with a message that names the cause."""

from collections.abc import Sequence

import numpy as np

from ppo_freeze.bc.columns import listing
from ppo_freeze.errors import UsageError, warn
from ppo_freeze.identify.fit import Fit
from ppo_freeze.identify.log import Log
from ppo_freeze.identify.pieces import Piece
from ppo_freeze.identify.replay import MOST_LATENCY, Replay
from ppo_freeze.identify.rig import Rig

_SLOWEST, _FASTEST = 0.08, 1e-5  # seconds between rows
_PAST_LIMIT = 0.3  # radians by which a position may be outside its joint's range
_WIDEST = 4 * np.pi  # of a target, or a joint with no range
_LEAST_MOTION = 0.01  # radians, as a standard deviation
_MOST_TURNING = 0.1  # rad/s, likewise
# The error that is left, but for noise, as a share of how far the joints are from their targets.
_POOR, _USELESS = 0.1, 0.25


def check_times(log: Log) -> None:
    step = np.median(np.diff(log.times))
    if not _FASTEST <= step <= _SLOWEST:
        raise UsageError(
            f"its rows are {step:.3g} s apart. If its time is not in seconds, name that column "
            "time_ms, time_us or time_ns. If it is, record 50 rows a second or more"
        )


def check_angles(log: Log, rig: Rig) -> None:
    """Refuses degrees, and positions that the model's joints can't have."""
    joints = [rig.model.joint(name) for name in log.joints]
    anywhere = np.tile([-_WIDEST, _WIDEST], (len(joints), 1))
    ranges = np.where([x.limited for x in joints], [x.range for x in joints], anywhere)
    for role, values, limits in (
        ("position", log.positions, ranges),
        ("target", log.targets, anywhere),
    ):
        beyond = _beyond(values, limits)
        if beyond.max() <= _PAST_LIMIT:
            continue
        row, column = np.unravel_index(beyond.argmax(), beyond.shape)
        fact = (
            f"at {log.times[row]:.3f} s, the {role} of {log.joints[column]} is "
            f"{values[row, column]:.4g}, outside {limits[column, 0]:.3g} to {limits[column, 1]:.3g}"
        )
        if np.abs(values).max() > 2 * np.pi and (beyond > _PAST_LIMIT).mean() > 0.1:
            raise UsageError(f"its {role}s seem to be in degrees: {fact}. Give them in radians")
        raise UsageError(f"{fact}. Check that joint's name, sign and zero against the model's")


def _beyond(values: np.ndarray, limits: np.ndarray) -> np.ndarray:
    return np.maximum(limits[:, 0] - values, values - limits[:, 1])


def check_gyro(log: Log, pieces: Sequence[Piece]) -> None:
    if log.gyro is None:
        return
    rates = np.nan_to_num(log.gyro[_rows(pieces)])
    turning = np.linalg.norm(_without_noise(rates - rates.mean(axis=0)))
    if turning > _MOST_TURNING:
        raise UsageError(
            f"the base moves: its gyro reads {turning:.2g} rad/s, as a root mean square, and the "
            f"limit is {_MOST_TURNING}. Clamp the base, with the feet in the air"
        )


def moving_joints(log: Log, pieces: Sequence[Piece]) -> list[str]:
    """Returns the joints that move within the pieces, and whose targets do."""
    moves = {}
    for role, values in ("targets", log.targets), ("positions", log.positions):
        centred = np.concatenate([values[x.rows] - values[x.rows].mean(axis=0) for x in pieces])
        moves[role] = _without_noise(centred) >= _LEAST_MOTION
    moving = moves["targets"] & moves["positions"]
    if not moves["targets"].any():
        raise UsageError(
            f"it has no motion: no joint's target varies by {_LEAST_MOTION} rad. Send each joint a "
            "sine of about 0.25 rad, whose frequency rises"
        )
    if not moving.any():
        raise UsageError(
            "it has no motion: the targets vary, but the positions don't. Were the motors on?"
        )
    return [name for name, flag in zip(log.joints, moving, strict=True) if flag]


def check_fit(replay: Replay, pieces: Sequence[Piece], fit: Fit) -> None:
    """Refuses a log that no values explain, as when forces act that the rig doesn't have."""
    log, rows = replay.log, _rows(pieces)
    lags = _without_noise((log.targets[rows] - log.positions[rows])[:, replay.columns])
    left = _without_noise(fit.errors)
    share = np.linalg.norm(left) / np.linalg.norm(lags)
    worst = np.argsort(-left)[:3]
    words = (
        f"the best fit leaves {share:.0%} of the distance between targets and positions "
        f"unexplained, most at {listing(replay.fitted[index] for index in worst)}"
    )
    others = (
        "If the base was fixed and the feet were free, check `kp`, `upside_down`, the joints' "
        "names and signs, and that the targets are angles and not the policy's actions"
    )
    if share > _USELESS:
        raise UsageError(
            f"the base seems to have moved, or the feet to have touched something: {words}.\n"
            f"  {others}"
        )
    if fit.values[-1] > 0.98 * MOST_LATENCY:
        raise UsageError(
            f"its positions are {MOST_LATENCY} s or more behind what its targets explain, which is "
            "the limit of the latency. Were both timed by the same clock?"
        )
    if share > _POOR:
        warn(f"{words}. The base may have moved. {others}")


def _rows(pieces: Sequence[Piece]) -> np.ndarray:
    return np.concatenate([piece.rows for piece in pieces])


def _without_noise(values: np.ndarray) -> np.ndarray:
    """Returns each column's root mean square, less what differs from one row to the next."""
    return np.sqrt(np.maximum(np.mean(values[1:] * values[:-1], axis=0), 0))
