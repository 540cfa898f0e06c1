"""Our speed over a peer's, both measured in this run, on the ant with positional physics.

    python benchmarks/speed.py

Physics is `pipeline_step` alone: the fused kernel against `jax.vmap`. The trainers get the same
networks and recipe, and each is timed over whole iterations after its first, so without compiling.
"""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
from peer import brax_train, machine, ppo

import ppo_freeze
from ppo_freeze.sim.fused import fuse

SHARED = {
    "episode_length": 1000,
    "normalize_observations": True,
    "num_updates_per_batch": 4,
    "discounting": 0.97,
    "run_evals": False,
}
# The recipe, and how many iterations lie between two readings of the clock.
RECIPES: dict[str, tuple[dict[str, Any], int]] = {
    "Brax's networks and published recipe": (
        {
            "num_envs": 4096,
            "batch_size": 2048,
            "num_minibatches": 32,
            "unroll_length": 5,
            "learning_rate": 3e-4,
            "entropy_cost": 1e-2,
            "reward_scaling": 10,
        },
        1,
    ),
    "two layers of 128, and our recipe": (
        {
            "num_envs": 512,
            "batch_size": 64,
            "num_minibatches": 8,
            "unroll_length": 16,
            "learning_rate": 1e-3,
            "entropy_cost": 1e-3,
            "reward_scaling": 0.1,
            "clipping_epsilon": 0.2,
            "network_factory": functools.partial(
                ppo.ppo_networks.make_ppo_networks,
                policy_hidden_layer_sizes=(128, 128),
                value_hidden_layer_sizes=(128, 128),
            ),
        },
        10,
    ),
}


def physics_rate(env: Any, size: int = 512, steps: int = 20) -> float:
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

    train(env, 3 * steps, num_evals=4, policy_params_fn=note, **SHARED, **recipe)
    return 2 * steps / (clock[3 * steps] - clock[steps])


def report(what: str, ours: float, theirs: float) -> None:
    print(
        f"{what}: {ours:,.0f} against {theirs:,.0f} steps/s, {ours / theirs:.1f} times", flush=True
    )


if __name__ == "__main__":
    print(machine())
    ant = ppo_freeze.load_env("ant", "positional")
    if jax.default_backend() == "cpu":
        report("physics", physics_rate(fuse(ant)), physics_rate(ant))
    our_train = functools.partial(ppo_freeze.train, verbose=False)
    for name, settings in RECIPES.items():
        report(name, *(trainer_rate(train, ant, *settings) for train in (our_train, brax_train)))
