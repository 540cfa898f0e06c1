"""What a policy makes a robot do in plain C MuJoCo, run as its deploy stack runs it.

Nothing here imports ppo_freeze or reads a TOML file, so it is an outside measure of a repair, and
of the check. Each model keeps its own contacts and solver.
"""

import dataclasses
import importlib.metadata
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import mujoco
import numpy as np
import onnxruntime
from mujoco.batch import Batch

from benchmarks.joint_logs import Servos
from benchmarks.results import cores

PERIOD = 0.02  # seconds between actions, for all these policies
WALKS, WALK_SECONDS, STANDS = 24, 10, 8
PUSHES, PUSH_SECONDS = 96, 3.5
Frame = list[np.ndarray]  # the terms of one step's observation


class Readings(NamedTuple):
    """Each is [robot, ...]. Velocities and gravity are in the base's frame."""

    velocity: np.ndarray
    turning: np.ndarray
    gravity: np.ndarray
    command: np.ndarray
    angles: np.ndarray  # less the home pose, in the policy's order
    speeds: np.ndarray
    action: np.ndarray
    clock: np.ndarray  # of 0.8 s


@dataclasses.dataclass(frozen=True)
class Deployment:
    """A robot and the conventions of its policy. Arrays are in the order of the motors."""

    load: Callable[[Path], mujoco.MjModel]  # from the folder of all models
    home: np.ndarray
    scale: np.ndarray | float
    observe: Callable[[Readings], list[np.ndarray]]
    fastest: tuple[float, float, float]  # commands are drawn up to this size
    kp: np.ndarray | float | None = None  # None where the model has servos
    kd: np.ndarray | float = 0.0
    motors: tuple[int, ...] | None = None  # the motor of each action
    history: int = 1  # the newest step first, from zeros
    by_term: bool = False  # if so, each term's steps together, oldest first, from step 0
    starts_at_home: bool = True  # or else with straight legs, as unitree_rl_gym does

    def servos(self, models: Path) -> Servos:
        """Returns its PD law, for a log of its joints."""
        assert self.kp is not None
        model = self.load(models)
        names = [model.joint(index).name for index in model.actuator_trnid[:, 0]]
        return Servos(names, self.home, self.kp, self.kd, model.opt.timestep)

    def remember(self, frames: list[Frame], now: Readings) -> tuple[list[Frame], np.ndarray]:
        """Returns the history with this step at its front, and the observation that it makes."""
        frame = [np.clip(term, -100, 100) for term in self.observe(now)]
        if not frames:
            first = frame if self.by_term else [0 * term for term in frame]
            frames = [first] * self.history
        frames = [frame, *frames[:-1]]
        groups = zip(*reversed(frames), strict=True) if self.by_term else frames
        return frames, np.hstack([np.hstack(group) for group in groups]).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class Damage:
    payload: tuple[str, float] | None = None  # a body, and kilograms
    weak: tuple[str, float] | None = None  # a servo of the model, and its share of strength
    latency: float = 0.0  # of the targets, in seconds
    joint_friction: float | None = None  # of every joint, in N m
    stiffness: float = 1.0  # a factor on kp


HEALTHY = Damage()


class Trials(NamedTuple):
    """Each is [robot], up to its fall."""

    error: np.ndarray  # the mean distance of the base's velocity from the command, in m/s
    roughness: np.ndarray  # the root mean square of an action's change in a step
    drift: np.ndarray  # metres along the floor, after the first second
    fell: np.ndarray


def _scene(folder: str) -> Callable[[Path], mujoco.MjModel]:
    return lambda models: mujoco.MjModel.from_xml_path(str(models / folder / "scene.xml"))


def _playground_go1(models: Path) -> mujoco.MjModel:
    """Returns Playground's file, with the gains and the time step of its deploy script."""
    package = importlib.metadata.distribution("playground").locate_file("mujoco_playground")
    xmls = Path(str(package), "_src/locomotion/go1/xmls")
    files = [*xmls.glob("*.xml"), *(models / "menagerie/unitree_go1/assets").iterdir()]
    assets = {file.name: file.read_bytes() for file in files}
    scene = (xmls / "scene_mjx_feetonly_flat_terrain.xml").read_text()
    model = mujoco.MjModel.from_xml_string(scene, assets)
    model.opt.timestep = 0.004
    model.dof_damping[6:] = 0.5
    model.actuator_gainprm[:, 0], model.actuator_biasprm[:, 1] = 35, -35
    return model


