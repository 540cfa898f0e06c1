"""The deploy stacks' configs, beside loops that do what each stack's own code does."""

import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
import toy
import walker
import yaml
from onnx_files import playground_policy, save
from walker import HOME, KD, KP, NAMES, Plain

import ppo_freeze
from ppo_freeze.errors import UsageError, UsageWarning
from ppo_freeze.sim.legged.description import describe
from ppo_freeze.sim.legged.files import read_robot

MOTORS = [f"{name}_hip" for name in walker.CORNERS]
MAPPING = [MOTORS.index(name) for name in NAMES]
ACTIONS = 1.5 * np.sin(np.arange(20).reshape(5, 4))
COMMAND = {"forward": 0.4, "sideways": -0.2, "turn": 0.3}
TOLD = np.array([*COMMAND.values()])
SAR = {
    "model_name": "policy.onnx",
    "num_observations": 21,
    "observations": ["commands", "ang_vel", "gravity_vec", "dof_pos", "dof_vel", "actions"],
    "observations_history": [0, 1, 2],
    "observations_history_priority": "time",
    "clip_obs": 0.7,
    "clip_actions_lower": [-1, -0.5, -1, -0.3],
    "clip_actions_upper": [0.4, 1, 0.6, 1],
    "rl_kp": KP.tolist(),
    "rl_kd": KD.tolist(),
    "num_of_dofs": 4,
    "action_scale": [0.1, 0.2, 0.3, 0.4],
    "ang_vel_scale": 0.25,
    "dof_pos_scale": 2,
    "dof_vel_scale": 0.05,
    "commands_scale": [2, 2, 0.25],
    "default_dof_pos": HOME.tolist(),
    "joint_mapping": MAPPING,
}
SAR_BASE = {
    "dt": 0.005,
    "decimation": 4,
    "num_of_dofs": 4,
    "torque_limits": [0.1] * 4,
    "joint_names": MOTORS,
    "joint_mapping": [0, 1, 2, 3],
}
GYM = {
    "policy_path": "{LEGGED_GYM_ROOT_DIR}/policy.onnx",
    "kps": [20, 21, 22, 23],
    "kds": [0.2, 0.3, 0.4, 0.5],
    "default_angles": [0.1, 0.2, -0.1, -0.2],
    "ang_vel_scale": 0.25,
    "dof_pos_scale": 2,
    "dof_vel_scale": 0.05,
    "action_scale": 0.3,
    "cmd_scale": [2, 2, 0.25],
    "num_actions": 4,
    "num_obs": 23,
}
IN_MUJOCO = {
    "xml_path": "{LEGGED_GYM_ROOT_DIR}/walker.xml",
    "simulation_dt": 0.004,
    "control_decimation": 5,
    "cmd_init": [0.5, 0, 0],
}
ON_ROBOT = {"control_dt": 0.02, "imu_type": "torso", "max_cmd": [0.8, 0.5, 1.5]}
ACTION = {
    "clip": [[-0.2, 0.3]] * 3 + [[-np.inf, np.inf]],
    "joint_names": [".*"],
    "scale": [0.1, 0.2, 0.3, 0.4],
    "offset": HOME.tolist(),
    "joint_ids": "ALL",
}
TERM = {"params": {}, "clip": None, "history_length": 2}
LAB = {
    "joint_ids_map": MAPPING,
    "step_dt": 0.02,
    "stiffness": [20, 21, 22, 23],
    "damping": [0.2, 0.3, 0.4, 0.5],
    "default_joint_pos": HOME.tolist(),
    "commands": {
        "base_velocity": {
            "ranges": {"lin_vel_x": [-0.5, 1], "lin_vel_y": [0, 0], "ang_vel_z": [0, 1]}
        }
    },
    "actions": {"JointPositionAction": ACTION},
    "observations": {
        "base_ang_vel": TERM | {"clip": [-1, 2], "scale": [0.1, 0.2, 0.3]},
        "gait_phase": TERM | {"params": {"period": 0.6}},
        "joint_pos": TERM | {"params": {"asset_cfg": {"joint_ids": [2, 0]}}},
        "scale_first": True,
        "joint_vel_rel": TERM | {"clip": [-1, 2], "scale": [0.5] * 4},
        "last_action": TERM | {"history_length": 1},
    },
}


