"""Where the time of an env step goes in our trainer, and the least that it could be.

    python benchmarks/parts.py ENV

Physics is the envs' steps and resets under random actions. Acting is the rest of collecting a
batch, and learning the rest of an iteration. The limit is physics, plus the arithmetic of the
learner's matrix products at the rate of one large product.
"""

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from contests import CONTESTS
from curves import Job

from ppo_freeze.console import Console
from ppo_freeze.ppo.iteration import iterate_seeds
from ppo_freeze.sim.episodes import unpack
from ppo_freeze.training.runner import Runner, Seed

ON_CPU = jax.default_backend() == "cpu"


def seconds(function: Callable[..., Any], *args: Any) -> float:
    times = []
    while len(times) < 4 or sum(times[1:]) < 2:
        began = time.perf_counter()
        jax.block_until_ready(function(*args))
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def random_actions(steps: int, size: int, env: Any) -> jax.Array:
    return jax.random.uniform(jax.random.PRNGKey(1), (steps, size, env.action_size), minval=-1)


def matmul_rate(size: int = 2048 if ON_CPU else 8192) -> float:
    x = jax.random.normal(jax.random.PRNGKey(0), (size, size))
    return 2 * size**3 / seconds(jax.jit(jax.numpy.matmul), x, x)


def learner_flops(seed: Seed) -> float:
    """For one env step. A layer is one product forward and two back, the first layer only one."""

    def layers(tree: Any) -> list[int]:
        return [2 * x.size for x in jax.tree.leaves(tree) if np.ndim(x) == 2]

    policy, value = map(layers, seed.weights()[1:])
    sizes = seed.setup.config.sizes
    an_epoch = 3 * sum(policy + value) - policy[0] - value[0] + sum(value) / sizes.unroll_length
    return sizes.num_updates_per_batch * an_epoch


def ready_to_iterate(job: Job, **changes: Any) -> Runner:
    """The job's trainer on one device and fused physics, compiled."""
    seed = job.ready(physics="fused", max_devices_per_host=1, **changes)
    runner = Runner(iterate_seeds, [seed], Console(False))
    runner.compile()
    runner.prime_normalizer()
    return runner


def split(flags: str) -> str:
    job = Job(flags)
    # On a CPU the minibatches are of the same size, but fewer, to be quick.
    runner = ready_to_iterate(job, **{"num_minibatches": 8} if ON_CPU else {})
    (seed,) = runner.seeds
    config, collect = seed.setup.config, seed.plan.collect
    whole = seconds(runner.iterate, seed.setup.schedule.values_at(0)._replace(restart=np.False_))

    @jax.jit
    def simulate(envs: Any, actions: jax.Array) -> Any:
        def step(envs: Any, action: jax.Array) -> Any:
            return collect.episodes.step(collect.episodes.restart(envs, state.key), action)

        return jax.lax.scan(step, envs, actions)

    @jax.jit
    def gather(envs: Any, params: Any) -> Any:
        envs, batch, _ = collect(state.normalizer.statistics, params, envs, state.memory, state.key)
        return envs, batch._replace(value=None)  # these recipes never read it, so XLA drops it

    state = jax.device_get(seed.state)
    envs, params = jax.device_put((unpack(state.env_state, collect.episodes), state.learner.params))
    actions = random_actions(collect.unroll_length, config.sizes.num_envs, job.env)
    physics = collect.num_unrolls * seconds(simulate, envs, actions)
    batch = seconds(gather, envs, params)
    assert seed.setup.evaluator
    evaluation = seed.setup.evaluator(*seed.weights()[:2])["eval/sps"]
    flops, rate, steps = learner_flops(seed), matmul_rate(), config.steps_per_iteration
    physics, batch, whole = (1e6 * x / steps for x in (physics, batch, whole))
    least = 1e6 * flops / rate
    return (
        f"physics {physics:.3g}, acting {batch - physics:.3g}, learning {whole - batch:.3g} and "
        f"evaluation {1e6 / evaluation:.3g} us a step; {flops / 1e6:.2f} MFLOP at "
        f"{rate / 1e9:,.0f} GFLOP/s take {least:.3g} us, "
        f"so the limit is {1e6 / (physics + least):,.0f} steps/s"
    )


if __name__ == "__main__":
    contest = CONTESTS[sys.argv[1]]
    for recipe in contest.recipes(ON_CPU):
        print(f"{recipe.label}: {split(recipe.flags)}")
