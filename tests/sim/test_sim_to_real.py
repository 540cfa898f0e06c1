"""The shifts for what separates a simulator from a robot: joints, gains, latency and pushes."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
import toy
import walker
from brax.envs.base import PipelineEnv, State
from brax.io import mjcf
from gauge import Gauge
from mujoco import mjx

import ppo_freeze
from ppo_freeze.errors import UsageError
from ppo_freeze.sim.batched import at_bounds
from ppo_freeze.sim.shifts.applied import shifted
from ppo_freeze.sim.simulation import Simulation
from ppo_freeze.sim.wrappers import model_of

KEY = jax.random.PRNGKey(0)
# A loose ball comes first, and the robot floats, so that only a push changes its velocity.
FLOATING = """<mujoco><option timestep="0.01" gravity="0 0 0"/>
  <custom><numeric name="constraint_stiffness" data="500"/>
    <numeric name="constraint_vel_damping" data="10"/></custom>
  <default><geom contype="0" conaffinity="0"/></default><worldbody>
  <body name="ball" pos="3 0 0"><freejoint/><geom size=".1"/></body>
  <body name="trunk" euler="0 40 70"><freejoint/>
    <inertial pos="{com} 0 0" mass="2" diaginertia=".1 .2 .2"/>
    <body name="leg" pos=".3 0 0"><joint name="hip" axis="0 1 0" {joint}/>
      <geom size=".1" pos=".2 0 0"/></body>
  </body></worldbody>
  <actuator><position joint="hip" kp="{kp}" kv="{kd}"/></actuator></mujoco>"""
FOOT = """<mujoco><option iterations="1"/><worldbody><geom type="plane" size="0 0 1"/>
  <body pos="0 0 .08"><joint type="slide"/><geom size=".05" contype="0" conaffinity="0"/>
    <body><joint axis="0 1 0"/><geom size=".1" pos=".2 0 0" mass=".1"/>
      <geom size=".05" pos="-.2 0 0" contype="0" conaffinity="0"/></body>
  </body></worldbody></mujoco>"""


class Floating(PipelineEnv):
    def __init__(self, backend, com=0, joint="", kp=2, kd=0.1):
        xml = FLOATING.format(com=com, joint=joint, kp=kp, kd=kd)
        super().__init__(mjcf.loads(xml), backend=backend, n_frames=5)

    def reset(self, rng):
        physics = self.pipeline_init(self.sys.init_q, jnp.zeros(self.sys.qd_size()))
        return State(physics, physics.qd, jnp.zeros(()), jnp.zeros(()))

    def step(self, state, action):
        physics = self.pipeline_step(state.pipeline_state, action)
        return state.replace(pipeline_state=physics, obs=physics.qd)


def velocities(env, steps, action=0.0, keys=KEY[None]):
    """[episode, step, dof]"""

    def step(state, _):
        state = env.step(state, jnp.full(1, action))
        return state, state.obs

    return jax.jit(jax.vmap(lambda key: jax.lax.scan(step, env.reset(key), length=steps)[1]))(keys)


@pytest.mark.parametrize(
    "backend",
    [
        "spring",
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("positional", "generalized", "mjx")),
    ],
)
def test_a_push_adds_a_level_velocity_to_the_base_every_few_seconds(backend):
    moved = velocities(shifted(Floating(backend), "push=1.5"), 200, keys=jax.random.split(KEY, 64))
    changes = np.diff(moved, axis=1)
    pushed = np.abs(changes[..., 6:8]).max(axis=-1) > 2e-3
    pushes = changes[pushed][:, 6:8]
    assert np.abs(moved[..., :6]).max() == 0  # the ball
    assert np.abs(moved[..., 8:]).max() < 0.02  # nothing upward, and no turn
    sizes = np.linalg.norm(pushes, axis=1)
    assert 1.4 < sizes.max() < 1.51
    assert sizes.mean() == pytest.approx(0.75, abs=0.1)
    assert len(np.unique(np.sign(pushes), axis=0)) == 4
    seconds = np.concatenate([0.05 * np.diff(np.flatnonzero(row)) for row in pushed])
    assert pushed[:, :20].any()  # so an episode of one second may have one
    assert 1.9 < seconds.min() < 2.2
    assert 3.8 < np.quantile(seconds, 0.97) < 4.05


@pytest.mark.slow
@pytest.mark.parametrize("physics", ["fused", "mujoco"])
def test_each_engine_gives_the_same_pushes_and_none_when_unshifted(physics):
    env, keys = shifted(Floating("mjx"), "push=1.5"), jax.random.split(KEY, 2)
    dynamics = Simulation(1000, physics=physics).run(env, 2, KEY).episodes.dynamics
    models = at_bounds(dynamics.env.models, np.float32([[[1.5]], [[0]]]))
    state, step = jax.jit(dynamics.reset)(models, keys), jax.jit(dynamics.step)
    for number in range(100):
        state, _ = step(state, models, np.zeros((2, 1), "float32"), np.full(2, number, "float32"))
    expected = velocities(env, 100, keys=keys)[0, -1]
    assert np.abs(expected).max() > 0.1
    np.testing.assert_allclose(state.obs, [expected, 0 * expected], atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "shift", "edit"),
    [
        ("generalized", "damping=0.3,armature=0.2", {"joint": 'damping=".3" armature=".2"'}),
        ("generalized", "kp=3,kd=2,com_x:trunk=0.2", {"kp": 6, "kd": 0.2, "com": 0.2}),
        ("spring", "kp=3,kd=2,com_x:trunk=-0.2", {"kp": 6, "kd": 0.2, "com": -0.2}),
        ("positional", "kp=3,kd=2,com_x:trunk=-0.2", {"kp": 6, "kd": 0.2, "com": -0.2}),
    ],
)
def test_on_braxs_own_backends_a_shift_is_the_edited_file(backend, shift, edit):
    plain = Floating(backend)
    expected = velocities(Floating(backend, **edit), 10, 0.5)
    np.testing.assert_allclose(velocities(shifted(plain, shift), 10, 0.5), expected, atol=2e-3)
    assert np.abs(velocities(plain, 10, 0.5) - expected).max() > 0.1


def test_of_two_values_for_a_joint_the_later_holds_even_after_a_range():
    env = shifted(Gauge(), "damping=5..6,damping:rail=2")
    assert env.reset(KEY).info.get("shift_0") is None  # nothing is left to draw
    assert model_of(env, "env").dof_damping.tolist() == [2]


def test_a_joint_without_friction_gets_a_constraint_for_it():
    plain = Gauge()
    env = shifted(plain, "joint_friction=0.5")
    assert model_of(env, "env").dof_frictionloss.tolist() == [0.5]
    assert model_of(env, "env")._impl.dof_hasfrictionloss.all()
    assert not plain.mj_model.dof_frictionloss.any()  # the caller's env is as it was


@pytest.mark.parametrize("shift", ["joint_friction=0.5..0.5", "joint_friction:rail=0..1"])
def test_friction_that_is_drawn_for_a_joint_without_any_is_as_firm_as_the_models(shift):
    env = shifted(Gauge(), shift)
    model = env._model({0: 0.5})
    assert model.dof_frictionloss.tolist() == [0.5]
    np.testing.assert_allclose(model.dof_solimp, Gauge().mj_model.dof_solimp)


@pytest.mark.slow
def test_a_constraint_with_no_friction_leaves_a_solver_of_one_iteration_as_it_was():
    env = Gauge()
    env.mj_model = mujoco.MjModel.from_xml_string(FOOT)
    env._mjx_model = mjx.put_model(env.mj_model)

    def acceleration(env):
        model = model_of(env, "env")
        return jax.jit(mjx.forward)(model, mjx.make_data(env.mj_model)).qacc

    assert abs(acceleration(env)[1]) > 10
    np.testing.assert_allclose(
        acceleration(shifted(env, "joint_friction=0")), acceleration(env), 1e-2
    )


@pytest.mark.parametrize("integrator", ["Euler", "implicitfast"])
def test_the_armature_that_stands_for_damping_follows_each_shift(integrator, tmp_path):
    xml = walker.xml().replace("<option", f'<option integrator="{integrator}"')
    before = xml.replace("<joint armature", '<joint damping="4" armature')
    env = ppo_freeze.load_env(walker.write(tmp_path, before), shift="damping=1,armature=0.05,kd=3")
    after = xml.replace('<joint armature="0.01"', '<joint damping="1" armature="0.05"')
    joints = walker.JOINTS | {"kd": (3 * walker.KD).tolist()}
    edited = ppo_freeze.load_env(walker.write(tmp_path, after, joints=joints))
    np.testing.assert_allclose(
        env._stepped_model().dof_armature, edited.mj_model.dof_armature, 1e-5
    )


@pytest.mark.parametrize(
    ("make", "shift", "message"),
    [
        (Gauge, "kp=2", "none of motor is a position servo"),
        (lambda: Floating("spring", kd=0), "kd=2", "has no kd of its own"),
        (lambda: Floating("spring"), "damping=1", "backend spring has no damping"),
        (lambda: Floating("spring"), "joint_friction=1", "Use `backend` mjx"),
        (Gauge, "damping:knee=1", "no joint is named 'knee'"),
        (Gauge, "damping=-1", "at least 0"),
        (Gauge, "com_x=0.1", "names no body"),
        (toy.Point, "latency=0.02", "latency needs physics steps"),
        (lambda: Floating("spring"), "latency=0.004", "rounds to none .* take 0.01 s"),
        (toy.Point, "push=1", "push needs an env with"),
    ],
)
def test_a_shift_that_could_not_take_effect_is_refused(make, shift, message):
    with pytest.raises(UsageError, match=message):
        shifted(make(), shift)


@pytest.mark.parametrize(
    ("base", "message"), [("", "base has a free joint"), ("<freejoint/>", "the env's physics in")]
)
def test_a_push_needs_a_free_base_and_a_physical_state(base, message):
    env = Gauge()
    xml = FLOATING.format(com=0, joint="", kp=1, kd=0)
    env.mj_model = mujoco.MjModel.from_xml_string(xml.replace('70"><freejoint/>', f'70">{base}'))
    env.dt = 0.02
    with pytest.raises(UsageError, match=message):
        shifted(env, "push=1")


def test_noise_is_a_share_of_each_entrys_spread_and_never_reaches_the_env():
    class Echo(toy.Point):
        def step(self, state, action):
            return (
                super().step(state, action).replace(reward=state.obs[0] - state.pipeline_state[0])
            )

    def episode(env):
        def step(state, action):
            state = env.step(state, jnp.array([action, 0]))
            return state, (state.obs, state.reward)

        return jax.lax.scan(step, env.reset(KEY), np.sin(np.arange(2000.0)))[1]

    (clean, _), (noisy, rewards) = episode(Echo()), episode(shifted(Echo(), "noise=2"))
    np.testing.assert_allclose(
        (noisy - clean).std(axis=0), 0.1 * clean.std(axis=0), rtol=0.05, atol=1e-5
    )
    assert not rewards.any()


@pytest.mark.parametrize("load", ["1.5", "1.5..1.5"])
def test_a_moved_payload_is_the_file_with_a_point_mass_there(load):
    shift = f"payload_x:trunk=0.2,payload:trunk={load},payload_z:trunk=-0.1,com_x:trunk=0.1"
    env = shifted(Floating("mjx"), shift)
    ours = env._model(env._draw(KEY))
    trunk = '<inertial pos="0.1 0 0" mass="2" diaginertia=".1 .2 .2"/>'
    point = '<body><inertial pos=".3 0 -.1" mass="1.5" diaginertia="1e-9 1e-9 1e-9"/></body>'
    xml = FLOATING.format(com=0.1, joint="", kp=2, kd=0.1).replace(trunk, trunk + point)
    theirs = mujoco.MjModel.from_xml_string(
        xml.replace("<option", '<compiler fusestatic="true"/><option')
    )

    def inertia(model):
        axes = np.zeros(9)
        mujoco.mju_quat2Mat(axes, np.float64(model.body_iquat[2]))
        return axes.reshape(3, 3) * np.asarray(model.body_inertia[2]) @ axes.reshape(3, 3).T

    np.testing.assert_allclose(ours.body_mass, theirs.body_mass, rtol=1e-6)
    np.testing.assert_allclose(ours.body_ipos, theirs.body_ipos, atol=1e-6)
    np.testing.assert_allclose(inertia(ours), inertia(theirs), atol=1e-5)


@pytest.mark.parametrize(
    ("backend", "shift", "message"),
    [
        ("mjx", "payload:leg=1,payload_y:trunk=0.1", "Add payload:trunk=KG"),
        ("spring", "payload:trunk=1,payload_y:trunk=0.1", "has no place for a payload"),
        ("spring", "standing=1", "follows a velocity"),
    ],
)
def test_a_shift_that_could_do_nothing_is_refused(backend, shift, message):
    with pytest.raises(UsageError, match=message):
        shifted(Floating(backend), shift)


def test_noise_is_on_every_key_but_the_privileged():
    class Keyed(toy.Point):
        def _obs(self, place):
            return {"arm": {"joints": place}, "state": place, "privileged_state": place}

    env = shifted(Keyed(), "noise=1")
    state = env.step(env.reset(KEY), jnp.ones(2))
    is_clean = jax.tree.map(lambda x: bool((x == state.pipeline_state).all()), state.obs)
    assert is_clean == {"arm": {"joints": False}, "state": False, "privileged_state": True}
