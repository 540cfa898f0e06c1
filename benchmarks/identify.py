"""How well `identify` finds a robot's values: known ones in simulated logs, and a real log's.

    python benchmarks/identify.py simulated ROBOT.toml MODEL.xml [--cases 10]
    python benchmarks/identify.py real ROBOT.toml MODEL.xml LOG.csv --kp 20 --kd 1.5

The simulated logs come from a plain loop in C MuJoCo, which shares no code with the fit. It takes
a model with torque motors, and works out the PD law at every step. ROBOT.toml must list
`joints.names`, and give `physics.timestep`.
"""

import argparse
import csv
import dataclasses
import tempfile
import time
import tomllib
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path

import mujoco
import numpy as np

import ppo_freeze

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

    @classmethod
    def of(cls, robot: Path) -> "Servos":
        table = tomllib.loads(Path(robot).read_text())
        names = table["joints"]["names"]
        values = [_each(table["joints"][key], names) for key in ("home", "kp", "kd")]
        return cls(names, *values, table["physics"]["timestep"])


def _each(value: float | list | dict, names: list[str]) -> np.ndarray:
    if not isinstance(value, dict):
        return np.full(len(names), value, float)
    return np.array([[x for k, x in value.items() if fnmatchcase(name, k)][-1] for name in names])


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
    """Returns the targets that docs/identify.md recommends: a sine from 0.2 to 6 Hz around home."""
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


def simulated(robot: Path, model: Path, folder: Path, cases: int) -> None:
    """Odd cases have uneven times and gaps, and every third is at the policy's 50 Hz."""
    servos = Servos.of(robot)
    on_time = all_inside = 0
    for case in range(cases):
        random = np.random.default_rng(case)
        hidden, noise = drawn(random, servos), random.uniform(0.0005, 0.005)
        how = {"uneven": case % 2 == 1, "period": 0.01 if case % 3 else 0.02, "noise": noise}
        rows = record(hidden_model(model, servos, hidden), servos, hidden.latency, seed=case, **how)
        log = write_log(folder / f"{case}.csv", servos.names, rows)
        result = ppo_freeze.identify_robot(
            log, env=robot, env_args={"model": str(model)}, out=folder / f"{case}.toml"
        )
        pairs = [(hidden.latency, result.latency)]
        widths = []
        for kind in KINDS:
            found = [result.joints[name][kind] for name in servos.names]
            pairs += zip(getattr(hidden, kind), found, strict=True)
            widths.append(f"{kind} {np.median([x.high - x.low for x in found]):.2g}")
        inside = sum(found.low <= true <= found.high for true, found in pairs)
        on_time += abs(result.latency.best - hidden.latency) <= servos.timestep
        all_inside += inside == len(pairs)
        print(
            f"{case}: noise {1e3 * noise:.1f} mrad, error {1e3 * result.error_before:.1f} to "
            f"{1e3 * result.error_after:.1f}; latency {1e3 * hidden.latency:.0f} ms, found "
            f"{1e3 * result.latency.best:.2f}; {inside} of {len(pairs)} inside; median widths: "
            f"{', '.join(widths)}",
            flush=True,
        )
    print(f"of {cases} logs, {on_time} have the latency within a step, {all_inside} all inside")


def real(robot: Path, model: Path, folder: Path, log: Path, **gains: str | None) -> None:
    began, used = time.perf_counter(), time.process_time()
    result = ppo_freeze.identify_robot(
        log, env=robot, env_args={"model": str(model)}, out=folder / "fitted.toml", **gains
    )
    print(result)
    print(f"{time.perf_counter() - began:.0f} s; {time.process_time() - used:.0f} s of processor")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", choices=["simulated", "real"])
    parser.add_argument("robot", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("log", type=Path, nargs="?")
    parser.add_argument("--cases", type=int, default=10)
    parser.add_argument("--kp")
    parser.add_argument("--kd")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if given.logs == "real":
            real(given.robot, given.model, Path(scratch), given.log, kp=given.kp, kd=given.kd)
        else:
            simulated(given.robot, given.model, Path(scratch), given.cases)
