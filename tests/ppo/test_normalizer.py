import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toy
from brax.envs.base import State
from brax.training.acme import running_statistics

import ppo_freeze
from ppo_freeze.config.train import Normalization
from ppo_freeze.errors import UsageWarning
from ppo_freeze.networks.normalizer import Normalizer


class Flag:
    """Pays 1 a step. Its second entry is `rest`, with a little jitter, until step 15."""

    action_size = 1

    def __init__(self, rest=0.0, jitter=0.0):
        self.rest, self.jitter = rest, jitter

    def reset(self, rng):
        core = {"count": jnp.zeros(()), "noise": jax.random.normal(rng)}
        return State(core, self._obs(core), jnp.zeros(()), jnp.zeros(()), {}, {})

    def step(self, state, action):
        core = state.pipeline_state | {"count": state.pipeline_state["count"] + 1}
        return state.replace(pipeline_state=core, obs=self._obs(core), reward=jnp.ones(()))

    def _obs(self, core):
        flag = self.rest + self.jitter * core["noise"] + (core["count"] >= 15)
        return jnp.stack([core["noise"], flag])


FLAG = {"episode_length": 20, "discounting": 0.9, "unroll_length": 5, "run_evals": False}


@pytest.mark.parametrize("env", [Flag(), Flag(rest=0.7, jitter=1e-6)])
@pytest.mark.slow
def test_an_entry_that_starts_to_vary_does_not_stall_the_critic(env):

    _, (statistics, _, critic), _ = toy.train(300, env, learning_rate="0.02@0,0@38400", **FLAG)
    apply = toy.SMALL(2, 1, running_statistics.normalize).value_network.apply
    obs = jnp.array([[0.0, env.rest], [0.0, env.rest + 1]])
    np.testing.assert_allclose(apply(statistics, critic, obs), 1 / (1 - 0.9), atol=0.5)


def test_a_held_normalizer_that_is_far_off_scale_is_warned_of():
    _, (statistics, *rest), _ = toy.train(0, Flag(), **FLAG)
    floored = statistics.replace(std=np.array([1, 1e-6], np.float32))
    with pytest.warns(UsageWarning, match="1e.06 deviations"):
        toy.train(3, Flag(), restore_params=(floored, *rest), hold_normalizer=True, **FLAG)


def updated(statistics, batches):
    normalizer = Normalizer.of(statistics)
    for obs in batches:
        normalizer = normalizer.update(obs, np.ones(len(obs), bool), (), np.inf, None)
    return normalizer.statistics


def fresh(shapes, mode):
    options = Normalization(normalize_observations_mode=mode)
    return Normalizer.fresh(jax.tree.map(jnp.zeros, shapes), options).statistics


BATCHES = np.random.default_rng(0).normal(3, 2, (4, 50, 8, 3)).astype(np.float32)


@pytest.mark.parametrize("mode", ["welford", "ema"])
def test_each_mode_gives_the_state_that_brax_gives(mode):
    theirs = ours = fresh(3, mode)
    ours = updated(ours, BATCHES)
    for obs in BATCHES:
        theirs = running_statistics.update(theirs, obs)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4), ours, theirs)


@pytest.mark.slow
def test_training_in_the_ema_mode_ends_with_the_envs_own_statistics():
    statistics = toy.train(8, toy.Point(gain=0.0), normalize_observations_mode="ema")[1][0]
    assert statistics.mode == running_statistics.NormalizationMode.EMA
    np.testing.assert_allclose(statistics.mean, [0, 0, 5, 5], atol=1)  # of uniform draws
    np.testing.assert_allclose(statistics.std, np.array([1, 1, 10, 10]) / 3**0.5, rtol=0.15)


@pytest.mark.parametrize(("then", "now"), [("welford", "ema"), ("ema", "welford")])
def test_a_normalizer_goes_on_in_the_other_mode(then, now):
    saved = running_statistics.update(fresh(3, then), BATCHES[0]).replace(mode=fresh(3, now).mode)
    state = updated(saved, BATCHES[1:])
    np.testing.assert_allclose(state.std, BATCHES.std(axis=(0, 1, 2)), rtol=1e-4)


