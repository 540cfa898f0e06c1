"""A run is what was saved, whatever becomes of the files that it was made from."""

import re
import shutil

import mujoco
import numpy as np
import pytest
import toy
import trimesh
import walker
from onnx_files import Net, expected, observations, playground_policy, save

import ppo_freeze
from ppo_freeze.cli.flags import parse
from ppo_freeze.cli.main import main
from ppo_freeze.errors import UsageError, UsageWarning
from ppo_freeze.evaluation.base import base_of
from ppo_freeze.policies import networks_of
from ppo_freeze.resolve.playback import Opened, resolve_playback
from ppo_freeze.resolve.run import resolve_finetune
from ppo_freeze.sim.source import settings_of, source_of
from ppo_freeze.store.policy import read_policy
from ppo_freeze.training import setup

UNTRAINED = ["--num-timesteps=0", "--num-evals=0"]


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def resumed_env(*flags):
    """The env that `train --resume run` would train on."""
    return resolve_finetune(parse("train", ["--resume=run", *flags])).start()[0]


def played_env(*flags):
    """The env of `eval run`, its sweeps and `collect`."""
    return resolve_playback(Opened.read(parse("eval", ["run", *flags]))).env


@pytest.fixture(scope="module")
def saved_robot(tmp_path_factory):
    """A run on a model with an include, and with a mesh that is too large to keep."""
    folder = tmp_path_factory.mktemp("robot") / "project"
    (folder / "meshes").mkdir(parents=True)
    trimesh.creation.box([0.1] * 3).export(folder / "meshes/shell.obj")
    with (folder / "meshes/shell.obj").open("a") as file:
        file.write("\n# padding" * 500_000)
    (folder / "body.xml").write_text(walker.xml())
    scene = """<mujoco><!-- a -- b <include file="old.xml"/> --><include file="body.xml"/>
      <compiler meshdir="meshes"/><asset><mesh file='shell.obj'/></asset></mujoco>"""
    robot = walker.write(folder, scene, rewards={"alive": 0.5})
    flags = "--physics=mujoco", "--num-envs=2", "--episode-length=5", "--env-args=start.joints=0.05"
    assert main(["train", f"--env={robot}", *flags, *UNTRAINED, f"--out={folder}/run"]) == 0
    return folder, shutil.copytree(folder, folder.with_name("pristine"))


@pytest.fixture
def robot(saved_robot, monkeypatch):
    folder, pristine = saved_robot
    shutil.rmtree(folder, ignore_errors=True)
    monkeypatch.chdir(shutil.copytree(pristine, folder))
    return folder


def mass_and_reward(env):
    return env.mj_model.body("trunk").mass[0], settings_of(env)["rewards.alive"]


@pytest.mark.slow
def test_a_robots_edited_files_change_nothing_unless_they_are_named_again(robot, monkeypatch):
    edit(robot / "walker.toml", "alive = 0.5", "alive = 3")
    edit(robot / "body.xml", 'mass="3"', 'mass="9"')
    for make in (played_env, lambda *flags: resumed_env(*flags)):
        with pytest.warns(UsageWarning, match="walker.toml has changed since the run, whose own"):
            env = make()
        assert mass_and_reward(env) == (3, 0.5)
        assert source_of(env).name == str(robot / "walker.toml")
        with pytest.warns(UsageWarning, match="has changed since the run"):
            assert mass_and_reward(make("--env-args=model=walker.xml")) == (9, 0.5)
            assert mass_and_reward(make("--env=walker.toml")) == (9, 3)


@pytest.mark.slow
def test_another_robots_file_brings_its_own_model(robot):
    (robot / "other.xml").write_text(walker.xml().replace('mass="3"', 'mass="9"'))
    (robot / "other.toml").write_text((robot / "walker.toml").read_text())
    edit(robot / "other.toml", "walker.xml", "other.xml")
    edit(robot / "run/config.toml", "[env_args]\n", f"[env_args]\nmodel = '{robot}/walker.xml'\n")
    assert mass_and_reward(played_env("--env=other.toml")) == (9, 0.5)


