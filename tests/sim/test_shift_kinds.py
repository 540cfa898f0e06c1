"""What each kind of shift means, beside C MuJoCo on a model that is edited and compiled again."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
import toy
from brax.envs.base import State
from brax.envs.wrappers import training
from gauge import Gauge
from mujoco import mjx

import ppo_freeze
from ppo_freeze.errors import UsageError
from ppo_freeze.sim.batched import at_bounds
from ppo_freeze.sim.c_mujoco.model import c_model
from ppo_freeze.sim.shifts.applied import shifted
from ppo_freeze.sim.simulation import Simulation

KEY = jax.random.PRNGKey(0)
DERIVED = ("body_subtreemass", "body_invweight0", "dof_invweight0", "tendon_invweight0")
DERIVED += ("dof_M0", "actuator_acc0")
JOINTS_OF_ALL_TYPES = """<mujoco><worldbody>
  <body name="post"><geom size=".1"/></body>
  <body name="trunk" pos="0 0 1" euler="10 20 30"><freejoint/>
    <inertial pos=".1 0 .05" euler="5 40 0" mass="{trunk}" diaginertia=".1 .2 .25"/>
    <body name="frame" pos="0 .3 0"/>
    <body name="arm" pos=".3 0 0"><joint type="ball" armature=".01"/>
      <inertial pos=".2 0 0" mass="{arm}" diaginertia="{inertia} {inertia} {inertia}"/>
      <body name="hand" pos=".4 0 0"><joint name="wrist" axis="0 1 0"/>
        <joint name="finger" type="slide"/><geom size=".05" pos=".1 0 0" mass=".3"/></body>
    </body></body>
  <body name="cart" pos="2 0 0"><joint type="slide" axis="1 0 0"/><geom size=".1" mass="{cart}"/>
  </body></worldbody>
  <tendon><fixed name="cable" armature=".02"><joint joint="wrist" coef="1"/>
    <joint joint="finger" coef="-2"/></fixed></tendon>
  <actuator><motor tendon="cable" gear="3"/></actuator></mujoco>"""
SLIDER = """<mujoco><option timestep="0.01"/><worldbody>
  <body name="lift" gravcomp="{gravcomp}"><joint name="rail" type="slide" range="-1 1" {joint}/>
  <geom size=".1" mass="2"/></body></worldbody>
  <tendon><fixed name="cable" {tendon}><joint joint="rail" coef="1"/></fixed></tendon>
  <actuator>{actuators}</actuator></mujoco>"""


def slider(actuators='<motor joint="rail"/>', joint="", tendon="", gravcomp=0):
    return SLIDER.format(actuators=actuators, joint=joint, tendon=tendon, gravcomp=gravcomp)


def of_all_types(trunk=3.0, arm=1.0, inertia=0.01, cart=2.0):
    return JOINTS_OF_ALL_TYPES.format(trunk=trunk, arm=arm, inertia=inertia, cart=cart)


class Holder(Gauge):
    """Observes its model's derived constants."""

    def __init__(self, xml):
        self.mj_model = mujoco.MjModel.from_xml_string(xml)
        self._mjx_model = mjx.put_model(self.mj_model)

    def _obs(self, action):
        fields = [getattr(self._mjx_model, name).ravel() for name in DERIVED]
        return jnp.concatenate([self._mjx_model.body_mass, *fields])


def assert_as_compiled(obs, **masses):
    model = mujoco.MjModel.from_xml_string(of_all_types(**masses))
    expected = [getattr(model, name).ravel() for name in ("body_mass", *DERIVED)]
    np.testing.assert_allclose(obs, np.concatenate(expected), rtol=2e-4, atol=1e-6)


def in_c(env):
    """Returns the env's model as C MuJoCo takes it, and its data."""
    model = c_model(env._mjx_model, [env.mj_model])
    return model, mujoco.MjData(model)


def test_masses_bring_their_derived_constants_along():
    env = shifted(Holder(of_all_types()), "mass:arm+cart=4,payload:trunk=7")
    heavy = {"trunk": 10, "arm": 4, "inertia": 0.04, "cart": 8}
    assert_as_compiled(env._obs(None), **heavy)
    assert_as_compiled(jax.jit(env.reset)(KEY).obs, **heavy)


def test_constants_follow_a_draw_and_a_schedule_within_an_episode():
    env = shifted(Holder(of_all_types()), "payload:trunk=0..9,mass:cart=1@0..4@1M")
    episodes = Simulation(9).run(env, 2, KEY).episodes
    envs = jax.jit(episodes.start)(episodes.env.models, KEY)
    step = jax.jit(lambda envs: episodes.step(envs, jnp.zeros((2, 1)))[0])
    for factors in ([4, 4], [4, 1.5], [1, 1.5]):
        bounds = [[[0, 9], [x, x]] for x in factors]
        envs = step(envs._replace(models=at_bounds(envs.models, np.float32(bounds))))
        for obs, factor in zip(np.asarray(envs.state.obs), factors, strict=True):
            assert_as_compiled(obs, trunk=obs[2], cart=2 * factor)
    assert len(set(envs.state.obs[:, 2].tolist())) == 2


