"""The rarer terms and kinds of action, and the user's own functions. No physics is compiled."""

import jax
import mujoco
import numpy as np
import pytest
import walker
from scipy.spatial.transform import Rotation
from walker import JOINTS, NAMES, write, xml

import ppo_freeze
from ppo_freeze.errors import UsageError
from ppo_freeze.sim.shifts.applied import shifted
from ppo_freeze.sim.source import source_of
from ppo_freeze.store.inputs import RobotFiles

ACTIONS = np.sin(np.arange(16).reshape(4, 4))
OWN = """
import jax.numpy as jnp

def speed(terms):
    return jnp.stack([jnp.linalg.norm(terms["command"]), terms["seconds"][0]])

def kicks(terms):
    return jnp.sum(terms["last_action"] ** 2)

def branching(terms):
    return 1.0 if terms["height"][0] > 0 else 0.0
"""
HEAD = """<body name="neck" euler=".3 0 .5"><joint axis="0 .6 .8" ref=".2"/><joint axis="1 0 0"/>
  <geom size=".01"/><site name="imu" euler="0 1 .2"/></body><body name="fl_leg" """


def load(folder, mjcf=None, **table):
    (folder / "own.py").write_text(OWN)
    return ppo_freeze.load_env(write(folder, mjcf, start={"joints": 0}, **table))


def test_an_imu_reads_as_mujocos_site_does(tmp_path, monkeypatch):
    observation = {"terms": ["angular_velocity", "gravity", "euler_angles"], "imu": "imu"}
    env = load(tmp_path, xml().replace('<body name="fl_leg" ', HEAD), observation=observation)
    model, data, velocity = env.mj_model, mujoco.MjData(env.mj_model), np.zeros(6)
    for state in walker.tumbled(env, monkeypatch, ACTIONS):
        data.qpos, data.qvel = state.pipeline_state.qpos, state.pipeline_state.qvel
        mujoco.mj_forward(model, data)
        mujoco.mj_objectVelocity(model, data, mujoco.mjtObj.mjOBJ_SITE, 0, velocity, 1)
        frame = data.site_xmat.reshape(3, 3)
        expected = [velocity[:3], -frame[2], Rotation.from_matrix(frame).as_euler("xyz")]
        np.testing.assert_allclose(state.obs["state"], np.hstack(expected), atol=1e-5)
        # Rewards and the critic have the base's.
        np.testing.assert_allclose(state.obs["privileged_state"][3:6], data.qvel[3:6])


def test_clocks_filters_relative_targets_and_own_functions(tmp_path, monkeypatch):
    env = load(
        tmp_path,
        joints=JOINTS | {"action_filter": 0.8, "relative_to": "position"},
        observation={"terms": ["feet_clock", "last_action", "filtered_action", "own.py:speed"]},
        commands={"forward": 0.3, "sideways": 0.4, "turn": 0},
        gait={"period": 0.3, "rest": 0.01},
        rewards={"own": {"own.py:kicks": -0.5}},
    )
    states, filtered, plain = walker.tumbled(env, monkeypatch, ACTIONS), 0, walker.Plain(0, 0)
    for number, action in enumerate(ACTIONS, 1):
        state, filtered = states[number], 0.8 * filtered + 0.2 * action
        phases = 2 * np.pi * number * 0.02 / 0.3 + np.array([0, np.pi])
        expected = [np.cos(phases), np.sin(phases), action, filtered, 0.5, number * 0.02]
        np.testing.assert_allclose(state.obs["state"], np.hstack(expected), atol=1e-5)
        plain.data.qpos = states[number - 1].pipeline_state.qpos
        targets = plain.joints("qpos") + 0.25 * filtered
        np.testing.assert_allclose(state.pipeline_state.ctrl[plain.motors], targets, atol=1e-6)
        assert state.metrics["reward/kicks"] == pytest.approx(-0.5 * 0.02 * np.sum(action**2))


@pytest.mark.parametrize(
    ("gait", "clocks"), [({}, [0] * 6), ({"rest_phase": 0.5}, [0, -1, -1, -1, 0, 0])]
)
def test_a_robot_that_is_told_to_stand_has_a_stopped_clock(tmp_path, gait, clocks):
    observation = {"terms": ["clock", "feet_clock", "own.py:speed"], "history": 2, "start": "zeros"}
    env = load(tmp_path, observation=observation, gait={"rest": 0.1} | gait)
    state = jax.jit(shifted(env, "standing=1").reset)(jax.random.PRNGKey(0))
    np.testing.assert_allclose(state.obs["state"], [0] * 8 + clocks + [0, 0], atol=1e-6)


