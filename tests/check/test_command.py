"""The check as a command and at the end of a run, and what `export` and `report` make of it."""

import json

import numpy as np
import onnx
import pytest
import toy
from brax.envs.wrappers import training
from onnx_files import Net, save

import ppo_freeze
from ppo_freeze.errors import UsageError, UsageWarning

FROZEN = {"freeze": ["Encoder_0", "BCModel_0"], "verbose": False}


def steering(path, gain):
    """A policy for the point, whose action is `gain` times the way to the origin."""
    net = Net()
    hidden = net.Gemm("obs", np.eye(4, dtype=np.float32), np.zeros(4, np.float32))
    last = -gain * np.eye(4, 2, dtype=np.float32)
    action = net.Gemm(net.Tanh(hidden), last, np.zeros(2, np.float32))
    return save(net.model({"obs": [1, 4]}, {"action": action}), path)


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    return steering(tmp_path_factory.mktemp("policies") / "good.onnx", 1.0)


@pytest.fixture(scope="module")
def ruined(tmp_path_factory, point, good):
    """A run that learns to avoid reward."""
    out = tmp_path_factory.mktemp("runs") / "ruined"
    options = {"num_timesteps": 30 * toy.STRIDE, "reward_scaling": -1, "learning_rate": 1e-2}
    options |= {"pretrained_kl_cost": 0, "max_kl": None, "critic_warmup_iterations": 0}
    return ppo_freeze.finetune(point, base=good, out=out, **options, **FROZEN)


def rows_of(check):
    return {(row["condition"], row["measure"]): row for row in check["rows"]}


def test_two_files_are_compared_on_what_each_makes_the_env_do(cli, point, good):
    steering("idle.onnx", 0.0)
    flags = "--env", point, "--env-shift", "delay=1", "--episodes", 256, "--json"
    status, out, _ = cli("check", good, "--against", "idle.onnx", *flags)
    check = json.loads(out)
    assert (status, check["base"]) == (0, "idle.onnx")
    rows = rows_of(check)
    assert rows["with delay=1", "return"]["result"] == "better"
    row = rows["without the shift", "return"]
    # The mean distance from the middle of a square is 0.7652 of its half width.
    assert row["base"] == pytest.approx(10 * (1 - 0.7652), abs=3 * row["base_error"])
    for condition, delay in (("with delay=1", 1), ("without the shift", 0)):
        place = np.random.default_rng(0).uniform(-1, 1, (9999, 2))
        actions, total = [0] * delay, 0
        for _ in range(10):
            actions.append(-np.tanh(place))
            place = place + 0.3 * actions[-1 - delay]
            total += 1 - np.linalg.norm(place, axis=1)
        row, rough = rows[condition, "return"], rows[condition, "roughness"]
        assert row["tuned"] == pytest.approx(total.mean(), abs=3 * row["tuned_error"])
        changes = np.sum(np.diff(actions[delay:], axis=0) ** 2, axis=0).mean(axis=1)
        assert rough["tuned"] == pytest.approx(np.sqrt(changes / 10).mean(), rel=0.05)
    assert (rough["base"], rough["result"], check["verdict"]) == (0, "worse", "mixed")


def test_a_policy_against_itself_is_the_same(point, good):
    check = ppo_freeze.check_policy(good, against=good, env=point, seed=7)
    assert check.verdict == check["verdict"] == "same"
    assert all(row["base"] == row["tuned"] for row in check.rows)
    assert {row["condition"] for row in check.rows} == {
        "in its env",
        "with sensor noise",
        "with a step of delay",
    }


def test_episodes_that_break_are_counted_and_kept_out_of_the_means(point, good):
    check = ppo_freeze.check_policy(good, against=good, env=point, env_args={"nan_rate": 0.3})
    broken, returns = (
        rows_of(check)["in its env", "not finite"],
        rows_of(check)["in its env", "return"],
    )
    assert 0.1 < broken["base"] < 0.5
    assert returns["episodes"] == round(64 * (1 - broken["base"]))
    json.dumps(dict(check), allow_nan=False)


def test_a_run_ends_with_its_check_which_the_command_repeats(cli, ruined):
    assert ruined.summary["check"]["verdict"] == "worse"
    assert toy.summary(ruined.path) == ruined.summary
    status, out, err = cli("check", ruined.path, "--json")
    assert (status, json.loads(out)) == (1, ruined.summary["check"])
    assert "worse than" in err
    assert "verdict  worse" in cli("check", ruined.path)[1]