@pytest.mark.slow
def test_a_resumed_robot_goes_on_recording_its_own_files(robot, capsys):
    edit(robot / "body.xml", 'mass="3"', 'mass="9"')
    assert main(["train", "--resume=run", "--num-timesteps=1", "--batch-size=1"]) == 0
    assert "the env has changed" not in capsys.readouterr().err
    with pytest.warns(UsageWarning, match="body.xml has changed"):
        assert mass_and_reward(played_env()) == (3, 0.5)
    with pytest.raises(UsageError, match=r"the digest of model was \w+ and is \w+"):
        ppo_freeze.train(
            ppo_freeze.load_env("walker.toml", **{"start.joints": 0.05}), 1, resume="run"
        )


@pytest.mark.slow
def test_an_asset_that_was_too_large_to_keep_is_refused_once_it_changes(robot):
    edit(robot / "meshes/shell.obj", "0.05", "0.06")
    with pytest.raises(UsageError, match=r"(?s)shell.obj has changed.*no copy.*give `env`"):
        played_env()
    assert sum(file.stat().st_size for file in (robot / "run/inputs").iterdir()) < 10_000


@pytest.mark.slow
def test_a_robot_that_has_moved_with_its_run_is_named_and_keeps_its_arguments(robot, monkeypatch):
    monkeypatch.chdir(robot.rename(robot.with_name("moved")))
    with pytest.raises(UsageError, match=r"(?s)shell.obj has gone.*have moved"):
        played_env()
    assert main(["train", "--resume=run", "--env=walker.toml"]) == 0  # it is the same env
    env = played_env("--env=walker.toml", "--env-args=commands.forward=[0,0.5]")
    assert source_of(env).args == {"start.joints": 0.05, "commands.forward": [0, 0.5]}


@pytest.mark.slow
def test_an_edited_model_that_is_named_again_gets_a_warning(robot):
    edit(robot / "body.xml", 'mass="3"', 'mass="9"')
    with pytest.warns(UsageWarning, match="body.xml has changed since the run"):
        assert mass_and_reward(played_env("--env-args=model=walker.xml")) == (9, 0.5)


def test_a_small_robot_needs_nothing_but_its_run_folder(cli, tmp_path, monkeypatch):
    (tmp_path / "robot").mkdir()
    flags = f"--env={walker.write(tmp_path / 'robot')}", "--physics=mujoco", "--num-envs=2"
    assert cli("train", *flags, *UNTRAINED, "--out=first")[0] == 0
    shutil.rmtree(tmp_path / "robot")
    (tmp_path / "first").rename(tmp_path / "run")
    with pytest.warns(UsageWarning, match="has gone since the run, whose own copy is used"):
        assert mass_and_reward(resumed_env()) == (3, 0.5)


@pytest.mark.parametrize(
    ("compiler", "mesh"), [("", "x/one.stl"), ('strippath="true"', "elsewhere/two.stl")]
)
def test_the_files_of_a_model_are_those_that_mujoco_needs(tmp_path, compiler, mesh):
    from ppo_freeze.config.inputs import model_files, read_files

    documents = {
        "scene.xml": '<include file="parts/a.xml"/><asset><model file="arm/arm.xml"/></asset>',
        "parts/a.xml": f'<compiler assetdir="a&amp;b" {compiler}/><include file="b.xml"/>',
        "parts/b.xml": f'<asset><mesh file="{mesh}"/></asset><!-- <include file="no.xml"/> -->',
        "arm/arm.xml": "",
        "no.xml": "",
    }
    for name, text in documents.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"<mujoco>{text}</mujoco>")
    (tmp_path / "a&b/x").mkdir(parents=True)
    for name in ("x/one.stl", "two.stl"):
        trimesh.creation.box().export(tmp_path / "a&b" / name)

    def is_needed(path):
        hidden = path.rename(tmp_path / "hidden")
        try:
            mujoco.MjModel.from_xml_path(str(tmp_path / "scene.xml"))
        except ValueError:
            return True
        finally:
            hidden.rename(path)
        return False

    needed = set(filter(is_needed, list(tmp_path.rglob("*.*"))))
    found = read_files(model_files(tmp_path / "scene.xml"))
    assert ({file.path for file in found}, len(needed)) == (needed, 5)


