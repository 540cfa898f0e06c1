"""How well `identify` finds a robot's values: known ones in simulated logs, and a real log's.

Each seed draws a simulated robot and its log. Odd seeds have uneven times and gaps, and every third
is at the policy's 50 Hz. --log is datasets/go2/traj_0.pt of the repository
iit-DLSLab/sim2real-robot-identification as a CSV file, and is fitted on two models.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import ppo_freeze
from benchmarks import joint_logs
from benchmarks.deployments import DEPLOYMENTS
from benchmarks.options import absolute, add_choice, add_places, outside
from benchmarks.results import Results, Row
from benchmarks.robots import FOLDERS

REAL_MODELS = {"iit_go2": "iit_go2/go2.xml", "unitree_go2": "unitree_go2/scene.xml"}
REAL_GAINS = {"kp": 20, "kd": 1.5}


def add_options(parser: argparse.ArgumentParser) -> None:
    add_places(parser, "models", "stacks")
    add_choice(parser, "--cases", ["robot_lab", "gym_g1"])
    parser.add_argument("--seeds", nargs="*", type=int, default=list(range(5)), metavar="N")
    parser.add_argument("--log", type=absolute, help="of the real Go2")


def run(options: argparse.Namespace, results: Results) -> None:
    if options.log:
        config = FOLDERS["robot_lab"].config_path(options)
        for name, model in REAL_MODELS.items():
            found = fitted(options.log, config, outside(options, "models", model), **REAL_GAINS)
            results.add("real", name, errors_of(found))
    for name in options.cases:
        for seed in options.seeds:
            results.add("simulated", name, simulated(name, seed, options), seed)


def fitted(log: Path, config: Path, model: Path, **gains: float) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        return ppo_freeze.identify_robot(
            log, env=config, env_args={"model": str(model)}, out=f"{folder}/fitted.toml", **gains
        )


def errors_of(found: Any) -> Row:
    return {"error_before": float(found.error_before), "error_after": float(found.error_after)}


def simulated(name: str, seed: int, options: argparse.Namespace) -> Row:
    scene = FOLDERS[name].scene_path(options)
    servos = DEPLOYMENTS[name].servos(options.models)
    random = np.random.default_rng(seed)
    hidden, noise = joint_logs.drawn(random, servos), random.uniform(0.0005, 0.005)
    rows = joint_logs.record(
        joint_logs.hidden_model(scene, servos, hidden),
        servos,
        hidden.latency,
        period=0.01 if seed % 3 else 0.02,
        uneven=seed % 2 == 1,
        noise=noise,
        seed=seed,
    )
    with tempfile.TemporaryDirectory() as folder:
        log = joint_logs.write_log(Path(folder, "log.csv"), servos.names, rows)
        found = fitted(log, FOLDERS[name].config_path(options), scene)
    pairs = [(hidden.latency, found.latency)]
    for kind in joint_logs.KINDS:
        ranges = [found.joints[joint][kind] for joint in servos.names]
        pairs += zip(getattr(hidden, kind), ranges, strict=True)
    return errors_of(found) | {
        "latency_error": float(abs(found.latency.best - hidden.latency)),
        "values": len(pairs),
        "inside": sum(bool(each.low <= true <= each.high) for true, each in pairs),
    }
