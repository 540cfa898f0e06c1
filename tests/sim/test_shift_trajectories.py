"""Robots under every kind of shift, on every engine, beside a plain loop on an edited model."""

import itertools
import pathlib
import re

import brax
import jax
import mujoco
import numpy as np
import pytest
import walker

import ppo_freeze
from ppo_freeze.sim.batched import at_bounds
from ppo_freeze.sim.shifts.applied import shifted
from ppo_freeze.sim.shifts.kinds import KINDS
from ppo_freeze.sim.simulation import Simulation
from ppo_freeze.sim.wrappers import model_of, with_model

pytestmark = pytest.mark.slow
KEY = jax.random.PRNGKey(0)
SOLVER = {"iterations": 20, "ls_iterations": 20}
AMOUNTS = {"strength": 0.3, "mass": 3, "payload": 6, "friction": 0.3, "delay": 2}
AMOUNTS |= {"latency": 0.012, "com_x": 0.1, "damping": 3, "armature": 0.3, "joint_friction": 2}
AMOUNTS |= {"kp": 0.5, "kd": 4}
NEUTRAL = {kind: KINDS[kind].neutral for kind in AMOUNTS}
LIFTS = (0, 3e-6, -3e-6)  # metres. Rounding decides whether a foot that near the floor touches it
ON_ICE = [{"friction": x} for x in (0.01, 0.001, 0)]


class Ant:
    motor, limb, trunk, substeps, home, scale = 2, "aux_1", "torso", 5, 0, 1
    last_action, lacks = None, ("kp", "kd")

    def __init__(self, folder, menagerie):
        self.name, self.arguments = "ant", {"backend": "mjx"}

    def spec(self, env):
        text = (pathlib.Path(brax.__file__).parent / "envs/assets/ant.xml").read_text()
        spec = mujoco.MjSpec.from_string(brax.io.mjcf.fuse_bodies(text))
        spec.option.disableflags = env.sys.opt.disableflags
        return spec


class Go1:
    motor, limb, trunk, substeps, scale = 2, "FL_thigh", "trunk", 5, 0.5
    last_action, observed = slice(33, 45), -2  # Playground observes before it records
    lacks = ("kd",)
    home = np.array([0.1, 0.9, -1.8, -0.1, 0.9, -1.8] * 2)

    def __init__(self, folder, menagerie):
        self.name, self.arguments = "Go1JoystickFlatTerrain", {}

    def spec(self, env):
        text = pathlib.Path(env.xml_path).read_text()
        spec = mujoco.MjSpec.from_string(text, include=env.model_assets, assets=env.model_assets)
        spec.option.timestep = env.sim_dt
        for joint in spec.joints[1:]:
            joint.damping[0] = env._config.Kd
        for actuator in spec.actuators:
            actuator.gainprm[0], actuator.biasprm[1] = env._config.Kp, -env._config.Kp
        return spec


class Walker:
    motor, limb, trunk, substeps, home, scale = 0, "fr_leg", "trunk", 4, 0.1, 0.25
    last_action, observed = slice(17, 21), -1
    lacks = ()
    servos = "".join(f'<position joint="{x}_hip" kp="20" kv=".3"/>' for x in walker.CORNERS)
    xml = walker.xml(servos).replace('range="-1 1"', 'range="-1 1" actuatorfrcrange="-2 2"')
    xml = re.sub('type="(box|capsule)"', r'\g<0> contype="0" conaffinity="0"', xml)

    def __init__(self, folder, menagerie):
        table = {"joints": {"home": self.home}, "physics": {"solver": "model"}}
        self.name, self.arguments = walker.write(folder, self.xml, **table), {}

    def spec(self, env):
        return mujoco.MjSpec.from_string(self.xml)


def edited(robot, spec, strength, mass, payload, friction, com_x, kp, kd, **others):
    """Returns the model as someone would change its file for these amounts, compiled."""
    for name, value in SOLVER.items():
        setattr(spec.option, name, value)
    plain = spec.compile()
    actuator = spec.actuators[robot.motor]
    actuator.gainprm, actuator.biasprm = strength * actuator.gainprm, strength * actuator.biasprm
    actuator.forcerange *= strength
    spec.joint(actuator.target).actfrcrange *= strength
    for each in spec.actuators:
        each.gainprm[0] *= kp
        each.biasprm[1:3] *= kp, kd
    for joint in spec.joints[1:]:
        if others["damping"] >= 0:
            joint.damping[0] = others["damping"]
        if others["armature"] >= 0:
            joint.armature = others["armature"]
        if others["joint_friction"] >= 0:
            joint.frictionloss = others["joint_friction"]
    spec.compiler.inertiafromgeom = mujoco.mjtInertiaFromGeom.mjINERTIAFROMGEOM_AUTO
    for name, factor, added in ((robot.limb, mass, 0), (robot.trunk, 1, payload)):
        body, own = spec.body(name), plain.body(name)
        body.mass, body.inertia = factor * own.mass[0] + added, factor * own.inertia
        body.ipos, body.iquat, body.explicitinertial = own.ipos, own.iquat, True
        body.fullinertia[0] = np.nan
    spec.body(robot.trunk).ipos[0] += com_x
    for each in (*spec.geoms, *spec.pairs):
        each.friction *= friction
    return spec.compile()


