import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toy
from brax import envs
from brax.envs.base import Wrapper
from brax.envs.wrappers import training

import ppo_freeze
from ppo_freeze.config.train import Task
from ppo_freeze.errors import UsageError
from ppo_freeze.resolve.envs import make_env
from ppo_freeze.sim.simulation import Simulation
from ppo_freeze.training.resume import Checkpoint, restored


class Counting(toy.Point):
    """Shows its start and its `info` counter, and may fail at some count."""

    def __init__(self, fail_at=99, says_time_out=False):
        super().__init__(gain=0.0)
        self.fail_at, self.says_time_out = fail_at, says_time_out

    def reset(self, rng):
        return self._shown(super().reset(rng))

    def step(self, state, action):
        return self._shown(super().step(state, action))

    def _shown(self, state):
        count = state.info["count"]
        done = jnp.float32(count >= self.fail_at)
        info = {**state.info, "time_out": done} if self.says_time_out else state.info
        return state.replace(obs=state.obs.at[3].set(count), done=done, info=info)


def collected(env, interrupted=False, **options):
    seed = toy.ready(env, normalize_observations=False, unroll_length=12, **options)
    collect, start = seed.plan.collect, seed.setup.initial
    *weights, envs, memory, _ = toy.collecting(seed)
    envs = collect.episodes.interrupt(envs, np.bool_(interrupted))
    _, batch, stats = jax.jit(collect)(*weights, envs, memory, jax.random.PRNGKey(0))
    return (
        batch,
        stats,
        lambda obs: start.networks.value_network.apply(None, start.params.value, obs),
    )


def test_each_episode_has_a_start_of_its_own_and_a_fresh_info():
    batch, stats, _ = collected(Counting(), episode_length=3)
    assert (batch.inputs.obs[..., 3] == np.tile([0, 1, 2], 4)).all()
    assert len(np.unique(batch.inputs.obs[:, ::3, 0])) == 16 * 4
    assert (stats.finished, stats.totals["length"]) == (16 * 4, 16 * 12)


def test_a_time_limit_bootstraps_from_the_last_observation():
    batch, _, value = collected(Counting(), episode_length=5)
    assert (batch.ended == np.isin(range(12), [4, 9])).all()
    last_obs = batch.inputs.obs[:, [4, 9]].at[..., 3].set(5)
    np.testing.assert_allclose(batch.final_value[:, [4, 9]], value(last_obs), atol=1e-5)


def test_a_failure_does_not_bootstrap_even_at_the_time_limit():
    batch, _, _ = collected(Counting(fail_at=5, says_time_out=True), episode_length=5)
    assert batch.ended[:, 4].all()
    assert batch.time_out[:, 4].all()
    assert not batch.final_value.any()


def test_repeated_actions_add_their_rewards():
    batch, _, _ = collected(Counting(), episode_length=6, action_repeat=3)
    assert (batch.inputs.obs[..., 3] == np.tile([0, 3], 6)).all()
    one = 1 - np.linalg.norm(batch.inputs.obs[..., :2], axis=-1)
    np.testing.assert_allclose(batch.reward, 3 * one, atol=1e-5)


class PaysItsGear(Wrapper):
    def step(self, state, action):
        return self.env.step(state, action).replace(reward=self.env.sys.actuator.gear[0])


def gears(sys, rng):
    gear = jax.vmap(lambda key: sys.actuator.gear * jax.random.uniform(key, minval=0.2))(rng)
    in_axes = jax.tree.map(lambda _: None, sys).tree_replace({"actuator.gear": 0})
    return sys.tree_replace({"actuator.gear": gear}), in_axes


@pytest.mark.slow
def test_a_users_wrapper_acts_under_randomization_and_the_kernel_follows_the_gear():
    env = PaysItsGear(envs.get_environment("inverted_pendulum", backend="positional"))
    nominal, key, results = env.sys.actuator.gear, jax.random.PRNGKey(0), []
    for physics in ("fused", "xla"):
        episodes = Simulation(10, 1, physics, gears).run(env, 8, key).episodes
        step = jax.jit(lambda models, e=episodes: e.step(e.start(models, key), jnp.ones((8, 1))))
        results.append(step(episodes.env.models))
    (fused, outcome), (plain, _) = results
    expected = gears(env.sys, jax.random.split(key, 8))[0].actuator.gear[:, 0]
    np.testing.assert_allclose(outcome.reward, expected)
    np.testing.assert_allclose(fused.state.obs, plain.state.obs, atol=1e-3)
    assert np.corrcoef(fused.state.obs[:, 2], expected)[0, 1] > 0.99
    assert env.sys.actuator.gear is nominal


