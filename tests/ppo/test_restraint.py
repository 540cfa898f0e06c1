"""The costs that keep a repair near its base, and what a repair trains under."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toy
import walker

import ppo_freeze
from ppo_freeze.errors import UsageError, UsageWarning
from ppo_freeze.ppo.iteration import annotate, collect
from ppo_freeze.ppo.loss import Loss
from ppo_freeze.sim.gauges import TrackingBonus
from ppo_freeze.sim.shifts.applied import shifted

KEY = jax.random.PRNGKey(0)


def swinging(obs):
    return jnp.sin(40 * obs[:2])


@pytest.fixture(scope="module")
def collected():
    """A seed whose residual has moved since its start, and a batch of its own."""
    factory = functools.partial(ppo_freeze.make_residual_networks, base=swinging)
    costs = {"change_cost": 1.0, "hold_cost": 1.0, "roughness_cost": 1.0, "unshifted_share": 0.25}
    seed = toy.ready(shifted(toy.Point(), "delay=1"), network_factory=factory, **costs)
    state = jax.device_get(seed.state)
    moved = jax.tree.map(
        lambda x: x + 0.3 * jax.random.normal(KEY, x.shape), state.learner.params.policy["params"]
    )
    params = state.learner.params.replace(policy={**state.learner.params.policy, "params": moved})
    state = state._replace(learner=state.learner._replace(params=params))
    scheduled = seed.setup.schedule.values_at(0)

    @jax.jit
    def batch_of(state):
        return annotate(state, collect(state, scheduled, KEY, seed.plan)[1], KEY, seed.plan)

    loss = Loss(seed.plan.collect.agent, seed.plan.loss, seed.plan.terms)
    statistics, coefficients = state.normalizer.statistics, scheduled.coefficients
    metrics_of = jax.jit(
        lambda batch: loss(params, statistics, batch, coefficients, state.terms, KEY)[1]
    )
    return jax.device_get(batch_of(state)), metrics_of


def test_the_costs_are_those_of_a_numpy_loop(collected):
    batch, metrics_of = collected
    now, base = batch.logits[0], np.sin(40 * batch.inputs.obs[..., :2])
    held = np.arange(16) % 4 == 0
    lengths = np.sqrt(np.sum((now - base) ** 2, axis=-1) + 1e-3) - 1e-3**0.5

    def roughness(actions, segment):
        steps = [t for t in range(7) if not batch.ended[segment, t]]
        return np.mean(
            [np.sum((actions[segment, t + 1] - actions[segment, t]) ** 2) for t in steps]
        )

    usual = np.median([roughness(base, segment) for segment in np.flatnonzero(held)])
    excess = [max(roughness(now, x) - 2 * usual, 0) / (usual + 1e-3) for x in np.flatnonzero(~held)]
    expected = {
        "change": lengths.mean(),
        "hold": lengths[held].sum() / lengths.size,
        "roughness": sum(excess) / 16,
    }
    assert min(expected.values()) > 0.001
    assert {name: metrics_of(batch)[name] for name in expected} == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(("segment", "counts"), [(0, False), (1, True)])
def test_only_the_shifted_envs_seek_reward(collected, segment, counts):
    batch, metrics_of = collected
    richer = batch._replace(reward=jnp.asarray(batch.reward).at[segment, 3].add(5))
    assert (metrics_of(richer)["v_loss"] != metrics_of(batch)["v_loss"]) == counts


def test_the_bonus_falls_off_with_the_velocity_error(tmp_path):
    env = ppo_freeze.load_env(walker.write(tmp_path))

    class Gliding(type(env)):
        def step(self, state, action):
            return state.replace(metrics=state.metrics | {"velocity_error_per_step": action[0]})

    env.__class__ = Gliding
    paid, start = TrackingBonus(env, 4), env.reset(KEY)
    rewards = [paid.step(start, jnp.full(4, error)).reward for error in (0, 0.25)]
    assert rewards == pytest.approx([4 * 0.02, 4 * 0.02 / np.e])


def test_a_robots_repair_has_its_noise_and_bound_in_radians(tmp_path):
    file = walker.write(
        tmp_path, joints=walker.JOINTS | {"action_scale": {"*": 0.1, "rr_hip": 0.5}}
    )
    repair = {"env": file, "base": "ant", "env_shift": "delay=1"}
    options = toy.resolved(**repair)
    assert (options["init_noise_std"], options["residual_bound"]) == (0.25, 1.5)
    assert toy.resolved(**repair, env_args={"joints.action_scale": 1})["residual_bound"] == 0.75


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"change_cost": 1}, "`change_cost`: no policy is loaded"),
        ({"tracking_bonus": 1}, "follows a velocity"),
        ({"disturbances": True, "wrap_env": False}, "own wrappers"),
    ],
)
def test_an_option_that_could_do_nothing_is_refused(options, message):
    with pytest.raises(UsageError, match=message):
        toy.ready(**options)


def test_holding_with_no_unshifted_envs_gets_a_warning():
    factory = functools.partial(ppo_freeze.make_residual_networks, base=swinging)
    with pytest.warns(UsageWarning, match="`hold_cost` has no effect"):
        toy.ready(network_factory=factory, hold_cost=1)
