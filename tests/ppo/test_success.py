"""An env's metric `success` is what runs report first, rank by, and train for."""

import json
import shutil
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
import pytest
import toy
from brax.envs.base import State
from scipy import stats

import ppo_freeze
from ppo_freeze.console import interval_of


class Tempted:
    """Succeeds while the action is under 0.1. Its reward grows with the action."""

    action_size = 1
    recipe: ClassVar = {
        "episode_length": 4,
        "unroll_length": 4,
        "num_timesteps": 30 * 512,
        "num_eval_envs": 50,
        "policy_hidden_layer_sizes": (8,),
        "value_hidden_layer_sizes": (8,),
    }

    def reset(self, rng):
        obs = (rng[1] % 1000 / 500 - 1)[None]
        return State(None, obs, jnp.zeros(()), jnp.zeros(()), {"success": jnp.zeros(())})

    def step(self, state, action):
        success = (action[0] < 0.1).astype(float)
        return state.replace(reward=100 * action[0], metrics={"success": success})


def base(obs):
    return 0.1 + 0.1 * obs


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return ppo_freeze.finetune(Tempted(), base=base, out=tmp_path_factory.mktemp("runs") / "run")


@pytest.mark.parametrize("count", [0, 3, 50])
def test_the_interval_is_wilsons(count):
    wanted = stats.binomtest(count, 50).proportion_ci(method="wilson")
    assert interval_of(count / 50, 50) == pytest.approx(wanted, abs=1e-4)


@pytest.mark.slow
def test_success_is_not_traded_for_the_envs_reward(run):
    assert 0.3 < run.summary["initial_success"] < 0.7
    assert run.summary["final_success"] == 1
    assert run.summary["final_return"] < run.summary["initial_return"]
    assert run.summary["check"]["verdict"] == "better"
    greedy = ppo_freeze.finetune(Tempted(), base=base, reward_share=None, check=False, out=None)
    assert greedy.summary["final_success"] == 0


def test_an_episode_counts_once_and_every_result_leads_with_the_share(run, tmp_path):
    options = {"env": Tempted(), "noise": 0, "episodes": 40, "episode_length": 4}
    demos = ppo_freeze.collect_demos(base, tmp_path / "d.npz", **options)
    assert demos.successes == np.sum(np.load(demos)["observations"][::4] < 0)
    scored = ppo_freeze.evaluate_policy(run, episodes=40)
    assert next(iter(scored.measures.items())) == ("success", (1, 0))
    assert "100.0% (91.2% to 100.0%) of 40 episodes" in repr(scored)
    assert run.summary["final_success_interval"] == pytest.approx([0.9286, 1], abs=1e-3)
    assert run.summary["check"]["rows"][0]["measure"] == "success"
    page = ppo_freeze.report_runs(run, tmp_path / "report.html").path.read_text()
    assert page.index("100.0% (92.9% to 100.0%)") < page.index("episodes that succeed")
    assert page.index("episodes that succeed") < page.index("Evaluation return")
    shares = [x["episode/success_rate"] for x in toy.rows(run.path) if "episode/success_rate" in x]
    assert 0 < min(shares) < max(shares) <= 1


def test_the_best_checkpoint_succeeds_most_and_then_has_the_highest_return(run):
    records = [json.loads(x.read_text()) for x in run.path.glob("checkpoints/*/policy/policy.json")]
    best = ppo_freeze.load_policy(run, best=True).source.opened
    evaluations = [row for row in toy.rows(run.path) if row.get("eval/success_rate") == 1]
    assert best.success == 1
    assert best.score == max(row["eval/episode_reward"] for row in evaluations)
    assert best.score < max(record["return"] for record in records)


def test_checkpoints_that_were_saved_without_success_are_ranked_by_return(run, tmp_path):
    copy = shutil.copytree(run.path, tmp_path / "run")
    records = {x: json.loads(x.read_text()) for x in copy.glob("checkpoints/*/policy/policy.json")}
    highest = max(records, key=lambda path: records[path]["return"])
    highest.write_text(json.dumps(records[highest] | {"success": None}))
    best = ppo_freeze.load_policy(copy, best=True, base=base).source.opened
    assert best.score == records[highest]["return"]


def test_a_residual_that_is_loaded_keeps_its_scale(run):
    assert "residual_scale" in toy.resolved(env=Tempted(), base=base)
    assert "residual_scale" not in toy.resolved(env=Tempted(), base=base, init_from=str(run.path))


def test_the_noise_shrinks_to_what_the_env_lets_through():
    class Fine(Tempted):
        def step(self, state, action):
            return state.replace(obs=state.obs + jnp.clip(action, -0.003, 0.003))

    assert toy.resolved(env=Fine(), base=base)["init_noise_std"] == 0.0006


def test_a_success_that_is_no_number_is_not_trained_for():
    class Listed(Tempted):
        def reset(self, rng):
            return super().reset(rng).replace(metrics={"success": jnp.zeros(1)})

    assert "reward_share" not in toy.resolved(env=Listed(), base=base)


def test_a_function_is_swept_and_named_when_it_does_not_fit(tmp_path):
    options = {"env": Tempted(), "episodes": 2, "episode_length": 2}
    swept = ppo_freeze.evaluate_policy(base, sweep="noise=0/1", plot=tmp_path / "a.png", **options)
    assert list(swept.scores["policy"]) == [0, 1]
    with pytest.raises(ppo_freeze.UsageError, match=r"`run`: .* an action of shape \(3,\)"):
        ppo_freeze.evaluate_policy(lambda obs: jnp.zeros(3), **options)


def test_an_env_without_success_refuses_to_be_trained_for_it():
    assert "reward_share" not in toy.resolved(env=toy.Point(), base=lambda obs: obs[:2])
    with pytest.raises(ppo_freeze.UsageError, match="no metric named success"):
        ppo_freeze.finetune(toy.Point(), reward_share=0.1, out=None)
