"""The check and its disturbances on a legged robot, beside a plain MuJoCo loop."""

import jax
import numpy as np
import pytest
import walker
from brax.envs.base import Wrapper
from onnx_files import Net, save

import ppo_freeze
from ppo_freeze.errors import UsageError
from ppo_freeze.sim.shifts.applied import shifted

KEYS = jax.random.split(jax.random.PRNGKey(0), 400)
TERMS = [{"name": "command", "scale": [2, 2, 0.25]}, {"name": "joint_velocities", "scale": 0.05}]
FILE = {
    "observation": {"terms": [*TERMS, "last_action"], "history": 2, "order": "newest_first"},
    "commands": {"forward": 0.3, "sideways": 0.4, "turn": 0.2},
    "start": {"joints": 0},
}
WIDTH = 3 + 4 + 4


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return walker.write(tmp_path_factory.mktemp("walker"), **FILE)


@pytest.fixture(scope="module")
def env(file):
    return ppo_freeze.load_env(file)


def starts(env, shift):
    """[episode, age, entry], and the states."""
    states = jax.jit(jax.vmap(shifted(env, shift).reset))(KEYS)
    return np.array(states.obs["state"]).reshape(len(KEYS), 2, WIDTH), states


def constant(path, action):
    net = Net()
    hidden = net.Tanh(net.dense("obs", 2 * WIDTH, 2))
    last = net.Gemm(hidden, np.zeros((2, 4), np.float32), np.float32(action))
    return save(net.model({"obs": [1, 2 * WIDTH]}, {"action": last}), path)


def test_noise_is_so_many_times_a_sensors_and_only_on_what_is_sensed(env):
    seen, states = starts(env, "noise=2")
    clean, clean_states = starts(env, "noise=0")
    errors = (seen - clean)[:, 0]
    assert np.abs(errors[:, 3:7]).max() == pytest.approx(2 * 1.5 * 0.05, rel=0.01)
    assert not errors[:, :3].any()
    assert not errors[:, 7:].any()
    np.testing.assert_array_equal(
        states.obs["privileged_state"], clean_states.obs["privileged_state"]
    )


def test_a_share_of_episodes_is_told_to_stand_in_its_whole_history(env):
    seen, states = starts(env, "standing=0.25")
    stands = ~np.any(states.info["command"], axis=1)
    assert stands.mean() == pytest.approx(0.25, abs=0.06)
    assert not seen[stands, :, :3].any()
    assert not states.obs["privileged_state"][stands, 9:12].any()
    np.testing.assert_allclose(seen[~stands, :, :3] - [0.6, 0.8, 0.05], 0, atol=1e-6)


def test_a_share_of_episodes_starts_with_zeros_before_its_first_readings(env):
    seen, _ = starts(env, "empty_history=0.5")
    empty = ~seen[:, 1].any(axis=1)
    assert empty.mean() == pytest.approx(0.5, abs=0.07)
    np.testing.assert_array_equal(seen[:, 0], starts(env, "noise=0")[0][:, 0])


def test_a_robot_with_no_history_refuses_an_empty_one(tmp_path):
    with pytest.raises(UsageError, match="has a history"):
        ppo_freeze.load_env(walker.write(tmp_path), shift="empty_history=1")


@pytest.mark.slow
def test_the_rows_are_what_a_plain_mujoco_loop_measures(file, env, tmp_path):
    lean = [0.4, 0.4, 0.4, 0.4]
    base, tuned = constant(tmp_path / "a.onnx", [0, 0, 0, 0]), constant(tmp_path / "b.onnx", lean)
    check = ppo_freeze.check_policy(tuned, against=base, env=file, env_shift="strength=0.8")
    rows = {(row["condition"], row["measure"]): row for row in check.rows}
    assert check["physics"] == "mujoco"
    assert len({condition for condition, _ in rows}) == 7
    for condition, strength in (("with strength=0.8", 0.8), ("without the shift", 1)):
        plain = walker.Plain(env.reset(KEYS[0]).pipeline_state.qpos, 0)
        errors, torques = [], []
        for _ in range(300):
            plain.step(np.array(lean), strength)
            torques.append(plain.lagging()["torques"])
            errors.append(np.linalg.norm(plain.readings()["linear_velocity"][:2] - [0.3, 0.4]))
        assert rows[condition, "velocity error"]["tuned"] == pytest.approx(
            np.mean(errors), rel=1e-3
        )
        effort = np.sqrt(np.mean(np.square(torques)))
        assert rows[condition, "effort"]["tuned"] == pytest.approx(effort, rel=0.01)
    (pushed,) = (row for (name, _), row in rows.items() if name.startswith("under pushes"))
    assert 0.1 < pushed["base"] < 0.6
    assert rows["when told to stand", "drift"]["base"] < 0.005
    assert check["repaired"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("action", "symptom"),
    [([4, 4, 4, 4], "it falls after"), ([0, 0, 0, 0], "m/s off its commands")],
)
def test_a_base_that_fails_without_the_shift_stops_the_run(cli, file, tmp_path, action, symptom):
    flags = "--env", file, "--base", constant("base.onnx", action), "--env-shift", "mass=1.1"
    flags += "--physics", "mujoco", "--num-envs", 16, "--num-eval-envs", 4, "--episode-length", 250
    flags += "--num-timesteps", 1, "--batch-size", 2, "--out", "run"
    status, _, err = cli("train", *flags)
    assert (status, symptom in err, "joints.names" in err) == (2, True, True)
    assert not (tmp_path / "run").exists()
    assert cli("train", *flags, "--base-may-fail", "--no-check")[0] == 0


@pytest.mark.slow
def test_noise_leaves_a_wrappers_observation_in_place(env):
    class Reversed(Wrapper):
        def reset(self, rng):
            state = self.env.reset(rng)
            return state.replace(obs=state.obs | {"state": state.obs["state"][::-1]})

    seen = shifted(Reversed(env), "noise=1").reset(KEYS[0]).obs["state"]
    np.testing.assert_array_equal(seen, env.reset(KEYS[0]).obs["state"][::-1])
