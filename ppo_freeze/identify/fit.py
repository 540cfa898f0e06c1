"""Least squares: the values at which a replay is nearest to the log."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from scipy.optimize import least_squares

from ppo_freeze.identify.pieces import Piece
from ppo_freeze.identify.replay import FIELDS, MOST_LATENCY, Replay

_NUDGE = 0.01  # of a value's scale, for its derivative
_LOAD_NUDGE = 0.2
_LATENCIES = np.array([0, 0.01, 0.02, 0.04, 0.07, 0.1, 0.15])  # to start from the best of
_LATENCY_SCALE = 0.03
_DEAD_BAND = 0.02  # radians. The friction that holds a servo so far from its target is the scale
_MOST = 30  # times a value's scale
_ROUGH_STEPS, _EXACT_STEPS = 12, 8
_SETTLED = 2e-3  # a step that gains a smaller share of the squared error is the last


@dataclasses.dataclass(frozen=True)
class Fit:
    """The best values, in the order that `Replay` has, with what is known of the error there."""

    values: np.ndarray
    scales: np.ndarray  # the size that each value might well have
    bounds: tuple[np.ndarray, np.ndarray]
    errors: np.ndarray  # [row, joint]
    jacobian: np.ndarray  # [row, joint, value]
    by_load: np.ndarray  # [row, joint, joint], likewise for each joint's load, which is not fitted


def fit(replay: Replay, pieces: Sequence[Piece]) -> Fit:
    """Fits all values together, from the model's own.

    The first steps take each joint as if it moved no other, which needs few replays.
    """
    rig, joints = replay.rig, replay.fitted
    kp = np.array([rig.kp[name] for name in joints])
    inertia = 1 / rig.model.dof_invweight0[replay.dofs]
    scales = np.concatenate([np.sqrt(kp * inertia), inertia, _DEAD_BAND * kp, [_LATENCY_SCALE]])
    lowest = np.zeros(len(scales))
    lowest[len(joints) : 2 * len(joints)] = [rig.least_armature[name] for name in joints]
    highest = np.append(replay.own[:-1] + _MOST * scales[:-1], MOST_LATENCY)

    starts = np.tile(replay.own, (len(_LATENCIES), 1))
    starts[:, -1] = _LATENCIES
    values = starts[np.square(replay.errors(starts, pieces)).sum(axis=(1, 2)).argmin()]
    values = np.maximum(values, lowest + 5 * _NUDGE * scales)  # at a bound, it would start slowly
    for limbs, steps in (np.arange(len(joints)), _ROUGH_STEPS), (rig.limbs(joints), _EXACT_STEPS):
        problem = _Problem(replay, pieces, limbs, _NUDGE * scales)
        result = least_squares(
            problem.errors,
            values,
            problem.jacobian,
            (lowest, highest),
            x_scale=scales,
            ftol=_SETTLED,
            gtol=None,
            max_nfev=steps,
        )
        values = result.x
    errors = result.fun.reshape(-1, len(joints))
    jacobian, by_load = result.jac.reshape(*errors.shape, -1), problem.by_load(values, errors)
    return Fit(values, scales, (lowest, highest), errors, jacobian, by_load)


class _Problem:
    """The errors and their derivatives. One replay nudges a value in each of the `limbs`."""

    def __init__(
        self, replay: Replay, pieces: Sequence[Piece], limbs: np.ndarray, nudges: np.ndarray
    ) -> None:
        self._replay, self._pieces, self._nudges = replay, pieces, nudges
        same_limb = limbs[:, None] == limbs
        places = np.tril(same_limb, -1).sum(axis=1)  # of each joint in its limb
        longest = places.max() + 1
        sets = [kind * longest + places for kind in range(len(FIELDS))]
        self._sets = np.append(sets, len(FIELDS) * longest)  # by value, the replay that nudges it
        self._reaches = np.column_stack([*[same_limb] * len(FIELDS), np.ones(len(limbs))])
        self._last = np.zeros((0, len(limbs)))

    def errors(self, values: np.ndarray) -> np.ndarray:
        self._last = self._replay.errors(values, self._pieces)[0]
        return self._last.ravel()

    def jacobian(self, values: np.ndarray) -> np.ndarray:
        """SciPy asks for it only at the values whose errors it has just had."""
        sets = np.tile(values, (self._sets.max() + 1, 1))
        sets[self._sets, np.arange(len(values))] += self._nudges
        changes = self._replay.errors(sets, self._pieces) - self._last
        slopes = np.moveaxis(changes, 0, -1)[..., self._sets]
        slopes *= self._reaches / self._nudges
        return slopes.reshape(-1, len(values))

    def by_load(self, values: np.ndarray, errors: np.ndarray) -> np.ndarray:
        """A limb weighs more on a joint whose gains and own values are all lower by one factor."""
        joints = errors.shape[1]
        places = self._sets[:joints]
        factors = 1 / (1 + _LOAD_NUDGE * (np.arange(places.max() + 1)[:, None] == places))
        sets = np.tile(values, (len(factors), 1))
        sets[:, :-1] *= np.tile(factors, len(FIELDS))
        changes = self._replay.errors(sets, self._pieces, factors) - errors
        return np.moveaxis(changes, 0, -1)[..., places] * self._reaches[:, :joints] / _LOAD_NUDGE
