"""Steps, boxes and height fields, beside MuJoCo's own rays and contacts."""

import jax
import mujoco
import numpy as np
import pytest
from onnx_files import Net, save
from walker import FLOOR, write, xml

import ppo_freeze
from ppo_freeze.errors import UsageError
from ppo_freeze.sim.legged import starts
from ppo_freeze.sim.legged.ground import Ground
from ppo_freeze.sim.simulation import Simulation

HEIGHTS = " ".join(map(str, np.random.default_rng(0).uniform(size=20).round(2)))
ASSETS = f"""<asset>
  <hfield name="hills" nrow="4" ncol="5" size=".9 .7 .3 .1" elevation="{HEIGHTS}"/>
  <mesh name="ramp" vertex="-.8 -.8 0  .8 -.8 0  -.8 .8 0  .8 .8 0  .8 -.8 .4  .8 .8 .4"/>
</asset>"""
STEP = '<geom name="step" type="box" pos="1 0 0" size=".5 2 .3"/>'


@pytest.fixture(autouse=True)
def few_starts(monkeypatch):
    monkeypatch.setattr(starts, "_POSES", 64)


def ground_of(geoms):
    model = mujoco.MjModel.from_xml_string(
        f"<mujoco>{ASSETS}<worldbody>{geoms}</worldbody></mujoco>"
    )
    data = mujoco.MjData(model)
    mujoco.mj_forward(model, data)
    return Ground(model, data), model, data


@pytest.mark.parametrize(
    ("geom", "tolerance"),
    [
        ('type="box" size=".5 .4 .2" euler="0 0 30"', 1e-5),
        ('type="box" size=".5 .4 .2" pos="0 0 .3" euler="20 10 30"', 1e-5),
        ('type="hfield" hfield="hills" pos=".1 0 .05" euler="0 0 25"', 1e-5),
        ('type="mesh" mesh="ramp"', 1e-5),
        ('type="plane" size="0 0 1" euler="0 10 0"', 1e-5),
        ('type="cylinder" size=".3 2" euler="90 0 0"', 0.02),
        ('type="capsule" size=".3 .4" euler="90 0 0"', 0.06),
    ],
)
def test_the_ground_is_where_a_ray_from_above_meets_it(geom, tolerance):
    ground, model, data = ground_of(f"{FLOOR}<geom {geom}/>")
    points = np.random.default_rng(1).uniform([-1, -1, 2], [1, 1, 2], (200, 3))
    down, hit = np.array([0.0, 0, -1]), np.zeros(1, np.int32)
    expected = [2 - mujoco.mj_ray(model, data, x, down, None, 1, -1, hit) for x in points]
    assert np.mean(np.array(expected) > 0.01) > 0.1
    np.testing.assert_allclose(jax.jit(ground.below)(points), expected, atol=tolerance)


def test_a_roof_is_no_ground_and_an_edge_has_none_beyond_it():
    ground, *_ = ground_of(STEP + '<geom type="box" pos="1 0 1" size="1 1 .1"/>')
    points = np.array([[1, 0, 0.5], [1, 0, 0.2], [1, 0, 2], [3, 0, 0.5]])
    np.testing.assert_allclose(ground.below(points, np), [0.3, 0.3, 1.1, -0.3])
    assert (ground.is_below(points[:3]), ground.is_below(points)) == (True, False)


def test_episodes_start_all_over_the_ground_and_heights_are_from_it(tmp_path):
    observation = {"terms": ["height", "foot_heights"]}
    path = write(tmp_path, xml(ground=FLOOR + STEP), observation=observation, start={"joints": 0})
    env = ppo_freeze.load_env(path)
    assert (env.mj_model.geom_contype > 0).all()  # shins and the trunk too
    keys = jax.random.split(jax.random.PRNGKey(0), 100)
    obs, qpos = jax.jit(jax.vmap(lambda k: ((s := env.reset(k)).obs, s.pipeline_state.qpos)))(keys)
    on_top = qpos[:, 2] > 0.5
    assert 0.2 < on_top.mean() < 0.8
    heading, to_step = 2 * np.arctan2(qpos[:, 6], qpos[:, 3]), np.array([1, 0]) - qpos[:, :2]
    np.testing.assert_allclose(heading, np.arctan2(to_step[:, 1], to_step[:, 0]), atol=1e-4)
    np.testing.assert_allclose(obs["state"] - np.array([0.22, 0, 0, 0, 0]), 0, atol=0.003)
    at_home = ppo_freeze.load_env(path, **{"start.anywhere": False})
    assert not at_home._poses[0][:, :2].any()
    with pytest.raises(UsageError, match=r"start\.anywhere has no effect"):
        ppo_freeze.load_env(write(tmp_path, start={"anywhere": True}))


