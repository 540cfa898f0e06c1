"""The robot's env in motion, beside a plain MuJoCo loop, and through the commands."""

import jax
import mujoco
import numpy as np
import onnxruntime
import pytest
import walker
from onnx_files import playground_policy, save
from walker import Plain, write

import ppo_freeze
from ppo_freeze.sim.simulation import Simulation

COMMAND, PERIOD, DT = np.array([0.4, -0.2, 0.3]), 0.3, 0.02
SCALES = {
    "joint_velocities": 0.05,
    "command": [2, 2, 0.25],
    "gravity": 1,
    "angular_velocity": 0.25,
    "linear_velocity": 2,
    "clock": 1,
    "last_action": 1,
    "height": 1,
    "joint_positions": 1,
}
FILE = {
    "joints": walker.JOINTS | {"action_clip": 0.9},
    "physics": {"solver": "model"},
    "observation": {"terms": [{"name": k, "scale": x} for k, x in SCALES.items()], "history": 2},
    "commands": dict(zip(("forward", "sideways", "turn"), COMMAND.tolist(), strict=True)),
    "gait": {"period": PERIOD, "lift": 0.02},
    "rewards": {"joint_velocity": -0.001, "air_time": 1},
    "randomization": {"payload": [0.5, 1], "friction": [0.3, 0.6], "strength": [0.6, 0.9]},
}


@pytest.fixture(scope="module")
def stepped(tmp_path_factory):
    env = ppo_freeze.load_env(write(tmp_path_factory.mktemp("walker"), **FILE))
    return jax.jit(env.reset)(jax.random.PRNGKey(0)), jax.jit(env.step)


@pytest.fixture(scope="module")
def walks(stepped):
    """Each step of the env, with what plain MuJoCo has after the same actions."""
    state, step = stepped
    shares = jax.device_get(state.info["shift_0"]["shares"])
    friction, payload = 0.3 + 0.3 * shares[0], 0.5 + 0.5 * shares[1]
    strengths = 0.6 + 0.3 * shares[2]
    assert len(set(strengths)) == 4
    plain = Plain(state.pipeline_state.qpos, state.pipeline_state.qvel)
    plain.model.body("trunk").mass += payload
    plain.model.geom_friction *= friction
    mujoco.mj_setConst(plain.model, mujoco.MjData(plain.model))
    action, rows = np.zeros(4), []
    for number in range(25):
        if number:
            asked = np.float32(1.2 * np.sin(0.7 * number + np.arange(4)))
            state, action = step(state, asked), np.clip(asked, -0.9, 0.9)
            plain.step(action, strengths[plain.motors])
        angle = 2 * np.pi * number * DT / PERIOD
        own = {"command": COMMAND, "last_action": action, "clock": [np.sin(angle), np.cos(angle)]}
        rows.append((jax.device_get(state), plain.lagging() | plain.readings() | own))
    return rows


def test_observations_are_those_of_a_plain_mujoco_loop(walks):
    frames = [np.hstack([np.multiply(x[k], SCALES[k]) for k in SCALES]) for _, x in walks]
    assert np.ptp(frames, axis=0)[7:16].min() > 0.001  # the base moves in every way
    for (state, _), before, now in zip(walks, [frames[0], *frames], frames, strict=False):
        np.testing.assert_allclose(state.obs["state"], np.hstack([before, now]), atol=2e-3)


def test_rewards_and_errors_are_those_of_a_plain_mujoco_loop(walks):
    flights = np.zeros(4)
    for number in range(1, len(walks)):
        (state, now), (_, before) = walks[number], walks[number - 1]
        error = np.linalg.norm(now["linear_velocity"][:2] - COMMAND[:2])
        turn = abs(now["angular_velocity"][2] - COMMAND[2])
        heights, was_down = now["feet"][:, 2] - 0.02, before["feet"][:, 2] < 0.025
        down, phases = heights < 0.005, (number * DT / PERIOD + np.array([0, 0.5, 0.5, 0])) % 1
        arcs = np.where(phases > 0.55, np.sin(np.pi * (phases - 0.55) / 0.45), 0)
        slides = (now["feet"] - before["feet"])[down & was_down, :2] / DT
        expected = {
            "velocity": 2 * np.exp(-(error**2) / 0.16),
            "turn": np.exp(-(turn**2) / 0.25),
            "alive": 0.5,
            "gait": np.mean(np.exp(-4 * (heights.clip(0) / 0.02 - arcs) ** 2)),
            "air_time": np.sum((flights - 0.15)[down & ~was_down]),
            "vertical_velocity": -(now["linear_velocity"][2] ** 2),
            "rocking": -0.05 * np.sum(now["angular_velocity"][:2] ** 2),
            "tilt": -5 * np.sum(now["gravity"][:2] ** 2),
            "height": -10 * (now["height"][0] - 0.2 * np.cos(0.1) - 0.02) ** 2,
            "pose": -0.2 * np.sum(now["joint_positions"] ** 2),
            "joint_limits": 0,
            "joint_velocity": -0.001 * np.sum(now["joint_velocities"] ** 2),
            "torque": -0.0001 * np.sum(now["torques"] ** 2),
            "action_rate": -0.01 * np.sum((now["last_action"] - before["last_action"]) ** 2),
            "slip": -0.1 * np.sum(slides**2),
        }
        flights = np.where(down, 0, flights + DT)
        ours = {name: state.metrics[f"reward/{name}"] / DT for name in expected}
        assert ours == pytest.approx(expected, rel=0.02, abs=1e-4)
        assert state.reward == pytest.approx(DT * max(sum(expected.values()), 0), abs=2e-4)
        assert state.metrics["velocity_error_per_step"] == pytest.approx(error, abs=2e-3)
        assert state.metrics["turn_error_per_step"] == pytest.approx(turn, abs=2e-3)


