"""What more steps, more envs and more seeds cost in peak memory and in time.

python benchmarks/scaling.py
"""

import json
import tempfile
from pathlib import Path

from main_job import timed

CASES = {  # envs, iterations, seeds
    "the reference": (256, 20, 1),
    "10 x the steps": (256, 200, 1),
    "10 x the envs": (2560, 20, 1),
    "10 seeds": (256, 20, 10),
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for name, (envs, iterations, seeds) in CASES.items():
            run = Path(folder, name)
            flags = f"--env ant --num-envs {envs} --batch-size {envs // 8} --unroll-length 16"
            flags += f" --num-seeds {seeds}"
            # Once to fill the caches, or compiling would be the peak.
            timed(*flags.split(), "--no-run-evals", "--num-timesteps", "1", "--out", "none")
            steps = 16 * envs * iterations
            more = "--num-timesteps", str(steps), "--checkpoint-seconds", "2", "--out", str(run)
            whole, memory = timed(*flags.split(), "--no-run-evals", *more)
            summary = (run / "seed-0" if seeds > 1 else run) / "summary.json"
            seconds = steps / json.loads(summary.read_text())["steps_per_second"]
            print(f"{name}: {memory:.2f} GB, {seconds:.1f} s of iterations, {whole:.0f} s in all")