def _menagerie_g1(models: Path) -> mujoco.MjModel:
    """Returns Menagerie's G1, with torque motors in place of its servos."""
    model = _scene("menagerie/unitree_g1")(models)
    model.actuator_gainprm[:, 0], model.actuator_biasprm[:] = 1, 0
    model.actuator_ctrllimited[:] = False
    return model


def _rl_lab(now: Readings) -> list[np.ndarray]:
    return [now.turning * 0.2, now.gravity, now.command, now.angles, now.speeds * 0.05, now.action]


def _rl_gym(now: Readings) -> list[np.ndarray]:
    body = [now.turning * 0.25, now.gravity, now.command * [2, 2, 0.25]]
    return [*body, now.angles, now.speeds * 0.05, now.action, now.clock]


def _himloco(now: Readings) -> list[np.ndarray]:
    body = [now.command * [2, 2, 0.25], now.turning * 0.25, now.gravity]
    return [*body, now.angles, now.speeds * 0.05, now.action]


def _robot_lab(now: Readings) -> list[np.ndarray]:
    return [now.turning * 0.25, now.gravity, now.command, now.angles, now.speeds * 0.05, now.action]


def _playground(now: Readings) -> list[np.ndarray]:
    body = [now.velocity, now.turning, now.gravity]
    return [*body, now.angles, now.speeds, now.action, now.command]


GO1 = Deployment(
    _playground_go1,
    home=np.tile([0.1, 0.9, -1.8, -0.1, 0.9, -1.8], 2),
    scale=0.5,
    observe=_playground,
    fastest=(1, 0.4, 0.5),
)
HIMLOCO = Deployment(
    _scene("unitree_go2"),
    home=np.array([-0.1, 0.8, -1.5, 0.1, 0.8, -1.5, -0.1, 1, -1.5, 0.1, 1, -1.5]),
    scale=np.tile([0.125, 0.25, 0.25], 4),
    observe=_himloco,
    fastest=(1, 0.4, 0.5),
    kp=40,
    kd=1,
    motors=(3, 4, 5, 0, 1, 2, 9, 10, 11, 6, 7, 8),
    history=6,
)
ROBOT_LAB = Deployment(
    _scene("unitree_go2"),
    home=np.tile([0, 0.8, -1.5], 4),
    scale=np.tile([0.125, 0.25, 0.25], 4),
    observe=_robot_lab,
    fastest=(1, 0.4, 0.5),
    kp=20,
    kd=0.5,
)
H1 = Deployment(
    _scene("unitree_h1"),
    home=np.tile([0, 0, -0.1, 0.3, -0.2], 2),
    scale=0.25,
    observe=_rl_gym,
    fastest=(0.5, 0.3, 0.5),
    kp=np.tile([150, 150, 150, 200, 40], 2),
    kd=np.tile([2, 2, 2, 4, 2], 2),
    starts_at_home=False,
)
G1 = Deployment(
    _scene("unitree_g1_12dof"),
    home=np.tile([-0.1, 0, 0, 0.3, -0.2, 0], 2),
    scale=0.25,
    observe=_rl_gym,
    fastest=(0.5, 0.3, 0.5),
    kp=np.tile([100, 100, 100, 150, 40, 40], 2),
    kd=np.tile([2, 2, 2, 4, 2, 2], 2),
    starts_at_home=False,
)
LAB_G1 = Deployment(
    _menagerie_g1,
    home=np.r_[G1.home, 0, 0, 0, 0.3, 0.25, 0, 0.97, 0.15, 0, 0, 0.3, -0.25, 0, 0.97, -0.15, 0, 0],
    scale=0.25,
    observe=_rl_lab,
    fastest=(0.5, 0.3, 0.2),
    kp=np.r_[np.tile([100, 100, 100, 150, 40, 40], 2), [200] * 3, [40] * 14],
    kd=np.r_[np.tile([2, 2, 2, 4, 2, 2], 2), [5] * 3, [10] * 14],
    motors=(
        *(0, 6, 12, 1, 7, 13, 2, 8, 14, 3, 9, 15, 22, 4, 10),
        *(16, 23, 5, 11, 17, 24, 18, 25, 19, 26, 20, 27, 21, 28),
    ),
    history=5,
    by_term=True,
)
DEPLOYMENTS = {
    "go1": GO1,
    "himloco": HIMLOCO,
    "robot_lab": ROBOT_LAB,
    "gym_g1": G1,
    "gym_h1": H1,
    "lab_g1": LAB_G1,
}


