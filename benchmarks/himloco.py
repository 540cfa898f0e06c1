"""A repair of rl_sar's `himloco` for 7 kg, on observations that its training never had.

    python benchmarks/himloco.py unitree_go2/scene.xml himloco.pt --out runs/himloco

The export and the base walk in plain C MuJoCo from a history of zeros, as rl_sar starts them, where
the env repeats the first step. Then their actions are compared on that history, on a sensor's
spike and upside down. A run that is already in --out is only scored.
"""

import argparse
from pathlib import Path

import numpy as np
import onnx
from deploy import GO2_HISTORY, GO2_HOME, SECONDS, controller, walk_go2
from legged import G1_COMMANDS, trained

PAYLOAD = 7
JOINTS = [f"{leg}_{x}_joint" for leg in ("FL", "FR", "RL", "RR") for x in ("hip", "thigh", "calf")]
ROBOT = f"""
[joints]
names = {JOINTS}
home = {GO2_HOME.tolist()}
kp = 40
kd = 1
action_scale = {{ "*" = 0.25, "*_hip_*" = 0.125 }}
action_clip = 100

[physics]
timestep = 0.002
decimation = 10

[observation]
history = {GO2_HISTORY}
order = "newest_first"
terms = [
    {{ name = "command", scale = [2, 2, 0.25] }},
    {{ name = "angular_velocity", scale = 0.25 }},
    "gravity",
    "joint_positions",
    {{ name = "joint_velocities", scale = 0.05 }},
    "last_action",
]
"""


def strange_observations() -> dict[str, np.ndarray]:
    """Returns three changes to what a robot sees that stands at home, told to walk at 0.5 m/s."""
    standing = np.zeros((GO2_HISTORY, 45), np.float32)
    standing[:, 0], standing[:, 8] = 1, -1
    zeros, spike, upside_down = standing.copy(), standing.copy(), standing.copy()
    zeros[1:] = 0
    spike[0, 21] = 100  # a joint's velocity, at rl_sar's clip
    upside_down[:, 8] = 1
    return {"a history of zeros": zeros, "a spike": spike, "upside down": upside_down}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("policy")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "himloco.toml").write_text(ROBOT)
    export = trained(
        args.out / f"seed-{args.seed}",
        args.seed,
        *("--env", str(args.out / "himloco.toml"), "--env-args", f"model={args.model}"),
        *("--base", args.policy, "--freeze", "Encoder_0,BCModel_0"),
        *("--env-shift", f"payload:base_link={PAYLOAD}"),
    )
    base, repair = controller(args.policy), controller(export)
    for payload in (0, PAYLOAD):
        for name, act in (("base", base), ("repair", repair)):
            walks = [walk_go2(args.model, act, command, payload) for command in G1_COMMANDS]
            falls = sum(walk.seconds < SECONDS for walk in walks)
            error = np.mean([walk.error for walk in walks])
            print(f"{payload} kg, {name}: {falls} falls of {len(walks)}, error {error:.3f} m/s")
    print({each.key: each.value for each in onnx.load(export).metadata_props})
    for name, obs in strange_observations().items():
        difference = np.abs(repair(obs.ravel()) - base(obs.ravel())).max()
        print(f"{name}: the largest difference from the base is {difference:.3f}")


if __name__ == "__main__":
    main()