@pytest.mark.parametrize(("shift", "cart"), [("", 2), ("mass:cart=3", 6)])
def test_constants_follow_the_masses_that_a_function_draws(shift, cart):
    def randomize(model, rng):
        masses = jnp.stack([model.body_mass.at[2].set(x) for x in (1.0, 20.0)])
        axes = jax.tree.map(lambda _: None, model).replace(body_mass=0)
        return model.replace(body_mass=masses), axes

    env = shifted(Holder(of_all_types()), shift)
    episodes = Simulation(9, randomization_fn=randomize).run(env, 2, KEY).episodes
    envs = jax.jit(episodes.start)(episodes.env.models, KEY)
    for obs, trunk in zip(envs.state.obs, (1, 20), strict=True):
        assert_as_compiled(obs, trunk=trunk, cart=cart)


def test_a_payload_on_a_body_that_compensates_gravity_has_weight():
    model, data = in_c(shifted(Holder(slider(gravcomp=1)), "payload:lift=3"))
    loaded = slider(gravcomp=1).replace("</body>", '<body><geom size=".1" mass="3"/></body></body>')
    plain = mujoco.MjModel.from_xml_string(loaded)
    expected = mujoco.MjData(plain)
    mujoco.mj_forward(plain, expected)
    mujoco.mj_forward(model, data)
    assert data.qacc == pytest.approx(expected.qacc)
    assert data.qacc == pytest.approx(-9.81 * 3 / 5)


MUSCLE = '<muscle joint="rail" lengthrange="-1 1" {}/>'


def force_of(env):
    model, data = in_c(env)
    data.ctrl, data.act, data.qpos, data.qvel = 0.9, 0.9, 0.8, 0.1
    mujoco.mj_forward(model, data)
    return data.qfrc_actuator[0]


@pytest.mark.parametrize(
    "xml",
    [
        slider('<motor joint="rail" gear="100"/>', joint='actuatorfrcrange="-5 5"'),
        slider('<position joint="rail" kp="900" kv="3"/>', joint='actuatorfrcrange="-5 5"'),
        slider('<motor tendon="cable" gear="100"/>', joint='actuatorfrcrange="-5 5"'),
        slider('<position tendon="cable" kp="900"/>', tendon='actuatorfrcrange="-5 5"'),
        slider('<position joint="rail" kp="900" forcerange="-5 5"/>'),
        slider(MUSCLE.format('force="40"')),
        slider(MUSCLE.format("")),
    ],
    ids=["motor", "servo", "through tendon", "tendon", "forcerange", "muscle", "sized muscle"],
)
def test_strength_multiplies_the_force_under_any_limit(xml):
    env = Holder(xml)
    whole = force_of(env)
    assert abs(whole) > 1
    for factor in (0, 0.25, 2):
        assert force_of(shifted(env, f"strength={factor}")) == pytest.approx(factor * whole, 1e-5)


def test_a_load_makes_no_muscle_stronger():
    env = Holder(slider(MUSCLE.format("")))
    assert force_of(shifted(env, "payload:lift=6")) == pytest.approx(force_of(env), 1e-5)


@pytest.mark.parametrize(
    ("xml", "shift", "message"),
    [
        (of_all_types(), "mass:frame=2", "frame has no mass to multiply"),
        (of_all_types(), "payload:post=2", "post is fixed"),
        (
            slider(
                '<motor name="a" joint="rail"/><motor joint="rail"/>', 'actuatorfrcrange="-5 5"'
            ),
            "strength:a=0.5",
            r"a\+rail share one actuatorfrcrange",
        ),
    ],
    ids=["massless", "fixed", "shared limit"],
)
def test_a_shift_that_has_no_one_meaning_is_refused(xml, shift, message):
    with pytest.raises(UsageError, match=message):
        shifted(Holder(xml), shift)


class Lift:
    """Each action moves a servo's target, which the env keeps in the data's `ctrl`."""

    action_size = 1

    def __init__(self):
        self.mj_model = mujoco.MjModel.from_xml_string(slider('<position joint="rail" kp="90"/>'))
        self._mjx_model = mjx.put_model(self.mj_model)

    def reset(self, rng):
        data = mjx.make_data(self.mj_model).replace(ctrl=jnp.full(1, 0.2))
        return State(data, jnp.zeros(3), jnp.zeros(()), jnp.zeros(()), {}, {})

    def step(self, state, action):
        data = state.pipeline_state
        data = self.substeps(data.replace(ctrl=data.ctrl + action))
        return state.replace(pipeline_state=data, obs=jnp.hstack([data.qpos, data.ctrl, action]))

    def substeps(self, data):
        return jax.lax.fori_loop(0, 3, lambda _, data: mjx.step(self._mjx_model, data), data)


