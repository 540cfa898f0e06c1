"""Bringing a pose onto the model's equality constraints: mimic joints and closed loops."""

import copy

import mujoco
import numpy as np

_Disable = mujoco.mjtDisableBit
_RELUCTANCE = 1e-3  # how much a driven joint moves, where a passive one would move by 1
_ITERATIONS = 30
_SETTLED = 1e-7  # a step this small is the last
_TOLERANCE = 1e-3  # the error that a file's rounded numbers may leave
_STRIDE = 0.1  # radians at a time, so that a linkage doesn't flip into its mirror image


class Constraints:
    """Moves a robot's joints, the passive ones first. Its base stays where it is."""

    def __init__(self, model: mujoco.MjModel, driven: np.ndarray) -> None:
        """`driven` are the degrees of freedom that have a servo."""
        self._model = model = copy.copy(model)
        model.opt.jacobian = mujoco.mjtJacobian.mjJAC_DENSE
        model.opt.disableflags |= int(_Disable.mjDSBL_CONTACT) | int(_Disable.mjDSBL_LIMIT)
        self._data = mujoco.MjData(model)
        self._weights = np.ones(model.nv)
        self._weights[driven] = _RELUCTANCE
        self._weights[model.jnt_type[model.dof_jntid] == mujoco.mjtJoint.mjJNT_FREE] = 0

    def moved(self, start: np.ndarray, goal: np.ndarray) -> np.ndarray | None:
        """Returns the pose nearest to `goal` that can be reached from `start`, or else None."""
        if not self._model.eq_active0.any():
            return goal
        self._data.qpos = start
        stages = int(np.abs(goal - start).max() / _STRIDE) + 1
        for _ in range(stages):
            self._data.qpos += (goal - start) / stages
            if not self._project():
                return None
        return self._data.qpos.copy()

    def _project(self) -> bool:
        """Takes Newton's steps until the constraints hold, and returns whether they do."""
        model, data = self._model, self._data
        for _ in range(_ITERATIONS):
            mujoco.mj_fwdPosition(model, data)
            errors, jacobian = data.efc_pos[: data.ne], data.efc_J.reshape(-1, model.nv)[: data.ne]
            step = self._weights * np.linalg.lstsq(jacobian * self._weights, -errors, 1e-7)[0]
            if np.abs(step).max() < _SETTLED:
                break
            mujoco.mj_integratePos(model, data.qpos, step, 1)
        return bool(np.abs(errors).max(initial=0) < _TOLERANCE)
