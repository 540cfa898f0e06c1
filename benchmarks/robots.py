"""The published policies that the benchmarks take, and where their files are."""

import argparse
from pathlib import Path
from typing import NamedTuple

from benchmarks.options import outside

_SAR, _GYM = "rl_sar/policy/go2", "unitree_rl_gym/deploy"
_LAB = "unitree_rl_lab/deploy/robots/g1/config/policy/velocity/v0"


class DeployFolder(NamedTuple):
    """The config and the policy are in --stacks, and the scene in --models."""

    config: str
    policy: str
    scene: str
    names_its_scene: bool = False

    def config_path(self, options: argparse.Namespace) -> Path:
        return outside(options, "stacks", self.config)

    def policy_path(self, options: argparse.Namespace) -> Path:
        return outside(options, "stacks", self.policy)

    def scene_path(self, options: argparse.Namespace) -> Path:
        return outside(options, "models", self.scene)

    def env_args(self, options: argparse.Namespace) -> dict[str, str]:
        return {} if self.names_its_scene else {"model": str(self.scene_path(options))}


FOLDERS = {
    "himloco": DeployFolder(
        f"{_SAR}/himloco/config.yaml", f"{_SAR}/himloco/himloco.pt", "unitree_go2/scene.xml"
    ),
    "robot_lab": DeployFolder(
        f"{_SAR}/robot_lab/config.yaml", f"{_SAR}/robot_lab/policy.pt", "unitree_go2/scene.xml"
    ),
    "gym_g1": DeployFolder(
        f"{_GYM}/deploy_mujoco/configs/g1.yaml",
        f"{_GYM}/pre_train/g1/motion.pt",
        "unitree_g1_12dof/scene.xml",
        names_its_scene=True,
    ),
    "gym_h1": DeployFolder(
        f"{_GYM}/deploy_mujoco/configs/h1.yaml",
        f"{_GYM}/pre_train/h1/motion.pt",
        "unitree_h1/scene.xml",
        names_its_scene=True,
    ),
    "lab_g1": DeployFolder(
        f"{_LAB}/params/deploy.yaml",
        f"{_LAB}/exported/policy.onnx",
        "menagerie/unitree_g1/scene.xml",
    ),
}