@pytest.fixture(scope="module")
def saved_code(tmp_path_factory):
    folder = tmp_path_factory.mktemp("code")
    (folder / "gains.py").write_text("GAIN = 0.3\n")
    (folder / "scene.xml").write_text("<mujoco/>\n")
    (folder / "env.py").write_text("import gains\nfrom toy import Point\nMODEL = 'scene.xml'\n")
    (folder / "env.py").chmod(0o600)
    (folder / "net.py").write_text("from toy import own_networks\n")
    (folder / "opt.py").write_text("from optax import sgd\n")
    flags = f"--env={folder}/env.py:Point", f"--network={folder}/net.py:own_networks"
    flags += f"--optimizer={folder}/opt.py:sgd", "--env-args=gain=0.2", f"--out={folder}/run"
    assert main(["train", *flags, *UNTRAINED]) == 0
    return folder


@pytest.fixture
def touch(saved_code, cli, tmp_path):
    """Adds a line to one of the run's files, for this test."""
    shutil.copytree(saved_code / "run", tmp_path / "run")
    before = {}

    def add_line(name):
        before[saved_code / name] = (saved_code / name).read_text()
        (saved_code / name).write_text(before[saved_code / name] + "\n")

    yield add_line
    for path, text in before.items():
        path.write_text(text)


@pytest.mark.parametrize(
    ("name", "flag"),
    [("env.py", "env"), ("gains.py", "env"), ("scene.xml", "env"), ("net.py", "network-factory")],
)
@pytest.mark.parametrize(
    "command", ["eval run", "eval run --sweep delay=0/1", "collect run", "train --resume run"]
)
def test_edited_code_is_refused_with_the_cause(cli, touch, command, name, flag):
    touch(name)
    status, _, error = cli(*command.split())
    assert status == 2
    assert re.search(rf"(?s){name} has changed since the run.*give --{flag} again", error), error


def test_edited_code_is_used_once_it_is_named_again(saved_code, cli, touch):
    touch("env.py")
    with pytest.warns(UsageWarning, match="env.py has changed since the run"):
        env = played_env(f"--env={saved_code}/env.py:Point", "--env-args=nan_at=7")
    assert (env.gain, env.nan_at) == (0.2, 7)


def test_export_refuses_an_edited_network(cli, touch):
    touch("net.py")
    status, _, error = cli("export", "run")
    assert (status, "net.py has changed since the run" in error) == (2, True)


def test_only_named_code_is_copied_and_a_private_file_stays_private(saved_code):
    copies = {x.name.partition("-")[2]: x for x in (saved_code / "run/inputs").iterdir()}
    assert copies.keys() == {"env.py", "net.py", "opt.py"}
    assert copies["env.py"].stat().st_mode & 0o777 == 0o600


def test_a_file_that_cannot_be_reached_has_gone(saved_code, cli, touch, tmp_path):
    """A name that is too long stands for another user's folder, which root could enter."""
    (record,) = tmp_path.glob("run/checkpoints/*/policy/policy.json")
    edit(record, "gains.py", "x" * 300 + "/gains.py")
    assert "gains.py has gone since the run" in cli("eval", "run")[2]


def test_an_env_is_the_same_by_its_module_as_by_its_file(touch, tmp_path):
    env = ppo_freeze.load_env("toy:Point", gain=0.2)
    _, params, _ = ppo_freeze.train(env, 0, resume="run")
    assert toy.same(params[1], read_policy(tmp_path / "run", "run").weights.policy)


def test_an_edited_optimizer_matters_only_to_resuming(saved_code, cli, touch):
    touch("opt.py")
    assert played_env().gain == 0.2
    with pytest.raises(UsageError, match=r"`optimizer`: .*opt.py has changed"):
        ppo_freeze.train(toy.Point(), 0, resume="run")
    status, _, error = cli("train", "--resume=run", f"--optimizer={saved_code}/opt.py:sgd")
    assert (status, "opt.py has changed since the run" in error) == (0, True)


@pytest.fixture
def teachers(monkeypatch):
    """The teacher of each run that is set up, as a function of the env's observations."""
    seen, make = [], setup.teacher_terms

    def watched(*args):
        terms = make(*args)
        teacher = terms["teacher"]
        seen.append(lambda obs: teacher.rollout_step(obs, teacher.initial_memory())[0])
        return terms

    monkeypatch.setattr(setup, "teacher_terms", watched)
    return seen


