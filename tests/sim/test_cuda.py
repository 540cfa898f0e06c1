"""What can be known of the CUDA kernel without a GPU."""

import ctypes
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kernels import compile_library, cuda_on_the_host, trace

import ppo_freeze
from ppo_freeze.sim.fused import build
from ppo_freeze.sim.simulation import Simulation

KEY = jax.random.PRNGKey(0)


@pytest.fixture(scope="module")
def hopper():
    """Its program, arguments for five envs that lie partly in the ground, and XLA's results."""
    env = ppo_freeze.load_env("hopper", "spring")
    q = env.sys.init_q + jax.random.uniform(KEY, (5, env.sys.q_size()), minval=-0.2, maxval=0.1)
    states = jax.jit(jax.vmap(env.pipeline_init))(q, jnp.zeros_like(q))
    actions = jax.random.uniform(KEY, (5, env.action_size), minval=-1, maxval=1)
    leaves, tree = jax.tree.flatten(states)

    def step(*args):
        state = jax.tree.unflatten(tree, args[:-1])
        return jax.tree.leaves(env.pipeline_step(state, args[-1]))

    args = [np.array(x) for x in (*leaves, actions)]
    shapes = [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in args]
    expected = jax.tree.leaves(jax.jit(jax.vmap(env.pipeline_step))(states, actions))
    return trace(step, shapes), args, expected


@pytest.mark.slow
def test_a_threads_code_takes_xlas_step_and_keeps_a_nan_to_itself(hopper, tmp_path):
    program, args, expected = hopper
    args = [x.copy() for x in args]
    args[-1][4, 0] = np.nan
    results = cuda_on_the_host(program, args, tmp_path)
    for ours, theirs in zip(results, expected, strict=True):
        np.testing.assert_allclose(ours[:4], theirs[:4], atol=1e-3 * max(abs(theirs).max(), 1))
        assert np.isnan(ours[4]).all()


@pytest.mark.by_hand
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_nvcc_builds_a_library_with_the_handler(hopper, tmp_path):
    compile_library(hopper[0], build.cuda_target("9.0"), tmp_path / "kernel.so")
    assert hasattr(ctypes.CDLL(tmp_path / "kernel.so"), "FusedStep")


def test_on_a_gpu_auto_leaves_physics_to_xla_and_not_in_tf32(monkeypatch):
    env = ppo_freeze.load_env("inverted_pendulum", "spring")
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    running = Simulation(10).run(env, 4, KEY)
    assert running.engine == "xla"
    assert "untried" in running.physics
    batched = running.episodes.env
    state = jax.eval_shape(batched.reset, [], jax.random.split(KEY, 4))
    text = jax.jit(batched.step).lower([], state, np.zeros((4, 1), np.float32)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)
