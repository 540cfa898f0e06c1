"""Logs of a simulated robot's joints, from a plain loop in C MuJoCo.

It shares no code with `identify`. It takes a model with torque motors, and works out the PD law at
every step.
"""

import csv
import dataclasses
from collections.abc import Callable
from pathlib import Path

import mujoco
import numpy as np

KINDS = ("damping", "armature", "joint_friction")


@dataclasses.dataclass(frozen=True)
class Hidden:
    """What a simulated robot really has. Each of the first three is a number, or one a joint."""

    damping: np.ndarray | float
    armature: np.ndarray | float
    joint_friction: np.ndarray | float
    latency: float  # seconds, which are rounded to physics steps


@dataclasses.dataclass(frozen=True)
class Servos:
    """The joints that are logged, and their PD law."""

    names: list[str]
    home: np.ndarray
    kp: np.ndarray | float
    kd: np.ndarray | float
    timestep: float


def hidden_model(
    path: Path, servos: Servos, hidden: Hidden, *, fixed: bool = True
) -> mujoco.MjModel:
    """Returns the model with the hidden values. If `fixed`, its base is welded in the air."""
    spec = mujoco.MjSpec.from_file(str(path))
    spec.option.timestep = servos.timestep
    values = np.broadcast_arrays(servos.home, *(getattr(hidden, kind) for kind in KINDS))[1:]
    for name, damping, armature, friction in zip(servos.names, *values, strict=True):
        joint = spec.joint(name)
        joint.damping[0], joint.armature, joint.frictionloss = damping, armature, friction
    if fixed:
        free = [joint for joint in spec.joints if joint.type == mujoco.mjtJoint.mjJNT_FREE]
        for each in (*spec.keys, *free):
            spec.delete(each)
        spec.option.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_CONTACT)
    return spec.compile()


def sweep(servos: Servos, seconds: float, size: float = 0.25) -> Callable[[float], np.ndarray]:
    """Returns the targets that the manual recommends: a sine from 0.2 to 6 Hz around home."""
    phases = 2.4 * np.arange(len(servos.names))

    def targets(now: float) -> np.ndarray:
        hertz = 0.2 * 30 ** (now / seconds)
        angle = 2 * np.pi * seconds * (hertz - 0.2) / np.log(30)
        return servos.home + size * min(now, 1) * min(2 / hertz, 1) * np.sin(angle + phases)

    return targets


def record(
    model: mujoco.MjModel,
    servos: Servos,
    latency: float,
    *,
    seconds: float = 20.0,
    targets: Callable[[float], np.ndarray] | None = None,
    period: float = 0.01,
    uneven: bool = False,
    noise: float = 0.001,
    seed: int = 0,
) -> np.ndarray:
    """Returns rows of the time, the measured positions, and the targets that were sent just then.

    If `uneven`, each period is off by up to a half, and about a twentieth of the log is lost.
    """
    random = np.random.default_rng(seed)
    targets = targets or sweep(servos, seconds)
    joints = [model.joint(name) for name in servos.names]
    qpos, qvel = [x.qposadr[0] for x in joints], [x.dofadr[0] for x in joints]
    motors = [list(model.actuator_trnid[:, 0]).index(joint.id) for joint in joints]
    data = mujoco.MjData(model)
    data.qpos[qpos] = target = servos.home
    on_the_way = [target] * round(latency / servos.timestep)
    rows, due = [], 0
    for step in range(round(seconds / servos.timestep)):
        if step == due:
            target = targets(data.time)
            rows.append([data.time, *random.normal(data.qpos[qpos], noise), *target])
            wait = period * (random.uniform(0.5, 1.5) if uneven else 1)
            due += max(round(wait / servos.timestep), 1)
        on_the_way.append(target)
        torques = servos.kp * (on_the_way.pop(0) - data.qpos[qpos]) - servos.kd * data.qvel[qvel]
        data.ctrl[motors] = torques / model.actuator_gear[motors, 0]
        mujoco.mj_step(model, data)
    log = np.array(rows)
    for begin in random.uniform(0, seconds, 3 if uneven else 0):
        log = log[(log[:, 0] < begin) | (log[:, 0] > begin + seconds / 60)]
    return log


def write_log(path: Path, names: list[str], rows: np.ndarray) -> Path:
    with open(path, "w", newline="") as file:
        titles = [f"{role}.{name}" for role in ("position", "target") for name in names]
        csv.writer(file).writerows([["time", *titles], *rows.round(6).tolist()])
    return path


def drawn(random: np.random.Generator, servos: Servos) -> Hidden:
    size = len(servos.names)
    return Hidden(
        damping=random.uniform(0.02, 1.0, size),
        armature=random.uniform(0.005, 0.04, size),
        joint_friction=random.uniform(0, 1.0, size),
        latency=round(random.uniform(0, 0.04) / servos.timestep) * servos.timestep,
    )