def test_a_constant_entry_is_not_divided_by_its_rounding_error():
    state = fresh(3, "welford")
    state = updated(state, np.full_like(BATCHES, 0.7))
    assert state.std.tolist() == [1, 1, 1]
    np.testing.assert_array_equal(state.mean, np.float32(0.7))


class Privileged(toy.Point):
    def reset(self, rng):
        return self._with_noise(super().reset(rng), rng)

    def step(self, state, action):
        return self._with_noise(super().step(state, action), state.info["key"])

    def _with_noise(self, state, key):
        key, ours = jax.random.split(key)
        obs = {"state": state.obs, "noise": 3 + 2 * jax.random.normal(ours, (2,))}
        return state.replace(obs=obs, info=state.info | {"key": key})


def test_a_key_that_a_checkpoint_lacks_learns_its_own_statistics(tmp_path):
    _, (statistics, *rest), _ = toy.train(0, run_evals=False)
    old = statistics.replace(count=statistics.count + 10**8, std=2 * statistics.std)
    options = {"restore_params": (old, *rest), "run_evals": False, "out": tmp_path / "run"}
    with pytest.warns(UsageWarning, match="doesn't fit noise"):
        _, (new, *_), _ = toy.train(8, Privileged(), **options)
    np.testing.assert_allclose(new.mean["noise"], 3, atol=0.2)
    np.testing.assert_allclose(new.std["noise"], 2, atol=0.2)
    np.testing.assert_allclose(new.std["state"], 2, atol=0.01)
    assert toy.summary(tmp_path / "run")["priming_steps"] == toy.STRIDE


class Nested(toy.Point):
    def _obs(self, place):
        sensors = {"place": place, "history": jnp.stack([place, 2 * place, 3 * place])}
        return {"a_clock": 4 + place[0], "sensors": sensors}


def nested_networks(observation_size, action_size, preprocess_observations_fn):
    flat = toy.SMALL(9, action_size)

    def reading(network):
        def apply(statistics, variables, obs):
            obs = preprocess_observations_fn(obs, statistics)
            leading = obs["a_clock"].shape
            parts = [x.reshape(*leading, -1) for x in jax.tree.leaves(obs)]
            return network.apply(None, variables, jnp.concatenate(parts, axis=-1))

        return type(network)(network.init, apply)

    return flat.replace(
        policy_network=reading(flat.policy_network), value_network=reading(flat.value_network)
    )


@pytest.mark.slow
def test_nested_observations_of_any_rank_resume_restore_load_and_export(tmp_path, cli):
    run, copy = tmp_path / "run", tmp_path / "brax"
    options = {"network_factory": nested_networks, "run_evals": False}
    toy.train(1, Nested(), out=run, **options)
    make_policy, params, _ = toy.train(
        2, Nested(), resume=run, save_checkpoint_path=copy, **options
    )
    assert params[0].mean["a_clock"] == pytest.approx(4, abs=0.3)
    _, restored, _ = toy.train(0, Nested(), restore_checkpoint_path=run, **options)
    assert toy.same(restored, params)

    obs = jax.vmap(Nested()._obs)(jnp.linspace(-1, 1, 10).reshape(5, 2))
    expected, _ = make_policy(params, deterministic=True)(obs, jax.random.PRNGKey(0))
    for path in (run, copy):
        actions = ppo_freeze.load_policy(path, nested_networks)(obs)
        np.testing.assert_allclose(actions, expected, atol=1e-6)

    import onnxruntime

    file = tmp_path / "policy.onnx"
    cli("export", run, "--out", file, "--network-factory", f"{__file__}:nested_networks")
    feed = {"a_clock": obs["a_clock"]} | {f"sensors/{k}": x for k, x in obs["sensors"].items()}
    (actions,) = onnxruntime.InferenceSession(file).run(None, jax.tree.map(np.array, feed))
    np.testing.assert_allclose(actions, expected, atol=1e-5)
