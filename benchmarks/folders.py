"""How well published policies walk from their untouched deploy folders.

Each is told to walk at 0.5 m/s for 10 s, in 16 episodes: in our env, and in a plain loop of
C MuJoCo that shares no code with it. The errors are the means after the first second.
"""

import argparse
from typing import Any

import ppo_freeze
from benchmarks.deployments import DEPLOYMENTS
from benchmarks.judge import Judge
from benchmarks.options import add_choice, add_places
from benchmarks.results import Results, Row
from benchmarks.robots import FOLDERS

EPISODES, SPEED = 16, 0.5
STEPS, FIRST_SECOND = 500, 50
ERROR = "velocity_error_per_step"


def add_options(parser: argparse.ArgumentParser) -> None:
    add_places(parser, "models", "stacks")
    add_choice(parser, "--cases", FOLDERS)
    add_choice(parser, "--only", ["env", "loop"])
    parser.add_argument("--physics", choices=["mujoco", "fused", "xla"], default="mujoco")


def run(options: argparse.Namespace, results: Results) -> None:
    for name in options.cases:
        FOLDERS[name].scene_path(options)
        if "env" in options.only:
            results.add(f"env on {options.physics}", name, in_the_env(name, options))
        if "loop" in options.only:
            judge = Judge(DEPLOYMENTS[name], options.models)
            trials = judge.forward(str(FOLDERS[name].policy_path(options)), SPEED, EPISODES)
            figures = {"error": trials.error.mean(), "falls": int(trials.fell.sum())}
            results.add("loop", name, figures)


def in_the_env(name: str, options: argparse.Namespace) -> Row:
    folder = FOLDERS[name]
    commands = {"forward": SPEED, "sideways": 0, "turn": 0}

    def measures(steps: int) -> dict[str, float]:
        evaluation: Any = ppo_freeze.evaluate_policy(
            folder.config_path(options),
            env_args={"commands": commands, **folder.env_args(options)},
            metrics=(ERROR, "falls"),
            episodes=EPISODES,
            episode_length=steps,
            physics=options.physics,
        )
        return {key: measure.mean for key, measure in evaluation.measures.items()}

    whole, start = measures(STEPS), measures(FIRST_SECOND)
    later = (STEPS * whole[ERROR] - FIRST_SECOND * start[ERROR]) / (STEPS - FIRST_SECOND)
    return {"error": float(later), "falls": round(EPISODES * whole["falls"])}