@pytest.mark.parametrize(
    ("height", "roll", "fallen"),
    [(1, 0.9, False), (1, 1.1, True), (0.12, 0, False), (0.1, 0, True)],
)
def test_an_episode_ends_at_a_tilt_or_a_low_base(stepped, height, roll, fallen):
    state, step = stepped
    hips = [np.pi / 2 * 0.62] * 4 if height < 1 else [0] * 4
    qpos = np.float32([0, 0, height, np.cos(roll / 2), np.sin(roll / 2), 0, 0, *hips])
    state = state.replace(pipeline_state=state.pipeline_state.replace(qpos=qpos))
    assert step(state, np.zeros(4, np.float32)).done == fallen


def test_a_robot_that_blows_up_gives_bounded_observations(stepped):
    state, step = stepped
    data = state.pipeline_state
    state = state.replace(pipeline_state=data.replace(qvel=data.qvel.at[2].set(1e4)))
    assert np.abs(step(state, np.zeros(4, np.float32)).obs["privileged_state"]).max() == 100


def test_pushes_commands_and_touching_follow_the_file(tmp_path, monkeypatch):
    """With the engine held still, whatever changes is the env's own doing."""
    monkeypatch.setattr(mujoco.mjx, "step", lambda model, data: data)
    path = write(
        tmp_path,
        joints={"names": ["f*"], "kp": {"*": 9}, "kd": {"*": 1}, "home": {"r*": 0.2}},
        pushes={"velocity": 0.5, "seconds": 0.1},
        commands={"seconds": 0.2},
        termination={"touching": ["fl_leg"], "tilt": 4},
    )
    env = ppo_freeze.load_env(path)

    def step(state, height):
        data = state.pipeline_state
        upright = data.xmat.at[:].set(np.eye(3))
        data = data.replace(xpos=data.xpos.at[:, 2].set(height), xmat=upright)
        state = env.step(state.replace(pipeline_state=data), np.array([1.0, -1.0]))
        data = state.pipeline_state
        return state, (data.qvel[:2], data.ctrl, state.info["command"], state.done)

    heights = np.linspace(0.3, 0.1, 500)
    run = jax.jit(lambda key: jax.lax.scan(step, env.reset(key), heights)[1])
    velocity, ctrl, commands, done = jax.device_get(run(jax.random.PRNGKey(0)))
    pushes = np.diff(velocity, axis=0)
    assert pushes.any(axis=1).mean() == pytest.approx(DT / 0.1, abs=0.05)
    assert np.abs(pushes).max() == pytest.approx(0.5, abs=0.02)
    assert np.flatnonzero(np.diff(commands[:, 0])).tolist() == list(range(8, 499, 10))
    np.testing.assert_allclose(ctrl[0], [0.25, -0.25, 0.2, 0.2])
    np.testing.assert_array_equal(done, heights - 0.16 < 0.005)  # the leg's end, not its foot


@pytest.mark.slow
def test_the_whole_step_is_fused_and_is_plain_mujocos_under_a_shift(tmp_path):
    terms = ["joint_positions", {"name": "gravity", "noise": 0.01}, "clock"]
    path = write(tmp_path, observation={"terms": terms}, physics={"iterations": 8})
    env, key = ppo_freeze.load_env(path, shift="strength:fl=0.3"), jax.random.PRNGKey(0)
    episodes, fused, _ = Simulation(100).run(env, 8, key)
    assert fused
    envs, step = jax.jit(episodes.start)(episodes.env.models, key), jax.jit(episodes.step)
    plain = Plain(envs.state.pipeline_state.qpos[0], envs.state.pipeline_state.qvel[0])
    for number in range(15):
        action = np.float32(np.sin(0.7 * number + np.arange(4)))
        envs, _ = step(envs, np.tile(action, (8, 1)))
        plain.step(action, np.where(np.array(walker.NAMES) == "fl_hip", 0.3, 1))
    expected = plain.readings()["joint_positions"]
    np.testing.assert_allclose(envs.state.obs["state"][0, :4], expected, atol=5e-3)


@pytest.mark.slow
@pytest.mark.parametrize("physics", ["mujoco", pytest.param("fused", marks=pytest.mark.by_hand)])
def test_a_run_is_used_and_resumed_from_another_folder(cli, tmp_path, monkeypatch, physics):
    write(tmp_path, model="none")
    save(playground_policy(23, 4), tmp_path / "base.onnx")
    env = "--env=walker.toml", "--env-args=model=walker.xml", "--episode-length=20"
    env += (f"--physics={physics}",)
    sizes = "--num-envs=8", "--batch-size=1", "--num-eval-envs=8", "--num-evals=2"
    repair = "--base=base.onnx", "--env-shift=mass:trunk=2", "--freeze=Encoder_0,BCModel_0"
    assert cli("train", *env, *sizes, *repair, "--num-timesteps=256", "--out=run")[0] == 0
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    for command in (
        "train --resume ../run --num-timesteps 512",
        f"eval ../run --physics {physics}",
        f"collect ../run --episodes 2 --out demos.npz --physics {physics}",
        "export ../run --out policy.onnx",
    ):
        status, printed, error = cli(*command.split())
        assert ("4 of 9 geoms collide" in printed) == command.startswith(("train", "eval"))
        assert (status, "changed" in error) == (0, False), (command, error)
    write(tmp_path, model="none", rewards={"alive": 3})
    status, _, error = cli(
        "train", "--resume=../run", "--num-timesteps=768", "--env=../walker.toml"
    )
    assert (status, "rewards.alive was 0.5 and is 3" in " ".join(error.split())) == (0, True)
    assert onnxruntime.InferenceSession("policy.onnx").get_inputs()[0].shape == [1, 23]
