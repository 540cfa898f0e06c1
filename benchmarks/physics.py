"""An env's whole step on the fused kernel, against the same step through XLA under `vmap`.

    python benchmarks/physics.py [ENV[@BACKEND] ...]

Random actions visit the states, and both take each step from the same one. It gives the ratio of
their rates, how far apart that step leaves the bodies, and the time to build and check the kernel.
"""

import functools
import gc
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from agreement import WithPositions, gap_between
from peer import machine, use_cache

import ppo_freeze
from ppo_freeze.sim.batched import Vectorized
from ppo_freeze.sim.simulation import Simulation

ENVS = [f"{x}@{y}" for y in ("positional", "generalized", "mjx") for x in ("ant", "humanoid")]
ENVS += ["CartpoleBalance", "CheetahRun", "WalkerWalk", "envs/arm.py:Arm"]


def timed(function: Any, *args: Any) -> tuple[Any, float]:
    began = time.perf_counter()
    return jax.block_until_ready(function(*args)), time.perf_counter() - began


def compare(
    env: Any, steps: int = 40, compiled: Callable[[], None] = lambda: None
) -> dict[str, float]:
    """Returns both rates and their gap. `compiled` is called before the steps that are timed."""
    key, size = jax.random.PRNGKey(0), 512 if jax.default_backend() == "cpu" else 4096
    env, began = WithPositions(env), time.perf_counter()
    fused = Simulation(1000, physics="fused").run(env, size, key).episodes.dynamics
    built = time.perf_counter() - began
    ours = jax.jit(fused.step)
    theirs = jax.jit(functools.partial(fused.step_as, Vectorized(env, None, None)))
    state, ages = jax.jit(fused.reset)([], jax.random.split(key, size)), np.zeros(size, np.float32)
    actions = np.random.default_rng(0).uniform(-1, 1, (steps, size, env.action_size))
    seconds: tuple[list[float], list[float]] = [], []
    gaps = []
    for number, action in enumerate(actions.astype(np.float32)):
        (following, _), took = timed(ours, state, [], action, ages)
        seconds[0].append(took)
        if number % 5 == 4:
            (expected, _), took = timed(theirs, state, [], action, ages)
            seconds[1].append(took)
            gaps.append(gap_between(following, expected))
        if number == 4:
            compiled()
        state = following
    fast, slow = (size / statistics.median(each) for each in (seconds[0][5:], seconds[1][1:]))
    gap = {"median": float(np.median(gaps)), "p99": float(np.quantile(gaps, 0.99))}
    return {"fused": fast, "xla": slow, "built": built, **gap}


def describe(found: dict[str, float]) -> str:
    return (
        "{fused:,.0f} against {xla:,.0f} steps/s, {ratio:.1f} times; apart by {median:.0e} at the "
        "median and {p99:.0e} at the 99th percentile; ready in {built:.0f} s"
    ).format(ratio=found["fused"] / found["xla"], **found)


if __name__ == "__main__":
    gc.set_threshold(500_000)  # as on the command line
    use_cache()
    print(machine())
    for spec in sys.argv[1:] or ENVS:
        name, _, backend = spec.partition("@")
        try:
            result = describe(compare(ppo_freeze.load_env(name, backend or None)))
        except ValueError as error:
            result = str(error)
        print(f"{spec}: {result}", flush=True)
        jax.clear_caches()
