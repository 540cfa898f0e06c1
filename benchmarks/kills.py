"""Kills a run with SIGKILL at random moments, resumes it, and compares it with an unbroken run.

Each trial is killed once, a little after a random row of its metrics, so that a busy machine
doesn't move the moment. Every other one waits from there for a checkpoint to be half written.
"""

import argparse
import json
import random
import subprocess
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

from benchmarks.processes import PYTHON, variables
from benchmarks.results import Results
from ppo_freeze.store.policy import read_policy

FLAGS = (
    "--env inverted_pendulum --num-envs 32 --batch-size 8 --num-minibatches 4 --num-timesteps 200k "
    "--policy-hidden-layer-sizes 16 --value-hidden-layer-sizes 16 --episode-length 50 "
    "--physics fused --optimizer adamw(1e-3) --discounting 0.9@0,0.99@200k --no-run-evals "
    "--no-verbose"
)


def start(run: Path, saves_apart: float = 1.0) -> subprocess.Popen[bytes]:
    command = [*PYTHON, "ppo_freeze", "train", *FLAGS.split()]
    command += ["--checkpoint-seconds", str(saves_apart)]
    return subprocess.Popen([*command, "--out", run, "--resume", run], env=variables())


def rows_of(run: Path) -> int:
    return sum(path.read_bytes().count(b"\n") for path in run.glob("metrics.jsonl"))


def is_saving(run: Path) -> bool:
    return any(run.glob("checkpoints/.*.partial"))


def wait_for(run: Path, process: subprocess.Popen[bytes], rows: int, a_save: bool) -> None:
    while process.poll() is None and (rows_of(run) < rows or (a_save and not is_saving(run))):
        time.sleep(0.002)


def outcome(run: Path) -> list[np.ndarray]:
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    losses = [(row["env_steps"], row.get("training/total_loss", 0)) for row in rows]
    return [*jax.tree.leaves(read_policy(run, "run").weights), np.array(losses)]


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--kills", type=int, default=20)


def run(options: argparse.Namespace, results: Results) -> None:
    chance = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        whole = Path(folder, "whole")
        assert start(whole).wait() == 0
        for trial in range(options.kills):
            run, in_a_save = Path(folder, str(trial)), trial % 2 == 1
            process = start(run, 0.1 if in_a_save else 0.5)
            wait_for(run, process, chance.randint(1, rows_of(whole) * 3 // 4), in_a_save)
            time.sleep(chance.uniform(0, 0.03))
            process.kill()
            killed = process.wait() < 0 and not (run / "summary.json").exists()
            saving, rows = is_saving(run), rows_of(run)
            resumed = start(run).wait() == 0
            same = resumed and all(map(np.array_equal, outcome(run), outcome(whole)))
            row: dict[str, object] = {"rows": rows, "during_a_save": saving}
            if not (killed and same):
                row["failed"] = (
                    "it resumed to other weights" if killed else "it was killed too late"
                )
            results.add("kill", "pendulum", row, trial)