def written(folder, place, config):
    (folder / "walker.xml").write_text(walker.xml())
    path = folder / place
    path.parent.mkdir(parents=True, exist_ok=True)
    text = yaml.safe_dump(config, sort_keys=False)
    path.write_text(text.replace("ALL", "!!python/object/apply:builtins.slice [null, null, null]"))
    return str(path)


def sar(folder, **changes):
    written(folder, "policy/dog/base.yaml", {"dog": SAR_BASE})
    return written(folder, "policy/dog/gaits/trot/config.yaml", {"dog/gaits/trot": SAR | changes})


def gym(folder, **changes):
    own = {} if "control_dt" in changes else IN_MUJOCO
    return written(folder, "deploy/deploy_mujoco/configs/dog.yaml", GYM | own | changes)


def lab(folder, **changes):
    return written(folder, "v0/params/deploy.yaml", LAB | changes)


def load(folder, path):
    return ppo_freeze.load_env(
        path, model=str(folder / "walker.xml"), commands=COMMAND, start={"joints": 0}
    )


def steps(env, monkeypatch):
    """Yields each state, what plain MuJoCo reads of it, and the action that led there."""
    states = walker.tumbled(env, monkeypatch, ACTIONS)
    for state, action in zip(states, [np.zeros(4), *ACTIONS], strict=True):
        yield state, Plain(state.pipeline_state.qpos, state.pipeline_state.qvel).readings(), action


def gains(env):
    return -env.mj_model.actuator_biasprm[:, 1:3].T


def test_rl_sar_clips_after_scaling_and_starts_its_history_as_zeros(tmp_path, monkeypatch):
    env, history = load(tmp_path, sar(tmp_path)), np.zeros((3, 21))
    np.testing.assert_allclose(gains(env)[:, MAPPING], [KP, KD])
    for number, (state, now, action) in enumerate(steps(env, monkeypatch)):
        action = np.clip(action, SAR["clip_actions_lower"], SAR["clip_actions_upper"])
        body = [TOLD * [2, 2, 0.25], 0.25 * now["angular_velocity"], now["gravity"]]
        joints = [2 * now["joint_positions"], 0.05 * now["joint_velocities"], action]
        history = np.vstack([np.hstack(body + joints).clip(-0.7, 0.7), history[:-1]])
        np.testing.assert_allclose(state.obs["state"], history.ravel(), atol=1e-5)
        if number:
            targets = HOME + action * SAR["action_scale"]
            np.testing.assert_allclose(state.pipeline_state.ctrl[MAPPING], targets, atol=1e-6)


@pytest.mark.parametrize("changes", [{}, ON_ROBOT], ids=["mujoco", "real"])
def test_unitree_rl_gym_has_its_scripts_observation(tmp_path, monkeypatch, changes):
    env = load(tmp_path, gym(tmp_path, **changes))
    assert env.dt == pytest.approx(0.02)
    np.testing.assert_allclose(gains(env), [GYM["kps"], GYM["kds"]])
    for number, (state, now, action) in enumerate(steps(env, monkeypatch)):
        data, angle = state.pipeline_state, 2 * np.pi * number * 0.02 / 0.8
        body = [0.25 * now["angular_velocity"], now["gravity"], TOLD * [2, 2, 0.25]]
        joints = [2 * (data.qpos[7:] - GYM["default_angles"]), 0.05 * data.qvel[6:], action]
        expected = np.hstack([*body, *joints, np.sin(angle), np.cos(angle)])
        np.testing.assert_allclose(state.obs["state"], expected, atol=1e-5)
        if number:
            np.testing.assert_allclose(data.ctrl, GYM["default_angles"] + 0.3 * action, atol=1e-6)


def test_unitree_rl_lab_has_gains_by_motor_and_clips_as_each_term_says(tmp_path, monkeypatch):
    env, before = load(tmp_path, lab(tmp_path)), None
    np.testing.assert_allclose(gains(env), [LAB["stiffness"], LAB["damping"]])
    for number, (state, now, action) in enumerate(steps(env, monkeypatch)):
        angle = 2 * np.pi * number * 0.02 / 0.6
        terms = [
            now["angular_velocity"].clip(-1, 2) * [0.1, 0.2, 0.3],
            [np.sin(angle), np.cos(angle)],
            (now["joint_positions"] + HOME)[[2, 0]],
            (0.5 * now["joint_velocities"]).clip(-1, 2),
        ]
        expected = [np.hstack(pair) for pair in zip(before or terms, terms, strict=True)]
        np.testing.assert_allclose(state.obs["state"], np.hstack([*expected, action]), atol=1e-5)
        before = terms
        if number:
            targets = (HOME + action * ACTION["scale"]).clip(*np.transpose(ACTION["clip"]))
            np.testing.assert_allclose(state.pipeline_state.ctrl[MAPPING], targets, atol=1e-6)


