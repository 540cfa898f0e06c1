"""What a memory learns that an MLP can't, and what it costs.

    python benchmarks/memory.py [Cue] [PositionsOnly] [cost]

The tasks are those of envs/partial.py. Each figure is the deterministic return that a run prints
at its end. The cost is the time of a step of the main job, over that with a feed-forward residual.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from peer import machine, use_cache

from ppo_freeze.cli.main import main

TASKS = Path(__file__).parent.parent / "envs/partial.py"
NETWORKS = {"MLP": "", **{x: f"--memory {x} --memory-size 64" for x in ("lstm", "gru")}}


def train(*flags: str) -> dict[str, Any]:
    """Returns the run's summary."""
    with tempfile.TemporaryDirectory() as folder:
        assert main(["train", *flags, "--no-verbose", "--out", folder]) == 0
        return json.loads(Path(folder, "summary.json").read_text())


def returns(task: str) -> None:
    for name, network in NETWORKS.items():
        flags = "--env", f"{TASKS}:{task}", *network.split()
        scores = [train(*flags, f"--seed={seed}")["final_return"] for seed in range(3)]
        print(f"{task}, {name}:", "; ".join(f"{x:,.2f}" for x in scores), flush=True)


def cost() -> None:
    job, rates = "--freeze Encoder_0,BCModel_0 --num-timesteps 40k --no-run-evals", {}
    for name, network in NETWORKS.items():
        flags = f"{job} {network}".split()
        rates[name] = rate = train(*flags)["steps_per_second"]
        print(f"{name}: {rate:,.0f} steps/s, {rates['MLP'] / rate:.1f} times", flush=True)


if __name__ == "__main__":
    use_cache()
    print(machine())
    for part in sys.argv[1:] or ["Cue", "PositionsOnly", "cost"]:
        cost() if part == "cost" else returns(part)
