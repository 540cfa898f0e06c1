"""Clones of actions in any units, and residuals on them."""

import functools

import jax
import numpy as np
import onnx
import pytest
import toy
from brax.training import distribution, networks
from brax.training.agents.ppo.networks import PPONetworks
from flax import linen as nn

import ppo_freeze
from ppo_freeze.networks.units import Units

# Each is the middle of the two entries, and their size.
UNITS = {
    "normalized": ((0, 0), (1, 1)),
    "steps and a gripper": ((0, 0), (0.002, 1)),
    "degrees": ((30, -90), (120, 15)),
    "ticks": ((2048, 1000), (1500, 300)),
    "near the end of a tanh": ((0.9995, 0), (0.0005, 1)),
}


def expert(obs, name):
    middle, size = np.array(UNITS[name])
    return middle + size * np.tanh(np.c_[obs[:, 0] - obs[:, 1], np.sin(2 * obs[:, 1])])


def observations(seed, count):
    place = np.random.default_rng(seed).uniform(-1, 1, (count, 2))
    return np.c_[place, 5 + 10 * place].astype(np.float32)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder, obs = tmp_path_factory.mktemp("clones"), observations(0, 2000)

    @functools.cache
    def clone(name):
        np.savez(folder / f"{name}.npz", obs=obs, actions=expert(obs, name))
        options = {"encoder_sizes": [32, 32], "batch_size": 64, "epochs": 30}
        return ppo_freeze.clone_policy(folder / f"{name}.npz", folder / name, **options)

    return clone


@pytest.mark.parametrize("name", UNITS)
@pytest.mark.slow
def test_every_entry_is_fitted_within_a_tenth_of_its_spread(clone, name):
    obs = observations(1, 500)
    wanted = expert(obs, name)
    error = np.sqrt(np.mean((clone(name).policy(obs) - wanted) ** 2, axis=0))
    assert (error < 0.1 * wanted.std(axis=0)).all(), error / wanted.std(axis=0)


@pytest.mark.parametrize("name", list(UNITS)[1:])
@pytest.mark.slow
def test_the_noise_and_the_residual_are_the_same_share_of_every_entry(clone, name):
    recipe = toy.resolved(env=toy.Point(), base=clone(name))
    plain = toy.resolved(env=toy.Point(), base=clone("normalized"))

    def factory(*sizes, **keywords):
        keywords["init_noise_std"] = recipe["init_noise_std"]
        return ppo_freeze.make_residual_networks(*sizes, **keywords, base=clone(name))

    seed, obs = toy.ready(network_factory=factory), observations(1, 8)
    policy, statistics = seed.plan.collect.agent.policy, seed.state.normalizer.statistics
    variables = jax.tree.map(np.array, seed.state.learner.params.policy)
    (base, std), _ = policy.first_step(statistics, variables, obs)
    size = np.ptp(expert(observations(0, 2000), name), axis=0) / 2
    np.testing.assert_allclose(std[0] / size, plain["init_noise_std"], rtol=0.35)
    variables["params"]["ResidualPolicy_0"]["Dense_2"]["bias"] += 1e6
    (pushed, _), _ = policy.first_step(statistics, variables, obs)
    np.testing.assert_allclose((pushed - base)[0] / size, 1, rtol=0.35)


def test_an_entry_that_only_jitters_is_constant():
    actions = np.c_[1 - np.arange(3) * 2e-7, [0, 0.02, 0.04]]
    assert Units.of_actions(actions).size.tolist() == [0.02, 0.02]


@pytest.mark.parametrize(("noise", "widest"), [(5, 5), (None, 150)])
def test_the_noise_of_a_recording_is_given_for_the_widest_entry(clone, tmp_path, noise, widest):
    class Echo(toy.Point):
        def step(self, state, action):
            return state.replace(obs=jax.numpy.tile(action, 2))

    options = {"env": Echo(), "episodes": 300, "episode_length": 2, "noise": noise}
    demos = np.load(ppo_freeze.collect_demos(clone("ticks"), tmp_path / "d.npz", **options))
    added = demos["observations"][1::2, :2] - demos["actions"][::2]
    np.testing.assert_allclose(added.std(axis=0), [widest, widest / 6], rtol=0.25)


@pytest.mark.slow
def test_a_teacher_pulls_in_the_clones_units(clone):
    errors = []
    for name in ("normalized", "steps and a gripper"):
        options = {"base": clone(name), "teacher": clone(name), "check": False}
        seen = []
        ppo_freeze.finetune(
            toy.Point(),
            num_timesteps=toy.STRIDE,
            distill_steps=toy.STRIDE,
            init_noise_std=0.2,
            progress_fn=lambda _, metrics, seen=seen: seen.append(metrics),
            out=None,
            **options,
        )
        errors.append(seen[-1]["training/teacher_noise"])
    assert errors[1] == pytest.approx(errors[0], rel=0.2)


def test_a_bound_that_is_given_holds_for_the_widest_entry_and_the_export_states_each(
    clone, tmp_path
):
    options = {"residual_bound": 30, "num_timesteps": 0, "out": tmp_path / "run"}
    run = ppo_freeze.finetune(toy.Point(), base=clone("ticks"), **options)
    assert run.summary["residual_bound"] == 30
    exported = ppo_freeze.export_policy(run, tmp_path / "out.onnx").path
    stated = {x.key: x.value for x in onnx.load(exported).metadata_props}
    size = np.ptp(expert(observations(0, 2000), "ticks"), axis=0)
    bounds = np.array(stated["ppo_freeze.residual_bounds"].split(","), float)
    np.testing.assert_allclose(bounds, 30 * size / size.max(), rtol=1e-4)


class BCModel(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(2)(x)


class Head(nn.Module):
    """Takes its observation for the encoder's features."""

    @nn.compact
    def __call__(self, obs):
        mean = BCModel()(obs)
        return mean, 0 * mean + 0.1


def test_a_clones_last_layer_gives_its_actions_in_a_network_of_your_own(tmp_path):
    obs = observations(0, 200)
    np.savez(tmp_path / "demos.npz", obs=obs, actions=expert(obs, "ticks"))
    clone = ppo_freeze.clone_policy(tmp_path / "demos.npz", tmp_path / "c", encoder_sizes=[])

    def factory(size, action_size, preprocess_observations_fn):
        policy = networks.FeedForwardNetwork(
            lambda key: Head().init(key, obs), lambda _, variables, x: Head().apply(variables, x)
        )
        critic = networks.make_value_network(size, preprocess_observations_fn, (4,))
        return PPONetworks(policy, critic, distribution.NormalDistribution(action_size))

    options = {"network_factory": factory, "num_timesteps": 0, "out": None}
    run = ppo_freeze.finetune(toy.Point(), init_from=f"{clone.path}:BCModel_0", **options)
    features = (obs - obs[:180].mean(axis=0)) / obs[:180].std(axis=0)
    actions = expert(obs, "ticks")
    ours = np.clip(run.policy(features), actions.min(axis=0), actions.max(axis=0))
    np.testing.assert_allclose(ours, clone.policy(obs), rtol=1e-4)
