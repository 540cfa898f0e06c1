"""A robot is the model in its file, or is refused by name. No physics is compiled here."""

import jax
import mujoco
import numpy as np
import pytest
import walker
from mujoco import mjx
from walker import JOINTS, write, xml

import ppo_freeze
from ppo_freeze.errors import UsageError
from ppo_freeze.sim.legged.readings import feet_of

KEY = jax.random.PRNGKey(0)
TRUNK = '<body name="trunk" pos="0 0 0.5">\n          <freejoint/>'
TOE = """<geom name="fl_foot" pos="0 0 -0.2" size="0.02" mass="0.05"/>
  <body name="toe" pos="0 0 -0.1"><joint name="toe" axis="0 1 0"/><geom size=".01"/></body>"""
# A parallelogram: a crank beside the leg, and a link from the crank's end to the leg.
LINKAGE = """<body name="crank" pos=".1 .1 0"><joint name="crank" axis="0 1 0"/>
  <geom size=".005"/><body name="link" pos="0 0 -.1"><joint name="link" axis="0 1 0"/>
  <geom size=".005"/></body></body><body name="fl_leg" """


def load(folder, mjcf=None, **table):
    return ppo_freeze.load_env(write(folder, mjcf, **table))


def with_toe(actuators=walker.MOTORS):
    mimic = '<equality><joint joint1="toe" joint2="fl_hip" polycoef=".1 -2 0 0 0"/></equality>'
    return xml(actuators, extra=mimic).replace(TOE.partition("\n")[0], TOE)


def starts(env, count=8):
    """Returns MuJoCo's data at the start of some episodes."""
    keys = jax.random.split(KEY, count)
    for qpos in jax.jit(jax.vmap(lambda key: env.reset(key).pipeline_state.qpos))(keys):
        data = mujoco.MjData(env.mj_model)
        data.qpos = qpos
        mujoco.mj_forward(env.mj_model, data)
        yield data


def test_an_actuators_own_armature_and_damping_reach_mjx(tmp_path):
    mjcf = xml(walker.MOTORS.replace("gear=", 'armature=".03" damping=".4" gear='))
    env = load(tmp_path, mjcf, physics={"solver": "model"})
    ours = mujoco.MjData(bare := mujoco.MjModel.from_xml_string(xml()))
    bare.dof_armature, bare.dof_damping = env._mjx_model.dof_armature, env._mjx_model.dof_damping
    theirs = mujoco.MjData(plain := mujoco.MjModel.from_xml_string(mjcf))
    for model, data in ((bare, ours), (plain, theirs)):
        data.ctrl = 0.5, -0.3, 0.2, 0.7
        mujoco.mj_step(model, data, 30)  # in the air
    np.testing.assert_allclose(ours.qpos, theirs.qpos, atol=1e-6)
    np.testing.assert_allclose(env._mjx_model.dof_invweight0, plain.dof_invweight0, 1e-5)
    assert not env.mj_model.actuator_armature.any()  # or C MuJoCo would count it twice


def test_the_files_armature_replaces_the_models(tmp_path):
    env = load(tmp_path, joints=JOINTS | {"armature": 0.04})
    expected = mujoco.MjModel.from_xml_string(xml().replace('"0.01"/></def', '"0.04"/></def'))
    np.testing.assert_allclose(env._mjx_model.dof_armature, expected.dof_armature)
    np.testing.assert_allclose(env._mjx_model.body_invweight0, expected.body_invweight0, 1e-5)


def test_a_robot_that_blows_up_is_refused_until_it_has_armature(tmp_path):
    mjcf, joints = xml("").replace('armature="0.01"', ""), {"kp": 100, "kd": 5}
    with pytest.raises(UsageError, match=r"blows up at the joint '.._hip'.* joints\.armature"):
        load(tmp_path, mjcf, joints=joints)
    assert load(tmp_path, mjcf, joints=joints | {"armature": 0.02}).action_size == 4


