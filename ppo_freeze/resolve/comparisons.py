"""What a check sets beside a playback: another policy, and the same robot in another scene."""

import dataclasses
from typing import Any

import numpy as np
from brax.envs.base import Env

from ppo_freeze.config.references import names_robot
from ppo_freeze.config.settings import (
    Origin,
    Settings,
    overlay,
)
from ppo_freeze.errors import UsageError, warn
from ppo_freeze.evaluation.playback import Playback
from ppo_freeze.resolve.playback import Opened, fitted_to, resolve_playback
from ppo_freeze.sim.legged.files import read_robot
from ppo_freeze.sim.legged.robot import Robot
from ppo_freeze.sim.source import settings_of
from ppo_freeze.sim.wrappers import core_of

_CONVENTIONS = ("joints.", "observation.", "gait.period", "physics.period", "physics.decimation")


def networks_in(playback: Playback, other: Opened, option: str) -> tuple[Any, Any]:
    """Returns another policy's networks and variables, as it runs in the playback's env."""
    env = playback.env
    try:
        if "env" in other.given:
            _check_same_conventions(playback, other.given["env"])
        saved = fitted_to(
            other.saved, playback.simulation.observation_shapes(env, 1), env.action_size
        )
    except UsageError as error:
        raise UsageError(f"`{option}`: {str(error).removeprefix('`env`: ')}") from None
    return dataclasses.replace(other, saved=saved).networks()


def _check_same_conventions(playback: Playback, file: str) -> None:
    """Refuses another robot's file whose policy would see or do something else in this env."""
    ours = settings_of(playback.env)
    theirs = read_robot(file, playback.task.env_args or {}).description.settings()
    for key, value in theirs.items():
        if key.startswith(_CONVENTIONS) and value != ours.get(key):
            raise UsageError(
                f"{file} has another {key} than the env, so its policy can't run there"
            )


def in_scene(opened: Opened, playback: Playback, scene: str) -> Env:
    """Returns the robot of a check's playback in another MJCF file.

    It starts facing an obstacle, so it is told to walk straight on, at half of its top speed.
    """
    if not names_robot(playback.task.env):
        raise UsageError(
            "`scene` needs a robot that `env` names, by its deploy config or TOML file"
        )
    speed = max(settings_of(playback.env)["commands.forward"]) / 2
    args = {"commands.forward": speed, "commands.sideways": 0, "commands.turn": 0}
    args |= (opened.given.get("env_args") or {}) | {"model": scene}
    given = overlay(opened.given, Settings.of({"env_args": args}, Origin.CALLER))
    try:
        env = resolve_playback(dataclasses.replace(opened, given=given), for_the_check=True).env
    except UsageError as error:
        raise UsageError(f"`scene`: {scene}: {str(error).removeprefix('`env`: ')}") from None
    ours, theirs = core_of(playback.env).robot, core_of(env).robot
    if list(ours.names) != list(theirs.names):
        raise UsageError(f"`scene`: {scene} has other joints than the env, or another order")
    if not np.allclose(_build_of(ours), _build_of(theirs), rtol=0.01):
        warn(f"`scene`: the robot in {scene} has another mass or damping than the env's")
    return env


def _build_of(robot: Robot) -> list[float]:
    """Returns the mass of all that moves, and the damping of the policy's joints."""
    model = robot.model
    return [model.body_mass[model.body_weldid > 0].sum(), *model.dof_damping[robot.qvel]]
