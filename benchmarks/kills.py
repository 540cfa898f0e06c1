"""Kills a run with SIGKILL at random moments, resumes it, and compares it with an unbroken run.

    python benchmarks/kills.py [KILLS]

Each trial is killed once. Every other one is killed while a checkpoint is half written.
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

from ppo_freeze.store.policy import read_policy

FLAGS = (
    "--env inverted_pendulum --num-envs 32 --batch-size 8 --num-minibatches 4 --num-timesteps 20k "
    "--policy-hidden-layer-sizes 16 --value-hidden-layer-sizes 16 --episode-length 50 "
    "--fused-physics on --optimizer adamw(1e-3) --discounting 0.9@0,0.99@20k --no-run-evals "
    "--checkpoint-seconds 0.1 --no-verbose"
)


def start(run: Path) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "ppo_freeze", "train", *FLAGS.split()]
    return subprocess.Popen([*command, "--out", run, "--resume", run])


def wait_for(run: Path, pattern: str, process: subprocess.Popen[bytes]) -> None:
    while process.poll() is None and not list(run.glob(pattern)):
        time.sleep(0.002)


def outcome(run: Path) -> list[np.ndarray]:
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    losses = [(row["env_steps"], row.get("training/total_loss", 0)) for row in rows]
    return [*jax.tree.leaves(read_policy(run, "run").weights), np.array(losses)]


def main(kills: int) -> int:
    chance, failures = random.Random(0), 0
    with tempfile.TemporaryDirectory() as folder:
        whole = Path(folder, "whole")
        process = start(whole)
        wait_for(whole, "metrics.jsonl", process)
        began = time.monotonic()
        wait_for(whole, "summary.json", process)
        duration = time.monotonic() - began
        assert process.wait() == 0
        for trial in range(kills):
            run = Path(folder, str(trial))
            process = start(run)
            wait_for(run, "metrics.jsonl", process)
            time.sleep(chance.uniform(0, 0.7 * duration))
            if trial % 2:
                wait_for(run, "checkpoints/.*.partial", process)
                time.sleep(chance.uniform(0, 0.05))
            process.kill()
            killed = process.wait() < 0 and not (run / "summary.json").exists()
            saving = bool(list(run.glob("checkpoints/.*.partial")))
            rows = len((run / "metrics.jsonl").read_text().splitlines())
            resumed = start(run).wait() == 0
            same = resumed and all(map(np.array_equal, outcome(run), outcome(whole)))
            failures += not (killed and same)
            when = f"after {rows} rows{', during a save' * saving}" if killed else "TOO LATE"
            print(f"killed {when}: {'the same' if same else 'DIFFERENT'}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 20))
