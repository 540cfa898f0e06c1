import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toy

from ppo_freeze.errors import RunError
from ppo_freeze.store.policy import read_policy


def finite(tree):
    return all(np.isfinite(x).all() for x in jax.tree.leaves(tree))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_nans_in_one_episode_of_a_hundred_cost_next_to_nothing(tmp_path, seed):
    options = {"eval_env": toy.Point(), "deterministic_eval": True}
    _, _, clean = toy.train(80, seed=seed, **options)
    _, params, hurt = toy.train(80, toy.Point(nan_rate=0.01), out=tmp_path, seed=seed, **options)
    assert finite(params)
    assert clean["eval/episode_reward"] > 7
    assert hurt["eval/episode_reward"] == pytest.approx(clean["eval/episode_reward"], rel=0.1)
    summary = toy.summary(tmp_path)
    assert 2 < summary["broken_episodes"] < 25  # of about 1,000
    assert summary["skipped_updates"] == 0


def test_a_broken_episode_stays_out_of_the_normalizer():
    normalizer = toy.train(5, toy.Point(nan_rate=0.2, gain=0.0), run_evals=False)[1][0]
    assert normalizer.count.lo < 0.95 * 6 * toy.STRIDE
    np.testing.assert_allclose(normalizer.mean[2:], 5 + 10 * normalizer.mean[:2], atol=1e-4)


def nan_policy(*args, **options):
    made = toy.SMALL(*args, **options)
    policy = made.policy_network
    broken = dataclasses.replace(policy, apply=lambda *inputs: policy.apply(*inputs) * jnp.nan)
    return made.replace(policy_network=broken)


@pytest.mark.parametrize(
    ("culprit", "env", "options"),
    [
        ("env", toy.Point(nan_rate=1.0), {}),
        pytest.param(
            "env",
            toy.Point(nan_rate=1.0, nan_at=90),
            {"episode_length": 100},
            marks=pytest.mark.slow,
        ),
        ("policy", None, {"network_factory": nan_policy}),
        (
            "optimizer",
            None,
            {
                "optimizer": optax.sgd(lambda n: jnp.where(n < 8, 1e-3, jnp.inf)),
                "learning_rate": 1e-4,
            },
        ),
    ],
)
def test_lasting_nans_stop_the_run_and_name_their_source(tmp_path, culprit, env, options):
    with pytest.raises(RunError, match=f"the {culprit} went first.*is saved"):
        toy.train(40, env, out=tmp_path, checkpoint_seconds=0, run_evals=False, **options)
    assert finite(read_policy(tmp_path, "run").weights)
