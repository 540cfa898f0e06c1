"""The robot's home pose, which must keep the model's equality constraints and let it stand."""

import copy
import math

import mujoco
import numpy as np

from ppo_freeze.errors import UsageError
from ppo_freeze.sim.legged import parts
from ppo_freeze.sim.legged.description import Joints, spread

_MOST_TILT = math.radians(20)
_MARGIN_RADIANS, _MARGIN_METRES = 0.1, 0.01  # by which a home may be outside a joint's range
_MOST_CORRECTION = 0.01  # that a constraint may make to the home of a joint with a servo
_Disable = mujoco.mjtDisableBit
_RELUCTANCE = 1e-3  # how much a driven joint moves, where a passive one would move by 1
_ITERATIONS = 30
_SETTLED = 1e-7  # a step this small is the last
_TOLERANCE = 1e-3  # the error that a file's rounded numbers may leave
_STRIDE = 0.1  # radians at a time, so that a linkage doesn't flip into its mirror image


def at_home(
    model: mujoco.MjModel, joints: Joints, names: list[str], driven: list[str]
) -> mujoco.MjData:
    """Returns the robot upright in its home pose. The model's keyframe has what the file lacks.

    `names` are the policy's joints, and `driven` all that have a servo.
    """
    data = mujoco.MjData(model)
    free = parts.free_joint(model)
    keys = [model.key(i).name for i in range(model.nkey)]
    if keys:
        data.qpos = model.key_qpos[keys.index("home") if "home" in keys else 0]
    # Where the file gives the pose, a keyframe of another name may well be one of lying down.
    posed_by_key = "home" in keys or joints.home is None
    _check_upright(model, data.qpos if posed_by_key else model.qpos0)
    data.joint(free).qpos[3:] = 1, 0, 0, 0

    start = data.qpos.copy()
    defaults = {name: data.joint(name).qpos[0] for name in parts.movable_joints(model)}
    wanted = spread("joints.home", joints.home, names, defaults)
    for name, position in wanted.items():
        data.joint(name).qpos = position
    _check_ranges(model, data, driven)
    dofs = np.array([model.joint(name).dofadr[0] for name in driven])
    pose = Constraints(model, dofs).moved(start, data.qpos.copy())
    if pose is None:
        raise UsageError("joints.home: no pose near it satisfies the model's equality constraints")
    data.qpos = pose
    for name in driven:
        if abs(data.joint(name).qpos[0] - wanted[name]) > _MOST_CORRECTION:
            raise UsageError(
                f"joints.home: {wanted[name]:g} for {name!r} breaks an equality constraint of the "
                f"model. The nearest pose that keeps it has {data.joint(name).qpos[0]:.3g}"
            )
    _check_ranges(model, data, list(wanted))
    mujoco.mj_kinematics(model, data)
    mujoco.mj_comPos(model, data)
    return data


def check_feet_below(data: mujoco.MjData, base: int, feet: np.ndarray) -> None:
    """Refuses a robot whose `feet`, as points in the world, are beside it or above it."""
    x, y, z = data.subtree_com[base] - feet.mean(axis=0)
    if z < math.hypot(x, y):
        raise UsageError(
            "model: with the base's z up, the feet are not below the robot. The base's x must be "
            "forward and its z up; or check feet and joints.home"
        )


def _check_upright(model: mujoco.MjModel, qpos: np.ndarray) -> None:
    x, y, z = model.opt.gravity
    if x or y or z > 0:
        raise UsageError(f"model: gravity must point down the z axis, but is {x:g} {y:g} {z:g}")
    free = parts.free_joint(model)
    orientation = qpos[model.jnt_qposadr[free] + 3 :][:4].copy()
    axis = np.zeros(3)
    mujoco.mju_normalize4(orientation)
    mujoco.mju_rotVecQuat(axis, np.array([0.0, 0.0, 1.0]), orientation)
    tilt = math.acos(np.clip(axis[2], -1, 1))
    if tilt > _MOST_TILT:
        raise UsageError(
            f"model: the z axis of the base {model.body(model.jnt_bodyid[free]).name!r} is "
            f"{math.degrees(tilt):.0f} degrees from up. Put the free joint on a body around it "
            "whose x is forward and whose z is up"
        )


def _check_ranges(model: mujoco.MjModel, data: mujoco.MjData, names: list[str]) -> None:
    for name in names:
        joint, position = model.joint(name), data.joint(name).qpos[0]
        is_hinge = joint.type[0] == mujoco.mjtJoint.mjJNT_HINGE
        margin = _MARGIN_RADIANS if is_hinge else _MARGIN_METRES
        if joint.limited[0]:
            low, high = joint.range
        else:
            low, high = (-2 * math.pi, 2 * math.pi) if is_hinge else (-math.inf, math.inf)
        if low - margin <= position <= high + margin:
            continue
        hint = "Check the joints' order"
        if position == 0:
            hint = "Give it a home"
        elif low <= -position <= high:
            hint = "Check its sign"
        elif is_hinge and low <= math.radians(position) <= high and abs(position) > math.pi:
            hint = "Angles are in radians"
        raise UsageError(
            f"joints.home: {position:g} is outside the range of {name!r}, {low:.3g} to {high:.3g}. "
            f"{hint}"
        )


class Constraints:
    """Brings a pose onto the model's equality constraints: mimic joints and closed loops.

    It moves the passive joints first, and the base not at all.
    """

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
            errors = data.efc_pos[: data.ne]
            jacobian = data.efc_J.reshape(-1, model.nv)[: data.ne]
            step = self._weights * np.linalg.lstsq(jacobian * self._weights, -errors, 1e-7)[0]
            if np.abs(step).max() < _SETTLED:
                break
            mujoco.mj_integratePos(model, data.qpos, step, 1)
        return bool(np.abs(errors).max(initial=0) < _TOLERANCE)
