"""What ten times the steps, and ten times the envs, cost in peak memory and in time.

python benchmarks/scaling.py
"""

import json
import tempfile
from pathlib import Path

from main_job import timed

CASES = {  # envs, iterations
    "the reference": (256, 20),
    "10 x the steps": (256, 200),
    "10 x the envs": (2560, 20),
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for name, (envs, iterations) in CASES.items():
            run = Path(folder, name)
            flags = f"--env ant --num-envs {envs} --batch-size {envs // 8} --unroll-length 16"
            # Once to fill the caches, or compiling would be the peak.
            timed(*flags.split(), "--no-run-evals", "--num-timesteps", "1", "--out", "none")
            steps = 16 * envs * iterations
            more = "--num-timesteps", str(steps), "--checkpoint-seconds", "2", "--out", str(run)
            _, memory = timed(*flags.split(), "--no-run-evals", *more)
            seconds = steps / json.loads((run / "summary.json").read_text())["steps_per_second"]
            print(f"{name}: {memory:.2f} GB at the peak, {seconds:.1f} s of iterations", flush=True)