def test_a_free_joint_on_a_frame_at_the_floor_is_the_same_robot(tmp_path, monkeypatch):
    frame = '<body name="base_footprint" pos="0 0 .3"><freejoint/><body name="trunk" pos="0 0 .2">'
    framed = xml().replace(TRUNK, frame).replace("</worldbody>", "</body></worldbody>")
    table = {"observation": {"terms": ["height", "linear_velocity"]}, "start": {"joints": 0}}
    env = load(tmp_path, framed, **table, randomization={"payload": [1, 1]})
    data = mujoco.MjData(env.mj_model)
    data.qpos[2:7] = -0.01, np.cos(0.1), np.sin(0.1), 0, 0  # 3 cm down, and leaning
    data.qvel[:6] = 0.1, 0.2, 0.3, 1, 2, 3
    mujoco.mj_forward(env.mj_model, data)
    velocity = np.zeros(6)
    mujoco.mj_objectVelocity(env.mj_model, data, mujoco.mjtObj.mjOBJ_XBODY, 2, velocity, 1)

    masses = []

    def held_still(model, _):
        jax.debug.callback(masses.append, model.body_mass)
        return _.replace(**{x: np.float32(getattr(data, x)) for x in ("qpos", "qvel", "xpos")})

    monkeypatch.setattr(mjx, "step", held_still)
    state = jax.jit(lambda: env.step(env.reset(KEY), np.zeros(4)))()
    assert not state.done
    np.testing.assert_allclose(state.obs["state"], [data.xpos[2, 2], *velocity[3:]], atol=1e-6)
    assert masses[0][1:3].tolist() == [0, 4]


@pytest.mark.parametrize("actuators", [walker.MOTORS, ""], ids=["motors", "none"])
def test_a_mimic_joint_starts_where_its_leader_puts_it(tmp_path, actuators):
    env = load(tmp_path, with_toe(actuators), joints={"kp": 20, "kd": 0.2, "home": 0.3})
    assert env.action_size == 4
    for data in starts(env):
        leader = data.joint("fl_hip").qpos[0]
        assert 0.2 <= leader <= 0.4
        assert data.joint("toe").qpos[0] == pytest.approx(0.1 - 2 * leader, abs=1e-5)


def test_a_closed_loop_starts_closed(tmp_path):
    loop = '<equality><connect body1="link" body2="fl_leg" anchor=".05 0 0"/></equality>'
    mjcf = xml(extra=loop).replace('<body name="fl_leg" ', LINKAGE)
    env = load(tmp_path, mjcf, joints=JOINTS | {"home": 0.6})
    for data in starts(env):
        angles = [data.joint(name).qpos[0] for name in ("fl_hip", "crank", "link")]
        np.testing.assert_allclose(angles, angles[0] * np.array([1, 1, -1]), atol=1e-4)
        assert np.abs(data.efc_pos[: data.ne]).max() < 1e-5


def test_drawn_strength_scales_a_limit_on_the_joint(tmp_path, monkeypatch):
    mjcf = xml("").replace('range="-1 1"', 'range="-1 1" actuatorfrcrange="-3 3"')
    env, limits = load(tmp_path, mjcf, randomization={"strength": [0.5, 0.5]}), []

    def held_still(model, data):
        jax.debug.callback(limits.append, model.jnt_actfrcrange)
        return data

    monkeypatch.setattr(mjx, "step", held_still)
    jax.block_until_ready(jax.jit(lambda: env.step(env.reset(KEY), np.zeros(4)))())
    np.testing.assert_allclose(limits[0][1:], [[-1.5, 1.5]] * 4)


def settled(env):
    """Returns C MuJoCo's data after the env's model has stood at home for two seconds."""
    data = mujoco.MjData(env.mj_model)
    data.qpos, data.ctrl = env._robot.standing, env._robot.targets
    mujoco.mj_step(env.mj_model, data, 400)
    return data


LEANING = xml().replace('pos="-0.15 0.1 0"', 'pos="-0.15 0.1 0.04"')
LEANING = LEANING.replace('pos="-0.15 -0.1 0"', 'pos="-0.15 -0.1 0.04"')
TOED = """<body name="{0}" pos="0 {1} -.4"><joint axis="0 1 0"/><geom type="box" size=".1 .04 .01"/>
  <body pos=".12 0 0"><joint axis="0 1 0"/><geom type="box" size=".02 .04 .01"/></body></body>"""
