"""Shifts that vary, the return without them, and sweeps."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toy
from brax.envs import training
from gauge import Gauge
from toy import STRIDE

import ppo_freeze
from ppo_freeze.errors import UsageError
from ppo_freeze.sim.shifts.applied import shifted, without
from ppo_freeze.sim.shifts.value import read_shift, read_shifts
from ppo_freeze.sim.simulation import Simulation

KEY = jax.random.PRNGKey(0)


def seen(env, steps, size=64, **options):
    """The observation after each step of episodes of four, whose actions count from 1."""
    episodes = Simulation(4, **options).run(env, size, KEY).episodes

    def step(envs, number):
        envs = episodes.restart(envs, jax.random.fold_in(KEY, number))
        envs, _ = episodes.step(envs, jnp.full((size, 1), number + 1.0))
        return envs, envs.state.obs

    envs = episodes.start(episodes.env.models, KEY)
    return np.asarray(jax.lax.scan(step, envs._replace(spare=envs.state), jnp.arange(steps))[1])


def test_a_range_is_drawn_for_each_episode():
    gains = seen(shifted(Gauge(), "strength=0.2..1"), 8)[..., 0].reshape(2, 4, -1)
    assert (gains == gains[:, :1]).all()
    assert (gains[0] != gains[1]).all()
    assert 0.2 <= gains.min() < 0.25 < 0.95 < gains.max() <= 1


def test_the_bare_env_draws_too_and_its_start_is_the_same():
    env, keys = shifted(Gauge(), "strength=0.2..1,payload:cart=0..4"), jax.random.split(KEY, 200)
    state = jax.vmap(env.reset)(keys)
    np.testing.assert_allclose(state.obs.mean(axis=0)[:2], [0.6, 4], rtol=0.1)
    assert abs(np.corrcoef(state.obs[:, :2].T)[0, 1]) < 0.2
    assert toy.same(state.info["luck"], jax.vmap(Gauge().reset)(keys).info["luck"])


def test_a_range_of_delays_holds_each_whole_number():
    arrived = seen(shifted(Gauge(), "delay=0..2"), 4)[-1, :, 2]
    assert set(arrived) == {4, 3, 2}


def test_shifts_apply_on_top_of_a_randomized_model():
    def heavy(model, rng):
        axes = jax.tree.map(lambda _: None, model).replace(body_mass=0)
        return model.replace(body_mass=jnp.full((len(rng), 2), 10.0)), axes

    env = shifted(Gauge(), "mass=2,payload:cart=1..2")
    masses = seen(env, 1, randomization_fn=heavy)[..., 1]
    assert 21 <= masses.min() < masses.max() <= 22


def test_another_value_is_the_same_program():
    def program(shift):
        dynamics = Simulation(4).run(shifted(Gauge(), shift), 2, KEY).episodes.dynamics
        return [(str(x), [np.asarray(c).tolist() for c in x.consts]) for x in dynamics.jaxprs]

    assert program("strength=0.2,payload:cart=1") == program("strength=0.7,payload:cart=3")


@pytest.mark.slow
def test_a_schedule_follows_the_run_while_some_envs_stay_unshifted(tmp_path):
    env = shifted(Gauge(), f"strength=1@0..0.2@{4 * STRIDE}")
    options = {"episode_length": 1, "unshifted_share": 0.25, "num_evals": 2, "out": tmp_path}
    toy.train(2, env, **options)
    toy.train(6, env, **options, resume=tmp_path)
    returns = [row["episode/sum_reward"] for row in toy.rows(tmp_path)[1:]]
    np.testing.assert_allclose(returns, 0.25 + 0.75 * np.array([1, 0.8, 0.6, 0.4, 0.2, 0.2]), 1e-5)
    first, summary = toy.rows(tmp_path)[0], toy.summary(tmp_path)
    assert first["eval/episode_reward"] == pytest.approx(0.2)
    assert first["eval/unshifted_episode_reward"] == 1
    assert summary["initial_unshifted_return"] == summary["final_unshifted_return"] == 1


def test_an_env_that_needs_plain_numbers_keeps_its_fixed_shift():
    assert (seen(shifted(Gauge(concrete=True), "strength=0.5"), 1)[..., 0] == 0.5).all()


def test_a_schedule_is_refused_where_it_cannot_be_followed():
    with pytest.raises(UsageError, match="a schedule can't be followed"):
        toy.ready(shifted(Gauge(), "strength=1@0..0.2@1M"), wrap_env_fn=training.wrap)


@pytest.mark.parametrize(
    ("shift", "message"),
    [
        ("payload=5", "names no body"),
        ("payload:cart=-1", "at least 0"),
        ("strength=0.2..", "LOW..HIGH"),
        ("strength=1..2..3", "LOW..HIGH"),
        ("strength=1@5..2@1", "must increase"),
        ("strength=1..2@1M", "VALUE@STEP"),
        ("delay=0..1.5", "whole number"),
    ],
)
def test_a_bad_amount_is_named(shift, message):
    with pytest.raises(UsageError, match=message):
        shifted(Gauge(), shift)


def test_a_sweep_scores_base_and_policy_at_each_value(cli, root, tmp_path):
    env = f"--env={root}/tests/gauge.py:Gauge", "--env-shift=strength=0.3,payload:cart=1"
    quick = "--num-timesteps=0", "--episode-length=10", "--num-envs=8", "--num-eval-envs=8"
    assert cli("train", *env, *quick, "--no-run-evals", "--out=base")[0] == 0
    status, output, _ = cli("train", *env, *quick, "--base=base", "--out=run")
    assert status == 0
    assert re.search(r"return +3 before, 3 after.*\n unshifted +10 before, 10 after", output)
    status, output, _ = cli("eval", "run", "--sweep", "strength=1/0.5")
    assert status == 0
    assert re.search(r"success +return +length +mass_error per step *\n", output)
    rows = re.findall(r"(\S+) +(base|fine-tuned) +1 ± 0 +(\S+) ± 0 +10 ± 0 +3 ± 0", output)
    assert rows == [
        (x, who, y) for x, y in (("1", "10"), ("0.5", "5")) for who in ("base", "fine-tuned")
    ]
    (plot,) = (tmp_path / "run").glob("sweep-*.png")
    assert plot.read_bytes().startswith(b"\x89PNG")
    for bad in ("strength", "strength=1/0.2..1", "strength=1,mass=2", "strenght=1/2"):
        assert cli("eval", "run", "--sweep", bad)[::2][0] == 2


@pytest.fixture
def weak_run(cli, root):
    """A run whose reward is its motor's strength, and whose mass_error is its cart's mass."""
    env = f"--env={root}/tests/gauge.py:Gauge", "--env-shift=strength:motor=0.3,payload:cart=1"
    quick = "--num-timesteps=0", "--episode-length=10", "--num-envs=8", "--num-eval-envs=8"
    assert cli("train", *env, *quick, "--no-run-evals", "--out=run")[0] == 0
    return "run"


@pytest.mark.parametrize("targets", ["0", "mot*"])
@pytest.mark.slow
def test_a_sweep_sets_its_targets_however_they_are_spelt(cli, weak_run, targets):
    _, output, _ = cli("eval", weak_run, "--sweep", f"strength:{targets}=1/0.5")
    assert re.findall(r"policy +1 ± 0 +(\S+) ± 0", output) == ["10", "5"]


def test_a_sweep_in_another_env_keeps_the_runs_other_shifts(cli, root, tmp_path, weak_run):
    (tmp_path / "other.py").write_text((root / "tests/gauge.py").read_text())
    flags = "--env=other.py:Gauge", "--episode-length=10", "--sweep=strength=1"
    _, output, _ = cli("eval", weak_run, *flags)
    assert re.search(r"policy +1 ± 0 +10 ± 0 +10 ± 0 +3 ± 0", output)


def test_a_sweep_leaves_the_rest_of_an_entry_that_it_overlaps():
    env = ppo_freeze.load_env("ant", "positional")
    given = read_shifts("strength:*_1=0.2..0.5,mass=2,strength:hip_2=0.5")
    rest = without(env, given, read_shift("strength:hip_1=1"))
    assert list(map(str, rest)) == ["strength:ankle_1=0.2..0.5", "mass=2", "strength:hip_2=0.5"]


@pytest.mark.slow
def test_on_physics_an_amount_that_is_an_input_acts_as_a_fixed_one():
    def speed(shift, **options):
        env = ppo_freeze.load_env("inverted_pendulum", "positional", shift)
        episodes = Simulation(4, **options).run(env, 2, KEY).episodes
        step = jax.jit(lambda x: episodes.step(episodes.start(x, KEY), jnp.ones((2, 1))))
        return step(episodes.env.models)[0].state.obs

    said, shift = [], "strength=0.5,payload:cart=5"
    fixed = speed(shift, physics="xla", wrap_env_fn=training.wrap)
    np.testing.assert_allclose(speed(shift, physics="fused"), fixed, atol=1e-3)
    other = speed("strength=0.5,payload:cart=20", physics="fused", announce=said.append)
    assert said == []
    assert (other[:, 2] < 0.7 * fixed[:, 2]).all()
