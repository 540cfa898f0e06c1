import jax
import jax.numpy as jnp
import numpy as np
import platformdirs
import pytest
import toy
from agreement import MEDIAN, WORST, differences, random_gears

import ppo_freeze
from ppo_freeze.sim.fused import FusionError, fuse, kernel, spelling
from ppo_freeze.sim.fused.graph import DTYPES, OPERATIONS
from ppo_freeze.sim.fused.loop import trace_loop
from ppo_freeze.sim.simulation import Simulation

KEY = jax.random.PRNGKey(0)


@pytest.fixture(scope="module")
def pendulum():
    return ppo_freeze.load_env("inverted_pendulum", "positional")


@pytest.mark.parametrize(
    ("name", "backend", "randomization"),
    [("ant", "spring", None), ("inverted_pendulum", "positional", random_gears)],
)
def test_positions_agree_with_xlas_after_a_step(name, backend, randomization):
    found, _ = differences(ppo_freeze.load_env(name, backend), randomization, size=11)
    assert np.median(found) <= MEDIAN
    assert found.max() <= WORST


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.at[:3].set(x[:3] * jnp.dot(x[:3], jnp.array([0, 1, 2]))),
        lambda x: x * jnp.dot(np.float32([0.4, 0.3]), jnp.array([0, 1])),
        lambda x: jax.lax.pow(x, jnp.full(6, 2)),
        lambda x: x.at[jnp.array([0, 0, 9])].add(x[3:]),
        lambda x: jnp.where(x > 0, -x * -2, 0 - x) / 3,
        lambda x: jnp.cross(x.reshape(2, 3), jnp.array([0.0, -1.0, 1.0])).T.ravel()[::-1],
        lambda x: jnp.clip(x, -0.5, x.max()) + jnp.pad(x[:4], 1),
    ],
)
def test_the_scalar_graph_computes_what_jax_does(function):
    x = np.float32([0.3, -1.7, 2.2, 0.9, -0.1, 0.6])
    loop = trace_loop(lambda x: [function(x)], [jax.ShapeDtypeStruct((6,), x.dtype)], 1)
    values = loop.graph.values | dict(zip(loop.inputs[0], x, strict=True))
    for node in loop.before + loop.body + loop.after:
        op, kind, args, _ = loop.graph.nodes[node]
        values[node] = DTYPES[kind](OPERATIONS[op](*(values[arg] for arg in args)))
    np.testing.assert_allclose([values[n] for n in loop.outputs[0]], function(jnp.array(x)), 1e-6)


def test_a_nan_shows_in_its_own_env_and_no_other(pendulum):
    fused = fuse(pendulum)
    states = jax.jit(jax.vmap(jax.vmap(fused.reset)))(jax.random.split(KEY, (2, 3)))
    actions = jnp.zeros((2, 3, 1)).at[1, 2].set(jnp.nan)
    obs = jax.jit(jax.vmap(jax.vmap(fused.step)))(states, actions).obs
    assert np.isnan(obs).any(axis=-1).tolist() == [[False] * 3, [False, False, True]]
    assert np.float32(1e-30) * np.float32(1e-10) > 0  # denormals are back on


def test_without_a_compiler_training_runs_and_says_why_it_is_slower(pendulum, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(ValueError, match=r"is on, but no C\+\+ compiler"):
        toy.train(1, pendulum, fused_physics="on")
    _, _, metrics = toy.train(1, pendulum, verbose=True, run_evals=False)
    assert "so slower: no C++ compiler was found" in capsys.readouterr().out
    assert np.isfinite(metrics["training/total_loss"])


def test_a_wrong_kernel_is_caught_and_not_cached(monkeypatch):
    env = ppo_freeze.load_env("inverted_pendulum", "spring")
    monkeypatch.setitem(spelling.INFIX, "sub", "+")
    running = Simulation(10).run(env, 4, KEY)
    assert not running.fused
    assert "differs from XLA's" in running.physics
    assert not any(path.stem in kernel._registered - loaded() for path in cached())


def loaded():
    return {path.stem for path in kernel._loaded}


def cached():
    return (platformdirs.user_cache_path("ppo_freeze") / "kernels").glob("*.so")


def test_another_backend_is_left_to_xla():
    with pytest.raises(FusionError, match="not generalized"):
        fuse(ppo_freeze.load_env("inverted_pendulum", "generalized"))
