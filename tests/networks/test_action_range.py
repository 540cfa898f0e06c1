"""A residual on a base whose actions lie outside the range that the env clips them to."""

import functools

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
import toy
import walker
from brax.envs.wrappers import training

import ppo_freeze
from ppo_freeze.networks.residual import make_base_networks, residual_bound
from ppo_freeze.sim.action_range import action_range


class Clipping(toy.Point):
    def step(self, state, action):
        return super().step(state, jnp.clip(0.5 * action + 1, 0.5, jnp.array([1.5, 2])) - 1)


class Remembering(Clipping):
    """It observes the action as it was given, so clipping that first would show."""

    def step(self, state, action):
        after = super().step(state, action)
        return after.replace(obs=after.obs.at[2:].set(action))


class Torques(toy.Point):
    """Its actions are in units that are twenty times as large."""

    def __init__(self, limit=20):
        super().__init__()
        self.limit = limit

    def step(self, state, action):
        return super().step(state, jnp.clip(action, -self.limit, self.limit) / 20)


def first_actions(env, size, **options):
    """Returns what a new residual makes of a base that gives -50, 0.25 and 50."""

    def base(obs):
        obs = obs["state"] if isinstance(obs, dict) else obs
        return jnp.full(size, obs[0])

    factory = functools.partial(ppo_freeze.make_residual_networks, base=base)
    make_policy, params, _ = toy.train(0, env, network_factory=factory, **options)
    obs = jax.tree.map(lambda x: np.outer([-50, 0.25, 50], np.ones_like(x)), params[0].mean)
    return make_policy(params, True)(obs, None)[0]


@pytest.mark.slow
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


def test_braxs_own_wrapper_keeps_the_clip_and_any_other_drops_it():
    def own(env, **options):
        return training.wrap(env, **options)

    assert first_actions(Clipping(), 2, wrap_env_fn=training.wrap)[0, 0] == -1
    assert first_actions(Clipping(), 2, wrap_env_fn=own)[0, 0] == -50


def bound_in(env, train_options=None, **options):
    options.setdefault("base", lambda obs: jnp.zeros(env.action_size))
    factory = functools.partial(ppo_freeze.make_residual_networks, **options)
    seed = toy.ready(env, network_factory=factory, **train_options or {})
    return residual_bound(seed.weights().policy)


def test_the_default_bound_is_in_the_actions_units():
    assert bound_in(Torques()) == 20
    assert bound_in(Torques(), residual_bound=1) == 1
    assert bound_in(Torques(limit=100), init_noise_std=0.4) == 1  # that only stops a runaway
    assert bound_in(toy.Point(), init_noise_std=4) == 10
    assert bound_in(toy.Point(), {"residual_scale": [(0, 0), (100, 8)]}) == 8


def test_a_clones_default_bound_is_half_the_range_of_its_data(cli):
    actions = np.linspace([-60, 0], [180, 1], 40, dtype=np.float32)
    np.savez("demos.npz", observations=np.hstack([actions, actions]), actions=actions)
    options = "--epochs=1", "--validation-fraction=0", "--encoder-sizes=4"
    assert cli("bc", "--demos=demos.npz", "--out=clone", *options)[0] == 0
    assert bound_in(toy.Point(), base="clone") == 120


@pytest.mark.slow
def test_a_robots_default_bound_is_one_whatever_it_clips_to(tmp_path):
    env = ppo_freeze.load_env(walker.write(tmp_path, joints=walker.JOINTS | {"action_clip": 10}))
    assert bound_in(env, {"physics": "mujoco"}) == 1


@pytest.mark.slow
def test_actuators_that_do_not_clamp_have_no_range():
    env = ppo_freeze.load_env("reacher", "mjx")
    flags = env.sys.opt.disableflags | mujoco.mjtDisableBit.mjDSBL_CLAMPCTRL
    env.sys = env.sys.tree_replace({"opt.disableflags": flags})
    assert np.isinf(action_range(env)).all()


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
