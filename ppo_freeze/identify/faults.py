"""What makes a log unfit to identify a robot from, each with a message that names the cause."""

from collections.abc import Sequence

import numpy as np

from ppo_freeze.bc.columns import listing
from ppo_freeze.errors import UsageError, warn
from ppo_freeze.identify.fit import Fit
from ppo_freeze.identify.gains import check_gains, with_free_gains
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
_ONE_JOINT = 2  # times those, for any one joint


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
    variance = 0.0
    for columns in log.gyro.values():
        for axis in columns[_rows(pieces)].T:
            rates = axis[np.isfinite(axis)]  # a gyro may be slower than the joints
            if len(rates) > 1:
                variance += _without_noise(rates - rates.mean()) ** 2
    turning = np.sqrt(variance)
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


def check_fit(replay: Replay, pieces: Sequence[Piece], fit: Fit) -> list[str]:
    """Refuses a log that no values explain, and returns what is in doubt if they nearly do."""
    log, rows = replay.log, _rows(pieces)
    lags = _without_noise((log.targets[rows] - log.positions[rows])[:, replay.columns])
    left = _without_noise(fit.errors)
    pooled, shares = np.linalg.norm(left) / np.linalg.norm(lags), left / np.maximum(lags, 1e-6)
    share = max(pooled, shares.max() / _ONE_JOINT)
    worst = listing(f"{replay.fitted[x]} ({shares[x]:.0%})" for x in np.argsort(-shares)[:3])
    words = f"{pooled:.0%} of the distance between targets and positions, most at {worst}"
    others = (
        "If the base was fixed and the feet were free, check `kp`, `kd`, `upside_down`, the "
        "joints' names and signs, and that the targets are angles and not the policy's actions"
    )
    if log.order:
        others += f". Its numbered joints were taken for {listing(log.order)}"
    if fit.values[-1] > 0.98 * MOST_LATENCY:
        raise UsageError(
            f"its positions are {MOST_LATENCY} s or more behind what its targets explain, which is "
            f"the limit of the latency. Were both timed by the same clock?\n  {others}"
        )
    freed = with_free_gains(replay, fit)
    gains_explain = np.linalg.norm(_without_noise(freed.errors)) < _POOR * np.linalg.norm(lags)
    doubts = check_gains(replay, freed) if gains_explain or share <= _USELESS else []
    if share > _USELESS:
        raise UsageError(
            "the base seems to have moved, or the feet to have touched something: the best fit "
            f"leaves {words}.\n  {others}"
        )
    if share > _POOR:
        doubts.append(f"The fit leaves {words}. The base may have moved. {others}")
        warn(doubts[-1])
    return doubts


def _rows(pieces: Sequence[Piece]) -> np.ndarray:
    return np.concatenate([piece.rows for piece in pieces])


def _without_noise(values: np.ndarray) -> np.ndarray:
    """Returns each column's root mean square, less what differs from one row to the next."""
    return np.sqrt(np.maximum(np.mean(values[1:] * values[:-1], axis=0), 0))
