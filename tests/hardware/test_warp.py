"""MuJoCo Warp on the CPU, in an env with contacts."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest
import toy

import ppo_freeze
from ppo_freeze.sim.simulation import Simulation

pytestmark = pytest.mark.by_hand


def test_each_seed_falls_to_the_ground_as_it_would_alone():
    env = ppo_freeze.load_env("HopperHop", impl="warp", naconmax=64)
    dynamics = Simulation(100).run(env, 2, jax.random.PRNGKey(0)).episodes.dynamics

    def fall(key):
        def step(state, _):
            return dynamics.step(state, [], np.zeros((2, 4)), np.zeros(2, np.float32))[0], None

        start = dynamics.reset([], jax.random.split(key, 2))
        return jax.lax.scan(step, start, length=40)[0].data.qpos

    keys = jax.random.split(jax.random.PRNGKey(1), 2)
    alone = np.stack(list(map(jax.jit(fall), keys)))
    np.testing.assert_allclose(jax.jit(jax.vmap(fall))(keys), alone, atol=1e-4)
    assert (alone[..., 1] > -1.1).all()  # with no ground, it would have dropped three metres
    assert not np.allclose(*alone)


def test_two_seeds_train_on_two_devices(tmp_path):
    flags = (
        "--env HopperHop --env-args impl=warp,naconmax=64 --num-seeds 2 --num-envs 4 "
        "--batch-size 4 --num-minibatches 1 --unroll-length 5 --num-timesteps 40 "
        "--value-hidden-layer-sizes 8 --episode-length 8 --no-run-evals"
    )
    command = [sys.executable, "-m", "ppo_freeze", "train", *flags.split(), "--out", tmp_path]
    settings = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    assert "2 x cpu" in subprocess.check_output(command, env=settings, text=True)
    for seed in range(2):
        summary = toy.summary(tmp_path / f"seed-{seed}")
        assert (summary["env_steps"], summary["broken_episodes"]) == (40, 0)
        assert all(distance > 0 for distance in summary["moved"].values())