class Forgetful(toy.Point):
    def step(self, state, action):
        return super().step(state, action).replace(metrics={"speed": action[0]})


def test_an_env_whose_step_changes_its_state_is_told_how():
    with pytest.raises(ValueError, match="same metrics keys, and differ in speed"):
        toy.ready(Forgetful())


def test_after_an_interruption_time_limits_are_spread_and_only_whole_episodes_count():
    batch, stats, value = collected(Counting(), interrupted=True, episode_length=4)
    assert (batch.ended.sum(axis=0) == 16 / 4).all()
    counts = batch.inputs.obs[..., 3]
    assert (counts[:, 0] == 0).all()
    last = value(batch.inputs.obs.at[..., 3].add(1))
    np.testing.assert_allclose(batch.final_value, np.where(batch.ended, last, 0), atol=1e-5)
    assert (stats.finished, stats.staggered, stats.totals["length"]) == (36, 12, 36 * 4)


def test_an_episode_that_fails_before_its_early_limit_ends_the_head_start():
    batch, stats, _ = collected(Counting(fail_at=3), interrupted=True, episode_length=4)
    lengths = [np.diff(np.flatnonzero(row)) for row in batch.ended]
    assert (np.concatenate(lengths) == 3).all()
    assert (stats.staggered, stats.totals["length"]) == (12, 3 * stats.finished)


class Measured(toy.Point):
    def reset(self, rng):
        names = "length", "sum_reward", "paid", "speed_per_step"
        return super().reset(rng).replace(metrics=dict.fromkeys(names, 0.0))

    def step(self, state, action):
        metrics = {"length": 3.0, "sum_reward": 5.0, "paid": 1.0, "speed_per_step": 7.0}
        return super().step(state, action).replace(reward=jnp.ones(()), metrics=metrics)


@pytest.mark.slow
def test_metrics_of_any_name_add_up_over_repeated_actions(tmp_path):
    options = {"episode_length": 20, "action_repeat": 2, "out": tmp_path}
    metrics = toy.train(6, Measured(), run_evals=True, **options)[2]
    expected = {"reward": 20, "paid": 20, "length": 60, "sum_reward": 100, "speed_per_step": 7}
    assert {name: metrics[f"eval/episode_{name}"] for name in expected} == expected
    assert metrics["eval/avg_episode_length"] == 20
    expected = {"sum_reward": 20, "length": 20, "paid": 20, "metrics/length": 60}
    row = toy.rows(tmp_path)[-1]
    assert {name: row[f"episode/{name}"] for name in expected} == expected


def test_a_checkpoint_from_before_head_starts_keeps_its_episodes():
    seed = toy.ready(Measured())
    saved = seed.resume_state()
    envs_saved = saved.parts["env_state"]
    for name in ("head_start", "totals/metrics/length", "totals/metrics/sum_reward"):
        del envs_saved[name]
    envs_saved["totals/length"] += 4
    fresh, setting = jax.device_get(seed.state), saved.record["setting"]
    state, note = restored(Checkpoint(seed.policy(), saved), fresh, setting, (), False)
    assert note == "from step 0"
    assert (state.env_state["totals/length"] == 4).all()
    assert not state.env_state["head_start"].any()


@pytest.mark.parametrize(
    ("env", "wrap_env", "message"),
    [
        (toy.Point(), False, "Point is not batched"),
        (training.wrap(toy.Point()), True, "is batched already"),
    ],
)
def test_a_wrong_wrap_env_is_named(env, wrap_env, message):
    with pytest.raises(UsageError, match=message):
        toy.ready(env, wrap_env=wrap_env)


class Named(toy.Point):
    def __init__(self, **given):
        super().__init__()
        self.given = given


def test_an_envs_arguments_may_have_the_names_of_our_own():
    spec, given = f"{__file__}:Named", {"name": "foo", "shift": 2, "backend": "x", "constructor": 1}
    assert make_env(Task(env=spec, env_args=given)).given == given
    assert ppo_freeze.load_env(name=spec, size=1).given == {"size": 1}