def two_outputs(path):
    net = Net()
    outputs = {name: net.Tanh(net.dense("obs", 4, 2)) for name in ("actions", "other")}
    return save(net.model({"obs": [1, 4]}, outputs), path)


def test_a_resumed_run_has_its_own_teacher_unless_one_is_named(cli, point, tmp_path, teachers):
    obs, teacher = observations(3, 4), two_outputs(tmp_path / "teacher.onnx")
    flags = f"--env={point}", "--teacher=teacher.onnx", "--assume=output=other"
    assert cli("train", *flags, *UNTRAINED, "--out=run")[0] == 0
    first = expected(teacher, "other", obs=obs)
    save(playground_policy(), teacher)
    assert cli("train", "--resume=run")[::2] == (0, "")
    np.testing.assert_allclose(teachers[-1](obs), first, atol=1e-5)
    assert "has no effect on the run's copy" in cli("train", "--resume=run", "--assume=output=x")[2]
    status, _, error = cli("train", "--resume=run", "--teacher=teacher.onnx", "--assume=none")
    assert (status, "not the teacher that the run has had" in error) == (0, True)
    second = expected(teacher, obs=obs)
    teacher.unlink()
    ppo_freeze.train(toy.Point(), 0, resume="run")
    np.testing.assert_allclose(teachers[-1](obs), second, atol=1e-5)


@pytest.mark.parametrize(
    ("flags", "output"),
    [
        ("--init-from=two.onnx --assume=output=other", "other"),
        pytest.param("--base=two.onnx --assume=output=other", "other", marks=pytest.mark.slow),
        pytest.param(
            "--init-from=two.onnx --assume=output=other --teacher-assume=output=actions",
            "actions",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_assume_serves_the_teacher_too(cli, point, tmp_path, teachers, flags, output):
    obs, file = observations(3, 4), two_outputs(tmp_path / "two.onnx")
    assert cli("train", f"--env={point}", "--teacher=two.onnx", *flags.split(), *UNTRAINED)[0] == 0
    np.testing.assert_allclose(teachers[0](obs), expected(file, output, obs=obs), atol=1e-5)


def test_a_teacher_that_a_factory_altered_is_refused(cli, root, point, tmp_path):
    teacher = shutil.copytree(root / "tests/data/format_2/imported", tmp_path / "teacher")
    for record in teacher.rglob("policy.json"):
        edit(record, '"network": {', '"network": {"altered": true,')
    status, _, error = cli("train", f"--env={point}", "--teacher=teacher", *UNTRAINED)
    assert (status, "needs code of your own to run" in error) == (2, True)


def base_actions(run, obs):
    saved = read_policy(run, "run")
    networks, policy = networks_of(saved, None)
    logits = networks.policy_network.apply(*base_of(saved, policy)[:2], obs)
    return networks.parametric_action_distribution.mode(logits)


def test_the_base_of_a_second_repair_is_the_first(cli, root, point, tmp_path):
    first = shutil.copytree(root / "tests/data/format_2/imported", tmp_path / "first")
    flags = f"--env={point}", "--init-from=first", "--freeze=Encoder_0,BCModel_0"
    assert cli("train", *flags, *UNTRAINED, "--out=second")[0] == 0
    obs = observations(3, 4)
    repaired = ppo_freeze.load_policy(first)(obs)
    shutil.rmtree(first)
    np.testing.assert_allclose(base_actions("second", obs), repaired, atol=1e-6)


@pytest.mark.slow
def test_a_base_outlives_its_file_and_many_checkpoints(cli, root, point, tmp_path):
    source = shutil.copytree(root / "tests/data/format_1", tmp_path / "source")
    flags = f"--env={point}", "--init-from=source", "--no-run-evals", "--checkpoint-seconds=0"
    assert cli("train", *flags, "--keep-checkpoints=2", "--out=run")[0] == 0
    obs = observations(3, 4)
    before = ppo_freeze.load_policy(source)(obs)
    shutil.rmtree(source / "checkpoints/000000000256")  # now it gives another policy
    np.testing.assert_allclose(base_actions("run", obs), before, atol=1e-6)
