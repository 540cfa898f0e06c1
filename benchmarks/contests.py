"""The envs and recipes that trainers are compared on, as flags of `train`. It imports no JAX."""

from typing import NamedTuple


class Recipe(NamedTuple):
    label: str
    flags: str
    stride: int  # env steps in an iteration


class Contest(NamedTuple):
    env: str
    small: Recipe
    published: Recipe
    target: int  # a return

    @property
    def of_brax(self) -> bool:
        return self.env.islower()

    def recipes(self, on_cpu: bool) -> list[Recipe]:
        """An iteration of Playground's, a million steps in 16 epochs, is too much for a CPU."""
        return [self.small, self.published] if self.of_brax or not on_cpu else [self.small]

    def best(self, trainer: str, on_cpu: bool) -> tuple[str, int]:
        """The flags for reaching the target, and the steps between two evaluations.

        A published recipe takes a CPU hours, so there Brax's best is ours.
        """
        if on_cpu or (trainer == "ours" and self.of_brax):
            return f"--env {self.env}" if self.of_brax else self.small.flags, 2**18
        return self.published.flags, 1_966_080  # whole iterations of each


def small(env: str) -> Recipe:
    flags = (
        f"--env {env} --policy-hidden-layer-sizes 128,128 --value-hidden-layer-sizes 128,128 "
        "--num-envs 512 --batch-size 64 --num-minibatches 8 --unroll-length 16 "
        "--num-updates-per-batch 4 --num-resets-per-eval 0"
    )
    return Recipe("two layers of 128", flags, 64 * 8 * 16)


def _of_brax(env: str, envs: int, unroll: int, rest: str) -> Recipe:
    flags = (
        f"--env {env} --policy-hidden-layer-sizes 32,32,32,32 "
        "--value-hidden-layer-sizes 256,256,256,256,256 --learning-rate 3e-4 --discounting 0.97 "
        f"--clipping-epsilon 0.3 --num-envs {envs} --batch-size {envs // 2} --num-minibatches 32 "
        f"--unroll-length {unroll} {rest}"
    )
    return Recipe("Brax's networks and recipe", flags, envs // 2 * 32 * unroll)


CONTESTS = {
    "ant": Contest(
        "ant",
        small("ant"),
        _of_brax(
            "ant", 4096, 5, "--num-updates-per-batch 4 --entropy-cost 1e-2 --reward-scaling 10"
        ),
        target=5000,
    ),
    "humanoid": Contest(
        "humanoid",
        small("humanoid"),
        _of_brax(
            "humanoid",
            2048,
            10,
            "--num-updates-per-batch 8 --entropy-cost 1e-3 --reward-scaling 0.1",
        ),
        target=1000,
    ),
    "CheetahRun": Contest(
        "CheetahRun",
        small("CheetahRun --discounting 0.97 --entropy-cost 1e-3 --reward-scaling 1"),
        Recipe(
            "Playground's networks and recipe",
            "--env CheetahRun --num-resets-per-eval 0",
            1024 * 32 * 30,
        ),
        target=300,
    ),
    "Go1": Contest(
        "Go1JoystickFlatTerrain",
        small("Go1JoystickFlatTerrain"),
        Recipe(
            "Playground's networks and recipe",
            "--env Go1JoystickFlatTerrain --num-resets-per-eval 0",
            256 * 32 * 20,
        ),
        target=20,
    ),
}
