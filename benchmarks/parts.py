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

import ppo_freeze
from ppo_freeze.console import Console
from ppo_freeze.ppo.cohort import Cohort
from ppo_freeze.ppo.config import Config
from ppo_freeze.ppo.trainer import Trainer, simulation_of
from ppo_freeze.sim.fused import fuse
from ppo_freeze.sim.packing import unpack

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


def physics_rate(env: Any, size: int = 512 if ON_CPU else 4096, steps: int = 20) -> float:
    """Of `pipeline_step` alone."""
    start = jax.jit(jax.vmap(env.reset))(jax.random.split(jax.random.PRNGKey(0), size))

    @jax.jit
    def roll(state: Any, actions: jax.Array) -> Any:
        return jax.lax.scan(lambda s, a: (jax.vmap(env.pipeline_step)(s, a), None), state, actions)

    return size * steps / seconds(roll, start.pipeline_state, random_actions(steps, size, env))


def matmul_rate(size: int = 2048 if ON_CPU else 8192) -> float:
    x = jax.random.normal(jax.random.PRNGKey(0), (size, size))
    return 2 * size**3 / seconds(jax.jit(jax.numpy.matmul), x, x)


def learner_flops(trainer: Trainer) -> float:
    """For one env step. A layer is one product forward and two back, the first layer only one."""

    def layers(tree: Any) -> list[int]:
        return [2 * x.size for x in jax.tree.leaves(tree) if np.ndim(x) == 2]

    policy, value = map(layers, trainer.weights()[1:])
    sizes = trainer.config.sizes
    an_epoch = 3 * sum(policy + value) - policy[0] - value[0] + sum(value) / sizes.unroll_length
    return sizes.num_updates_per_batch * an_epoch


def split(flags: str) -> str:
    job = Job(flags)
    options = {"fused_physics": "on", "max_devices_per_host": 1}
    options |= {"num_minibatches": 8} if ON_CPU else {}  # of the same size, but fewer, to be quick
    config = Config.of(job.options | options)
    trainer = Trainer(job.env, config, [], None, simulation_of(config, Console(False)))
    cohort, collect = Cohort(trainer), trainer.plan.collect
    cohort.compile()
    cohort.prime_normalizer()
    whole = seconds(cohort.iterate, cohort.orders()._replace(restart=np.False_))

    @jax.jit
    def simulate(fleet: Any, actions: jax.Array) -> Any:
        def step(fleet: Any, action: jax.Array) -> Any:
            return collect.episodes.step(collect.episodes.restart(fleet, state.key), action)

        return jax.lax.scan(step, fleet, actions)

    @jax.jit
    def gather(fleet: Any, params: Any) -> Any:
        fleet, batch, _ = collect(state.normalizer, params, fleet, state.key)
        return fleet, batch._replace(value=None)  # these recipes never read it, so XLA drops it

    state = jax.device_get(trainer.state)
    fleet, params = jax.device_put((unpack(state.fleets, collect.episodes), state.learner.params))
    actions = random_actions(collect.unroll_length, config.sizes.num_envs, job.env)
    physics = collect.num_unrolls * seconds(simulate, fleet, actions)
    batch = seconds(gather, fleet, params)
    assert trainer.evaluator
    evaluation = trainer.evaluator(*trainer.weights()[:2])["eval/sps"]
    flops, rate, steps = learner_flops(trainer), matmul_rate(), config.steps_per_iteration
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
    if contest.of_brax:
        env = ppo_freeze.load_env(contest.env, "positional")
        ours, theirs = physics_rate(fuse(env)), physics_rate(env)
        print(
            f"pipeline_step: {ours:,.0f} against {theirs:,.0f} steps/s, {ours / theirs:.1f} times"
        )
    for recipe in contest.recipes(ON_CPU):
        print(f"{recipe.label}: {split(recipe.flags)}")
