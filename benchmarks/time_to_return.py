"""Wall time from typing `train --env ant` to its first update, and to a return of 5,000.

    python benchmarks/time_to_return.py [FLAGS]

The first run fills empty caches, and then three seeds run warm. On a GPU, add --fused-physics on.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from peer import machine

TARGET = 5000
FLAGS = "--env ant --num-timesteps 5M --num-evals 21 --no-verbose"


def watch(run: Path, seed: int, target: float) -> str:
    command = [sys.executable, "-m", "ppo_freeze", "train", *FLAGS.split(), *sys.argv[1:]]
    began, first = time.perf_counter(), None
    process = subprocess.Popen([*command, "--seed", str(seed), "--out", run])
    with contextlib.ExitStack() as stack:
        stack.callback(process.wait)
        stack.callback(process.kill)
        while process.poll() is None:
            time.sleep(0.25)
            text = "".join(path.read_text() for path in run.glob("metrics.jsonl"))
            lines, seconds = text.split("\n")[1:-1], time.perf_counter() - began
            first = first or (seconds if lines else None)
            for row in (json.loads(line) for line in lines if "eval/episode_reward" in line):
                if row["eval/episode_reward"] >= target:
                    return (
                        f"first update after {first:.0f} s, {row['eval/episode_reward']:,.0f} "
                        f"after {seconds:.0f} s and {row['env_steps']:,} steps"
                    )
    return f"ended with status {process.returncode}, short of {target:,.0f}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        print("cold:", watch(Path(folder, "cold"), 0, -float("inf")), flush=True)
        for seed in range(3):
            print(f"seed {seed}:", watch(Path(folder, str(seed)), seed, TARGET), flush=True)
    print(machine())  # last, since it takes the GPU's memory
