"""Run by test_devices.py, in a process that has four simulated devices. It prints JSON."""

import functools
import json
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import toy
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import ppo_freeze
from ppo_freeze.ppo.state import AXIS
from ppo_freeze.ppo.update import update


def gap(a, b):
    return max(float(abs(x).max()) for x in jax.tree.leaves(jax.tree.map(np.subtract, a, b)))


def update_gap():
    """Between one update on 1 device and on 4, from the same batch, and that update's size."""
    options = {"optimizer": optax.sgd(1e-2), "learning_rate": 1e-4, "entropy_cost": 0.0}
    seed = toy.ready(toy.Point(nan_rate=0.2), max_devices_per_host=1, **options)
    plan, state = seed.plan, jax.device_get(seed.state)
    batch = jax.jit(plan.collect)(*toy.collecting(seed))[1]
    assert not batch.finite.all()  # so that the devices' shares differ

    # In float32, the order of the sums alone makes a gap of 1e-5 on some processors.
    learner, batch = jax.tree.map(
        lambda x: np.float64(x) if x.dtype == "float32" else x, (state.learner, batch)
    )

    def step(batch):
        return update(learner, batch, state.key, toy.update_inputs(seed))[0].params

    results = []
    for count in (1, 4):
        mesh = Mesh(np.array(jax.devices()[:count]), (AXIS,))
        mapped = jax.shard_map(step, mesh=mesh, in_specs=P(AXIS), out_specs=P(), check_vma=False)
        with jax.enable_x64():
            results.append(jax.device_get(jax.jit(mapped)(jax.device_get(batch))))

    return gap(*results), gap(results[0], state.learner.params)


def random_gears(system, rng):
    gear = jax.vmap(lambda key: system.actuator.gear * jax.random.uniform(key, minval=0.5))(rng)
    in_axes = jax.tree.map(lambda _: None, system).tree_replace({"actuator.gear": 0})
    return system.tree_replace({"actuator.gear": gear}), in_axes


def distinct_envs():
    """How many different models and states 16 fused envs have after an iteration."""
    env = ppo_freeze.load_env("inverted_pendulum", "positional")
    seed = toy.ready(env, randomization_fn=random_gears, physics="fused")
    toy.compiled(seed).iterate(seed.setup.schedule.values_at(0))
    envs = jax.device_get(seed.state.env_state)
    return [len(np.unique(envs[name][..., 0])) for name in ("models/0", "state/obs")]


def with_memory(folder):
    """How far an LSTM's update is from its rollout, and a resumed run from an unbroken one."""
    sizes = {"policy_hidden_layer_sizes": (8,), "value_hidden_layer_sizes": (8,)}
    lstm = functools.partial(ppo_freeze.make_recurrent_networks, memory_size=6, **sizes)
    options = {"network_factory": lstm, "run_evals": False}
    whole = toy.train(3, **options)[1]
    toy.train(1, out=folder, **options)
    resumed = toy.train(3, resume=folder, **options)[1]
    ratio_error = max(row["training/first_ratio_error"] for row in toy.rows(folder)[1:])
    return ratio_error, gap(whole[1:], resumed[1:])


toy.train(2, out=sys.argv[1], run_evals=False)
found = {"devices": jax.device_count(), "gap": update_gap(), "distinct": distinct_envs()}
print(json.dumps(found | {"memory": with_memory(Path(sys.argv[2]))}))
