import jax
import jax.numpy as jnp
import numpy as np
import platformdirs
import pytest
import toy

import ppo_freeze
from benchmarks.agreement import MEDIAN, WORST, differences, random_gears
from ppo_freeze.sim.fused import FusionError, check, digest, expressions
from ppo_freeze.sim.fused.engine import fuse
from ppo_freeze.sim.simulation import Simulation

KEY = jax.random.PRNGKey(0)


@pytest.fixture(scope="module")
def pendulum():
    return ppo_freeze.load_env("inverted_pendulum", "positional")


@pytest.mark.parametrize(
    ("name", "backend", "randomization"),
    [
        pytest.param("ant", "spring", None, marks=pytest.mark.slow),
        ("inverted_pendulum", "positional", random_gears),
    ],
)
def test_positions_agree_with_xlas_after_a_step(name, backend, randomization):
    found, _ = differences(ppo_freeze.load_env(name, backend), randomization, size=11)
    assert np.median(found) <= MEDIAN
    assert found.max() <= WORST


@pytest.mark.slow
def test_a_nan_shows_in_its_own_env_and_no_other(pendulum):
    fused = Simulation(10, physics="fused").run(pendulum, 3, KEY).episodes.dynamics
    states = jax.jit(jax.vmap(fused.reset))([], jax.random.split(KEY, (2, 3)))
    actions = jnp.zeros((2, 3, 1)).at[1, 2].set(jnp.nan)
    obs = jax.jit(jax.vmap(fused.step))(states, [], actions, jnp.zeros((2, 3)))[0].obs
    assert np.isnan(obs).any(axis=-1).tolist() == [[False] * 3, [False, False, True]]
    assert np.float32(1e-30) * np.float32(1e-10) > 0  # denormals are back on


@pytest.mark.slow
def test_without_a_compiler_training_runs_and_says_why_it_is_slower(pendulum, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(ValueError, match=r"is fused, but no C\+\+ compiler"):
        toy.train(1, pendulum, physics="fused")
    _, _, metrics = toy.train(1, pendulum, verbose=True, run_evals=False)
    assert "so slower: no C++ compiler was found" in capsys.readouterr().out
    assert np.isfinite(metrics["training/total_loss"])


@pytest.mark.slow
def test_a_wrong_kernel_is_caught_and_only_its_refusal_is_cached(monkeypatch, tmp_path):
    env, builds = ppo_freeze.load_env("inverted_pendulum", "spring"), []
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda name: tmp_path)
    monkeypatch.setitem(expressions.INFIX, "sub", "+")
    monkeypatch.setattr(digest, "_code_digest", lambda: "as if the source had been edited")
    for _ in range(2):
        running = Simulation(10, announce=builds.append).run(env, 4, KEY)
        assert running.engine == "xla"
        assert "differs from XLA's" in running.physics
    assert sum("compiling" in message for message in builds) == 1
    assert [x.suffix for x in tmp_path.glob("kernels/*") if x.suffix != ".json"] == [".refused"]


@pytest.mark.parametrize("backend", ["generalized", pytest.param("mjx", marks=pytest.mark.by_hand)])
@pytest.mark.slow
def test_backends_with_a_solver_agree_with_xlas(backend):
    env = ppo_freeze.load_env("inverted_pendulum", backend)
    found, _ = differences(env, random_gears, size=3, steps=30)
    assert np.median(found) <= MEDIAN
    assert found.max() <= WORST


def test_an_env_with_no_model_is_left_to_xla():
    with pytest.raises(FusionError, match="holds no model"):
        fuse(toy.Point())


def test_auto_leaves_the_smallest_mjx_models_to_xla():
    env = ppo_freeze.load_env("CartpoleBalance")
    assert "this small" in Simulation(10).run(env, 2, KEY).physics


@pytest.mark.slow
def test_a_small_env_whose_step_was_jitted_on_the_instance_is_fused_if_asked():
    env = ppo_freeze.load_env("CartpoleBalance")
    env.step = jax.jit(env.step)
    running = Simulation(10, physics="fused").run(env, 2, KEY)
    assert "fused_" in str(running.episodes.dynamics.jaxprs[1])


@pytest.mark.by_hand
def test_a_warp_env_trains_on_its_own_physics(cli, tmp_path):
    sizes = "--num-envs 4 --batch-size 4 --num-minibatches 1 --unroll-length 5 --num-timesteps 40"
    flags = f"--env CartpoleBalance --env-args impl=warp {sizes} --no-run-evals --out run"
    status, output, _ = cli("train", *flags.split())
    assert status == 0
    assert "MuJoCo's own warp physics" in " ".join(output.split())
    summary = toy.summary(tmp_path / "run")
    assert summary["broken_episodes"] == 0
    assert all(distance > 0 for distance in summary["moved"].values())


@pytest.mark.parametrize(
    ("changes", "agrees"),
    [
        ({}, True),
        ({"gain": 0.33}, False),
        ({"nan_rate": 1.0, "nan_at": 6}, False),
        ({"nan_rate": 1.0, "nan_at": 23}, False),
    ],
)
def test_the_check_finds_a_step_that_is_off_or_alone_in_giving_nans(changes, agrees):
    class Undoomed(toy.Point):  # so that only `step` differs
        def reset(self, rng):
            return toy.Point().reset(rng)

        def step(self, state, action):
            at_the_edge = state.pipeline_state[0] > 0.6  # as a few of the envs are
            doomed = state.replace(info={**state.info, "doomed": at_the_edge & (self.nan_rate > 0)})
            return super().step(doomed, action).replace(info=self.counted(state.info))

        def counted(self, info):
            return {**info, "count": info["count"] + 1}

    ours, theirs = (
        check.Compiled(Simulation(30).run(env, 16, KEY).episodes.dynamics)
        for env in (Undoomed(**changes), Undoomed())
    )
    assert (check.difference(ours, theirs) is None) == agrees


def test_the_check_finds_a_nan_that_no_observation_shows_yet():
    class Late(toy.Point):
        def step(self, state, action):
            count = state.info["count"] + 1
            lost = (count == self.nan_at) & (self.nan_rate < 0)
            info = {**state.info, "count": jnp.where(lost, jnp.nan, count)}
            return state.replace(reward=count, info=info)

    ours, theirs = (
        check.Compiled(Simulation(30).run(env, 16, KEY).episodes.dynamics)
        for env in (Late(nan_rate=-1, nan_at=5), Late())
    )
    assert "not finite, in 16 of 16" in check.difference(ours, theirs)
