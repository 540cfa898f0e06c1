"""Whether the defaults keep a good policy good, and what pruning a residual costs. Three seeds.

    python benchmarks/fine_tuning.py [safety] [pruning]

Returns are deterministic, over 512 episodes from the same starts at every point.
"""

import sys

import jax
import numpy as np
from curves import REWARD_ALONE, Job
from peer import machine, use_cache

EPISODES, SEEDS = 512, range(3)
FROZEN = "--freeze Encoder_0,BCModel_0"
REPAIR = f"{FROZEN} --num-timesteps 1.5M --learning-rate 1e-3@500k,1e-4@1.5M --unshifted-share 0"
REPAIR += f" {REWARD_ALONE}"
ON_ITS_OWN_ENV = (
    f"--env ant --base ant {FROZEN}",
    "--env ant --init-from ant",
    f"--env humanoid --base humanoid {FROZEN}",
)


def safety() -> None:
    """The first updates, after a warm-up of ten iterations, are watched most closely."""
    watched = {11, 13, 16, 20, 30, 45, 70, 100, 140}
    for flags in ON_ITS_OWN_ENV:
        print(flags)
        for seed in SEEDS:
            job = Job(f"{flags} --max-grad-norm none --seed {seed}")
            curve = job.curve(job.scorer(EPISODES, 1000), watched.__contains__)
            first, *later = (value for _, value in curve)
            print(
                f"  seed {seed}: from {first:,.0f} to {later[-1]:,.0f}, "
                f"at worst {min(later) / first:.1%}",
                flush=True,
            )


def pruning() -> None:
    for sparsity in (0, 0.8):
        for seed in SEEDS:
            job = Job(f"{REPAIR} --sparsity {sparsity} --max-grad-norm none --seed {seed}")
            curve = job.curve(job.scorer(EPISODES, 1000), lambda _: False)
            residual = jax.tree.leaves(job.last[1]["params"]["ResidualPolicy_0"])
            zeros = np.concatenate([np.ravel(x) == 0 for x in residual if x.ndim == 2]).mean()
            print(f"seed {seed}, {zeros:.1%} sparse: {curve[-1][1]:,.0f}", flush=True)


if __name__ == "__main__":
    use_cache()
    print(machine())
    for name in sys.argv[1:] or ("safety", "pruning"):
        {"safety": safety, "pruning": pruning}[name]()
