"""How well the published policies walk from their untouched deploy folders.

    python benchmarks/folders.py STACKS MODELS [--physics mujoco] [--cases NAME...]

STACKS has the repositories rl_sar, unitree_rl_gym and unitree_rl_lab. MODELS has the folders
unitree_go2 and menagerie. Each robot is told to walk at 0.5 m/s for 10 s, in 16 episodes. The
errors are the means after the first second.
"""

import argparse
from pathlib import Path

import ppo_freeze

_GO2, _GYM = "unitree_go2/scene.xml", "unitree_rl_gym/deploy/deploy_mujoco/configs"
_LAB = "unitree_rl_lab/deploy/robots/g1/config/policy/velocity/v0/params/deploy.yaml"
CASES = {
    "himloco": ("rl_sar/policy/go2/himloco/config.yaml", _GO2),
    "robot_lab": ("rl_sar/policy/go2/robot_lab/config.yaml", _GO2),
    "gym_g1": (f"{_GYM}/g1.yaml", None),
    "gym_h1": (f"{_GYM}/h1.yaml", None),
    "lab_g1": (_LAB, "menagerie/unitree_g1/scene.xml"),
}
STEPS, FIRST_SECOND = 500, 50


def walk(name: str, given: argparse.Namespace) -> None:
    config, model = CASES[name]
    args: dict[str, object] = {"commands": {"forward": 0.5, "sideways": 0, "turn": 0}}
    if model:
        args["model"] = str(given.models / model)
    options = {"env_args": args, "episodes": 16, "physics": given.physics}
    whole, start = (
        ppo_freeze.evaluate_policy(given.stacks / config, episode_length=steps, **options).measures
        for steps in (STEPS, FIRST_SECOND)
    )
    later = [
        (STEPS * whole[key].mean - FIRST_SECOND * start[key].mean) / (STEPS - FIRST_SECOND)
        for key in ("velocity_error_per_step", "turn_error_per_step")
    ]
    length = whole["length"].mean
    print(f"{name}: {later[0]:.3f} m/s, {later[1]:.3f} rad/s, {length:.0f} steps", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("stacks", type=Path)
    parser.add_argument("models", type=Path)
    parser.add_argument("--physics", default="mujoco")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()
    for each in arguments.cases:
        walk(each, arguments)
