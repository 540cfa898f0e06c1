"""What the ant's recipes learn at the sizes that a GPU gets, on any machine.

python benchmarks/gpu_recipes.py
"""

from typing import Any
from unittest import mock

from memory import train
from peer import machine, use_cache

from ppo_freeze.resolve import tuning
from ppo_freeze.resolve.recipe import Situation

JOBS = {"the main job": "--freeze Encoder_0,BCModel_0", "from scratch": "--env ant"}


def as_on_a_gpu(**facts: Any) -> Situation:
    return Situation(**facts | {"device": "gpu"})


if __name__ == "__main__":
    use_cache()
    print(machine())
    with mock.patch.object(tuning, "Situation", as_on_a_gpu):
        for name, flags in JOBS.items():
            runs = [train(*flags.split(), "--num-evals=1", f"--seed={seed}") for seed in range(3)]
            returns = "; ".join(f"{run['final_return']:,.0f}" for run in runs)
            print(f"{name}, {runs[0]['env_steps']:,} steps: {returns}", flush=True)