def test_export_refuses_a_worse_policy_unless_forced(cli, ruined, tmp_path):
    status, _, err = cli("export", ruined.path)
    assert (status, "--best" in err, "--force" in err) == (2, True, True)
    with pytest.raises(UsageError, match="worse than its base"):
        ppo_freeze.export_policy(ruined.policy)
    assert not list(tmp_path.iterdir())
    assert "the base itself" in cli("export", ruined.path, "--best", "--out", "best.onnx")[1]
    assert cli("export", ruined.path, "--force")[0] == 0
    metadata = {x.key: x.value for x in onnx.load("policy.onnx").metadata_props}
    assert metadata["ppo_freeze.verdict"] == "worse"
    assert json.loads(metadata["ppo_freeze.check"])["rows"] == ruined.summary["check"]["rows"]


def test_a_check_with_other_options_leaves_the_kept_verdict(cli, ruined):
    status, out, _ = cli("check", ruined.path, "--against", ruined.path)
    assert (status, "not kept with the run" in out) == (0, True)
    assert cli("export", ruined.path)[0] == 2


def test_the_report_has_the_table_above_the_curves(ruined, tmp_path):
    text = ppo_freeze.report_runs(ruined, out=tmp_path / "report.html").path.read_text()
    assert text.index("<b>worse.</b>") < text.index("with sensor noise") < text.index("<svg")


def test_a_run_with_no_check_says_so_until_it_has_one(cli, point, good, tmp_path):
    assert (
        "verdict"
        not in cli("train", "--env", point, "--base", good, "--no-check", "--out", "run")[1]
    )
    assert "none yet" in cli("export", "run", "--out", "first.onnx")[1]
    assert cli("check", "run")[0] == 0
    assert toy.summary(tmp_path / "run")["check"]["verdict"] == "same"
    assert "same. In this many episodes" in cli("export", "run", "--out", "second.onnx")[1]


@pytest.mark.slow
def test_a_run_with_no_folder_and_an_env_object_is_checked_for_each_seed(good):
    run = ppo_freeze.finetune(toy.Point(), base=good, out=None, num_seeds=2, **FROZEN)
    assert run.summary["check"] == {"verdict": "same", "verdicts": ["same", "same"]}
    first, second = (rows_of(run.seeds[x].summary["check"])["in its env", "return"] for x in (0, 1))
    assert len({first["base"], first["tuned"], second["base"], second["tuned"]}) == 4


def test_a_check_that_cannot_run_loses_no_run(monkeypatch, point, good, tmp_path):
    def refuse(*_, **__):
        raise ValueError("no envs")

    monkeypatch.setattr("ppo_freeze.api.check.compare", refuse)
    with pytest.warns(UsageWarning, match="not checked: .*no envs"):
        run = ppo_freeze.finetune(point, base=good, out=tmp_path, **FROZEN)
    assert run.summary == toy.summary(tmp_path)
    assert "check" not in run.summary


def test_a_run_from_scratch_has_no_check_and_nothing_to_compare_with(cli, point, tmp_path):
    assert cli("train", "--env", point, "--out", "run")[0] == 0
    assert "check" not in toy.summary(tmp_path / "run")
    status, _, err = cli("check", "run")
    assert (status, "--against" in err) == (2, True)


def test_a_rare_failure_gets_more_episodes_and_is_then_marked(good, tmp_path):
    class Brittle(toy.Point):
        """A few episodes break, if the policy acts at all."""

        def step(self, state, action):
            breaks = state.info["doomed"] & (action[0] != 0)
            return super().step(state.replace(info=state.info | {"doomed": breaks}), action)

    idle = steering(tmp_path / "idle.onnx", 0.0)
    check = ppo_freeze.check_policy(
        good, against=idle, env=Brittle(nan_rate=0.07), episode_length=5
    )
    row = rows_of(check)["in its env", "not finite"]
    assert (row["episodes"], row["base"], row["result"]) == (256, 0, "worse")
    assert check.verdict == "worse"


@pytest.mark.slow
def test_a_resumed_run_is_checked_though_its_base_was_an_object(point, good, tmp_path):
    ppo_freeze.finetune(
        point, base=ppo_freeze.load_policy(good), out=tmp_path, check=False, **FROZEN
    )
    run = ppo_freeze.finetune(resume=tmp_path, num_timesteps=5 * toy.STRIDE, check=True)
    assert run.summary["check"]["verdict"] == "same"


def test_under_the_users_wrappers_the_verdict_says_what_it_lacks(point, good):
    options = {"env": point, "env_shift": "delay=1", "wrap_env_fn": training.wrap}
    check = ppo_freeze.check_policy(good, against=good, **options)
    assert {row["condition"] for row in check.rows} == {"with delay=1"}
    assert "can't be run with a disturbance or without its shift" in check["reason"]
