"""What earlier formats held and today's code would refuse, or would do otherwise."""

import json
import shutil

import numpy as np
import pytest
import toy

import ppo_freeze
from ppo_freeze.config.train import Task
from ppo_freeze.store.config_file import read_config
from ppo_freeze.store.policy import read_policy
from ppo_freeze.store.resume import read_resume


def saved(tmp_path, text):
    """The options that a run of format 1 goes on with."""
    start = 'format_version = 1\nenv = "ant"\nepisode_length = 9\n'
    (tmp_path / "config.toml").write_text(start + text)
    return toy.resolved(resume=tmp_path)


@pytest.mark.parametrize(("old", "physics"), [("on", "fused"), ("off", "xla"), ("auto", None)])
def test_the_second_option_of_physics_becomes_the_first(tmp_path, old, physics):
    assert saved(tmp_path, f'fused_physics = "{old}"').get("physics") == physics


def test_a_config_of_the_users_own_is_told_the_options_name(tmp_path):
    (tmp_path / "mine.toml").write_text('fused_physics = "off"')
    with pytest.raises(ppo_freeze.UsageError, match="Did you mean 'physics'"):
        toy.resolved(config=tmp_path / "mine.toml")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("mass=+5", "mass=5"),
        ("mass:=2,,delay=1,", "mass=2,delay=1"),
        ("strength:hip_1+=0.2", "strength:hip_1=0.2"),
        (" , ", None),
        ("payload:torso=-1,mass=1e+1", "payload:torso=-1,mass=1e+1"),
    ],
)
def test_a_shift_that_would_now_be_refused_keeps_its_meaning(root, tmp_path, old, new):
    assert saved(tmp_path, f'env_shift = "{old}"')["env_shift"] == new
    run = shutil.copytree(root / "tests/data/format_1", tmp_path / "run")
    for file in run.glob("checkpoints/*/policy/policy.json"):
        record = json.loads(file.read_text())
        record["task"]["env_shift"] = old
        file.write_text(json.dumps(record))
    assert read_policy(run, "run").task["env_shift"] == new


def test_empty_lists_of_modules_a_url_and_crossed_limits_go_on(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = """
init_from = ["/a:", "/b:A,,B"]
save_checkpoint_path = "s3://b/a"
learning_rate_schedule = "ADAPTIVE_KL"
learning_rate_schedule_min_lr = 1e-3
learning_rate_schedule_max_lr = 1e-4
"""
    with pytest.warns(UserWarning, match="took a URL|are swapped"):
        values = saved(tmp_path, text)
    assert values["init_from"] == ("/a", "/b:A,B")
    assert values["save_checkpoint_path"] == f"{tmp_path}/s3:/b/a"
    assert values["learning_rate_schedule_min_lr"] == 1e-4


def test_a_mistake_in_a_copy_of_a_new_runs_config_is_not_mended(tmp_path):
    (tmp_path / "mine.toml").write_text('format_version = 3\nenv_shift = "mass=2,,delay=1"')
    with pytest.raises(ppo_freeze.UsageError, match="empty entry"):
        toy.resolved(config=tmp_path / "mine.toml")


def test_a_backend_that_an_argument_overruled_is_not_recorded():
    """Earlier formats didn't, and a resumed run's record is compared with theirs."""
    assert Task("ant", "positional", env_args="backend=spring").record()["backend"] is None
    assert Task("ant", "spring", env_args="backend=spring").record()["backend"] == "spring"


def test_format_1_gets_a_count_for_each_array_and_its_first_weights(root):
    run = root / "tests/data/format_1"
    folder = run / "checkpoints/000000000256"
    parts = read_resume(folder / "resume", read_config(run / "config.toml", "run")).parts
    weights = read_policy(run, "run").weights
    assert parts["observation_counts"] == {"": int(weights.normalizer.count.lo)}
    kernel = parts["first_params"]["policy/params/hidden_0/kernel"]
    np.testing.assert_array_equal(kernel, weights.policy["params"]["hidden_0"]["kernel"])


def test_format_2_keeps_the_unshifted_envs_that_it_rounded_up_to(point, cli, tmp_path):
    """Of 16 envs, a share of 0.14 means 3 in format 2, and 2 in format 3."""
    flags = "--env-shift=delay=1", "--unshifted-share=0.14", "--num-evals=0", "--num-timesteps=0"
    assert "2 of 16 envs" in cli("train", "--env", point, *flags, "--out=run")[1]
    (file,) = tmp_path.glob("run/checkpoints/*/resume/resume.json")
    record = json.loads(file.read_text())
    del record["unshifted"]
    file.write_text(json.dumps(record | {"format_version": 2}))
    for steps in (toy.STRIDE, 2 * toy.STRIDE):  # and in the checkpoints that follow
        assert "3 of 16 envs" in cli("train", "--resume=run", f"--num-timesteps={steps}")[1]
    assert "4 of 16 envs" in cli("train", "--resume=run", "--unshifted-share=0.26")[1]