BIPED = f"""<mujoco><default><joint armature=".02"/></default><worldbody>{walker.FLOOR}<body>
  <freejoint/><geom size=".06"/>{TOED.format("l", 0.1)}{TOED.format("r", -0.1)}</body></worldbody>
  </mujoco>"""


@pytest.mark.parametrize("mjcf", [LEANING, BIPED], ids=["leaning", "toes"])
def test_the_feet_are_all_that_the_robot_stands_on(tmp_path, mjcf):
    table = {"joints": {"kp": 50, "kd": 1}, "start": {"joints": 0}}
    feet_only = settled(load(tmp_path, mjcf, **table))
    whole = settled(load(tmp_path, mjcf, **table, physics={"contacts": "model"}))
    assert whole.qpos[2] > 0.19
    np.testing.assert_allclose(feet_only.qpos, whole.qpos, atol=1e-4)


def test_feet_that_rest_on_their_margin_are_down(tmp_path):
    env = load(tmp_path, xml().replace("<default>", '<default><geom margin="0.01"/>'))
    data = settled(env)
    assert data.contact.dist.min() > 0.005
    np.testing.assert_allclose(feet_of(env._robot, data, np).heights, 0, atol=1e-3)


def test_a_body_that_only_a_sensor_kept_from_fusing_moves_no_foot(tmp_path):
    sensor = '<sensor><framequat objtype="body" objname="imu"/></sensor>'
    mjcf = xml(extra=sensor).replace("<compiler", '<compiler fusestatic="true"')
    env = load(tmp_path, mjcf.replace("<freejoint/>", '<freejoint/><body name="imu"/>'))
    for name, foot in env._robot.feet.items():
        assert [env.mj_model.body(i).name for i in foot.bodies] == [name]


def test_what_does_not_change_the_motion_is_no_reason_to_refuse(tmp_path):
    cap = '<custom><numeric name="max_contact_points" data="2"/></custom>'
    mjcf = xml(walker.MOTORS.replace("joint=", "jointinparent="), extra=cap)
    env = load(tmp_path, mjcf.replace('0.005"/>', '0.005"><flag energy="enable"/></option>'))
    assert len(jax.eval_shape(env.reset, KEY).pipeline_state._impl.contact.dist) == 4


def test_a_weak_servo_leaves_no_armature_for_its_damping(tmp_path):
    mjcf = xml().replace("<option", '<option integrator="implicitfast"')
    env = ppo_freeze.load_env(write(tmp_path, mjcf), shift="strength=0.25")
    weak = load(tmp_path, mjcf, joints=JOINTS | {"kd": (0.25 * walker.KD).tolist()})
    np.testing.assert_allclose(env._stepped_model().dof_armature, weak.mj_model.dof_armature, 1e-6)


KNEES = xml().replace('range="-1 1"', 'range="-2.7 -0.8"')
Y_UP = xml().replace('pos="0 0 0.5"', 'pos="0 0 0.5" euler="1.5708 0 0"')
SIDEWAYS = xml().replace("0 0 -0.15", "0 -0.15 0").replace('pos="0 0 -0.2"', 'pos="0 -0.2 0"')


def motors(attributes):
    return xml(walker.MOTORS.replace("<motor", f"<general {attributes}", 1))


