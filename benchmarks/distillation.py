"""A student that lacks one of its teacher's inputs: by DAgger and then PPO, and by cloning.

    MENAGERIE_ROOT=... python benchmarks/distillation.py go1_policy.onnx [SEED ...]

Both get the same env steps and two layers of 128. Returns are deterministic, over 128 episodes from
the same starts.
"""

import sys
import tempfile
from pathlib import Path

from curves import Job
from peer import machine, use_cache

import ppo_freeze

ENV = f"{Path(__file__).with_name('onboard.py')}:Onboard"
STEPS, EPISODES, STARTS = 500_000, 128, 1000  # then as many steps again of PPO


def score(policy: str | ppo_freeze.Run) -> float:
    evaluation = ppo_freeze.evaluate_policy(policy, env=ENV, episodes=EPISODES, seed=STARTS)
    return evaluation.measures["return"].mean


def cloned(teacher: str, seed: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        demos = ppo_freeze.collect_demos(
            teacher, f"{folder}/demos.npz", env=ENV, episodes=STEPS // 1000, seed=seed
        )
        options = {"obs_key": "onboard", "encoder_sizes": (128, 128), "epochs": 10, "seed": seed}
        return score(ppo_freeze.clone_policy(demos, f"{folder}/clone", **options))


if __name__ == "__main__":
    teacher, *seeds = sys.argv[1:]
    use_cache()
    print(f"{machine()}\nteacher: {score(teacher):.1f}")
    for seed in map(int, seeds or range(3)):
        budget = f"--distill-steps {STEPS} --num-timesteps {2 * STEPS}"
        job = Job(f"--env {ENV} --teacher {teacher} {budget} --seed {seed}")
        switch = -(-STEPS // 8192)  # the recipe's iteration
        watched = {switch + n for n in (0, 1, 2, 4, 8, 16, 32)}
        _, dagger, *later = (
            x for _, x in job.curve(job.scorer(EPISODES, STARTS), watched.__contains__)
        )
        print(
            f"seed {seed}: DAgger {dagger:.1f}, lowest under PPO {min(later):.1f}, "
            f"at the end {later[-1]:.1f}; cloning {cloned(teacher, seed):.1f}",
            flush=True,
        )
