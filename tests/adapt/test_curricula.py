import numpy as np
import pytest
import toy
from gauge import School
from toy import STRIDE

from ppo_freeze.errors import UsageError
from ppo_freeze.sim.curriculum import as_words, with_training_steps


def returns(run, env, **options):
    """Of each of four iterations of eight one-step episodes, with a resume half way."""
    toy.train(2, env, episode_length=1, out=run, **options)
    toy.train(4, env, episode_length=1, resume=run, **options)
    return [row["episode/sum_reward"] for row in toy.rows(run)[1:]]


@pytest.mark.slow
def test_the_env_knows_the_runs_steps_in_training_and_evaluation(tmp_path):
    paid = returns(tmp_path, School("training_steps"), num_evals=2)
    assert paid == [0, STRIDE, 2 * STRIDE, 3 * STRIDE]
    assert toy.summary(tmp_path)["final_return"] == 4 * STRIDE


@pytest.mark.parametrize(
    ("key", "named"),
    [
        ("level", ["level"]),
        pytest.param("AutoResetWrapper_preserve_info", [], marks=pytest.mark.slow),
    ],
)
def test_persistent_info_outlasts_episodes_and_a_resume(key, named, tmp_path):
    paid = returns(tmp_path, School(key), persistent_info=named, run_evals=False)
    assert paid == [103.5 + 8 * n for n in range(4)]


def test_other_info_restarts():
    seed = toy.ready(School("level"), episode_length=1)
    batch = seed.plan.collect(*toy.collecting(seed))[1]
    assert (batch.reward == 100).all()


def test_a_count_past_an_integers_range_stops_at_its_largest():
    state = with_training_steps(School().reset(None), as_words(2**33))
    assert state.info["training_steps"] == np.iinfo(np.int32).max


def test_an_unknown_key_is_named():
    with pytest.raises(UsageError, match="Did you mean 'level'"):
        toy.ready(School(), persistent_info=["levle"])
