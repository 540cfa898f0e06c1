"""What the benchmarks run as a `Process`, beside the product's own commands.

    python -m benchmarks.workers NAME KEYWORDS_AS_JSON --out RUN

Each function gives its rows to `log`. Those that time something go on until they are killed.
`env_step` also runs on other commits, so this file imports the product's parts only where needed.
"""

import gc
import itertools
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import ppo_freeze
from benchmarks.results import Row, cores

Log = Callable[[Row], None]
ENVS, STEPS = 512, 16


def env_step(log: Log, env: dict[str, Any], physics: str) -> None:
    """Takes the env's whole step under random actions. `env` has the keywords of `load_env`."""
    from ppo_freeze.sim.simulation import Simulation

    made, key = ppo_freeze.load_env(**env), jax.random.PRNGKey(0)
    episodes = Simulation(1000, physics=physics).run(made, ENVS, key).episodes
    dynamics, models = episodes.dynamics, episodes.env.models

    def step(state: Any, action: jax.Array) -> Any:
        return dynamics.step(state, models, action, jax.numpy.zeros(ENVS))[0], None

    reset = jax.jit(dynamics.reset, compiler_options={"xla_backend_optimization_level": 0})
    start = jax.block_until_ready(reset(models, jax.random.split(key, ENVS)))
    actions = jax.device_put(_random_actions(made))
    roll = jax.jit(lambda state, actions: jax.lax.scan(step, state, actions))
    _repeat(log, lambda: jax.block_until_ready(roll(start, actions)))


def c_mujoco_alone(log: Log, env: dict[str, Any]) -> None:
    """Steps only the physics of a legged robot of Playground's, from the same starts."""
    from mujoco.batch import Batch

    made: Any = ppo_freeze.load_env(**env)

    def start(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        data = made.reset(key).data
        return data.qpos, data.qvel

    keys = jax.random.split(jax.random.PRNGKey(0), ENVS)
    qpos, qvel = jax.device_get(jax.jit(jax.vmap(start))(keys))
    batch = Batch(made.mj_model, ENVS, cores())
    targets = np.asarray(made._default_pose) + _random_actions(made) * made._config.action_scale

    def roll() -> None:
        batch.reset()
        batch.qpos, batch.qvel = qpos, qvel
        for target in targets:
            batch.ctrl = target
            batch.step(nstep=made.n_substeps)

    _repeat(log, roll)


def agreement(log: Log, env: dict[str, Any]) -> None:
    from benchmarks.agreement import figures

    log(figures(ppo_freeze.load_env(**env)))


def products(log: Log, run: str) -> None:
    """Counts the arithmetic of one epoch for one env step, and times one large matrix product.

    A layer is one product forward and two back, but the first layer only one back.
    """
    from ppo_freeze.store.policy import read_policy

    weights, flops = read_policy(Path(run), "run").weights, 0
    for network in (weights.policy, weights.value):
        layers = [2 * x.size for x in jax.tree.leaves(network) if np.ndim(x) == 2]
        flops += 3 * sum(layers) - layers[0]
    size, multiply, times = 2048, jax.jit(jax.numpy.matmul), []
    square = jax.random.normal(jax.random.PRNGKey(0), (size, size))
    for _ in range(10):
        began = time.perf_counter()
        multiply(square, square).block_until_ready()
        times.append(time.perf_counter() - began)
    log({"flops": flops, "flops_a_second": 2 * size**3 / float(np.median(times))})


def brax(log: Log, flags: list[str]) -> None:
    from benchmarks import peers

    peers.brax_iterations(flags, lambda steps: log({"env_steps": steps}))


def rejax(log: Log, flags: list[str]) -> None:
    from benchmarks import peers

    peers.rejax_iterations(flags, lambda steps: log({"env_steps": steps}))


def _random_actions(env: Any) -> np.ndarray:
    shape = STEPS, ENVS, env.action_size
    return np.random.default_rng(0).uniform(-0.5, 0.5, shape).astype(np.float32)


def _repeat(log: Log, roll: Callable[[], Any]) -> None:
    for count in itertools.count(1):
        roll()
        log({"env_steps": count * STEPS * ENVS})


if __name__ == "__main__":
    gc.set_threshold(500_000)  # as on the command line
    name, keywords, _, folder = sys.argv[1:]
    Path(folder).mkdir()
    with Path(folder, "metrics.jsonl").open("w", buffering=1) as file:
        globals()[name](lambda row: print(json.dumps(row), file=file), **json.loads(keywords))
