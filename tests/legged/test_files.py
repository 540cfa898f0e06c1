"""What is made of a robot's two files, and what is refused. No physics is compiled here."""

import re
import tomllib

import jax
import mujoco
import numpy as np
import pytest
import toy
import walker
from onnx_files import playground_policy, save
from walker import JOINTS, write, xml

import ppo_freeze
from ppo_freeze.config.toml_file import read_toml
from ppo_freeze.errors import UsageError
from ppo_freeze.sim.legged.description import describe
from ppo_freeze.sim.legged.files import read_robot
from ppo_freeze.sim.legged.geometry import outline_of
from ppo_freeze.sim.legged.observation import Observer
from ppo_freeze.sim.legged.readings import Readings
from ppo_freeze.sim.legged.robot import build_robot
from ppo_freeze.sim.source import facts_of, source_of

SERVOS = "".join(f'<position joint="{x}_hip" kp="30" kv="1"/>' for x in walker.CORNERS)


def robot_of(folder, mjcf, **table):
    (folder / "model.xml").write_text(mjcf)
    return build_robot(folder / "model.xml", describe(table, {}))


def touching(model, qpos):
    data = mujoco.MjData(model)
    data.qpos = qpos
    mujoco.mj_forward(model, data)
    return {model.geom(max(pair)).name for pair in data.contact.geom}


def test_a_model_with_servos_needs_only_its_path(tmp_path):
    key = '<keyframe><key name="home" qpos="0 0 1 1 0 0 0 .3 .3 -.3 -.3"/></keyframe>'
    env = ppo_freeze.load_env(write(tmp_path, xml(SERVOS, "", key), joints={}))
    facts = facts_of(env)
    parts = "trunk trunk, feet fl_leg, fr_leg, rl_leg, rr_leg"
    assert facts["robot"] == f"4 joints, 50 actions a second, {parts}"
    assert facts["model changed"] == (
        "a floor added; 4 of 9 geoms collide, with the floor only; "
        "iterations 100 to 2; ls_iterations 50 to 5"
    )
    np.testing.assert_allclose(env._robot.home, [0.3, 0.3, -0.3, -0.3])
    assert env._robot.height == pytest.approx(0.2 * np.cos(0.3) + 0.02)
    assert env._reward._phases.tolist() == [0, 0.5, 0.5, 0]  # a trot


def test_only_the_feet_collide_unless_the_models_contacts_are_asked_for(tmp_path):
    sunk = [0, 0, 0.02, 1, 0, 0, 0, 0, 0, 0, 0]
    feet = {f"{name}_foot" for name in walker.CORNERS}
    assert touching(robot_of(tmp_path, xml(SERVOS)).model, sunk) == feet
    whole = robot_of(tmp_path, xml(SERVOS), physics={"contacts": "model", "solver": "model"})
    assert touching(whole.model, sunk) == feet | {""}
    assert (whole.changes, whole.model.opt.iterations) == ([], 100)


def test_feet_that_collide_by_explicit_pairs_are_kept(tmp_path):
    pairs = "".join(f'<pair geom1="floor" geom2="{x}_foot"/>' for x in walker.CORNERS)
    pairs += '<pair geom1="fl_foot" geom2="fr_foot"/>'
    mjcf = xml(SERVOS, extra=f"<contact>{pairs}</contact>")
    mjcf = mjcf.replace("<default>", '<default><geom contype="0" conaffinity="0"/>')
    robot = robot_of(tmp_path, mjcf)
    assert robot.model.npair == 4
    assert len(touching(robot.model, [0, 0, 0.21, 1, 0, 0, 0, 0, 0, 0, 0])) == 4


@pytest.mark.parametrize(
    ("actuators", "limit", "torques"),
    [
        (walker.MOTORS, None, [4, -2, 1, 0]),
        ("", None, [8, -2, 1, 0]),
        (walker.MOTORS, 6, [6, -2, 1, 0]),
    ],
)
def test_torques_follow_the_pd_law_within_the_limit(tmp_path, actuators, limit, torques):
    joints = {"kp": {"*": 10, "fl_*": 20}, "kd": 0.5, "torque_limit": limit}
    model = robot_of(tmp_path, xml(actuators), joints=joints).model
    data = mujoco.MjData(model)
    data.ctrl[0], data.qpos[8], data.qvel[8] = 0.4, 0.2, -2
    mujoco.mj_forward(model, data)
    np.testing.assert_allclose(data.qfrc_actuator[6:], torques)