def test_a_delay_holds_back_the_controls_and_not_the_envs_record_of_them():
    env, actions = Lift(), np.float32([0.1, -0.3, 0.2, 0.4, -0.1, 0.05])
    episodes = Simulation(9, physics="mujoco").run(shifted(env, "delay=3"), 4, KEY).episodes
    models = at_bounds(episodes.env.models, np.arange(4)[:, None, None])

    def step(envs, action):
        envs, _ = episodes.step(envs, jnp.full((4, 1), action))
        return envs, envs.state.obs

    seen = jax.jit(lambda x: jax.lax.scan(step, episodes.start(x, KEY), actions)[1])(models)
    targets = 0.2 + np.cumsum(actions)
    for delay in range(4):
        data, positions = mujoco.MjData(env.mj_model), []
        for target in [*[0.2] * delay, *targets][: len(actions)]:
            data.ctrl = target
            mujoco.mj_step(env.mj_model, data, 3)
            positions.append(data.qpos[0])
        np.testing.assert_allclose(seen[:, delay].T, [positions, targets, actions], atol=1e-6)


class Homed(Lift):
    """Its targets are around a home that `reset` doesn't put into the data."""

    sys = property(lambda self: self._mjx_model, lambda self, x: setattr(self, "_mjx_model", x))
    unwrapped = property(lambda self: self)

    def step(self, state, action):
        data = mjx.step(self._mjx_model, state.pipeline_state.replace(ctrl=0.5 + action))
        return state.replace(pipeline_state=data, obs=jnp.hstack([data.qacc, data.qpos, data.qvel]))


def test_shifts_hold_under_braxs_wrappers_with_their_randomizing_and_restarts():
    def randomize(model, rng):
        axes = jax.tree.map(lambda _: None, model).replace(body_mass=0)
        return model.replace(body_mass=jnp.array([[0, 1.0], [0, 3.0]])), axes

    env, options = Homed(), {"wrap_env_fn": training.wrap, "randomization_fn": randomize}
    simulation = Simulation(3, physics="mujoco", **options)
    episodes = simulation.run(shifted(env, "delay=1,mass=2,strength=0.5..0.5"), 2, KEY).episodes

    def step(envs, _):
        envs, _ = episodes.step(envs, jnp.ones((2, 1)))
        return envs, envs.state.obs[:, 0]

    seen = jax.jit(lambda: jax.lax.scan(step, episodes.start([], KEY), length=5)[1])()
    for column, mass in enumerate((2, 6)):
        xml = slider('<position joint="rail" kp="45"/>').replace('mass="2"', f'mass="{mass}"')
        data, expected = mujoco.MjData(model := mujoco.MjModel.from_xml_string(xml)), []
        for target in (0.5, 1.5):
            data.ctrl = target
            mujoco.mj_step(model, data)
            expected.append(data.qacc[0])
        np.testing.assert_allclose(seen[:, column][np.array([0, 1, 3, 4])], 2 * expected, 1e-5)


def test_a_delay_on_braxs_own_physics_is_a_late_action():
    env, actions = ppo_freeze.load_env("inverted_pendulum", "spring"), np.float32([1, -1, 0.5, 0])

    def played(env, actions):
        def step(state, action):
            state = env.step(state, action[None])
            return state, state.obs

        return jax.jit(lambda: jax.lax.scan(step, env.reset(KEY), actions)[1])()

    expected = played(env, np.float32([0, 0, *actions[:2]]))
    np.testing.assert_allclose(played(shifted(env, "delay=2"), actions), expected, atol=1e-5)


class Hidden(Lift):
    def substeps(self, data, step=mjx.step):
        return step(self._mjx_model, data)


class Open(Lift):
    def substeps(self, data):
        return jax.lax.while_loop(
            lambda x: x.time < 1, lambda x: mjx.step(self._mjx_model, x), data
        )


@pytest.mark.parametrize(("env", "message"), [(Hidden, "by that name"), (Open, "in a `while`")])
def test_a_delay_that_cannot_reach_the_controls_is_refused(env, message):
    with pytest.raises(UsageError, match=message):
        shifted(env(), "delay=1")


@pytest.mark.parametrize(("share", "count"), [(0.13, 2), (0.17, 3), (0.5, 8)])
def test_the_unshifted_envs_are_the_nearest_count_to_their_share(share, count):
    seed = toy.ready(shifted(Gauge(), "strength=0.5"), unshifted_share=share)
    assert (seed.setup.schedule.values_at(0).progress.bounds[:, 0, 0] == 1).sum() == count


@pytest.mark.parametrize(("share", "word"), [(0.01, "none"), (0.99, "all")])
def test_a_share_that_the_envs_cannot_make_up_is_refused(share, word):
    with pytest.raises(UsageError, match=f"8 envs is {word} of them"):
        toy.ready(shifted(Gauge(), "strength=0.5"), unshifted_share=share, num_envs=8)
