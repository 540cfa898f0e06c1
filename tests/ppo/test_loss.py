"""GAE and the loss against plain NumPy loops."""

import functools

import jax
import numpy as np
import optax
import pytest
import toy
from hypothesis import given
from hypothesis import strategies as st

from ppo_freeze.ppo.advantages import gae
from ppo_freeze.ppo.loss import Loss


def numpy_gae(rewards, values, last_values, ended, final_values, gamma, lam):
    """As the paper has it: a discounted sum of TD errors, up to the end of the episode."""
    advantages = np.zeros(rewards.shape)
    for row, start in np.ndindex(rewards.shape):
        following = [*values[row, 1:], last_values[row]]
        for t in range(start, rewards.shape[1]):
            after = final_values[row, t] if ended[row, t] else following[t]
            error = rewards[row, t] + gamma * after - values[row, t]
            advantages[row, start] += (gamma * lam) ** (t - start) * error
            if ended[row, t]:
                break
    return advantages


@given(st.integers(0, 2**32), st.floats(0, 1), st.floats(0, 1))
def test_gae_equals_the_sum_of_td_errors(seed, gamma, lam):
    rng = np.random.default_rng(seed)
    rewards, values, finals = rng.normal(size=(3, 4, 7)).astype(np.float32)
    last, ended = rng.normal(size=4).astype(np.float32), rng.random((4, 7)) < 0.3
    finals *= rng.random((4, 7)) < 0.5  # the others are failures
    ours = jax.jit(gae)(rewards, values, last, ended, finals, np.ones((4, 7), bool), gamma, lam)
    expected = numpy_gae(rewards, values, last, ended, finals, gamma, lam)
    np.testing.assert_allclose(ours, expected, atol=1e-5)


def mlp(layers, x):
    *hidden, last = (layers[name] for name in sorted(layers))
    for layer in hidden:
        x = np.tanh(x @ layer["kernel"] + layer["bias"])
    return x @ last["kernel"] + last["bias"]


@pytest.mark.parametrize("value_clip", [None, 0.05])
def test_the_loss_equals_a_numpy_version(value_clip):
    factory = functools.partial(toy.SMALL, activation=jax.nn.tanh, distribution_type="normal")
    seed = toy.ready(
        network_factory=factory,
        normalize_observations=False,
        clipping_epsilon=0.1,
        clipping_epsilon_value=value_clip,
        entropy_cost=0.02,
        reward_scaling=3.0,
        episode_length=5,
    )
    plan, old, normalizer = (
        seed.plan,
        seed.setup.initial.params,
        seed.setup.initial.normalizer.statistics,
    )
    batch = jax.device_get(jax.jit(plan.collect)(*toy.collecting(seed))[1])
    rng = np.random.default_rng(0)
    new = jax.tree.map(lambda x: np.float32(x + 0.03 * rng.normal(size=x.shape)), old)
    coefficients = seed.setup.schedule.values_at(0).coefficients
    loss = jax.jit(Loss(plan.collect.agent, plan.loss, {}))
    total, metrics = loss(new, normalizer, batch, coefficients, {}, jax.random.PRNGKey(1))

    obs = batch.inputs.obs.astype(float)

    def log_prob(params):
        modules = jax.device_get(params.policy["params"])
        mean = mlp({"0": modules["MLP_0"]["hidden_0"], "1": modules["Dense_0"]}, obs)
        std = modules["std_param"]["value"]
        return np.sum(-(((batch.raw_action - mean) / std) ** 2) / 2 - np.log(std), axis=-1)

    values, last = (mlp(new.value["params"], x)[..., 0] for x in (obs, batch.last.obs))
    advantages = numpy_gae(
        3 * batch.reward, values, last, batch.ended, batch.final_value, 0.5, 0.95
    )
    targets = values + advantages
    advantages = (advantages - advantages.mean()) / advantages.std()
    ratio = np.exp(log_prob(new) - log_prob(old))
    policy_loss = -np.minimum(ratio * advantages, ratio.clip(0.9, 1.1) * advantages).mean()
    errors = (values - targets) ** 2
    if value_clip:
        near = batch.value + (values - batch.value).clip(-value_clip, value_clip)
        errors = np.maximum(errors, (near - targets) ** 2)
    std = new.policy["params"]["std_param"]["value"]
    entropy = np.sum(np.log(std) + np.log(2 * np.pi * np.e) / 2)

    assert batch.ended.any()
    assert 0.1 < metrics["clip_fraction"] < 0.9
    assert metrics["policy_loss"] == pytest.approx(policy_loss, abs=1e-5)
    assert total == pytest.approx(policy_loss + 0.25 * errors.mean() - 0.02 * entropy, rel=1e-5)


def test_bootstrap_on_timeout_adds_the_value_of_the_step_that_the_env_cut_short():
    seed = toy.ready(learning_rate=0.0, episode_length=5)
    normalizer, params, *rest = toy.collecting(seed)
    plan, coefficients = seed.plan, seed.setup.schedule.values_at(0).coefficients
    batch = jax.device_get(jax.jit(plan.collect)(normalizer, params, *rest)[1])
    batch = batch._replace(time_out=batch.ended, final_value=0 * batch.final_value)
    last = np.array(plan.collect.agent.value(normalizer, params, batch.last, ())[0])
    for option in (False, True):
        loss = Loss(plan.collect.agent, plan.loss._replace(bootstrap_on_timeout=option), {})
        metrics = jax.jit(loss)(params, normalizer, batch, coefficients, {}, rest[-1])[1]
        rewards = batch.reward + option * 0.5 * batch.value * batch.time_out  # as Brax does it
        expected = numpy_gae(rewards, batch.value, last, batch.ended, batch.final_value, 0.5, 0.95)
        assert metrics["v_loss"] == pytest.approx(0.25 * np.mean(expected**2), rel=1e-4)


@pytest.mark.slow
def test_advantages_follow_an_annealed_gamma():
    """With no learning, each iteration's value loss shows the advantages that it computed."""
    options = {"num_updates_per_batch": 1, "normalize_observations": False, "learning_rate": 0.0}
    schedule = optax.linear_schedule(0.1, 0.99, 2 * toy.STRIDE)
    seed = toy.ready(discounting=schedule, gae_lambda="1@0,0.5@128", **options)
    runner = toy.compiled(seed)
    collect = jax.jit(seed.plan.collect)
    for number, (gamma, lam) in enumerate([(0.1, 1), (0.545, 0.5), (0.99, 0.5), (0.99, 0.5)]):
        *arguments, key = toy.collecting(seed)
        scheduled = seed.setup.schedule.values_at(number * toy.STRIDE)._replace(restart=np.False_)
        ((metrics, _),) = runner.iterate(scheduled)
        key = jax.random.split(jax.random.fold_in(jax.random.split(key)[1], 0))[0]
        batch = jax.device_get(collect(*arguments, key)[1])
        last, _ = seed.plan.collect.agent.value(*arguments[:2], batch.last, ())
        expected = numpy_gae(
            batch.reward, batch.value, np.array(last), batch.ended, batch.final_value, gamma, lam
        )
        assert metrics["v_loss"] == pytest.approx(0.25 * np.mean(expected**2), rel=1e-4)