@pytest.mark.parametrize(("joints", "torque"), [({}, 30 * 0.1), ({"kp": 10}, 10 * 0.4)])
def test_a_servos_range_of_targets_holds_only_with_its_own_gains(tmp_path, joints, torque):
    mjcf = xml(SERVOS.replace("kv=", 'ctrlrange="-0.1 0.1" kv='))
    model = robot_of(tmp_path, mjcf, joints=joints).model
    data = mujoco.MjData(model)
    data.ctrl = 0.4
    mujoco.mj_forward(model, data)
    np.testing.assert_allclose(data.qfrc_actuator[6:], torque)


@pytest.mark.parametrize("integrator", ["Euler", "implicitfast"])
def test_the_fast_solver_damps_a_joint_as_the_models_integrator_does(tmp_path, integrator):
    mjcf = xml(SERVOS).replace("<option", f'<option integrator="{integrator}"')
    mjcf = mjcf.replace("<joint armature", '<joint damping="8" armature')  # too much for explicit
    fast, ends = robot_of(tmp_path, mjcf).model, []
    assert fast.opt.disableflags == mujoco.mjtDisableBit.mjDSBL_EULERDAMP
    for model in (fast, mujoco.MjModel.from_xml_string(mjcf)):
        data = mujoco.MjData(model)
        data.ctrl = 0.5, -0.3, 0.2, 0.7
        mujoco.mj_step(model, data, 30)  # in the air
        ends.append(data.qpos)
    np.testing.assert_allclose(*ends, atol=1e-4)


@pytest.mark.parametrize("shape", ["sphere", "capsule", "box", "cylinder", "ellipsoid", "mesh"])
def test_an_outline_is_as_low_as_mujoco_finds_its_geom(shape):
    size = 'mesh="wedge"' if shape == "mesh" else 'size=".1 .12 .14"'
    model = mujoco.MjModel.from_xml_string(f"""
    <mujoco>
      <asset><mesh name="wedge" vertex="0 0 0 .2 0 0 0 .1 0 0 0 -.3"/></asset>
      <worldbody>{walker.FLOOR}<body pos="0 0 1" euler="20 30 0">
        <freejoint/><geom type="{shape}" {size} pos=".1 0 .2" euler="40 0 10"/>
      </body></worldbody>
    </mujoco>""")
    data = mujoco.MjData(model)
    mujoco.mj_kinematics(model, data)
    distance = mujoco.mj_geomDistance(model, data, 0, 1, 5, None)
    rough = shape in ("cylinder", "ellipsoid")
    assert outline_of(model, [1]).bottom(data) == pytest.approx(
        distance, abs=0.015 if rough else 1e-6
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [10, 11, 12, 0, 1, 2]),
        ({"order": "newest_first"}, [0, 1, 2, 10, 11, 12]),
        ({"layout": "by_term"}, [10, 11, 0, 1, 12, 2]),
        ({"terms": ["clock", {"name": "height", "history": 3}]}, [22, 10, 11, 12, 0, 1, 2]),
    ],
)
def test_history_is_laid_out_as_the_file_says(options, expected):
    table = {"observation": {"terms": ["clock", "height"], "history": 2} | options}
    observer = Observer(describe(table, {}), {"clock": 2, "height": 1})
    frames = 10 * np.arange(observer.length)[:, None] + np.arange(3)  # the tens are the age
    assert observer.observation(frames).tolist() == expected


