import collections
import dataclasses
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toy
from brax import envs
from brax.envs.base import Wrapper
from brax.envs.inverted_pendulum import InvertedPendulum
from brax.envs.wrappers import training

import ppo_freeze
from ppo_freeze.errors import UsageError
from ppo_freeze.sim.shifts.applied import shifted
from ppo_freeze.sim.simulation import Simulation
from ppo_freeze.sim.wrappers import with_model

KEY = jax.random.PRNGKey(0)
Pair = collections.namedtuple("Pair", "name term")


@dataclasses.dataclass(frozen=True, slots=True)
class Helper:
    held: object

    def of_env(self):
        return self.held.gain_now()

    def of_model(self):
        return self.held["gain"]


def first(terms):
    return lambda: terms[0]()


HOLDS = {
    "dict": lambda env: (lambda terms: lambda: terms["a"]())({"a": env.gain_now}),
    "list": lambda env: first([env.gain_now]),
    "named tuple": lambda env: (lambda pair: lambda: pair.term())(Pair("a", env.gain_now)),
    "namespace": lambda env: (lambda x: lambda: x.f())(types.SimpleNamespace(f=env.gain_now)),
    "partial": lambda env: functools.partial(Paid.gain_now, env),
    "partial of the model": lambda env: functools.partial(lambda sys: sys["gain"], sys=env.sys),
    "closure": lambda env: lambda: env.sys["gain"],
    "default": lambda env: lambda env=env: env.sys["gain"],
    "jit": lambda env: functools.partial(jax.jit(env.field, static_argnums=0), "gain"),
    "transformed": lambda env: jax.checkpoint(env.gain_now),
    "helper": lambda env: Helper(env).of_env,
    "helper with the model": lambda env: Helper(env.sys).of_model,
}


class Paid(toy.Point):
    """Its reward is its model's gain, which it reads as `hold` says."""

    def __init__(self, hold=HOLDS["closure"]):
        super().__init__()
        self.nominal = self.sys = {"gain": jnp.ones(())}
        self.pay = hold(self)

    def field(self, name):
        return self.sys[name]

    def gain_now(self):
        return self.field("gain")

    def step(self, state, action):
        return super().step(state, action).replace(reward=self.pay())


class Private:
    """A wrapper that holds its env as `_env`, and its step jitted."""

    def __init__(self, env):
        self._env, self._step = env, jax.jit(env.step)

    def __getattr__(self, name):
        return getattr(self._env, name)

    def step(self, state, action):
        return self._step(state, action)


def tripled(sys, rng):
    return {"gain": jnp.full(len(rng), 3 * sys["gain"])}, {"gain": 0}


def rewards(simulation, env, size=2):
    episodes = simulation.run(env, size, KEY).episodes
    action = jnp.ones((size, env.action_size))
    step = jax.jit(lambda models: episodes.step(episodes.start(models, KEY), action)[1].reward)
    return step(episodes.env.models)


@pytest.mark.parametrize("hold", HOLDS)
def test_randomization_reaches_the_model_however_it_is_held(hold):
    env = Private(Paid(HOLDS[hold]))
    assert env.pay() == 1  # which also fills any cache
    assert rewards(Simulation(5, randomization_fn=tripled), env).tolist() == [3, 3]
    assert env.pay() == 1


def test_a_second_name_for_the_model_stays_nominal_and_the_rest_is_shared():
    env = Paid()
    env.log = []
    copy = with_model(env, {"gain": 3})
    assert (copy.sys["gain"], copy.nominal["gain"]) == (3, 1)
    assert copy.log is env.log


def test_an_env_that_never_reads_its_model_is_refused_even_if_its_run_is_resumed():
    env = Paid(lambda env: functools.partial(jnp.copy, env.sys["gain"]))
    simulation = Simulation(5, randomization_fn=tripled)
    with pytest.raises(UsageError, match="`randomization_fn` has no effect: the step of Paid"):
        simulation.run(env, 2, KEY)
    with pytest.raises(UsageError, match="has no effect"):
        simulation.resuming("xla").run(env, 2, KEY)


def test_an_env_that_reads_its_model_only_to_reset_is_randomized():
    class Remembers(Paid):
        def reset(self, rng):
            return super().reset(rng).replace(reward=self.gain_now())

        def step(self, state, action):
            return state

    assert rewards(Simulation(5, randomization_fn=tripled), Remembers()).tolist() == [3, 3]


def test_an_env_made_of_two_with_models_of_their_own_is_refused():
    env = toy.Point()
    env.tasks = [Paid(), Paid()]
    with pytest.raises(UsageError, match="several envs' models"):
        rewards(Simulation(5, randomization_fn=tripled), env)


@pytest.fixture(scope="module")
def pendulum():
    return envs.get_environment("inverted_pendulum", backend="positional")


class PaysItsFriction(Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.terms = [lambda: env.sys.geom_friction[0, 0]]

    def step(self, state, action):
        return state.replace(reward=self.terms[0]())


@pytest.mark.parametrize("overwrites", [True, False])
@pytest.mark.slow
def test_a_shift_applies_once_on_top_of_what_is_drawn(pendulum, overwrites):
    def randomize(sys, rng):
        nominal = jnp.ones_like(sys.geom_friction) if overwrites else sys.geom_friction
        in_axes = jax.tree.map(lambda _: None, sys).replace(geom_friction=0)
        return sys.replace(geom_friction=jnp.stack([2 * nominal, 3 * nominal])), in_axes

    env = shifted(Private(PaysItsFriction(pendulum)), "friction=0.5,mass=2,friction=0.2")
    expected = np.array([0.2, 0.3]) * (1 if overwrites else pendulum.sys.geom_friction[0, 0])
    np.testing.assert_allclose(rewards(Simulation(5, 1, "xla", randomize), env), expected, 1e-6)

    drawn = []

    def wrap(env, randomization_fn, **_):
        drawn.append(randomization_fn(env.sys)[0].geom_friction[:, 0, 0])
        return training.VmapWrapper(toy.Point())

    Simulation(5, 1, "xla", randomize, wrap_env_fn=wrap).run(env, 2, KEY)
    np.testing.assert_allclose(drawn[0], expected, 1e-6)


@pytest.mark.slow
def test_an_env_in_a_wrapper_that_jitted_its_step_is_fused(pendulum):
    running = Simulation(10, physics="fused").run(Private(pendulum), 3, KEY)
    assert "fused_" in str(running.episodes.dynamics.jaxprs[1])


class Stale(InvertedPendulum):
    def __init__(self):
        super().__init__(backend="positional")
        self.copy = self.sys.replace()

    def pipeline_step(self, pipeline_state, action):
        return self._pipeline.step(self.copy, pipeline_state, action)

    def step(self, state, action):
        return state.replace(pipeline_state=self.pipeline_step(state.pipeline_state, action))


def test_a_shift_that_the_step_never_reads_is_refused():
    with pytest.raises(UsageError, match="`env_shift` has no effect: the step of Stale"):
        ppo_freeze.load_env(f"{__file__}:Stale", shift="mass=2")
