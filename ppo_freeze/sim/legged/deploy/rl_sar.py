"""rl_sar's `policy/ROBOT/NAME/config.yaml`, which is laid over `policy/ROBOT/base.yaml`."""

import os
from pathlib import Path
from typing import Any

from ppo_freeze.config import kinds
from ppo_freeze.config.yaml_file import read_yaml
from ppo_freeze.errors import UsageError, unknown
from ppo_freeze.sim.legged.deploy.keys import Keys, Table, exactly, index
from ppo_freeze.sim.legged.description import MOST_DECIMATION, any_number, names, positive

# Each term's name here, and the key of its scale.
_TERMS = {
    "ang_vel": ("angular_velocity", "ang_vel_scale"),
    "ang_vel_body": ("angular_velocity", "ang_vel_scale"),
    "gravity_vec": ("gravity", None),
    "commands": ("command", "commands_scale"),
    "dof_pos": ("joint_positions", "dof_pos_scale"),
    "dof_vel": ("joint_velocities", "dof_vel_scale"),
    "actions": ("last_action", None),
    "g1_phase": ("clock", None),
}
_NO_VELOCITY = (
    "rl_sar gives zeros for lin_vel. If your fork estimates it, describe the robot in a TOML file, "
    "with the term linear_velocity"
)
_G1_PERIOD = 0.8
_LAYOUTS = {"time": "by_step", "term": "by_term"}


def is_its(config: Table) -> bool:
    """Its one key is the config's folder beneath `policy/`."""
    first = next(iter(config.values()), None)
    if len(config) != 1 or not isinstance(first, dict):
        return False
    return "num_of_dofs" in first or "model_name" in first


def base_of(path: Path, config: Table) -> Path:
    """Returns the place of the robot's base.yaml."""
    (folder,) = config
    return Path(os.path.abspath(path.parent / ("../" * str(folder).count("/")) / "base.yaml"))


def translate(path: Path, config: Table) -> Table:
    (own,) = config.values()
    base = base_of(path, config)
    if base == path:
        raise UsageError("it has no policy. Give the config.yaml in the policy's folder")
    if not base.is_file():
        raise UsageError(f"there is no {base}, which has the joints' names and the time step")
    shared = read_yaml(base, "env")
    if not is_its(shared):
        raise UsageError(f"{base}: expected the robot's name, and beneath it num_of_dofs")
    keys = Keys(next(iter(shared.values())) | own)
    # The fixed gains are for standing up, and the limits clip a torque that is never sent.
    keys.ignore("fixed_kp", "fixed_kd", "torque_limits", "joint_controller_names")
    period = keys.take("dt", positive) * keys.take("decimation", kinds.integer(1, MOST_DECIMATION))
    table: Table = {"policy": str(path.parent / keys.take("model_name", kinds.text))}
    table["joints"] = _joints(keys)
    table["physics"] = {"period": round(period, 9)}
    table["observation"] = _observation(keys, len(table["joints"]["names"]))
    if "clock" in table["observation"]["terms"]:
        table["gait"] = {"period": _G1_PERIOD}
    keys.finish()
    return table


def _joints(keys: Keys) -> Table:
    count = keys.take("num_of_dofs", kinds.integer(1, 10_000))
    motors = keys.take("joint_names", names)
    mapping = keys.take("joint_mapping", exactly(count, kinds.integer(0, len(motors) - 1)))
    in_order = [motors[motor] for motor in mapping]
    joints = {
        "names": in_order,
        "home": keys.take("default_dof_pos", exactly(count)),
        "kp": keys.take("rl_kp", exactly(count)),
        "kd": keys.take("rl_kd", exactly(count)),
        "action_scale": keys.take("action_scale", exactly(count)),
    }
    if keys.left.get("clip_actions_lower") and keys.left.get("clip_actions_upper"):
        lower = keys.take("clip_actions_lower", exactly(count))
        upper = keys.take("clip_actions_upper", exactly(count))
        is_one_size = {-x for x in lower} | set(upper) == {upper[0]}
        joints["action_clip"] = upper[0] if is_one_size else list(zip(lower, upper, strict=True))
    keys.ignore("clip_actions_lower", "clip_actions_upper")  # one alone clips nothing
    if wheels := keys.take("wheel_indices", kinds.listed(kinds.integer(0, count - 1)), ()):
        joints["wheels"] = [in_order[wheel] for wheel in wheels]
    return joints


def _observation(keys: Keys, joints: int) -> Table:
    scales = {"commands_scale": keys.take("commands_scale", exactly(3))}
    keys.ignore("lin_vel_scale")
    for key in ("ang_vel_scale", "dof_pos_scale", "dof_vel_scale"):
        scales[key] = keys.take(key, any_number, None)
    terms: list[Any] = []
    widths = {"dof_pos": joints, "dof_vel": joints, "actions": joints, "g1_phase": 2}
    listed = keys.take("observations", names)
    for term in listed:
        if term == "lin_vel":
            raise keys.refusal("observations", _NO_VELOCITY)
        if term not in _TERMS:
            raise keys.refusal("observations", unknown("supported term", term, _TERMS))
        name, scale = _TERMS[term]
        if scale and scales[scale] is None:
            raise keys.refusal(scale, "it is missing")
        terms.append({"name": name, "scale": scales[scale]} if scale else name)
    width = sum(widths.get(term, 3) for term in listed)
    if (said := keys.take("num_observations", index, width)) != width:
        raise keys.refusal("num_observations", f"it is {said}, but the terms add up to {width}")
    return {"terms": terms, "clip": keys.take("clip_obs", positive)} | _history(keys)


def _history(keys: Keys) -> Table:
    ages = list(keys.take("observations_history", kinds.listed(index), ()))
    priority = keys.take("observations_history_priority", kinds.choice(*_LAYOUTS), "time")
    in_a_row = list(range(len(ages)))
    if ages not in (in_a_row, in_a_row[::-1]):
        raise keys.refusal(
            "observations_history", f"expected the last steps in a row, got {kinds.shown(ages)}"
        )
    if len(ages) < 2:
        return {}
    order = "newest_first" if ages == in_a_row else "oldest_first"
    return {"history": len(ages), "order": order, "layout": _LAYOUTS[priority], "start": "zeros"}