def converging(env):
    """A solver that is cut short stops elsewhere in MJX than in C MuJoCo, with no shift at all."""
    changes = {f"opt.{name}": x for name, x in SOLVER.items()}
    return with_model(env, model_of(env, "env").tree_replace(changes))


def stepped(model, start, controls, lift):
    data = mujoco.MjData(model)
    data.qpos, data.qvel, data.qacc_warmstart = start
    data.qpos[2] += lift
    for control in controls:
        data.ctrl = control
        mujoco.mj_step(model, data)
    return data.qpos


def physics_of(state):
    data = state.data if hasattr(state, "data") else state.pipeline_state
    return jax.device_get((data.qpos, data.qvel, data.qacc_warmstart))


@pytest.mark.parametrize(
    ("robot", "physics"),
    [
        *((robot, "mujoco") for robot in (Ant, Go1, Walker)),
        (Go1, "fused"),
        (Walker, "fused"),
        (Walker, "xla"),
        pytest.param(Ant, "fused", marks=pytest.mark.by_hand),
        pytest.param(Ant, "xla", marks=pytest.mark.by_hand),
        pytest.param(Go1, "xla", marks=pytest.mark.by_hand),
    ],
)
def test_each_kind_is_c_mujoco_on_the_edited_model(
    robot, physics, tmp_path, menagerie, monkeypatch
):
    monkeypatch.setenv("MENAGERIE_ROOT", str(menagerie))
    robot = robot(tmp_path, menagerie)
    every = {kind: x for kind, x in AMOUNTS.items() if kind not in robot.lacks}
    compared = [{}, *({kind: x} for kind, x in every.items()), {"latency": 0.029}, every]
    cases = compared + ON_ICE
    targets = {"strength": robot.motor, "mass": robot.limb, "payload": robot.trunk}
    targets["com_x"] = robot.trunk
    names = [f"{kind}:{targets[kind]}" if kind in targets else kind for kind in every]
    shift = ",".join(f"{name}={x}" for name, x in zip(names, every.values(), strict=True))
    env = shifted(converging(ppo_freeze.load_env(robot.name, **robot.arguments)), shift)
    episodes = Simulation(1000, physics=physics).run(env, len(cases), KEY).episodes
    bounds = np.float32([[(NEUTRAL | case)[kind] for kind in every] for case in cases])[..., None]
    models, size = at_bounds(episodes.env.models, bounds), len(cases)
    state = jax.jit(episodes.dynamics.reset)(models, jax.random.split(KEY, size))
    actions = np.float32(np.random.default_rng(0).uniform(-0.6, 0.6, (60, env.action_size)))
    step, states = jax.jit(episodes.dynamics.step), [physics_of(state)]
    for number, action in enumerate(actions):  # also after a fall
        state, _ = step(state, models, np.tile(action, (size, 1)), np.full(size, number, "float32"))
        states.append(physics_of(state))
    assert np.abs(states[-1][1]).max() < 100  # on ice too

    if robot.last_action:  # as the policy observes it, which no shift may change
        seen = state.obs["state"][:, robot.last_action]
        np.testing.assert_array_equal(seen, np.tile(actions[robot.observed], (len(cases), 1)))

    def errors(row, case):
        """Each step starts from our state, since contacts amplify any rounding."""
        amounts = NEUTRAL | case
        model = edited(robot, robot.spec(env), **amounts)
        late = amounts["delay"] * robot.substeps + round(amounts["latency"] / model.opt.timestep)
        arriving = [*[0 * actions[0]] * late, *np.repeat(actions, robot.substeps, axis=0)]
        controls = robot.home + robot.scale * np.array(arriving[: 60 * robot.substeps])
        steps = zip(itertools.pairwise(states), np.split(controls, 60), strict=True)
        for (before, after), sent in steps:
            ends = (stepped(model, [x[row] for x in before], sent, lift) for lift in LIFTS)
            yield min(np.abs(end - after[0][row]).max() for end in ends)

    for row, case in enumerate(compared):
        assert max(errors(row, case)) < 1e-4, case
        assert not case or np.median(list(errors(row, {}))) > 5e-4, case
