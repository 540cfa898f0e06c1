"""unitree_rl_lab's `params/deploy.yaml`, whose policy is `exported/policy.onnx`."""

import math
import os
from pathlib import Path
from typing import Any

from ppo_freeze.config import kinds
from ppo_freeze.errors import unknown
from ppo_freeze.sim.legged.deploy.keys import Keys, Table, exactly, index
from ppo_freeze.sim.legged.description import MOST_HISTORY, any_number, positive

_TERMS = {
    "base_ang_vel": "angular_velocity",
    "projected_gravity": "gravity",
    "velocity_commands": "command",
    "joint_pos": "joint_positions",
    "joint_pos_rel": "joint_positions",
    "joint_vel_rel": "joint_velocities",
    "last_action": "last_action",
    "gait_phase": "clock",
}
_COMMANDS = {"forward": "lin_vel_x", "sideways": "lin_vel_y", "turn": "ang_vel_z"}
_POSITIONS, _VELOCITIES = "JointPositionAction", "JointVelocityAction"
_UNCLIPPED = [-1e9, 1e9]
_numbers = kinds.listed(any_number)


def is_its(config: Table) -> bool:
    return "joint_ids_map" in config


def translate(path: Path, config: Table) -> Table:
    keys = Keys(config)
    motors = list(keys.take("joint_ids_map", kinds.listed(index)))
    joints = {
        "names": motors,
        "home": keys.take("default_joint_pos", exactly(len(motors))),
        "kp": _by_motor(keys, "stiffness", motors),
        "kd": _by_motor(keys, "damping", motors),
    }
    joints |= _actions(keys, joints)
    table = {
        "policy": os.path.abspath(path.parent / "../exported/policy.onnx"),
        "joints": joints,
        "physics": {"period": keys.take("step_dt", positive)},
    }
    table |= _observation(keys.section("observations"), joints)
    table["commands"] = _commands(keys.section("commands"))
    keys.finish()
    return table


def _by_motor(keys: Keys, key: str, motors: list[int]) -> list[float]:
    """Returns a list that is in the robot's order in the policy's."""
    values = keys.take(key, _numbers)
    for motor in motors:
        if motor >= len(values):
            raise keys.refusal(
                key,
                f"it has {len(values)} entries in the motors' order, and so none for the motor "
                f"{motor} of joint_ids_map",
            )
    return [values[motor] for motor in motors]


def _end(value: Any) -> float:
    """Reads one end of a clip. Isaac Lab writes an infinity for a joint that has none."""
    return _UNCLIPPED[value > 0] if value in (-math.inf, math.inf) else any_number(value)


def _joint_ids(value: Any) -> list[int] | None:
    """Reads a list of joints. Python's `slice(None)`, as Isaac Lab writes it, is all of them."""
    return None if value == [None] * 3 else list(kinds.listed(index)(value))


def _actions(keys: Keys, joints: Table) -> Table:
    """The deploy code gives its actions to the policy's joints in turn, whatever their ids."""
    actions, count = keys.section("actions"), len(joints["names"])
    scales: list[float] = []
    clips, wheels = [], []
    for name in list(actions.left):
        if name not in (_POSITIONS, _VELOCITIES):
            raise actions.refusal(
                name, unknown("supported action", name, (_POSITIONS, _VELOCITIES))
            )
        action = actions.section(name)
        action.ignore("joint_names", "preserve_order")  # which joint_ids were made from
        ids = action.take("joint_ids", _joint_ids, None) or list(range(count))
        if ids != list(range(count))[len(scales) :][: len(ids)]:
            raise action.refusal("joint_ids", "the actions must be for all joints, in their order")
        scales += action.take("scale", exactly(len(ids)))
        home = [joints["home"][i] if name == _POSITIONS else 0 for i in ids]
        if action.take("offset", exactly(len(ids)), [0] * len(ids)) != home:
            raise action.refusal("offset", "it must be default_joint_pos, and 0 for a velocity")
        clips += action.take("clip", exactly(len(ids), exactly(2, _end)), [_UNCLIPPED] * len(ids))
        if name == _VELOCITIES:
            wheels += [joints["names"][i] for i in ids]
        action.finish()
    if len(scales) != count:
        raise keys.refusal("actions", f"they are for {len(scales)} of the {count} joints")
    table: Table = {"action_scale": scales}
    if clips != [_UNCLIPPED] * count:
        table["target_clip"] = clips
    if wheels:
        table["wheels"] = wheels
    return table


def _observation(group: Keys, joints: Table) -> Table:
    """Returns the sections `observation` and, with a clock, `gait`."""
    by_step = group.take("use_gym_history", kinds.switch, False)
    table: Table = {}
    terms, scale_first = [], False
    for name in list(group.left):
        if name == "scale_first":  # for the terms that come after it
            scale_first = group.take(name, kinds.switch)
            continue
        if name not in _TERMS:
            raise group.refusal(name, unknown("supported term", name, _TERMS))
        keys = group.section(name)
        params = keys.section("params", {})
        term: Table = {"name": _TERMS[name]}
        if name == "gait_phase":
            table["gait"] = {"period": params.take("period", positive)}
        elif name == "velocity_commands":
            params.take("command_name", kinds.choice("base_velocity"), None)
        elif name.startswith("joint_"):
            term |= _of_joints(name, params, joints)
        if scale := keys.take("scale", _numbers, None):
            term["scale"] = scale[0] if len(set(scale)) == 1 else list(scale)
        if clip := keys.take("clip", exactly(2), None):
            term["scaled_clip" if scale_first else "clip"] = clip
        term["history"] = keys.take("history_length", kinds.integer(1, MOST_HISTORY), 1)
        params.finish()
        keys.finish()
        terms.append(term)
    lengths = {term["history"] for term in terms}
    observation: Table = {"terms": terms}
    if len(lengths) == 1:
        for term in terms:
            observation["history"] = term.pop("history")
    elif by_step:
        raise group.refusal("use_gym_history", "it needs the same history_length for all terms")
    if lengths != {1}:
        observation["layout"] = "by_step" if by_step else "by_term"
    return {"observation": observation} | table


def _of_joints(name: str, params: Keys, joints: Table) -> Table:
    """Returns which joints a term has, and what is added to them."""
    # The deploy code reads nothing else of the asset.
    ids = params.section("asset_cfg", {}).take("joint_ids", _joint_ids, None)
    term: Table = {"entries": ids} if ids else {}
    seen = ids or range(len(joints["names"]))
    for i in seen:
        if i >= len(joints["names"]):
            raise params.refusal("asset_cfg.joint_ids", f"there is no joint {i}")
        if name != "joint_vel_rel" and joints["names"][i] in joints.get("wheels", ()):
            raise params.refusal("asset_cfg.joint_ids", "a wheel's angle can't be observed")
    if name == "joint_pos":
        term["offset"] = [joints["home"][i] for i in seen]
    return term


def _commands(commands: Keys) -> Table:
    velocity = commands.section("base_velocity")
    ranges = velocity.section("ranges")
    ranges.ignore("heading")  # in training, it only decides the command to turn
    table = {axis: ranges.take(key, exactly(2)) for axis, key in _COMMANDS.items()}
    for keys in (ranges, velocity, commands):
        keys.finish()
    return table
