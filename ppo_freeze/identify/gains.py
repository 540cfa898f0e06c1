"""Whether the log bears out the gains that it was fitted with.

Damping, armature and friction can scale with a wrong kp, but the weight and inertia of the limbs
can't. So one more step of the fit, with each kp free and no bounds, shows by how much it is wrong.
"""

import dataclasses

import numpy as np

from ppo_freeze.bc.columns import listing
from ppo_freeze.errors import UsageError
from ppo_freeze.identify.fit import Fit
from ppo_freeze.identify.ranges import DEVIATIONS, linearized
from ppo_freeze.identify.replay import Replay

# How far a load must surely be from 1. With the right gains, a real Go2's joints reach 0.36, and
# their median 0.04.
_WRONG_JOINT, _WRONG_MEDIAN, _ODD_JOINT = 0.5, 0.15, 0.1
_WRONG_KD = 0.1  # the share of kd that must surely be lacking
_LEAST_LOAD = 0.1  # below which gravity is missing or reversed, and no gain explains it


@dataclasses.dataclass(frozen=True)
class Freed:
    """The fit with free gains, by joint.

    Attributes:
        loads: the kp that was taken over the one that the log shows. The replay is linear in it.
        surely: how far each load's whole range is from 1, with its sign.
        most_kd: the highest that the log allows, which it would have with no damping.
        errors: what is still left, as [row, joint].
    """

    loads: np.ndarray
    surely: np.ndarray
    most_kd: np.ndarray
    errors: np.ndarray


def with_free_gains(replay: Replay, fit: Fit) -> Freed:
    joints = fit.errors.shape[1]
    jacobian = np.concatenate([fit.by_load, fit.jacobian], axis=-1)
    scales = np.append(np.ones(joints), fit.scales)
    step, _ = linearized(jacobian, scales, fit.errors)
    errors = fit.errors + jacobian @ step
    half = DEVIATIONS * np.sqrt(np.diag(linearized(jacobian, scales, errors)[1]))
    loads = 1 + step[:joints]
    surely = np.clip(1, loads - half[:joints], loads + half[:joints]) - 1
    kd = np.array([replay.rig.kd[name] for name in replay.fitted])
    most_kd = kd + fit.values[:joints] + (step + half)[joints : 2 * joints]
    return Freed(loads, surely, most_kd, errors)


def check_gains(replay: Replay, freed: Freed) -> list[str]:
    """Refuses gains that the log belies, and returns what it leaves in doubt."""
    names = np.array(replay.fitted)
    wrong = np.abs(freed.surely) > _WRONG_JOINT
    if abs(np.median(freed.surely)) > _WRONG_MEDIAN:
        wrong = freed.surely != 0
    if wrong.any() and np.median(freed.loads) < _LEAST_LOAD:
        raise UsageError(
            f"gravity doesn't pull {listing(names[wrong])} as in the model. Check `upside_down`, "
            "the joints' order, that the base was level, and that the motors got no added torque"
        )
    if wrong.any():
        raise UsageError(
            f"it was not recorded with the kp that was taken: {_in_words(replay, freed, wrong)}.\n"
            "  Give the log's gains by `kp` and `kd`. For a weak motor, give both as that much "
            "lower, and add its `strength` to the file's shifts.\n"
            "  Or else the joints' order or the model's masses are wrong, the base moved, or a "
            "foot touched something"
        )
    kd = np.array([replay.rig.kd[name] for name in replay.fitted])
    wrong = (kd > 0) & (freed.most_kd < (1 - _WRONG_KD) * kd)
    if wrong.any():
        most = np.median(freed.most_kd[wrong] / kd[wrong])
        raise UsageError(
            f"it was recorded with a lower kd than was taken, at most about {max(most, 0):.2g} "
            f"times that, at {listing(names[wrong])}. Give the log's gains by `kp` and `kd`"
        )
    odd = np.abs(freed.surely) > _ODD_JOINT
    if not odd.any():
        return []
    return [
        f"Some joints suggest another kp: {_in_words(replay, freed, odd)}. Errors in the model's "
        "masses look the same. If it is the kp, their values are off by a like share"
    ]


def _in_words(replay: Replay, freed: Freed, chosen: np.ndarray) -> str:
    words = []
    for index in np.flatnonzero(chosen):
        name, load = replay.fitted[index], max(freed.loads[index], _LEAST_LOAD)
        kp = replay.rig.kp[name]
        words.append(f"{name} about {kp / load:.3g} for {kp:g}")
    return listing(words)
