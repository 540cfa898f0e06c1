"""The main job, as a user runs it: time with cold and warm caches, memory, and what it recovers.

    python benchmarks/main_job.py [--xla]

The first seed starts from empty caches. With --xla, each result is scored again on XLA's physics,
as is the base on the healthy ant, over 256 episodes that no run has seen.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TRAIN = Path(__file__).parent.parent / "train.py"


def timed(*arguments: str) -> tuple[float, float]:
    """Seconds, and peak memory in GB."""
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, TRAIN, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.perf_counter() - began, usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)


def score(policy: str, *flags: str, episodes: int = 256) -> float:
    command = [sys.executable, "-m", "ppo_freeze", "eval", policy, *flags]
    output = subprocess.check_output(
        [*command, "--episodes", str(episodes), "--seed", "1000"], text=True
    )
    return float(re.findall(r"return +([\d,.-]+)", output)[0].replace(",", ""))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        runs = [f"{folder}/seed{seed}" for seed in range(3)]
        for seed, run in enumerate(runs):
            flags = "--freeze", "Encoder_0,BCModel_0", "--seed", str(seed), "--out", run
            seconds, memory = timed(*flags)
            summary = json.loads(Path(run, "summary.json").read_text())
            print(
                f"seed {seed}, {'warm' if seed else 'cold'}: {seconds:.0f} s, {memory:.1f} GB, "
                f"return {summary['initial_return']:.0f} to {summary['final_return']:.0f}, "
                "unshifted {initial_unshifted_return:.0f} to {final_unshifted_return:.0f}".format(
                    **summary
                ),
                f"; {summary['check']['verdict']}. {summary['check']['reason']}",
                flush=True,
            )
        if "--xla" not in sys.argv:
            sys.exit()
        healthy = score("ant", "--physics=xla")
        print(f"on XLA's physics: the base on the healthy ant {healthy:.0f}", flush=True)
        for seed, run in enumerate(runs):
            repaired = score(run, "--physics=xla")
            print(f"  seed {seed}: {repaired:.0f}, {repaired / healthy:.1%}", flush=True)
