"""Policies in plain C MuJoCo, with each model's own contacts and solver, as in deploy scripts.

Nothing here imports ppo_freeze, so it is an outside measure of the env and of what it teaches.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import mujoco
import numpy as np
import onnxruntime

Controller = Callable[[np.ndarray], np.ndarray]
SECONDS, DECIMATION = 10, 10  # all the models step by 0.002 s
GO1_KP = 40
G1_HOME = np.tile([-0.1, 0, 0, 0.3, -0.2, 0], 2)
G1_KP, G1_KD = np.tile([100, 100, 100, 150, 40, 40], 2), np.tile([2, 2, 2, 4, 2, 2], 2)


class Walk(NamedTuple):
    error: float  # the mean distance of the base's velocity from the command, in m/s
    turn_error: float
    seconds: float  # until it fell, or `SECONDS`
    poses: list[np.ndarray]


def controller(path: str) -> Controller:
    """Returns a TorchScript or ONNX policy at the start of an episode."""
    if path.endswith(".pt"):
        import torch

        module = torch.jit.load(path)
        return lambda obs: module(torch.from_numpy(obs[None])).detach().numpy()[0]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    first, *others = session.get_inputs()
    states = {
        x.name: np.zeros([n if isinstance(n, int) else 1 for n in x.shape], np.float32)
        for x in others
    }

    def act(obs: np.ndarray) -> np.ndarray:
        action, *after = session.run(None, {first.name: obs[None], **states})
        states.update(zip(states, after, strict=True))
        return action[0]

    return act


def walk_g1(model_path: str, policy: str, command: Sequence[float], payload: float = 0) -> Walk:
    """Starts with straight legs as Unitree's script does."""
    model = mujoco.MjModel.from_xml_path(model_path)
    data = mujoco.MjData(model)
    model.body("pelvis").mass += payload
    mujoco.mj_setConst(model, data)

    def drive(action: np.ndarray) -> None:
        data.ctrl = G1_KP * (G1_HOME + 0.25 * action - data.qpos[7:]) - G1_KD * data.qvel[6:]

    scales = np.repeat([0.25, 1, 2, 0.25, 1, 0.05, 1], [3, 3, 2, 1, 12, 12, 14])
    act = controller(policy)
    return _walk(
        model, data, lambda obs: act(np.float32(obs[3:] * scales)), drive, G1_HOME, 0.8, command
    )


def walk_go1(model_path: str, policy: str, command: Sequence[float]) -> Walk:
    """The model's servos get the policy's stiffness."""
    model = mujoco.MjModel.from_xml_path(model_path)
    data = mujoco.MjData(model)
    mujoco.mj_resetDataKeyframe(model, data, 0)
    home, act = data.qpos[7:].copy(), controller(policy)

    model.actuator_gainprm[:, 0], model.actuator_biasprm[:, 1] = GO1_KP, -GO1_KP
    model.actuator_ctrllimited[:] = False

    def drive(action: np.ndarray) -> None:
        data.ctrl = home + 0.5 * action

    return _walk(model, data, lambda obs: act(np.float32(obs)), drive, home, 0.5, command)


def _walk(
    model: mujoco.MjModel,
    data: mujoco.MjData,
    act: Controller,
    drive: Callable[[np.ndarray], None],
    home: np.ndarray,
    period: float,
    command: Sequence[float],
) -> Walk:
    """A fall is a tilt of over a radian, or the base at half its first height."""
    action, rotation, lowest = np.zeros(model.nu), np.zeros((3, 3)), data.qpos[2] / 2
    errors, poses = [], []
    for _ in range(round(SECONDS / DECIMATION / model.opt.timestep)):
        for _ in range(DECIMATION):
            drive(action)
            mujoco.mj_step(model, data)
        mujoco.mju_quat2Mat(rotation.ravel(), data.qpos[3:7])
        velocity = np.r_[data.qvel[:3] @ rotation, data.qvel[3:6]]
        off = velocity[:2] - command[:2]
        errors.append((np.linalg.norm(off), abs(data.qvel[5] - command[2])))
        poses.append(data.qpos.copy())
        if rotation[2, 2] < np.cos(1) or data.qpos[2] < lowest:
            break
        angle = 2 * np.pi * data.time / period
        joints = data.qpos[7:] - home, data.qvel[6:]
        clock = np.sin(angle), np.cos(angle)
        action = act(np.hstack([velocity, -rotation[2], command, *joints, action, clock]))
    return Walk(*np.mean(errors, axis=0), round(data.time, 3), poses)
