"""An MJX env stepped by C MuJoCo, against a plain loop over `mj_step` on a model compiled anew."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
import toy
from mujoco import mjx
from mujoco_playground import State, wrapper

import ppo_freeze
from ppo_freeze.config.kinds import real
from ppo_freeze.errors import UsageError
from ppo_freeze.sim.batched import at_bounds
from ppo_freeze.sim.c_mujoco.calls import fields_by_path, unsupplied
from ppo_freeze.sim.c_mujoco.model import without_simple_bodies
from ppo_freeze.sim.c_mujoco.simulator import Simulator
from ppo_freeze.sim.shifts.applied import shifted
from ppo_freeze.sim.shifts.kinds import KINDS, Kind, Part
from ppo_freeze.sim.simulation import Simulation
from ppo_freeze.sim.xla import Xla

KEY, ENVS, STEPS, SUBSTEPS = jax.random.PRNGKey(0), 3, 12, 4
KEYS = jax.random.split(KEY, ENVS)
ACTIONS = np.random.default_rng(0).uniform(0, 1, (STEPS, ENVS, 1)).astype(np.float32)
XML = """<mujoco><option timestep="{timestep}"/>
<asset><hfield name="h" nrow="2" ncol="2" size="1 1 .01 .1" elevation="0 1 0 1"/></asset>
<worldbody><geom type="{ground}" friction="{friction}"/>
  <body name="cube" pos="0 0 .11" simple="{simple}"><freejoint/>
    <inertial pos="{centre} 0 0" mass="{mass}" diaginertia="{inertia} {inertia} {inertia}"/>
    <geom name="cube" type="box" size=".1 .1 .1" friction="{friction}"/><site name="s"/></body>
  <body name="pusher" pos="-.16 0 .14" simple="{simple}">
    <joint name="j" type="slide" axis="1 0 0" damping="1"/>
    <geom size=".05" friction="{friction}"/></body>