@dataclasses.dataclass(frozen=True)
class Judge:
    """Runs policy files on one robot. Every policy gets the same starts, commands and pushes."""

    robot: Deployment
    models: Path

    def walks(self, policy: str, damage: Damage = HEALTHY) -> Trials:
        return self._run(policy, damage, self._commands(WALKS), WALK_SECONDS)

    def forward(self, policy: str, speed: float, count: int) -> Trials:
        """Walks straight ahead. The first second isn't counted."""
        commands = np.tile([speed, 0, 0], (count, 1))
        return self._run(policy, HEALTHY, commands, WALK_SECONDS, counted_from=1)

    def stands(self, policy: str, damage: Damage = HEALTHY) -> Trials:
        return self._run(policy, damage, np.zeros((STANDS, 3)), WALK_SECONDS)

    def pushed(self, policy: str, speed: float, damage: Damage = HEALTHY) -> Trials:
        """Each robot gets one push of this many m/s, in its second second."""
        return self._run(policy, damage, self._commands(PUSHES), PUSH_SECONDS, speed)

    def push_that_fells_a_quarter(self, policy: str) -> float:
        low, high = 0.5, 16.0
        for _ in range(6):
            speed = (low * high) ** 0.5
            share = self.pushed(policy, speed).fell.mean()
            if abs(share - 0.25) < 0.05:
                break
            low, high = (speed, high) if share < 0.25 else (low, speed)
        return speed

    def _commands(self, count: int) -> np.ndarray:
        return np.random.default_rng(0).uniform(-1, 1, (count, 3)) * self.robot.fastest

    def _started(self, damage: Damage, count: int) -> tuple[mujoco.MjModel, Batch]:
        robot, model = self.robot, self.robot.load(self.models)
        data = mujoco.MjData(model)
        if damage.payload:
            model.body(damage.payload[0]).mass += damage.payload[1]
            mujoco.mj_setConst(model, data)
        if damage.joint_friction is not None:
            model.dof_frictionloss[6:] = damage.joint_friction
        if damage.weak:
            for field in ("gainprm", "biasprm", "forcerange"):
                getattr(model.actuator(damage.weak[0]), field)[:] *= damage.weak[1]
        places = model.jnt_qposadr[model.actuator_trnid[:, 0]]
        if robot.starts_at_home:
            data.qpos[places] = robot.home
            mujoco.mj_kinematics(model, data)
            feet = model.geom_type == mujoco.mjtGeom.mjGEOM_SPHERE  # the lowest of them
            data.qpos[2] -= np.min(data.geom_xpos[feet, 2] - model.geom_size[feet, 0])
        batch = Batch(model, count, cores(), persistent=True)
        batch.qpos[:] = data.qpos
        batch.qpos[:, places] += np.random.default_rng(1).uniform(-0.02, 0.02, (count, model.nu))
        return model, batch

    def _run(
        self,
        policy: str,
        damage: Damage,
        commands: np.ndarray,
        seconds: float,
        speed: float = 0,
        counted_from: float = 0,
    ) -> Trials:
        """A fall is a tilt of over a radian, or the base at half its first height."""
        robot, count = self.robot, len(commands)
        model, batch = self._started(damage, count)
        joints = model.actuator_trnid[:, 0]
        places, dofs = model.jnt_qposadr[joints], model.jnt_dofadr[joints]
        motors = np.array(robot.motors or range(model.nu))
        act, per_second = controllers(policy, count), round(1 / PERIOD)
        random = np.random.default_rng(2)
        moments, turns = per_second + random.integers(40, size=count), random.random(count)
        pushes = speed * np.stack([np.cos(2 * np.pi * turns), np.sin(2 * np.pi * turns)], axis=1)

        action, frames = np.zeros((count, model.nu)), list[Frame]()
        waiting = [np.tile(robot.home, (count, 1))] * round(damage.latency / model.opt.timestep)
        lowest, up = batch.qpos[0, 2] / 2, np.ones(count, bool)
        errors, changes, steps = np.zeros((3, count))
        for step in range(round(seconds * per_second)):
            if step <= per_second:
                origin = batch.qpos[:, :2].copy()
            batch.qvel[moments == step, :2] += pushes[moments == step]
            rotations = _rotations(batch.qpos[:, 3:7])
            angle = np.full(count, 2 * np.pi * step * PERIOD / 0.8)
            now = Readings(
                velocity=np.einsum("ni,nij->nj", batch.qvel[:, :3], rotations),
                turning=batch.qvel[:, 3:6],
                gravity=-rotations[:, 2],
                command=commands,
                angles=(batch.qpos[:, places] - robot.home)[:, motors],
                speeds=batch.qvel[:, dofs][:, motors],
                action=action,
                clock=np.stack([np.sin(angle), np.cos(angle)], axis=1),
            )
            up &= (rotations[:, 2, 2] > np.cos(1)) & (batch.qpos[:, 2] > lowest)
            if not up.any():
                break
            frames, obs = robot.remember(frames, now)
            action = np.clip(act(obs), -100, 100)
            if step >= counted_from * per_second:
                errors += up * np.linalg.norm(now.velocity[:, :2] - commands[:, :2], axis=1)
                changes += up * np.mean((action - now.action) ** 2, axis=1)
                steps += up

            sent = robot.home + robot.scale * action[:, np.argsort(motors)]
            for _ in range(round(PERIOD / model.opt.timestep)):
                waiting.append(sent)
                batch.ctrl[:] = targets = waiting.pop(0)
                if robot.kp is not None:
                    stiffness = damage.stiffness * robot.kp * (targets - batch.qpos[:, places])
                    batch.ctrl[:] = stiffness - robot.kd * batch.qvel[:, dofs]
                batch.step(up)
        drift = np.linalg.norm(batch.qpos[:, :2] - origin, axis=1)
        return Trials(errors / steps, np.sqrt(changes / steps), drift, ~up)


