"""The two arm tasks as plain loops in C MuJoCo. They share only the models with the envs.

A policy here is a function from a batch of observations to actions, made anew for each batch.
"""

from collections.abc import Callable
from pathlib import Path

import mujoco
import numpy as np
import onnxruntime

Act = Callable[[np.ndarray], np.ndarray]
SUBSTEPS = 4


def from_onnx(path: Path, episodes: int) -> Act:
    """Returns an export as a function that carries its states on, from zeros."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    first, *others = session.get_inputs()
    states = {x.name: np.zeros((episodes, x.shape[1]), np.float32) for x in others}

    def act(obs: np.ndarray) -> np.ndarray:
        action, *after = session.run(None, {first.name: obs.astype(np.float32), **states})
        states.update(zip(states, after, strict=True))
        return action

    return act


def pick_cube(model: mujoco.MjModel, act: Act, episodes: int, seed: int) -> np.ndarray:
    """Returns whether each cube is within 5 cm of its target at the last of 150 steps."""
    chance = np.random.default_rng(seed)
    cube, gripper = model.body("box").id, model.site("gripper").id
    worlds = [mujoco.MjData(model) for _ in range(episodes)]
    for data in worlds:
        mujoco.mj_resetDataKeyframe(model, data, model.keyframe("home").id)
        data.mocap_pos[0] = data.qpos[9:12] + chance.uniform((-0.2, -0.2, 0.2), (0.2, 0.2, 0.4))
        data.qpos[9:11] += chance.uniform(-0.2, 0.2, 2)
        mujoco.mj_forward(model, data)

    def observe(data: mujoco.MjData) -> np.ndarray:
        place, axes, hand = data.xpos[cube], data.xmat[cube], data.site_xpos[gripper]
        parts = [data.qpos, data.qvel, hand, data.site_xmat[gripper][3:], axes[3:], place - hand]
        parts += [data.mocap_pos[0] - place, np.eye(3).ravel()[:6] - axes[:6]]
        return np.concatenate([*parts, data.ctrl - data.qpos[:8]])

    low, high = model.actuator_ctrlrange.T
    for _ in range(150):
        actions = act(np.stack([observe(data) for data in worlds]))
        for data, action in zip(worlds, np.asarray(actions), strict=True):
            data.ctrl = np.clip(data.ctrl + 0.04 * action, low, high)
            mujoco.mj_step(model, data, SUBSTEPS)
    return np.array([np.linalg.norm(x.qpos[9:12] - x.mocap_pos[0]) < 0.05 for x in worlds])


def insert_peg(model: mujoco.MjModel, act: Act, episodes: int, seed: int) -> np.ndarray:
    """Returns whether each peg's tip is 25 mm deep in its hole within 60 steps."""
    chance = np.random.default_rng(seed)
    worlds = [mujoco.MjData(model) for _ in range(episodes)]
    for data in worlds:
        data.mocap_pos[0, :2] = chance.uniform(-0.03, 0.03, 2)
        data.qpos[:3] = data.ctrl = [*chance.uniform(-0.03, 0.03, 2), 0.06]
    seated = np.zeros(episodes, bool)
    for _ in range(60):
        obs = [np.concatenate([x.qpos, x.qvel, x.mocap_pos[0, :2], x.ctrl]) for x in worlds]
        actions = np.clip(act(np.stack(obs)), -0.003, 0.003)
        for index in np.flatnonzero(~seated):
            data = worlds[index]
            hand = data.qpos[:3]
            data.ctrl = np.clip(data.ctrl + actions[index], hand - 0.01, hand + 0.01)
            mujoco.mj_step(model, data, SUBSTEPS)
            peg = data.body("peg")
            tip = peg.xpos - 0.055 * peg.xmat[2::3] - data.mocap_pos[0]
            seated[index] = tip[2] < 0.0055 and np.abs(tip[:2]).max() < 0.0035
    return seated