def test_starts_are_drawn_within_the_files_ranges(tmp_path):
    terms = ["command", {"name": "gravity", "noise": 0.1, "scale": 2}, "joint_positions"]
    path = write(
        tmp_path,
        observation={"terms": terms},
        commands={"turn": 0.3, "standing": 0.25},
        start={"joints": 0.2, "velocity": 0.5},
        randomization={"payload": [1, 2]},
    )
    env = ppo_freeze.load_env(path, shift="mass:trunk=2", **{"commands.forward": "0.5..0.75"})

    def start(key):
        state = env.reset(key)
        return state.obs, state.pipeline_state.qpos, state.pipeline_state.qvel

    obs, qpos, qvel = jax.device_get(
        jax.jit(jax.vmap(start))(jax.random.split(jax.random.key(0), 400))
    )
    state, standing = obs["state"], ~obs["state"][:, :3].any(axis=1)
    assert standing.mean() == pytest.approx(0.25, abs=0.06)
    for values, ends in [
        (state[~standing, 0], (0.5, 0.75)),
        (state[~standing, 2], (0.3, 0.3)),
        (state[:, 5], (-2.2, -1.8)),
        (state[:, 6:], (-0.2, 0.2)),
        (qvel[:, :2], (-0.5, 0.5)),
        (obs["privileged_state"][:, 8], (-1, -1)),  # gravity, without noise
        (obs["privileged_state"][:, -3], (4, 5)),  # the shift's 3 kg, and the payload
    ]:
        np.testing.assert_allclose((values.min(), values.max()), ends, atol=0.02)
    lowest_foot = qpos[:, 2] - 0.2 * np.cos(qpos[:, 7:]).max(axis=1) - 0.02
    np.testing.assert_allclose(lowest_foot, 0.001, atol=0.001)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"joint": {}}, "no key is named 'joint'. Did you mean 'joints'"),
        ({"physics": {"time_step": 1}}, "physics.time_step: .* Did you mean 'timestep'"),
        ({"decimation": 4}, r"decimation: this key belongs under \[physics\]"),
        ({"physics": {"feet": []}}, "physics.feet: this key belongs at the top"),
        ({"physics": 3}, "physics: expected a table, got 3"),
        ({"physics": {"decimation": 0}}, "physics.decimation: expected a whole number"),
        ({"commands": {"forward": [1, 0]}}, r"commands.forward: expected \[LOW, HIGH\]"),
        ({"joints": JOINTS | {"names": ["fl_hop"]}}, "joints.names: .* Did you mean 'fl_hip'"),
        ({"joints": JOINTS | {"names": ["fl_hip", "f*"]}}, "'fl_hip' is listed twice"),
        (
            {"joints": JOINTS | {"kp": [1, 2]}},
            "joints.kp: expected one number or a list of 4, got 2",
        ),
        ({"joints": JOINTS | {"home": {"rr_hp": 1}}}, "joints.home: .* Did you mean 'rr_hip'"),
        ({"joints": {"kd": 1}}, "joints.kp: 'fl_hip' needs one"),
        ({"joints": {"names": ["f*"], "kp": 9, "kd": 1}}, "'rl_hip' needs one.* held at home"),
        ({"feet": ["fl_fot"]}, "feet: .* Did you mean 'fl_foot'"),
        ({"feet": ["floor"]}, "'floor' is no part of the robot that can collide"),
        ({"termination": {"touching": ["trunc"]}}, "Did you mean 'trunk'"),
        ({"termination": {"height": 1}}, "at home the base is only 0.219 m high"),
        ({"observation": {"terms": ["gravety"]}}, "Did you mean 'gravity'"),
        ({"observation": {"terms": [{"name": "clock", "scal": 1}]}}, "clock.scal: .* 'scale'"),
        ({"observation": {"terms": [{"name": "clock", "scale": [1]}]}}, "a list of 2, got 1"),
        (
            {"observation": {"terms": ["gravity", "last_action"], "history": 2, "size": 7}},
            "size is 7, but the terms are 14 numbers: gravity 3 x 2, last_action 4 x 2",
        ),
        ({"observation": {"order": "newest_first"}}, "order has no effect"),
        ({"observation": {"terms": ["gravity"]}, "rewards": {"gait": 1}}, "has no clock"),
        ({"gait": {"phases": [0, 0.5]}}, "one for each of fl_leg, fr_leg"),
        ({"pushes": {"seconds": 1}}, "pushes.seconds has no effect"),
        ({"randomization": {"payload": [-3, 0]}}, "leaves none of the base's 3 kg"),
        ({"model": "walker.mjcf"}, "there is no file .*walker.mjcf"),
        ({"model": "none"}, "names no model"),
        ({"mjcf": "<mujoco><wrong/></mujoco>"}, "MuJoCo cannot load"),
        ({"mjcf": xml().replace("<freejoint/>", "")}, "expected one free joint"),
        ({"mjcf": xml(walker.MOTORS + SERVOS)}, "must be the only one"),
        ({"physics": {"timestep": 1e-5}}, "2,000 physics steps, past the limit of 1,000"),
        ({"physics": {"decimation": 1000}}, "past the limit of 1 s for an action"),
        ({"observation": {"history": 10**9}}, "observation.history: expected a whole number"),
        ({"observation": {"terms": ["clock"] * 101}}, "101 are past the limit of 100"),
    ],
)
def test_a_mistake_is_named(tmp_path, table, message):
    with pytest.raises(UsageError, match=f"^`env`: walker.toml: .*{message}"):
        ppo_freeze.load_env(write(tmp_path, **table, start={"joints": 0}))