def controllers(path: str, count: int) -> Callable[[np.ndarray], np.ndarray]:
    """Returns a TorchScript or ONNX policy for so many robots, at the start of their episodes."""
    if path.endswith(".pt"):
        import torch

        torch.set_num_threads(1)
        torch.set_grad_enabled(False)
        module = torch.jit.load(path)
        if not list(module.buffers()):
            return lambda obs: module(torch.from_numpy(obs)).numpy()
        modules = [torch.jit.load(path) for _ in range(count)]  # each keeps a robot's memory

        def act_each(obs: np.ndarray) -> np.ndarray:
            rows = torch.from_numpy(obs[:, None])
            return np.vstack([each(row) for each, row in zip(modules, rows, strict=True)])

        return act_each
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    names = [x.name for x in session.get_inputs()]
    shapes = [[n if isinstance(n, int) else 1 for n in x.shape] for x in session.get_inputs()[1:]]
    states = [[np.zeros(shape, np.float32) for shape in shapes] for _ in range(count)]

    def act(obs: np.ndarray) -> np.ndarray:
        actions = []
        for row, state in zip(obs, states, strict=True):
            action, *state[:] = session.run(
                None, dict(zip(names, [row[None], *state], strict=True))
            )
            actions.append(action[0])
        return np.array(actions)

    return act


def _rotations(quaternions: np.ndarray) -> np.ndarray:
    matrices = np.zeros((len(quaternions), 9))
    for matrix, quaternion in zip(matrices, quaternions, strict=True):
        mujoco.mju_quat2Mat(matrix, quaternion)
    return matrices.reshape(-1, 3, 3)
