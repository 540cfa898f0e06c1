"""Playground's legged robots on a CPU: our env step and our whole trainer, against C MuJoCo.

    MENAGERIE_ROOT=... python benchmarks/robots.py [Go1JoystickFlatTerrain G1JoystickFlatTerrain]

C MuJoCo is `mujoco.batch` on all cores, and computes the physics alone. Our step also has the
observations, the reward and restarts. Both take the same random actions from the same starts, in
512 envs. The trainer has two layers of 128 and a privileged critic. The three take turns, so that
they meet the same load on the machine, and each figure is the median of its turns.
"""

import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from contests import small
from curves import Job
from mujoco.batch import Batch
from parts import learner_flops, matmul_rate, ready_to_iterate
from peer import machine, use_cache

from ppo_freeze.sim.episodes import Episodes

STEPS, TURNS = 16, 15
KEY = jax.random.PRNGKey(0)


def c_mujoco(env: Any, start: Any, actions: np.ndarray) -> Callable[[], None]:
    batch = Batch(env.mj_model, len(start.qpos), os.cpu_count() or 1)
    targets = np.asarray(env._default_pose) + actions * env._config.action_scale

    def run() -> None:
        batch.reset()
        batch.qpos, batch.qvel = np.asarray(start.qpos), np.asarray(start.qvel)
        for target in targets:
            batch.ctrl = target
            batch.step(nstep=env.n_substeps)

    return run


def ours(episodes: Episodes, start: Any, actions: np.ndarray) -> Callable[[], Any]:
    def step(envs: Any, action: jax.Array) -> Any:
        return episodes.step(episodes.restart(envs, KEY), action)

    roll = jax.jit(lambda envs, actions: jax.lax.scan(step, envs, actions))
    envs = start._replace(spare=start.state, has_spare=start.running)
    return lambda: jax.block_until_ready(roll(envs, actions))


def compare(name: str) -> None:
    job = Job(small(name).flags)
    runner = ready_to_iterate(job)
    episodes, scheduled = (
        runner.seeds[0].plan.collect.episodes,
        runner.seeds[0].setup.schedule.values_at(0)._replace(restart=np.False_),
    )
    start = jax.jit(episodes.start)([], KEY)
    shape = STEPS, episodes.size, episodes.action_size
    actions = np.random.default_rng(0).uniform(-0.5, 0.5, shape).astype(np.float32)
    runs = {
        "C MuJoCo's physics": c_mujoco(job.env, start.state.data, actions),
        "our env step": ours(episodes, start, actions),
        "our collecting": lambda: runner.iterate(scheduled._replace(priming=np.True_)),
        "our whole trainer": lambda: runner.iterate(scheduled),
    }
    seconds: dict[str, list[float]] = {label: [] for label in runs}
    for _ in range(TURNS):
        for label, run in runs.items():
            began = time.perf_counter()
            run()
            seconds[label].append(time.perf_counter() - began)
    each = {k: statistics.median(x[1:]) / STEPS / episodes.size for k, x in seconds.items()}
    for label, took in each.items():
        ratio = each["C MuJoCo's physics"] / took
        print(f"{name}, {label}: {1 / took:,.0f} steps/s, {1e6 * took:.1f} us, {ratio:.2f} times")
    flops, rate = learner_flops(runner.seeds[0]), matmul_rate()
    print(
        f"{name}, the learner's products: {flops / 1e6:.2f} MFLOP a step, which at one large "
        f"product's {rate / 1e9:.0f} GFLOP/s take {1e6 * flops / rate:.1f} us",
        flush=True,
    )


if __name__ == "__main__":
    use_cache()
    print(machine())
    for each in sys.argv[1:] or ["Go1JoystickFlatTerrain", "G1JoystickFlatTerrain"]:
        compare(each)