def test_paths_are_recorded_so_that_they_hold_from_anywhere(tmp_path, monkeypatch):
    write(tmp_path, model="elsewhere.xml")
    (tmp_path / "job.toml").write_text('env = "walker.toml"\nenv_args = {model = "walker.xml"}')
    expected = {"env": f"{tmp_path}/walker.toml", "env_args": {"model": f"{tmp_path}/walker.xml"}}
    monkeypatch.chdir(tmp_path.parent)
    env, model = f"{tmp_path.name}/walker.toml", f"{tmp_path.name}/walker.xml"
    for recorded in (
        source_of(ppo_freeze.load_env(env, model=model)).options(),
        toy.resolved(env=env, env_args={"model": model}),
        toy.resolved(config=f"{tmp_path.name}/job.toml"),
        toy.resolved(config=f"{tmp_path.name}/job.toml", env_args={"model": model}),
    ):
        assert {name: recorded[name] for name in expected} == expected


def test_the_examples_have_the_widths_of_their_policies(root):
    sizes = dict.fromkeys(Readings._fields, 3) | {"clock": 2}
    sizes |= dict.fromkeys(("joint_positions", "joint_velocities", "last_action"), 12)
    for name, width in {"unitree_g1": 47, "unitree_go1": 50}.items():
        description = describe(read_toml(root / f"envs/{name}.toml", "env"), {})
        assert Observer(description, sizes).size == width


def test_an_example_is_found_outside_the_checkout(root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert read_robot("envs/unitree_go1.toml", {}).sources == [root / "envs/unitree_go1.toml"]


def test_the_page_names_every_key_and_its_examples_are_valid(root):
    page = (root / "docs/your-robot.md").read_text()
    sections = {k: x for k, x in vars(describe({}, {})).items() if k not in ("robot", "given")}
    keys = {f"{name}.{key}" for name, section in sections.items() for key in vars(section)}
    key = rf"`((?:{'|'.join(sections)})\.\w+)`"
    assert set(re.findall(rf"\| {key} \|", (root / "docs/robot-keys.md").read_text())) == keys
    assert set(re.findall(key, page)) <= keys
    assert all(f"`{term}`" in page for term in Readings._fields)
    (table,) = re.findall(r"^```toml\n(.*?)^```", page, re.M | re.S)
    example = describe(read_toml(root / "envs/unitree_g1.toml", "env"), {})
    assert describe(tomllib.loads(table), {}).observation == example.observation


@pytest.mark.parametrize("command", ["eval", "train --base"])
def test_a_policy_of_another_width_is_told_the_terms(cli, tmp_path, command):
    save(playground_policy(9, 4), tmp_path / "base.onnx")
    path = write(tmp_path, observation={"terms": ["gravity", "last_action"]}, start={"joints": 0})
    status, _, error = cli(*command.split(), "base.onnx", "--env", path)
    assert status == 2
    assert "state is 7 numbers: gravity 3, last_action 4" in error
