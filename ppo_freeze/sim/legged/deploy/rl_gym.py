"""unitree_rl_gym's configs, in `deploy/deploy_mujoco/configs/` and `deploy/deploy_real/configs/`.

The observation and its clock are not in the config: both scripts have the same for every robot.
"""

import os
from pathlib import Path

from ppo_freeze.config import kinds
from ppo_freeze.sim.legged.deploy.keys import Keys, Table, exactly, index
from ppo_freeze.sim.legged.description import MOST_DECIMATION, any_number, positive

_ROOT = "{LEGGED_GYM_ROOT_DIR}"
_PERIOD = 0.8
_COMMANDS = {"forward": [-0.5, 1], "sideways": [-0.3, 0.3], "turn": [-0.5, 0.5]}
# The robot's own wiring. The script turns a torso's IMU into the pelvis's frame.
_OF_THE_HARDWARE = (
    *("msg_type", "imu_type", "lowcmd_topic", "lowstate_topic", "weak_motor"),
    *("leg_joint2motor_idx", "arm_waist_joint2motor_idx", "arm_waist_kps", "arm_waist_kds"),
)


def is_its(config: Table) -> bool:
    return "policy_path" in config and "default_angles" in config


def translate(path: Path, config: Table) -> Table:
    keys = Keys(config)
    root = os.path.abspath(path.parent / "../../..")

    def located(key: str) -> str:
        return os.path.join(root, keys.take(key, kinds.text).replace(_ROOT, root))

    table: Table = {"policy": located("policy_path")}
    count = keys.take("num_actions", kinds.integer(1, 10_000))
    table["joints"] = {
        "names": ["*"],  # all, in the model's order
        "home": keys.take("default_angles", exactly(count)),
        "kp": keys.take("kps", exactly(count)),
        "kd": keys.take("kds", exactly(count)),
        "action_scale": keys.take("action_scale"),
    }
    if "control_dt" in config:
        table |= _on_the_robot(keys)
    else:
        keys.ignore("simulation_duration", "cmd_init")  # of the script's own demonstration
        table["model"] = located("xml_path")
        table["physics"] = {
            "timestep": keys.take("simulation_dt", positive),
            "decimation": keys.take("control_decimation", kinds.integer(1, MOST_DECIMATION)),
        }
        table["commands"] = _COMMANDS
    terms = [
        {"name": "angular_velocity", "scale": keys.take("ang_vel_scale")},
        "gravity",
        {"name": "command", "scale": keys.take("cmd_scale", exactly(3))},
        {"name": "joint_positions", "scale": keys.take("dof_pos_scale")},
        {"name": "joint_velocities", "scale": keys.take("dof_vel_scale")},
        "last_action",
        "clock",
    ]
    size = keys.take("num_obs", index)
    keys.finish()
    if size != 11 + 3 * count:
        raise keys.refusal("num_obs", f"it is {size}, but the script builds {11 + 3 * count}")
    return table | {"observation": {"terms": terms}, "gait": {"period": _PERIOD}}


def _on_the_robot(keys: Keys) -> Table:
    """Returns what a config of `deploy_real` says. Its model is that of the legs alone."""
    keys.ignore(*_OF_THE_HARDWARE)
    if any(keys.take("arm_waist_target", kinds.listed(any_number), ())):
        raise keys.refusal("arm_waist_target", "a model of the legs has the arms fixed at zero")
    fastest = keys.take("max_cmd", exactly(3, kinds.real()))
    return {
        "physics": {"period": keys.take("control_dt", positive)},
        "commands": {axis: [-x, x] for axis, x in zip(_COMMANDS, fastest, strict=True)},
    }