def test_both_stacks_wheels_get_a_velocity(tmp_path):
    legs = {"scale": [0.25] * 3, "offset": HOME[:3].tolist(), "joint_ids": [0, 1, 2]}
    wheel = {"scale": [5], "offset": [0], "joint_ids": [3]}
    actions = {"JointPositionAction": legs, "JointVelocityAction": wheel}
    for path in (
        sar(tmp_path, wheel_indices=[3], rl_kp=[20, 20, 20, 0], action_scale=[0.25] * 3 + [5]),
        lab(tmp_path, actions=actions, stiffness=[20, 0, 20, 20]),
    ):
        env = load(tmp_path, path)
        assert env._robot.is_wheel.tolist() == [False, False, False, True]
        assert read_robot(path, {}).description.widest_scale == 0.25


@pytest.mark.parametrize("stack", [sar, gym, lab])
def test_inspect_prints_a_toml_file_of_the_same_robot(cli, tmp_path, stack):
    path, model = stack(tmp_path), tmp_path / 'a "b".xml'
    status, text, _ = cli("inspect", path, "--env-args", f"model={model}")
    assert status == 0
    assert describe(tomllib.loads(text), {}) == read_robot(path, {"model": model}).description


def test_the_configs_policy_is_the_frozen_base_unless_there_is_another_start(tmp_path):
    path = gym(tmp_path)
    with pytest.raises(
        UsageError, match=r"dog\.yaml names the policy .*policy\.onnx, which is not"
    ):
        toy.resolved(env=path)
    policy = str(save(playground_policy(23, 4), tmp_path / "policy.onnx"))
    chosen = toy.resolved(env=path, env_shift="delay=1")
    assert (chosen["base"], list(chosen["freeze"])) == (policy, ["Encoder_0", "BCModel_0"])
    assert chosen["unshifted_share"]  # the recipe of a repair
    assert not toy.resolved(env=path, freeze="none").get("freeze")
    for other in ({"base": "none"}, {"init_from": policy}):
        chosen = toy.resolved(env=path, **other)
        assert not (chosen.get("base") or chosen.get("freeze"))


def terms(**more):
    return {"observations": LAB["observations"] | more}


def action(**changes):
    return {"actions": {"JointPositionAction": ACTION | changes}}


