"""The run folders in tests/data/format_2 open, act as they did, and resume."""

import json
import shutil

import numpy as np
import pytest
import toy

import ppo_freeze
from ppo_freeze.resolve.playback import Opened, resolve_playback
from ppo_freeze.store.policy import read_policy
from ppo_freeze.store.resume import read_resume

slow = pytest.mark.slow


@pytest.fixture
def expected(root, tmp_path):
    """Lays the runs and their files in `tmp_path`, and gives what was recorded of them."""
    shutil.copytree(root / "tests/data/format_2", tmp_path, dirs_exist_ok=True)
    shutil.copy(toy.__file__, tmp_path)
    for file in [*tmp_path.rglob("config.toml"), *tmp_path.rglob("policy.json")]:
        file.write_text(file.read_text().replace("/PROJECT", tmp_path.as_posix()))
    return json.loads((tmp_path / "expected.json").read_text())


def episode(run, observations):
    policy, actions = ppo_freeze.load_policy(run), []
    state = policy.initial_state()
    for obs in np.float32(observations):
        action, state = policy.step(obs, state)
        actions.append(action)
    return np.array(actions)


@pytest.mark.parametrize("name", ["imported", "lora", "memory", "robot"])
def test_a_run_opens_and_acts_as_it_did(expected, cli, tmp_path, name):
    """The last observation is far from any in training, so a new clip or bound would show."""
    actions = episode(tmp_path / name, expected[name]["observations"])
    np.testing.assert_allclose(actions, expected[name]["actions"], rtol=1e-5, atol=1e-5)
    assert cli("inspect", name)[0] == 0


@pytest.mark.parametrize(
    "name", ["imported", pytest.param("lora", marks=slow), pytest.param("memory", marks=slow)]
)
def test_a_run_goes_on_as_it_would_have(expected, cli, tmp_path, name):
    status, output, error = cli("train", "--resume", name, "--num-timesteps", 3 * toy.STRIDE)
    assert (status, error) == (0, "")
    assert "fresh episodes" not in output
    actions = episode(tmp_path / name, expected[name]["observations"])
    np.testing.assert_allclose(actions, expected[name]["resumed"], rtol=1e-3, atol=1e-4)


def test_a_plain_env_that_was_delayed_is_still_the_same_env(expected, cli, tmp_path):
    """Format 2 recorded the delay's wrapper as the class of such an env."""
    for file in tmp_path.glob("imported/checkpoints/*/policy/policy.json"):
        record = json.loads(file.read_text())
        record["traits"]["environment"] = "ActionDelay"
        file.write_text(json.dumps(record))
    assert cli("train", "--resume=imported")[::2] == (0, "")


@slow
@pytest.mark.parametrize("name", ["imported", "lora", "memory"])
def test_a_run_scores_what_it_did_and_exports(expected, cli, tmp_path, name):
    status, output, _ = cli("eval", name)
    assert status == 0
    assert f" {toy.summary(tmp_path / name)['final_return']:.3g} (standard" in output
    assert cli("export", name)[0] == 0


def test_a_robot_is_known_to_have_had_its_meshes(expected, tmp_path):
    assert read_policy(tmp_path / "robot", "run").env_details["physics.meshes"] == "model"


def test_a_run_is_not_taken_for_the_policy_that_its_env_args_name(expected, cli):
    status, _, error = cli("eval", "robot", "--env-args", "policy=imported")
    assert (status, "policy can have no effect" in error) == (2, True)


@slow
def test_an_edit_of_a_robots_file_is_named_though_the_run_has_no_copy(expected, tmp_path):
    with (tmp_path / "walker.toml").open("a") as file:
        file.write("[rewards]\nalive = 3\n")
    with pytest.warns(UserWarning, match="rewards.alive was 0.5 and is 3"):
        resolve_playback(Opened.read({"run": tmp_path / "robot"}))


@slow
def test_a_shifted_robot_goes_on_with_its_weights_and_its_optimizer(expected, cli, tmp_path):
    status, _, error = cli("train", "--resume", "robot", "--num-timesteps", 120)
    assert (status, error) == (0, "")
    assert [row["env_steps"] for row in toy.rows(tmp_path / "robot")] == [0, 40, 80, 120]
    before, after = (
        read_resume(tmp_path / f"robot/checkpoints/{step:012d}/resume", {}).parts["learner"]
        for step in (80, 120)
    )
    (count,) = [name for name in before if name.endswith("count")]
    assert (before[count], after[count]) == (2, 3)
    moves = [abs(after[x] - before[x]).max() for x in before if x.startswith("params/")]
    assert 0 < max(moves) < 0.011  # one step of Adam, at a rate of 0.01
