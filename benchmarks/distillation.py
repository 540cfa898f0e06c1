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
from ppo_freeze.cli.playback import set_up

from ppo_freeze.cli.main import main
from ppo_freeze.rollout.evaluate import Evaluator

ENV = f"{Path(__file__).with_name('onboard.py')}:Onboard"
STEPS, EPISODES, STARTS = 500_000, 128, 1000  # then as many steps again of PPO


def score(policy: str) -> float:
    played = set_up({"run": policy, "env": ENV})
    evaluator = Evaluator(played.simulation, played.env, played.networks, EPISODES, STARTS)
    return evaluator(played.normalizer, played.policy)["eval/episode_reward"]


def cloned(teacher: str, seed: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        demos, clone = f"{folder}/demos.npz", f"{folder}/clone"
        collect = f"--env {ENV} --episodes {STEPS // 1000} --seed {seed} --out {demos}"
        assert main(["collect", teacher, *collect.split()]) == 0
        flags = f"--demos {demos} --obs-key onboard --encoder-sizes 128,128 --epochs 10"
        assert main(["bc", *flags.split(), f"--seed={seed}", f"--out={clone}"]) == 0
        return score(clone)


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