def test_a_robot_at_the_grounds_edge_is_put_back_and_has_not_fallen(tmp_path):
    slab = '<geom type="box" pos="0 0 -.1" size="3 3 .1"/>'
    env = ppo_freeze.load_env(write(tmp_path, xml(ground=slab), start={"joints": 0}))
    assert np.abs(env._poses[0][:, :2]).max() < 2.2
    episodes = Simulation(100, physics="mujoco").run(env, 2, jax.random.PRNGKey(0)).episodes
    envs = jax.jit(episodes.start)([], jax.random.PRNGKey(0))
    data = envs.state.pipeline_state
    data = data.replace(qpos=data.qpos.at[:, 0].set(np.array([2.4, 2.95])))
    envs = envs._replace(state=envs.state.replace(pipeline_state=data))
    envs, outcome = jax.jit(episodes.step)(envs, np.zeros((2, 4), np.float32))
    inside, put_back = envs.state.pipeline_state.qpos[:, 0]
    assert (inside, abs(put_back) < 2.2) == (pytest.approx(2.4, abs=0.01), True)
    assert not outcome.ended.any()


def test_contacts_that_mjx_lacks_are_stepped_by_c_mujoco_alone(tmp_path):
    mjcf = xml(ground=FLOOR + STEP).replace('type="capsule"', 'type="cylinder"')
    env = ppo_freeze.load_env(write(tmp_path, mjcf, observation={"terms": ["foot_contacts"]}))
    key = jax.random.PRNGKey(0)
    running = Simulation(100).run(env, 16, key)
    assert running.engine == "mujoco"
    envs, step = jax.jit(running.episodes.start)([], key), jax.jit(running.episodes.step)
    for _ in range(25):
        envs, outcome = step(envs, np.zeros((16, 4), np.float32))
        assert not outcome.ended.any()
    assert (envs.state.pipeline_state.qpos[:, 2] > 0.5).any()
    assert envs.state.obs["state"].mean() > 0.95
    with pytest.raises(UsageError, match=r"`physics` is xla, but MJX can't step .*cylinder"):
        Simulation(100, physics="xla").run(env, 16, key)
    with pytest.raises(UsageError, match="runs only with `physics` mujoco"):
        jax.eval_shape(lambda: env.step(env.reset(key), np.zeros(4)))


@pytest.mark.slow
def test_the_check_finds_a_policy_that_is_worse_only_in_another_scene(tmp_path):
    def constant(name, action):
        net = Net()
        hidden = net.Tanh(net.dense("obs", 3, 2))
        last = net.Gemm(hidden, np.zeros((2, 4), np.float32), np.float32(action))
        return save(net.model({"obs": [1, 3]}, {"action": last}), tmp_path / name)

    # One policy lowers its nose, which only on the slope passes the limit of the tilt.
    scene = tmp_path / "slope.xml"
    scene.write_text(xml(ground=FLOOR.replace("/>", ' euler="0 .14 0"/>')))
    table = {"termination": {"tilt": 0.21}, "start": {"joints": 0}}
    env = write(tmp_path, observation={"terms": ["gravity"]}, **table)
    check = ppo_freeze.check_policy(
        constant("low.onnx", [0, -2, 0, -2]),
        against=constant("high.onnx", [0] * 4),
        env=env,
        scene=scene,
        episode_length=40,
        episodes=8,
    )
    falls = {row["condition"]: row for row in check.rows if row["measure"] == "falls"}
    assert falls["in its env"]["tuned"] == 0
    on_slope = falls["on slope.xml"]
    assert (on_slope["base"], on_slope["tuned"], on_slope["result"]) == (0, 1, "worse")
    with pytest.raises(UsageError, match=r"`scene`: .*there is no file"):
        ppo_freeze.check_policy(
            tmp_path / "low.onnx", against=tmp_path / "high.onnx", env=env, scene="none.xml"
        )


def test_a_tilted_height_field_is_refused():
    with pytest.raises(UsageError, match="height field 'slope' must have its z axis up"):
        ground_of('<geom name="slope" type="hfield" hfield="hills" euler="10 0 0"/>')
