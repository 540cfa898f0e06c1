"""What a policy makes a robot do in plain C MuJoCo, run as its deploy stack runs it.

Nothing here imports ppo_freeze or reads a TOML file, so it is an outside measure of a repair, and
of the check. Each model keeps its own contacts and solver.
"""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import mujoco
import numpy as np
import onnxruntime
from mujoco.batch import Batch

from benchmarks.deployments import Deployment, Frame, Readings
from benchmarks.results import cores

PERIOD = 0.02  # seconds between actions, for all these policies
WALKS, WALK_SECONDS, STANDS = 24, 10, 8
PUSHES, PUSH_SECONDS = 96, 3.5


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
