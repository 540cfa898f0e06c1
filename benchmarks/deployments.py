"""Published policies as their deploy stacks run them, written out without reading their configs."""

import dataclasses
import importlib.metadata
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import mujoco
import numpy as np

from benchmarks.joint_logs import Servos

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
