import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toy

import ppo_freeze
from ppo_freeze.sim.shifts.applied import shifted
from ppo_freeze.store import migrations

KEY = jax.random.PRNGKey(0)


def push(env):
    """The velocity that one full action adds."""
    start, step = jax.jit(env.reset)(KEY), jax.jit(env.step)
    pushed, idle = (step(start, jnp.full(env.action_size, x)).pipeline_state for x in (1.0, 0.0))
    velocity = "qd" if hasattr(pushed, "qd") else "qvel"
    return float(getattr(pushed, velocity)[0] - getattr(idle, velocity)[0])


@pytest.mark.slow
def test_strength_and_mass_scale_the_acceleration_on_braxs_physics():
    env = ppo_freeze.load_env("inverted_pendulum", "spring")
    normal = push(env)
    assert push(shifted(env, "strength=0.5")) == pytest.approx(normal / 2, rel=0.02)
    assert push(shifted(env, "mass=4")) == pytest.approx(normal / 4, rel=0.05)


@pytest.mark.by_hand
def test_strength_scales_the_named_actuator_on_mjx(root):
    env = ppo_freeze.load_env(f"{root}/envs/arm.py:Arm")
    assert push(shifted(env, "strength:yaw=0.25")) == pytest.approx(push(env) / 4, rel=0.05)


def test_a_shift_changes_only_its_targets_and_a_copy():
    env = ppo_freeze.load_env("ant", "positional")
    weak = shifted(env, "strength:hip_1+ankle_1=0.2, friction=0.5")
    names = [env.sys.mj_model.joint(i).name for i in env.sys.mj_model.actuator_trnid[:, 0]]
    expected = [0.2 if name in ("hip_1", "ankle_1") else 1 for name in names]
    np.testing.assert_allclose(weak.sys.actuator.gain / env.sys.actuator.gain, expected, 1e-6)
    np.testing.assert_allclose(weak.sys.geom_friction, env.sys.geom_friction / 2)


def test_a_delayed_action_arrives_late():
    env = shifted(toy.Point(gain=0.01), "delay=2")
    states = [env.reset(KEY)]
    for size in (1.0, 2.0, 3.0, 4.0):
        states.append(env.step(states[-1], jnp.full(2, size)))
    moves = np.diff([state.obs[0] for state in states])
    np.testing.assert_allclose(moves, [0, 0, 0.01, 0.02], atol=1e-6)


@pytest.mark.parametrize(
    ("shift", "message"),
    [
        ("strenght=1", "Did you mean 'strength'"),
        ("strength:slid=1", "Did you mean 'slide'"),
        ("mass=0", "above 0"),
        ("delay=1.5", "whole number"),
        ("friction", "KIND=VALUE"),
        ("mass:cart=+5", "has a sign, but a shift multiplies"),
        ("strength= -0.2", "has a sign"),
        ("mass:=5", "has an empty entry"),
        (",", "has an empty entry"),
    ],
)
def test_a_wrong_shift_is_named(shift, message):
    with pytest.raises(ValueError, match=message):
        ppo_freeze.load_env("inverted_pendulum", "spring", shift)


def test_a_saved_runs_signed_shift_still_multiplies():
    saved = migrations.config({"env_shift": "mass=+5"}, version=1)
    signed = ppo_freeze.load_env("inverted_pendulum", "spring", saved["env_shift"])
    np.testing.assert_allclose(signed.sys.body_mass, 5 * signed.sys.mj_model.body_mass, 1e-6)