@pytest.mark.parametrize(
    ("mjcf", "table", "message"),
    [
        (xml(), {"joints": JOINTS | {"home": 45}}, "45 is outside the range of .* in radians"),
        (KNEES, {"joints": JOINTS | {"home": 1.5}}, r"'rr_hip', -2\.7 to -0\.8\. Check its sign"),
        (KNEES, {"joints": {"kp": 20, "kd": 0.2}}, "0 is outside .* Give it a home"),
        (Y_UP, {}, "the base 'trunk' is 90 degrees from up"),
        (SIDEWAYS, {"feet": ["*_foot"]}, "the feet are not below the robot"),
        (xml().replace("<option", '<option gravity="0 -9.8 0"'), {}, "gravity must point down"),
        (
            with_toe(walker.MOTORS + '<position joint="toe" kp="1"/>'),
            {},
            "breaks an equality constraint",
        ),
        (motors('delay=".01" nsample="4"'), {}, "the delay of the actuator 'fl'"),
        (motors('biastype="affine" biasprm="1 0 0"'), {}, "'fl' has a constant bias"),
        (motors('gaintype="affine"'), {}, "'fl' has a gain that isn't fixed"),
        (motors('dyntype="filter"'), {}, "'fl' has dynamics of its own"),
        (xml().replace("<option", '<option actuatorgroupdisable="0"'), {}, "'fl' is disabled"),
        (
            xml().replace("<joint arm", '<joint damping="0 1" arm'),
            {},
            "nonlinear damping of the joint 'fl_hip'",
        ),
        (
            xml().replace("<option", '<option noslip_iterations="3"'),
            {"physics": {"solver": "model"}},
            "noslip_iterations",
        ),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) and "<" not in value else "",
)
def test_a_robot_that_would_not_be_its_model_is_refused(tmp_path, mjcf, table, message):
    with pytest.raises(UsageError, match=message):
        load(tmp_path, mjcf, **table)


def with_mesh_feet(vertices):
    mesh = f'<asset><mesh name="foot" vertex="{" ".join(map(str, np.ravel(vertices)))}"/></asset>'
    foot = '<default class="foot"><geom type="mesh" mesh="foot"/></default></default>'
    mjcf = xml(extra=mesh).replace("</default>", foot)
    return mjcf.replace('size="0.02"', 'class="foot" friction=".7"')


def standing_height(model, env):
    data = mujoco.MjData(model)
    data.qpos = env.robot.standing
    data.ctrl = env.robot.targets
    mujoco.mj_step(model, data, 200)
    return data.qpos[2]


def test_flat_mesh_feet_become_spheres_at_their_corners_and_stand_as_the_meshes_do(tmp_path):
    sole = [(x, y, -0.02) for x in (-0.03, 0.05) for y in (-0.01, 0.01)]
    mjcf = with_mesh_feet([*sole, (0, 0, -0.0199), (0, 0.02, 0.02), (0.01, -0.02, 0.02)])
    fast, own = load(tmp_path, mjcf), load(tmp_path, mjcf, physics={"solver": "model"})

    model = fast.mj_model
    on_leg = model.geom_bodyid == model.body("fl_leg").id
    (spheres,) = np.nonzero(on_leg & (model.geom_conaffinity > 0))
    assert set(model.geom_type[spheres]) == {int(mujoco.mjtGeom.mjGEOM_SPHERE)}
    bottoms = model.geom_pos[spheres] - model.geom_size[spheres, :1] * [0, 0, 1]
    assert sorted(bottoms.round(5).tolist()) == sorted(np.add(sole, [0, 0, -0.2]).round(5).tolist())
    assert set(model.geom_friction[spheres, 0]) == {0.7}
    np.testing.assert_array_equal(model.body_inertia, own.mj_model.body_inertia)
    assert own.mj_model.geom("fl_foot").conaffinity == 1  # as the check has it
    kept = load(tmp_path, mjcf, physics={"meshes": "model"})
    assert kept.mj_model.geom("fl_foot").conaffinity == 1
    assert [env.settings["physics.meshes"] for env in (fast, kept)] == ["spheres", "model"]
    assert standing_height(model, fast) == pytest.approx(
        standing_height(own.mj_model, own), abs=1e-3
    )


def ball():
    points = np.random.default_rng(0).normal(size=(200, 3))
    return 0.02 * points / np.linalg.norm(points, axis=1)[:, None]


def wheel(sides):
    angles = (np.arange(sides) + 0.5) * 2 * np.pi / sides
    return [(0.05 * np.sin(x), y, 0.05 * np.cos(x)) for x in angles for y in (-0.02, 0.02)]


@pytest.mark.parametrize(
    ("vertices", "joints"), [(ball(), {}), (wheel(48), {}), (wheel(8), {"wheels": ["*"], "kp": 0})]
)
def test_round_mesh_feet_and_wheels_keep_their_meshes(tmp_path, vertices, joints):
    env = load(tmp_path, with_mesh_feet(vertices), joints=JOINTS | joints)
    assert env.mj_model.geom("fl_foot").conaffinity == 1
