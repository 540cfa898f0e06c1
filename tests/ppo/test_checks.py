import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toy
from brax.training import distribution

import ppo_freeze
from ppo_freeze.config.run import Config
from ppo_freeze.errors import UsageError, UsageWarning
from ppo_freeze.training.schedule import RunSchedule


class Categorical(distribution.NormalTanhDistribution):
    def sample_no_postprocessing(self, parameters, seed):
        return jax.random.categorical(seed, parameters)

    def postprocess(self, event):
        return event


class Doubled(distribution.NormalTanhDistribution):
    def mode(self, parameters):
        return 2 * super().mode(parameters)


def with_distribution(kind):
    def make(*args, **keywords):
        return toy.SMALL(*args, **keywords).replace(parametric_action_distribution=kind(2))

    return make


class Stacked(toy.Point):
    def _obs(self, place):
        return jnp.stack([place] * 3)


class Scalar(toy.Point):
    def _obs(self, place):
        return {"state": place[0]}


def small(**options):
    return {"network_factory": functools.partial(toy.SMALL, **options)}


CROSSED = {"learning_rate_schedule": "ADAPTIVE_KL", "learning_rate_schedule_min_lr": 0.1}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (CROSSED, "min_lr` 0.1 is above .* 0.01"),
        (small(value_obs_key="privileged_state"), "`value_obs_key` is 'privileged_state', but"),
        (small(policy_hidden_layer_sizes=(10**7, 10**7)), "GiB on a device .* layers smaller"),
        ({"network_factory": with_distribution(Categorical)}, "only continuous ones"),
        ({"env": Stacked()}, r"action of shape \(3, 2\)"),
        ({"env": Scalar()}, r"the shape \(1,\)"),
    ],
)
def test_what_cannot_train_as_meant_is_refused_before_compiling(mistake, message):
    with pytest.raises(UsageError, match=message):
        toy.ready(**mistake)


def test_an_option_that_is_refused_in_a_new_run_is_refused_on_resuming_too(tmp_path):
    toy.train(0, out=tmp_path / "run", run_evals=False)
    with pytest.raises(UsageError, match=r"min_lr` 0.1 is above .* 0.01"):
        toy.train(0, resume=tmp_path / "run", run_evals=False, **CROSSED)


def test_restarts_leave_time_for_whole_episodes():
    """Each env takes 8 steps an iteration, so two episodes of 20 take 5 iterations."""
    options = {"num_timesteps": 20 * toy.STRIDE, "episode_length": 20, "num_resets_per_eval": 20}
    schedule = RunSchedule(Config.of(toy.options(**options)))
    assert [n for n in range(20) if schedule.values_at(n * toy.STRIDE).restart] == [0, 5, 10, 15]
    with pytest.warns(UsageWarning, match="restart 4 times in this run, not 20"):
        toy.ready(iterations=20, episode_length=20, num_resets_per_eval=20)


@pytest.mark.parametrize("kind", [Doubled, distribution.NormalDistribution])
@pytest.mark.slow
def test_a_distribution_of_the_users_is_not_reloaded_as_tanh(kind, tmp_path):
    def factory(*args, **keywords):
        made = with_distribution(kind)(*args, **keywords)
        policy = made.policy_network
        if kind is Doubled:
            return made
        halves = type(policy)(policy.init, lambda *x: jnp.split(jnp.exp(policy.apply(*x)), 2, -1))
        return made.replace(policy_network=halves)

    options = {"network_factory": factory, "save_checkpoint_path": tmp_path, "run_evals": False}
    make_policy, params, _ = toy.train(1, **options)
    with pytest.raises(UsageError, match="pass the `network_factory`"):
        ppo_freeze.load_policy(tmp_path)
    expected, _ = make_policy(params, deterministic=True)(jnp.ones(4), jax.random.PRNGKey(0))
    actions = ppo_freeze.load_policy(tmp_path, factory)(jnp.ones(4))
    np.testing.assert_allclose(actions, expected, rtol=1e-5)
