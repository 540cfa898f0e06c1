"""Our speed over a peer's, both measured in this run, on a CPU or a GPU.

    python benchmarks/speed.py [ant] [humanoid] [CheetahRun]

Physics is `pipeline_step` alone, on the positional backend: the fused kernel against `jax.vmap`.
The trainers get the same networks and recipe, and each is timed over whole iterations after its
first, so without compiling. CheetahRun, on Playground's recipe, is too big for a CPU.
"""

import functools
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
from curves import options_of
from peer import PUBLISHED, brax_train, machine

import ppo_freeze
from ppo_freeze.sim.fused import fuse

ON_CPU = jax.default_backend() == "cpu"


def recipes(name: str) -> dict[str, tuple[dict[str, Any], int]]:
    """Each recipe, and how many iterations lie between two readings of the clock."""
    longer = 1 if ON_CPU else 10
    if name not in PUBLISHED:
        return {"Playground's networks and recipe": (options_of(f"--env {name}"), longer)}
    small = options_of("--env ant")
    return {
        "Brax's networks and published recipe": (PUBLISHED[name], longer),
        "two layers of 128, and our recipe": (small, 10 * longer),
    }


def physics_rate(env: Any, size: int = 512 if ON_CPU else 4096, steps: int = 20) -> float:
    start = jax.jit(jax.vmap(env.reset))(jax.random.split(jax.random.PRNGKey(0), size))
    shape = steps, size, env.action_size
    actions = jax.random.uniform(jax.random.PRNGKey(1), shape, minval=-1, maxval=1)

    @jax.jit
    def roll(state: Any, actions: jax.Array) -> Any:
        return jax.lax.scan(lambda s, a: (jax.vmap(env.pipeline_step)(s, a), None), state, actions)

    seconds = []
    for _ in range(4):
        began = time.perf_counter()
        jax.block_until_ready(roll(start.pipeline_state, actions))
        seconds.append(time.perf_counter() - began)
    return size * steps / statistics.median(seconds[1:])


def trainer_rate(
    train: Callable[..., Any], env: Any, recipe: dict[str, Any], stretch: int
) -> float:
    steps = stretch * recipe["batch_size"] * recipe["num_minibatches"] * recipe["unroll_length"]
    clock: dict[int, float] = {}

    def note(step: int, *_: Any) -> None:
        clock[int(step)] = time.perf_counter()

    timed = {"num_timesteps": 3 * steps, "num_evals": 4, "num_resets_per_eval": 0}
    train(env, policy_params_fn=note, run_evals=False, **recipe | timed)
    return 2 * steps / (clock[3 * steps] - clock[steps])


def report(what: str, ours: float, theirs: float) -> None:
    print(
        f"{what}: {ours:,.0f} against {theirs:,.0f} steps/s, {ours / theirs:.1f} times", flush=True
    )


def measure(name: str) -> None:
    fusible = name in PUBLISHED
    env = ppo_freeze.load_env(name, "positional" if fusible else None)
    ours = functools.partial(ppo_freeze.train, verbose=False)
    theirs = brax_train
    if fusible:
        report(f"{name}, physics", physics_rate(fuse(env)), physics_rate(env))
        ours = functools.partial(ours, fused_physics="on")
    else:
        from mujoco_playground.wrapper import wrap_for_brax_training

        theirs = functools.partial(brax_train, wrap_env_fn=wrap_for_brax_training)
    for label, settings in recipes(name).items():
        report(f"{name}, {label}", *(trainer_rate(each, env, *settings) for each in (ours, theirs)))


if __name__ == "__main__":
    print(machine())
    for each in sys.argv[1:] or [*PUBLISHED, *([] if ON_CPU else ["CheetahRun"])]:
        measure(each)
