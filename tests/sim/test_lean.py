"""The lean step on MJX: what is kept, what goes into kernels, and that nothing changes by it."""

import functools

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from mujoco import mjx
from mujoco_playground import State, wrapper

from ppo_freeze.sim.fused import FusionError
from ppo_freeze.sim.fused.engine import fuse
from ppo_freeze.sim.simulation import Simulation

KEY, ENVS, STEPS = jax.random.PRNGKey(0), 5, 7
XML = """<mujoco><option timestep="0.01"/>{assets}<worldbody>{ground}
  <body><joint name="j" axis="0 1 0" damping="0.1"/><site name="tip" pos="0.3 0 0"/>{geoms}</body>
</worldbody><actuator><motor joint="j"/></actuator></mujoco>"""


class Swing:
    """A pendulum under a PD law that runs between its substeps, with noisy observations."""

    action_size = 1

    def __init__(self, geoms='<geom size="0.05" pos="0.3 0 0"/>', ground="", assets=""):
        xml = XML.format(geoms=geoms, ground=ground, assets=assets)
        self.mj_model = mujoco.MjModel.from_xml_string(xml)
        self._mjx_model = mjx.put_model(self.mj_model, impl="jax")

    mjx_model = property(lambda self: self._mjx_model)
    unwrapped = property(lambda self: self)

    def reset(self, rng):
        data = mjx.make_data(self.mj_model, impl="jax").replace(qpos=jax.random.uniform(rng, (1,)))
        data = mjx.forward(self._mjx_model, data)
        info = {"rng": rng, "old": jnp.zeros(1), "older": jnp.zeros(1), "unread": jnp.zeros(9)}
        return State(data, self._obs(data, info), jnp.zeros(()), jnp.zeros(()), {}, info)

    def step(self, state, action):
        data, effort = self._substeps(state.data, action)
        rng, _ = jax.random.split(state.info["rng"])
        info = state.info | {"rng": rng, "old": action, "older": state.info["old"]}
        reward = data.site_xpos[0, 2] - state.data.site_xpos[0, 2] - effort + state.info["older"][0]
        return state.replace(data=data, obs=self._obs(data, info), reward=reward, info=info)

    def _substeps(self, data, target):
        def substep(data, share):
            data = self._servo(data, share * target)
            return data, data.ctrl[0]

        data, torques = jax.lax.scan(substep, data, jnp.linspace(0.5, 1, 4))
        return data, torques @ jnp.arange(4.0)

    def _servo(self, data, target):
        torque = self._limit(2 * (target - data.qpos) - 0.1 * data.qvel)
        return mjx.step(self._mjx_model, data.replace(ctrl=torque))

    def _limit(self, torque):
        return jnp.tanh(torque)

    def _obs(self, data, info):
        return jnp.concatenate([data.qpos, data.site_xpos[0]]) + jax.random.uniform(
            info["rng"], (4,)
        )


class Awkward(Swing):
    """It has operations that kernels lack: before its physics, between its substeps, and after."""

    def step(self, state, action):
        state = super().step(state, action + jax.random.normal(state.info["rng"], (1,)))
        return state.replace(reward=2 * jax.lax.erf(state.reward / 10))

    def _limit(self, torque):
        return jax.lax.erf(torque)


class Unrolled(Swing):
    """Its substeps are a Python loop, and its reset lets the model settle."""

    def reset(self, rng):
        state = super().reset(rng)
        return state.replace(data=super()._substeps(state.data, jnp.ones(1))[0])

    def _substeps(self, data, target):
        for _ in range(2):
            data = self._servo(data, target)
        return data, 0.0


def random_masses(model, rng):
    masses = jax.vmap(lambda key: model.body_mass * jax.random.uniform(key, minval=0.5))(rng)
    axes = jax.tree.map(lambda _: None, model).tree_replace({"body_mass": 0})
    return model.tree_replace({"body_mass": masses}), axes


def played(reset, step):
    def once(state, action):
        state = step(state, action)
        return state, (state.obs, state.reward)

    actions = jax.random.uniform(KEY, (STEPS, ENVS, 1))
    return jax.jit(lambda: jax.lax.scan(once, reset(jax.random.split(KEY, ENVS)), actions)[1])()


def fused_and_played(env, **options):
    episodes = Simulation(3, physics="fused", **options).run(env, ENVS, KEY).episodes
    ours, models, ages = episodes.dynamics, episodes.env.models, jnp.zeros(ENVS)
    return ours, played(
        functools.partial(ours.reset, models), lambda s, a: ours.step(s, models, a, ages)[0]
    )