</worldbody><actuator><motor joint="j" gear="20"/></actuator>
<sensor><contact geom1="cube" data="force" reduce="maxforce"/>{sensors}</sensor></mujoco>"""
PLANE, TERRAIN = 'plane" size="1 1 1', 'hfield" hfield="h'


def compiled(mass=1.0, centre=0.0, friction=0.5, timestep=0.005, ground=PLANE, **others):
    others = {"simple": "auto", "sensors": "", "inertia": mass / 100} | others
    text = XML.format(
        mass=mass, centre=centre, friction=friction, timestep=timestep, ground=ground, **others
    )
    return mujoco.MjModel.from_xml_string(text)


class Push:
    """A ball pushes a cube. Only the last substep's force is read, as in Playground's envs."""

    action_size = 1
    mjx_model = property(lambda self: self._mjx_model)
    unwrapped = property(lambda self: self)

    def __init__(self, **model):
        self.mj_model = compiled(**model)
        self._mjx_model = mjx.put_model(self.mj_model, impl="jax")

    def reset(self, rng):
        data = mjx.make_data(self.mj_model, impl="jax")
        data = mjx.forward(self._mjx_model, data.replace(qvel=self.velocity(rng)))
        return State(data, self.observe(data), jnp.zeros(()), jnp.zeros(()), {}, {})

    def step(self, state, action):
        data = self.substeps(state.data, action)
        return state.replace(data=data, obs=self.observe(data), reward=data.qpos[0])

    def substeps(self, data, action):
        def substep(data, _):
            return mjx.step(self._mjx_model, data.replace(ctrl=self.control(data, action))), None

        return jax.lax.scan(substep, data, length=SUBSTEPS)[0]

    def velocity(self, rng):
        return jax.random.uniform(rng, (7,)) / 10

    def control(self, data, action):
        return action

    def observe(self, data):
        return jnp.concatenate([data.qpos, data.xipos[1], data.sensordata / 100, data.time[None]])


class Servo(Push):
    def control(self, data, action):
        return action - 5 * data.qpos[7:]


class Feedback(Push):
    """Its loop holds nothing but the step, and yet the control changes in each round."""

    def substeps(self, data, action):
        def substep(data, _):
            return mjx.step(self._mjx_model, data.replace(qfrc_applied=data.qfrc_passive)), None

        return jax.lax.scan(substep, data.replace(ctrl=action), length=SUBSTEPS)[0]


@jax.jit
def shared_substeps(model, data):
    return jax.lax.fori_loop(0, SUBSTEPS, lambda _, data: mjx.step(model, data), data)


class Helped(Push):
    def substeps(self, data, action):
        return shared_substeps(self._mjx_model, data.replace(ctrl=action))


def plain_loop(env, models):
    """Returns the observations, [step, env, ...]."""
    rows = []
    for number, model in enumerate(models):
        data = mujoco.MjData(model)
        data.qvel = env.velocity(KEYS[number])
        mujoco.mj_forward(model, data)
        for action in ACTIONS[:, number]:
            for _ in range(SUBSTEPS):
                data.ctrl = env.control(data, action)
                data.qfrc_applied = data.qfrc_passive * isinstance(env, Feedback)
                mujoco.mj_step(model, data)
            # A box on a height field is so sensitive that the state must be rounded as ours is.
            for field in (data.qpos, data.qvel, data.qacc_warmstart):
                field[:] = field.astype(np.float32)
            rows.append([*data.qpos, *data.xipos[1], *data.sensordata / 100, data.time])
    return np.reshape(rows, (len(models), STEPS, -1)).swapaxes(0, 1)


def dynamics_of(env, **options):
    return Simulation(1000, physics="mujoco", **options).run(env, ENVS, KEY).episodes.dynamics


def played(dynamics, models=None, actions=ACTIONS):
    def step(state, action):
        state, _ = dynamics.step(state, models, action, jnp.zeros(ENVS))
        return state, state.obs

    models = dynamics.env.models if models is None else models
    return np.asarray(jax.lax.scan(step, dynamics.reset(models, KEYS), actions)[1])


def assert_follows(ours, env, models):
    expected = plain_loop(env, models)
    assert expected[-1, :, 0].min() > 0.005  # the cube was pushed
    np.testing.assert_allclose(ours, expected, atol=1e-4)


@pytest.fixture(scope="module")
def push():
    return Push()


@pytest.mark.parametrize(
    ("cls", "ground", "calls"),
    [
        (Push, TERRAIN, 1),
        (Servo, PLANE, SUBSTEPS),
        (Feedback, PLANE, SUBSTEPS),
        (Helped, PLANE, SUBSTEPS),
    ],
    ids=["terrain", "servo", "feedback", "jitted helper"],
)
def test_steps_are_those_of_a_plain_loop(cls, ground, calls, monkeypatch):
    env, seen, call = cls(ground=ground), [], Simulator.__call__
    monkeypatch.setattr(Simulator, "__call__", lambda *args: seen.append(0) or call(*args))
    assert_follows(played(dynamics_of(env)), env, [compiled(ground=ground)] * ENVS)
    assert len(seen) == 1 + STEPS * calls


def test_a_shift_is_as_a_model_compiled_with_it(push):
    ours = played(dynamics_of(shifted(push, "mass:cube=2,friction=0.4")))
    assert_follows(ours, push, [compiled(mass=2, friction=0.2)] * ENVS)
    assert push.mj_model.body("cube").mass == 1


def test_a_new_kind_of_shift_needs_only_its_row(push, monkeypatch):
    def joint_names(model):
        return [model.joint(index).name for index in range(model.njnt)]

    def set_armature(model, amount, targets):
        chosen = (targets.chosen & (amount >= 0))[targets.compiled.dof_jntid]
        return model.replace(dof_armature=jnp.where(chosen, amount, model.dof_armature))

    joints = Part("joint", joint_names)
    rotor = Kind(amount=real(), neutral=-1, part=joints, change=set_armature, moves_inertia=True)
    monkeypatch.setitem(KINDS, "rotor", rotor)
    with pytest.raises(UsageError, match="no joint is named 'k'"):
        shifted(push, "rotor:k=0.3")

    dynamics = dynamics_of(shifted(push, "rotor:j=0.3"))
    expected = compiled()
    expected.joint("j").armature = 0.3
    mujoco.mj_setConst(expected, mujoco.MjData(expected))
    assert_follows(played(dynamics), push, [expected] * ENVS)
    unshifted = at_bounds(dynamics.env.models, dynamics.env.shift.neutral())
    assert_follows(played(dynamics, unshifted), push, [compiled()] * ENVS)


def test_changes_to_the_mjx_model_alone_take_effect():
    env = Push()
    changes = {"opt.timestep": 0.004, "body_mass": env.mjx_model.body_mass.at[1].set(0.5)}
    env._mjx_model = env.mjx_model.tree_replace(changes)
    expected = compiled(mass=0.5, inertia=0.01, timestep=0.004)
    assert_follows(played(dynamics_of(env)), env, [expected] * ENVS)


MASSES, CENTRES = np.array([0.5, 1.0, 1.5]), np.array([0.0, 0.04, -0.03])


def random_cubes(model, rng):
    fields = {
        "body_mass": jax.vmap(model.body_mass.at[1].set)(MASSES),
        "body_ipos": jax.vmap(model.body_ipos.at[1, 0].set)(CENTRES),
    }
    axes = jax.tree.map(lambda _: None, model).tree_replace(dict.fromkeys(fields, 0))
    return model.tree_replace(fields), axes


def random_masses(model, rng):
    masses = jax.vmap(lambda key: model.body_mass * jax.random.uniform(key, minval=0.5))(rng)
    return model.replace(body_mass=masses), jax.tree.map(lambda _: None, model).replace(body_mass=0)


def cubes():
    return [compiled(*each, inertia=0.01) for each in zip(MASSES, CENTRES, strict=True)]


def test_each_env_has_its_own_model_and_can_be_given_another(push):
    assert push.mj_model.body("cube").simple  # so C MuJoCo would ignore its mass and its centre
    dynamics = dynamics_of(push, randomization_fn=random_cubes)
    assert_follows(played(dynamics), push, cubes())
    swapped = [field[::-1] for field in dynamics.env.models]
    assert_follows(played(dynamics, swapped), push, cubes()[::-1])


@pytest.mark.slow
def test_playgrounds_wrappers_randomize_it_too():
    push = Push()
    push.velocity = lambda rng: jnp.full(7, 0.05)  # the wrappers draw other keys
    options = {"wrap_env_fn": wrapper.wrap_for_brax_training, "randomization_fn": random_cubes}
    assert_follows(played(dynamics_of(push, **options)), push, cubes())


def test_a_model_without_simple_bodies_is_the_compilers():
    ours, theirs = without_simple_bodies(compiled()), compiled(simple="false")
    assert compiled().nC < theirs.nC == ours.nC
    for name in ("M_rownnz", "M_rowadr", "M_colind", "mapM2M", "mapM2D", "mapD2M", "D_colind"):
        np.testing.assert_array_equal(getattr(ours, name), getattr(theirs, name))


def test_an_env_that_blows_up_is_nan_and_no_other(push, capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    actions = ACTIONS.copy()
    actions[5, 1] = 1e9  # MuJoCo would restart this env, and go on
    broken = np.isnan(played(dynamics_of(push), actions=actions)).all(axis=-1)
    assert broken.T.tolist() == [[False] * STEPS, [False] * 5 + [True] * 7, [False] * STEPS]
    assert capfd.readouterr() == ("", "")
    assert not list(tmp_path.iterdir())


class Reading(Push):
    def __init__(self, path, **model):
        super().__init__(**model)
        self.path = path

    def observe(self, data):
        return fields_by_path(data)[self.path].ravel()


@pytest.mark.parametrize("path", ["_impl.contact.dist", "_impl.cfrc_ext", "qfrc_inverse"])
def test_a_field_that_c_mujoco_does_not_supply_is_refused(path):
    name = path.removeprefix("_impl.").partition(".")[0]
    with pytest.raises(UsageError, match=rf"`physics` is mujoco, but the env reads data\.{name},"):
        dynamics_of(Reading(path))


@pytest.mark.slow
def test_each_field_that_is_supplied_means_what_it_does_in_mjx():
    model = compiled(centre=0.02, sensors='<force site="s"/><subtreelinvel body="cube"/>')
    data = mujoco.MjData(model)
    data.qpos[2], data.qvel, data.ctrl, data.xfrc_applied = 1, np.arange(1, 8), 1, 0.5
    theirs = jax.jit(mjx.forward)(mjx.put_model(model), mjx.put_data(model, data))
    mujoco.mj_forward(model, data)
    fields = {path: x for path, x in fields_by_path(theirs).items() if x.size}
    supplied = fields.keys() - unsupplied(fields, model)
    assert {"_impl.cfrc_ext", "_impl.subtree_linvel", "qfrc_bias", "xmat"} < supplied
    for path in supplied - {"qacc_warmstart"}:
        expected = np.ravel(getattr(data, path.removeprefix("_impl.")))
        np.testing.assert_allclose(fields[path].ravel(), expected, 1e-4, 1e-4, err_msg=path)


def random_terrain(model, rng):
    heights = jax.vmap(lambda key: jax.random.uniform(key, (4,)))(rng)
    axes = jax.tree.map(lambda _: None, model).replace(hfield_data=0)
    return model.replace(hfield_data=heights), axes


def test_a_field_that_all_envs_must_share_is_refused():
    with pytest.raises(UsageError, match="varies its model's hfield_data"):
        dynamics_of(Push(ground=TERRAIN), randomization_fn=random_terrain)


def test_an_env_that_is_not_on_mjx_is_refused():
    with pytest.raises(UsageError, match=r"never calls `mjx\.step`"):
        dynamics_of(toy.Point())
    with pytest.raises(UsageError, match="Brax's spring backend"):
        dynamics_of(ppo_freeze.load_env("inverted_pendulum", "spring"))


def test_an_env_without_its_mujoco_model_is_refused():
    class Forgetful(Push):
        def __init__(self):
            self._mjx_model = mjx.put_model(compiled(), impl="jax")

        mj_model = property(lambda self: self._mjx_model)

    with pytest.raises(UsageError, match=r"doesn't hold the `mujoco\.MjModel`"):
        dynamics_of(Forgetful())


def test_auto_takes_c_mujoco_where_no_kernel_is_built_and_it_is_faster(monkeypatch):
    def chosen(env):
        running = Simulation(10).run(env, ENVS, KEY)
        return running.engine, running.physics

    monkeypatch.setattr(Xla, "dynamics", lambda self, envs: dynamics)
    rough, dynamics = Push(ground=TERRAIN), dynamics_of(Push())  # to spare tracing MJX
    engine, note = chosen(rough)
    assert engine == "mujoco"
    assert "height field" in note
    engine, note = chosen(Reading("_impl.contact.dist", ground=TERRAIN))
    assert engine == "xla"
    assert "data.contact" in note
    assert Simulation(10).resuming("xla").run(rough, ENVS, KEY).engine == "xla"
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert chosen(rough)[0] == "xla"
    resumed = Simulation(10).resuming("fused").run(Push(), ENVS, KEY)
    assert (resumed.engine, "on a GPU the kernel is untried" in resumed.physics) == ("xla", True)


def test_the_physics_that_is_asked_for_is_used_or_refused():
    assert Simulation(5, physics="xla").run(toy.Point(), 2, KEY).engine == "xla"
    with pytest.raises(UsageError, match="`physics` is fused, but the env holds no model"):
        Simulation(5, physics="fused").run(toy.Point(), 2, KEY)


def test_playgrounds_envs_may_clip_by_the_old_keywords():
    from mujoco_playground._src.manipulation.leap_hand import reorient

    Simulation(5).run(toy.Point(), 2, KEY)
    assert reorient.jp.clip(jnp.arange(4), a_min=1, a_max=2).tolist() == [1, 1, 2, 2]
    assert reorient.jp.clip(jnp.arange(4), 1, max=2).tolist() == [1, 1, 2, 2]


@pytest.mark.slow
def test_a_run_resumes_exactly_and_on_its_own_physics(push, tmp_path):
    """The model would get a kernel under `auto`, were the run not resumed."""
    options = {"randomization_fn": random_masses, "run_evals": False, "num_seeds": 2}
    _, whole, _ = toy.train(2, push, physics="mujoco", **options)
    toy.train(1, push, physics="mujoco", out=tmp_path / "run", **options)
    _, resumed, _ = toy.train(2, push, physics="auto", resume=tmp_path / "run", **options)
    jax.tree.map(np.testing.assert_array_equal, whole, resumed)
    summary = toy.summary(tmp_path / "run/seed-1")
    assert summary["physics"] == "mujoco"
    assert summary["broken_episodes"] == 0


@pytest.mark.slow
def test_eval_and_collect_step_with_c_mujoco(root, cli, monkeypatch):
    run, seen, call = root / "tests/data/format_1_mjx", [], Simulator.__call__
    monkeypatch.setattr(Simulator, "__call__", lambda *args: seen.append(0) or call(*args))
    for command in (["eval"], ["collect", "--out", "demos.npz"]):
        seen.clear()
        assert cli(*command, run, "--episodes", 2, "--physics", "mujoco")[0] == 0
        assert len(seen) > 25  # the episodes' length


def test_the_flag_replaces_the_physics_that_a_run_saved(root):
    run = root / "tests/data/format_1_mjx"  # it has fused_physics = "on"
    assert toy.resolved(resume=str(run))["physics"] == "fused"
    assert toy.resolved(resume=str(run), physics="mujoco")["physics"] == "mujoco"


ON_ONE_CORE = """
import os
os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
import jax, jax.numpy as jnp, numpy as np
from ppo_freeze.sim.c_mujoco.calls import _from_host

def step(x, _):
    return _from_host(lambda x: np.asarray(x) + 1, x, [x @ jnp.eye(301)]), None

roll = jax.jit(lambda x: jax.lax.scan(step, x, length=20)[0])
print({float(np.mean(roll(np.zeros((n, 301), "f")))) for n in (256, 1001, 4096, 4096)})
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="it can't be kept to one core")
def test_a_call_of_the_host_after_a_large_product_returns_on_one_core(root):
    command = [sys.executable, "-c", ON_ONE_CORE]
    printed = subprocess.check_output(command, cwd=root, text=True, timeout=120)
    assert printed.split()[-1] == "{20.0}"
