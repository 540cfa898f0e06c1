"""Refusing a compiled robot that would not move as its file says."""

import mujoco
import numpy as np

from ppo_freeze._compat import model_field
from ppo_freeze.errors import UsageError

# MJX loads these and then steps as if they were zero: each field's element, and its attribute.
_IGNORED_BY_MJX = {
    "actuator_delay": ("actuator", "delay"),
    "actuator_dampingpoly": ("actuator", "nonlinear damping"),
    "dof_dampingpoly": ("joint", "nonlinear damping"),
    "jnt_stiffnesspoly": ("joint", "nonlinear stiffness"),
    "tendon_dampingpoly": ("tendon", "nonlinear damping"),
    "tendon_stiffnesspoly": ("tendon", "nonlinear stiffness"),
    "geom_adhesion": ("geom", "adhesion"),
    "pair_adhesion": ("pair", "adhesion"),
    "geom_surfacevel": ("geom", "surface velocity"),
}
_TRIAL_STEPS = 200
_BLOWN_UP = 1e3  # rad/s or m/s


def check_supported(model: mujoco.MjModel) -> None:
    for field, (element, attribute) in _IGNORED_BY_MJX.items():
        rows = np.nonzero(model_field(model, field))[0]
        if not len(rows):
            continue
        index = int(model.dof_jntid[rows[0]] if field.startswith("dof") else rows[0])
        name = getattr(model, element)(index).name or index
        hint = ". Remove it, and give the shift delay=STEPS" if attribute == "delay" else ""
        raise UsageError(f"model: the {attribute} of the {element} {name!r} is not supported{hint}")
    if model.opt.noslip_iterations:
        raise UsageError('model: noslip_iterations needs physics.solver "fast", which drops it')
    if mujoco.mjtIntegrator(model.opt.integrator).name == "mjINT_DISCRETE":
        raise UsageError("model: the discrete integrator is not supported")
    if model.nplugin:
        raise UsageError("model: plugins are not supported")


def check_stable(model: mujoco.MjModel, start: np.ndarray, targets: np.ndarray) -> None:
    """Refuses a robot that blows up while its servos only hold it at home."""
    data = mujoco.MjData(model)
    data.qpos, data.ctrl = start, targets
    for _ in range(_TRIAL_STEPS):
        fastest = int(np.abs(data.qvel).argmax())
        mujoco.mj_step(model, data)
        restarted = data.warning[mujoco.mjtWarning.mjWARN_BADQACC].number
        if restarted or np.abs(data.qvel).max() > _BLOWN_UP:
            dof = fastest if restarted else int(np.abs(data.qvel).argmax())
            raise UsageError(
                f"model: standing at home, the robot blows up at the joint "
                f"{model.joint(model.dof_jntid[dof]).name!r}. Its gains are too high for its "
                "inertia at this time step. Give joints.armature, such as 0.01 for a geared "
                "motor, or a shorter physics.timestep"
            )