def assert_alike(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        assert np.ptp(b) > 0.1
        np.testing.assert_allclose(a, b, atol=1e-4)


@pytest.fixture(scope="module")
def swing():
    return Swing()


def test_a_step_is_one_call_and_keeps_only_what_is_read(swing):
    ours, results = fused_and_played(swing)
    assert_alike(results, played(jax.vmap(swing.reset), jax.vmap(swing.step)))
    for jaxpr in map(str, ours.jaxprs):
        assert jaxpr.count("ffi_call") == 1
        assert not any(name in jaxpr for name in ("scan", "random_bits", "cholesky"))
    assert [name for name, x in ours.state.info.items() if x is None] == ["unread"]
    assert ours.state.data.site_xpos is not None  # the reward reads the last step's
    assert ours.state.data.xpos is None
    assert "data/xpos" in ours.dropped


@pytest.mark.parametrize("cls", [Awkward, pytest.param(Unrolled, marks=pytest.mark.by_hand)])
@pytest.mark.slow
def test_an_env_that_no_single_kernel_holds_steps_as_on_xla(cls):
    env = cls()
    ours, results = fused_and_played(env)
    assert_alike(results, played(jax.vmap(env.reset), jax.vmap(env.step)))
    assert not any("cholesky" in str(jaxpr) for jaxpr in ours.jaxprs)


@pytest.mark.slow
def test_an_env_with_its_own_vmap_is_fused_row_by_row(swing):
    class Batched(Swing):
        def reset(self, keys):
            return jax.vmap(super().reset)(keys)

        def step(self, state, action):
            return jax.vmap(super().step)(state, action)

    ours, results = fused_and_played(Batched(), wrap_env=False)
    assert_alike(results, played(jax.vmap(swing.reset), jax.vmap(swing.step)))
    assert not any("cholesky" in str(jaxpr) for jaxpr in ours.jaxprs)


@pytest.mark.slow
def test_playgrounds_wrappers_randomize_and_restart_as_on_xla(swing):
    wrap = wrapper.wrap_for_brax_training
    ours, results = fused_and_played(swing, wrap_env_fn=wrap, randomization_fn=random_masses)
    draw = functools.partial(random_masses, rng=jax.random.split(KEY, ENVS))
    theirs = wrap(swing, episode_length=3, randomization_fn=draw)
    assert_alike(results, played(theirs.reset, theirs.step))
    assert ours.state.info["AutoResetWrapper_first_data"].xpos is None


def test_a_cached_kernel_needs_no_tracing_of_the_engine(swing):
    Simulation(3, physics="fused").run(swing, ENVS, KEY)
    messages = []
    running = Simulation(3, physics="fused", announce=messages.append).run(Swing(), 2, KEY)
    assert running.engine == "fused"
    assert not messages


class WholeSeconds(Swing):
    def reset(self, rng):
        state = super().reset(rng)
        return state.replace(data=state.data.replace(time=0))

    def _substeps(self, data, target):
        return self._servo(data, target), 0.0


class Restless(Swing):
    def _limit(self, torque):
        return torque * np.random.default_rng().uniform()


@pytest.mark.parametrize(("cls", "cause"), [(WholeSeconds, "or type"), (Restless, "each time")])
def test_an_env_that_kernels_would_get_wrong_is_refused(cls, cause):
    with pytest.raises(ValueError, match=cause):
        Simulation(3, physics="fused").run(cls(), ENVS, KEY)


def test_a_fused_env_also_runs_outside_a_trace():
    class Plain(Swing):
        def reset(self, rng, mode):
            return rng.sum() + len(mode)

    fused = fuse(Plain())
    assert fused.reset(KEY, "eval") == jax.jit(lambda key: fused.reset(key, "eval"))(KEY) == 4


BOXES = "".join(f'<geom type="box" size=".1 .1 .1" pos="{x} 0 0"/>' for x in range(6))
TERRAIN = {
    "assets": '<asset><hfield name="h" nrow="40" ncol="40" size="1 1 .1 .1"/></asset>',
    "ground": '<geom type="hfield" hfield="h"/>',
}


@pytest.mark.parametrize(
    ("model", "worthwhile", "cause"),
    [(TERRAIN, False, "height field"), ({"geoms": BOXES, "ground": BOXES}, True, "slow to build")],
)
def test_a_model_is_refused_before_anything_is_traced(model, worthwhile, cause):
    with pytest.raises(FusionError, match=cause):
        fuse(Swing(**model), worthwhile)