@pytest.mark.parametrize(
    ("stack", "changes", "message"),
    [
        (sar, {"use_pmtg": True}, "use_pmtg: not supported"),
        (sar, {"observations": ["phase"]}, "observations: no supported term is named 'phase'"),
        (sar, {"observations_history": [0, 2]}, "observations_history: expected the last steps"),
        (sar, {"num_observations": 20}, "num_observations: it is 20, but the terms add up to 21"),
        (sar, {"rl_kp": [1, 2]}, "rl_kp: expected a list of 4, got 2"),
        (
            sar,
            {"joint_mapping": [0, 1, 2, 4]},
            "joint_mapping: expected a whole number from 0 to 3",
        ),
        (sar, {"ang_vel_scale": None}, "ang_vel_scale: it is missing"),
        (gym, {"lin_vel_scale": 2}, "lin_vel_scale: not supported"),
        (gym, {"num_obs": 24}, "num_obs: it is 24, but the script builds 23"),
        (gym, ON_ROBOT | {"arm_waist_target": [0, 1]}, "arm_waist_target: a model of the legs"),
        (lab, {"stiffness": [1, 2, 3]}, "stiffness: .* none for the motor 3"),
        (lab, terms(**{"a.py:f": TERM}), "observations.a.py:f: no supported term"),
        (lab, terms(last_action=TERM | {"noise": 1}), "observations.last_action.noise: not supp"),
        (lab, terms(use_gym_history=True), "use_gym_history: it needs the same history_length"),
        (lab, action(offset=[0] * 4), "actions.JointPositionAction.offset: it must be default"),
        (lab, action(joint_ids=[1, 0, 2, 3]), "JointPositionAction.joint_ids: the actions must"),
        (lab, {"actions": {"JointEffortAction": ACTION}}, "no supported action is named"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused_by_name(tmp_path, stack, changes, message):
    with pytest.raises(UsageError, match=rf"^`env`: \w+\.yaml: .*{message}"):
        read_robot(stack(tmp_path, **changes), {})


BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(25))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("step_dt: !!python/object/apply:os.mkdir [ran]", "not a deploy config of rl_sar"),
        ("joint_ids_map: !!python/object/apply:os.mkdir [ran]", "joint_ids_map: expected a whole"),
        ("a: 1\na: 2", "the key 'a' is there twice"),
        ("a: [1", "cannot read .* as YAML"),
        ("a: !!bool perhaps", "cannot read .* as YAML"),
        ("", "expected keys"),
        ("a: &a [*a]", "nested"),
        (BOMB, "over 100,000 values"),
        ("dog/trot: {num_of_dofs: 4}", r"there is no .*base\.yaml"),
    ],
    ids=lambda value: value[:20],
)
def test_yaml_is_only_ever_data(tmp_path, monkeypatch, text, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(UsageError, match=message):
        ppo_freeze.load_env("config.yaml")
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_a_run_outlives_its_deploy_folder(tmp_path):
    path, run = sar(tmp_path), tmp_path / "run"
    policy = save(playground_policy(63, 4), tmp_path / "policy/dog/gaits/trot/policy.onnx")
    small = {"num_envs": 8, "batch_size": 8, "num_minibatches": 1, "unroll_length": 4}
    small |= {"physics": "mujoco", "run_evals": False, "check": False, "verbose": False}
    args = {"model": str(tmp_path / "walker.xml")}
    ppo_freeze.finetune(path, env_args=args, num_timesteps=32, out=run, **small)
    written(tmp_path, "policy/dog/base.yaml", {"dog": SAR_BASE | {"decimation": 8}})
    policy.unlink()
    with pytest.warns(UsageWarning, match=r"base\.yaml has changed .* own copy is used") as warned:
        resumed = ppo_freeze.finetune(resume=run, num_timesteps=64)
    assert not [x for x in warned if "unused" in str(x.message)]
    assert resumed.summary["env_steps"] == 64
    shutil.rmtree(tmp_path / "policy")
    assert ppo_freeze.export_policy(run, out=tmp_path / "new.onnx").path.exists()


def test_rl_sars_velocity_is_refused_since_the_robot_never_gets_it(tmp_path):
    with pytest.raises(UsageError, match="zeros for lin_vel"):
        read_robot(sar(tmp_path, observations=["lin_vel"], lin_vel_scale=2), {})


def test_another_configs_policy_is_not_checked_under_conventions_that_it_lacks(tmp_path):
    (tmp_path / "other").mkdir()
    ours, theirs = sar(tmp_path), sar(tmp_path / "other", joint_mapping=[0, 1, 2, 3])
    for path in (ours, theirs):
        save(playground_policy(63, 4), Path(path).with_name("policy.onnx"))
    with pytest.raises(UsageError, match=r"`against`: .* another joints\.names"):
        ppo_freeze.check_policy(ours, against=theirs, env_args={"model": tmp_path / "walker.xml"})


def test_a_base_in_the_place_of_a_configs_policy_is_frozen_too(tmp_path):
    path, base = sar(tmp_path), str(save(playground_policy(63, 4), tmp_path / "other.onnx"))
    assert list(toy.resolved(env=path, base=base)["freeze"]) == ["Encoder_0", "BCModel_0"]
    with pytest.raises(UsageError, match="policy has no effect beside `base`"):
        toy.resolved(env=path, base=base, env_args={"policy": base})
    config = tmp_path / "run.toml"
    config.write_text(f"env = {path!r}\nenv_args = {{ policy = 'other.onnx' }}")
    assert toy.resolved(config=config)["base"] == base


def test_aliases_that_spell_out_to_much_text_are_refused(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text(f"a: &a {'x' * 10_000}\nb: [{'*a,' * 2000}]")
    with pytest.raises(UsageError, match="10,000,000 characters"):
        read_robot(str(path), {})
