"""The robot as it was logged: its base fixed in the air, and its servos at the log's gains."""

import copy

import mujoco
import numpy as np

from ppo_freeze.config.commands import Logged
from ppo_freeze.errors import UsageError
from ppo_freeze.sim.legged.description import spread
from ppo_freeze.sim.legged.robot import Robot
from ppo_freeze.sim.shifts.kinds import is_servo

_IMMOVABLE = 1e6  # as the armature of the base's own degrees of freedom
_TOLERANCE = 1e-8  # the solver's, which MuJoCo scales by the mean inertia
_Disable = mujoco.mjtDisableBit


class Rig:
    """The model of the env that will train, so that fitted values mean the same there.

    Attributes:
        model: that model in the air, with its solver run to the end.
        pose: its qpos at home.
        servos: each joint that has a position servo, with that actuator's index.
        moved: those that the policy moves.
        wheels: the policy's other joints.
        kp, kd: the log's gains, by joint.
        least_armature: by joint, that below which the log's gains or the policy's are unstable.
    """

    def __init__(self, robot: Robot, logged: Logged) -> None:
        self.model = model = _in_the_air(robot)
        self.pose = robot.standing
        if logged.upside_down:
            model.opt.gravity[:] *= -1
        actuators = np.flatnonzero(is_servo(model))
        self.servos = {model.joint(model.actuator_trnid[i, 0]).name: int(i) for i in actuators}
        self._names = robot.names
        self.moved = [name for name in robot.names if name in self.servos]
        self.wheels = [name for name in robot.names if name not in self.servos]

        unused = dict.fromkeys(self.wheels, 0.0)
        kp = {name: -model.actuator_biasprm[i, 1] for name, i in self.servos.items()}
        kd = {name: -model.actuator_biasprm[i, 2] for name, i in self.servos.items()}
        self.kp = spread("`kp`", logged.kp, robot.names, kp | unused)
        self.kd = spread("`kd`", logged.kd, robot.names, kd | unused)
        self.least_armature = {}
        for name, index in self.servos.items():
            if not self.kp[name]:
                raise UsageError(f"`kp`: it is 0 for {name}, which is no wheel")
            model.actuator_gainprm[index, 0] = self.kp[name]
            model.actuator_biasprm[index, 1:3] = -self.kp[name], -self.kd[name]
            stiffest = max(kp[name], self.kp[name]), max(kd[name], self.kd[name])
            self.least_armature[name] = _least_armature(model, name, *stiffest)

    def spellings(self) -> dict[str, list[str]]:
        """Returns the other names that a log may have for each joint, with the policy's first."""
        spellings = {x: [x.removesuffix("_joint")] for x in (*self._names, *self.servos)}
        for name, index in self.servos.items():
            spellings[name].append(self.model.actuator(index).name or name)
        return spellings

    def limbs(self, joints: list[str]) -> np.ndarray:
        """Returns a label for each joint. Those with different labels can't move each other."""
        model = self.model
        if model.neq or model.ntendon:
            return np.zeros(len(joints), int)
        labels = []
        for name in joints:
            dof = model.joint(name).dofadr[0]
            while model.dof_parentid[dof] >= 0 and not _is_free(model)[model.dof_parentid[dof]]:
                dof = model.dof_parentid[dof]
            labels.append(dof)
        return np.array(labels)


def _is_free(model: mujoco.MjModel) -> np.ndarray:
    """Returns which degrees of freedom are the base's."""
    return model.jnt_type[model.dof_jntid] == mujoco.mjtJoint.mjJNT_FREE


def _in_the_air(robot: Robot) -> mujoco.MjModel:
    model = copy.copy(robot.model)
    option = model.opt
    if robot.damping_in_armature:  # MuJoCo's own implicit step follows any damping
        model.dof_armature -= robot.added_armature
        option.disableflags &= ~int(_Disable.mjDSBL_EULERDAMP)
        if robot.kd_in_armature:
            option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
    model.dof_armature[_is_free(model)] = _IMMOVABLE
    option.disableflags |= int(_Disable.mjDSBL_CONTACT)
    option.solver, option.iterations, option.ls_iterations = mujoco.mjtSolver.mjSOL_NEWTON, 20, 20
    option.tolerance = _TOLERANCE / _IMMOVABLE
    mujoco.mj_setConst(model, mujoco.MjData(model))
    return model


def _least_armature(model: mujoco.MjModel, name: str, kp: float, kd: float) -> float:
    """Returns the armature that gives a joint twice the inertia at which its servo blows up."""
    joint, timestep = model.joint(name), model.opt.timestep
    needed = timestep**2 * kp / 2
    if model.opt.integrator in (mujoco.mjtIntegrator.mjINT_EULER, mujoco.mjtIntegrator.mjINT_RK4):
        needed += timestep * kd
    own = joint.armature[0]
    return float(np.clip(needed - (1 / joint.invweight0[0] - own), 0, own))