def torques(env, ctrl):
    data = mujoco.MjData(env.mj_model)
    data.qpos[7:], data.qvel[6:], data.ctrl = 0.1, 0.5, ctrl
    mujoco.mj_forward(env.mj_model, data)
    return data.qfrc_actuator[6:]


def test_a_position_and_a_velocity_actuator_are_one_servo(tmp_path):
    pair = (
        '<velocity joint="{0}_hip" kv="0.1" gear="2"/><position joint="{0}_hip" kp="30" kv=".2"/>'
    )
    env = load(tmp_path, xml("".join(map(pair.format, walker.CORNERS))), joints={})
    np.testing.assert_allclose(torques(env, [0.3] * 4), 30 * 0.2 - (0.4 + 0.2) * 0.5)


def test_a_wheel_gets_a_velocity_and_shows_no_angle(tmp_path, monkeypatch):
    joints = JOINTS | {"wheels": ["fl_hip"], "kp": [20, 0, 20, 20], "action_scale": 5}
    env = load(tmp_path, joints=joints, observation={"terms": ["joint_positions"]})
    state = walker.tumbled(env, monkeypatch, ACTIONS)[-1]
    wheel = NAMES.index("fl_hip")
    assert np.flatnonzero(state.obs["state"] == 0).tolist() == [wheel]
    expected = walker.KD[wheel] * (5 * ACTIONS[-1, wheel] - 0.5)
    assert torques(env, state.pipeline_state.ctrl)[0] == pytest.approx(expected)
    assert "reward/slip" not in state.metrics


@pytest.mark.parametrize(("timestep", "expected"), [(0.005, 0.005), (0.003, 0.02 / 7)])
def test_a_period_is_whole_physics_steps(tmp_path, timestep, expected):
    env = load(tmp_path, xml().replace("0.005", str(timestep)), physics={"period": 0.02})
    assert (env.mj_model.opt.timestep, env.dt) == pytest.approx((expected, 0.02))


def test_a_run_never_takes_its_functions_from_a_copy(tmp_path):
    inputs = source_of(load(tmp_path, rewards={"own": {"own.py:kicks": 1}})).inputs
    (tmp_path / "own.py").write_text(OWN + "# edited")
    assert [x.content for x in inputs["env"] if x.path.name == "own.py"] == [None]
    files = RobotFiles.to_restore(inputs, tmp_path / "run", {})
    with pytest.raises(UsageError, match=r"own\.py has changed since"), files.restored({}):
        pass


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"joints": JOINTS | {"kp": 0}}, "must be 0 for joints.wheels and above 0"),
        ({"joints": JOINTS | {"wheels": [0]}}, "24 for 'fl_hip'"),
        ({"joints": JOINTS | {"names": [0, 4]}}, "there is no motor 4, as the model has 4"),
        ({"joints": JOINTS | {"target_clip": [[0, 1]]}}, "expected one number or 4 ranges"),
        ({"physics": {"period": 0.02, "timestep": 0.003}}, "0.02 s are not 7 steps"),
        ({"observation": {"imu": "trunc"}}, "Did you mean 'trunk'"),
        ({"observation": {"imu": "trunk", "terms": ["clock"]}}, "imu has no effect"),
        ({"observation": {"start": "zeros"}}, "start has no effect"),
        ({"observation": {"terms": [{"name": "gravity", "entries": [3]}]}}, "only 3 numbers"),
        ({"observation": {"terms": ["own.py:sped"]}}, "Did you mean 'speed'"),
        ({"observation": {"terms": ["own.py:branching"]}}, "own.py:branching fails under jax.jit"),
        ({"rewards": {"own": {"own.py:speed": 1}}}, "must return one number, not 2"),
        ({"gait": {"rest_phase": 0.5}}, "rest_phase has no effect"),
    ],
)
def test_a_mistake_is_named(tmp_path, table, message):
    with pytest.raises(UsageError, match=message):
        load(tmp_path, **table)
