import jax
import jax.numpy as jnp
import numpy as np
import platformdirs
import pytest
import toy
from agreement import MEDIAN, WORST, differences, random_gears

import ppo_freeze
from ppo_freeze.sim.fused import FusionError, fuse, physics, spelling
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


def test_a_wrong_kernel_is_caught_and_only_its_refusal_is_cached(monkeypatch, tmp_path):
    env, builds = ppo_freeze.load_env("inverted_pendulum", "spring"), []
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda name: tmp_path)
    monkeypatch.setitem(spelling.INFIX, "sub", "+")
    monkeypatch.setattr(physics, "_code_digest", lambda: "as if the source had been edited")
    for _ in range(2):
        running = Simulation(10, announce=builds.append).run(env, 4, KEY)
        assert not running.fused
        assert "differs from XLA's" in running.physics
    assert len(builds) == 1
    assert [path.suffix for path in tmp_path.glob("kernels/*")] == [".refused"]


@pytest.mark.parametrize("backend", ["generalized", pytest.param("mjx", marks=pytest.mark.slow)])
def test_backends_with_a_solver_agree_with_xlas(backend):
    env = ppo_freeze.load_env("inverted_pendulum", backend)
    found, _ = differences(env, random_gears, size=3, steps=30)
    assert np.median(found) <= MEDIAN
    assert found.max() <= WORST


def test_an_env_with_no_model_is_left_to_xla():
    with pytest.raises(FusionError, match="holds no model"):
        fuse(toy.Point())


def test_an_env_that_calls_mjx_itself_steps_as_on_xla():
    env = ppo_freeze.load_env("CartpoleBalance")
    fused, start = fuse(env), jax.jit(env.reset)(KEY)

    def pushed(env):
        def step(state, _):
            return env.step(state, jnp.ones(1)), state.obs

        return jax.jit(lambda state: jax.lax.scan(step, state, length=20)[1])(start)

    expected = pushed(env)
    np.testing.assert_allclose(pushed(fused), expected, atol=1e-4)
    assert fused.fusion.used
    assert np.ptp(expected[:, 0]) > 0.1


def test_a_reset_that_lets_the_model_settle_is_fused_too():
    from mujoco_playground._src import mjx_env

    env = ppo_freeze.load_env("CartpoleBalance")

    class Settling(type(env)):
        def reset(self, rng):
            state = super().reset(rng)
            return state.replace(data=mjx_env.step(self.mjx_model, state.data, jnp.ones(1), 20))

    env.__class__ = Settling
    fused = fuse(env)
    ours, theirs = (jax.jit(each.reset)(KEY).data.qpos for each in (fused, env))
    assert fused.fusion.used
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_auto_leaves_the_smallest_mjx_models_to_xla():
    env = ppo_freeze.load_env("CartpoleBalance")
    assert "this small" in Simulation(10).run(env, 2, KEY).physics
    assert Simulation(10, fused_physics="on").run(env, 2, KEY).fused


@pytest.mark.parametrize("name", ["reset", "step"])
def test_an_mjx_env_with_a_method_replaced_on_the_instance_is_left_to_xla(name):
    env = ppo_freeze.load_env("CartpoleBalance")
    setattr(env, name, getattr(env, name))
    with pytest.raises(FusionError, match="replaced on the instance"):
        fuse(env)


@pytest.mark.slow
def test_a_warp_env_trains_on_its_own_physics(cli, tmp_path):
    sizes = "--num-envs 4 --batch-size 4 --num-minibatches 1 --unroll-length 5 --num-timesteps 40"
    flags = f"--env CartpoleBalance --env-args impl=warp {sizes} --no-run-evals --out run"
    status, output, _ = cli("train", *flags.split())
    assert status == 0
    assert "MuJoCo's own warp physics" in " ".join(output.split())
    summary = toy.summary(tmp_path / "run")
    assert summary["broken_episodes"] == 0
    assert all(distance > 0 for distance in summary["moved"].values())
