"""How far each value could be from the fitted one, and which values stand in for each other."""

import dataclasses

import numpy as np
from scipy.signal import correlate

from ppo_freeze.identify.fit import Fit
from ppo_freeze.identify.replay import FIELDS

DEVIATIONS = 3.5  # so that all of a robot's 40 to 90 values are inside, 19 times in 20
_FINEST = 0.005  # of a value's scale. No model is known better than that
_WIDE = 0.2  # the share of its scale that makes a range wide
_WIDE_LATENCY = 0.004  # seconds
_ALIKE = 0.7  # the correlation from which one value stands in for another


@dataclasses.dataclass(frozen=True)
class Ranges:
    """The lowest and the highest of each value, and what the log left open.

    Attributes:
        wide: for each value, whether the log says little of it.
        alike: the pairs of kinds that the log can't tell apart.
    """

    low: np.ndarray
    high: np.ndarray
    wide: np.ndarray
    alike: list[tuple[str, str]]


def ranges_of(fit: Fit, timestep: float) -> Ranges:
    """Returns the values that the error left by the fit could hide."""
    _, covariance = linearized(fit.jacobian, fit.scales, fit.errors)
    deviations = np.sqrt(np.diag(covariance))

    # Training rounds the latency to a physics step, and the others must allow for that too.
    with_latency = covariance[:, -1] / covariance[-1, -1]
    half = DEVIATIONS * deviations + np.abs(with_latency) * timestep / 2 + _FINEST * fit.scales
    low, high = np.clip([fit.values - half, fit.values + half], *fit.bounds)

    wide = DEVIATIONS * deviations > np.append(_WIDE * fit.scales[:-1], _WIDE_LATENCY)
    kinds = np.append(np.repeat(list(FIELDS), fit.errors.shape[1]), "latency")
    is_alike = np.abs(covariance) > _ALIKE * np.outer(deviations, deviations)
    pairs = np.argwhere(is_alike & (wide[:, None] | wide) & (kinds[:, None] < kinds))
    return Ranges(low, high, wide, sorted({(str(kinds[a]), str(kinds[b])) for a, b in pairs}))


def linearized(
    jacobian: np.ndarray, scales: np.ndarray, errors: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the step to the least squares of the linearized errors, and its covariance.

    An error that is slow beside the rows, as from what the model lacks, hides more than noise does.
    """
    slopes = jacobian * scales
    by_joint = np.stack([each.T @ each for each in np.moveaxis(slopes, 1, 0)])
    total = by_joint.sum(axis=0)
    variances = np.array([_long_run_variance(each) for each in errors.T])
    # A value with no effect on the replay gets the deviation of its whole scale.
    prior = (variances.mean() + 1e-12) * np.eye(len(total))
    inverse = np.linalg.inv(total + prior)
    meat = np.tensordot(variances, by_joint, 1) + prior @ prior
    step = -inverse @ np.tensordot(errors, slopes, 2)
    return step * scales, inverse @ meat @ inverse * np.outer(scales, scales)


def _long_run_variance(errors: np.ndarray) -> float:
    """Returns the variance times the number of rows over which an error lasts."""
    centred = errors - errors.mean()
    covariances = correlate(centred, centred)[len(errors) - 1 :] / len(errors)
    lasting = covariances[: max(int(np.argmax(covariances <= 0)), 1)]
    return float(2 * lasting.sum() - lasting[0])
