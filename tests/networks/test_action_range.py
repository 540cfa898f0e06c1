"""A residual on a base whose actions lie outside the range that the env clips them to."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toy
import walker

import ppo_freeze
from ppo_freeze.networks.residual import make_base_networks


class Clipping(toy.Point):
    def step(self, state, action):
        return super().step(state, jnp.clip(0.5 * action + 1, 0.5, jnp.array([1.5, 2])) - 1)


class Remembering(Clipping):
    """It observes the action as it was given, so clipping that first would show."""

    def step(self, state, action):
        after = super().step(state, action)
        return after.replace(obs=after.obs.at[2:].set(action))


def first_actions(env, size, **options):
    """Returns what a new residual makes of a base that gives -50, 0.25 and 50."""

    def base(obs):
        obs = obs["state"] if isinstance(obs, dict) else obs
        return jnp.full(size, obs[0])

    factory = functools.partial(ppo_freeze.make_residual_networks, base=base)
    make_policy, params, _ = toy.train(0, env, network_factory=factory, **options)
    obs = jax.tree.map(lambda x: np.outer([-50, 0.25, 50], np.ones_like(x)), params[0].mean)
    return make_policy(params, True)(obs, None)[0]


def test_a_base_far_outside_the_range_is_repaired(tmp_path):
    """The base always pushes to a corner, where a step earns 1 - sqrt(2). Staying earns 0.23."""
    factory = functools.partial(
        ppo_freeze.make_residual_networks,
        base=lambda obs: jnp.full(2, -8.0),
        policy_hidden_layer_sizes=(16,),
        value_hidden_layer_sizes=(16,),
    )
    options = {"num_evals": 2, "learning_rate": 1e-2}
    toy.train(40, Clipping(), network_factory=factory, out=tmp_path, **options)
    summary = toy.summary(tmp_path)
    assert summary["initial_return"] < 1
    assert summary["final_return"] > 2


def test_the_base_is_clipped_where_the_env_would_clip_it():
    np.testing.assert_array_equal(first_actions(Clipping(), 2), [[-1, -1], [0.25, 0.25], [1, 2]])


@pytest.mark.parametrize("env", [toy.Point(), Remembering()])
def test_the_base_is_not_clipped_where_the_env_could_tell(env):
    np.testing.assert_array_equal(first_actions(env, 2)[:, 0], [-50, 0.25, 50])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "backend", "shift"),
    [
        ("inverted_pendulum", "positional", None),  # it scales its actions to the actuator's 3
        ("reacher", "mjx", None),
        ("reacher", "positional", "delay=1"),
    ],
)
def test_an_actuators_range_counts(name, backend, shift):
    env = ppo_freeze.load_env(name, backend, shift)
    actions = first_actions(env, env.action_size, physics="xla")
    np.testing.assert_allclose(actions[:, 0], [-1, 0.25, 1], rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "largest"), [(1.5, 1.5), (None, 50)])
def test_a_robots_action_clip_counts(tmp_path, limit, largest):
    joints = walker.JOINTS | ({"action_clip": limit} if limit else {})
    env = ppo_freeze.load_env(walker.write(tmp_path, joints=joints))
    actions = first_actions(env, 4, physics="mujoco")
    np.testing.assert_array_equal(actions[:, 0], [-largest, 0.25, largest])


def test_a_clone_that_overshoots_its_own_bounds_explores_from_them():
    spec = {"observation_size": 4, "action_size": 2, "encoder_sizes": [], "squash": "none"}
    head = {"kernel": np.zeros((4, 2), np.float32), "bias": np.float32([9, -9])}
    networks = make_base_networks(
        4,
        2,
        spec=spec | {"low": [-2, -2], "high": [3, 3]},
        weights={"params": {"BCModel_0": {"Dense_0": head}}},
        policy_hidden_layer_sizes=(4,),
    )
    variables = networks.policy_network.init(jax.random.PRNGKey(0))
    mean, _ = networks.policy_network.apply(None, variables, np.zeros(4))
    np.testing.assert_array_equal(mean, [3, -2])
