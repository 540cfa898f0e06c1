import base64
import dataclasses
import html
import importlib.util
import json
import os
import re
import shutil
import zlib
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import onnx_files
import pytest
import toy
from brax.training.distribution import NormalDistribution
from PIL import Image, ImageSequence

import ppo_freeze
from ppo_freeze.cli.main import main
from ppo_freeze.evaluation.base import NoBaseError, base_of
from ppo_freeze.evaluation.poses import Clip, PoseRecorder
from ppo_freeze.evaluation.video import cameras, video
from ppo_freeze.imports import load_object
from ppo_freeze.policies import networks_of
from ppo_freeze.sim.simulation import Simulation
from ppo_freeze.store.policy import read_policy, write_policy

FILE = Path(__file__).with_name("puck.py")
PUCK = f"{FILE}:Puck"
TEACHER = FILE.parents[1] / "data/format_1"
OBSERVATIONS = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A residual on a frozen base. Its step 0 is no longer kept."""
    out = tmp_path_factory.mktemp("runs") / "tuned"
    flags = f"--freeze Encoder_0,BCModel_0 --num-timesteps {toy.STRIDE} --no-run-evals".split()
    assert main(["train", "--env", PUCK, "--base", str(TEACHER), "--out", str(out), *flags]) == 0
    shutil.rmtree(out / "checkpoints/000000000000")
    return out


@pytest.fixture
def thawed(tuned, tmp_path):
    """That run, as if its base had trained too."""
    run = shutil.copytree(tuned, tmp_path / "thawed")
    saved = read_policy(run, "run")
    params = jax.tree.map(lambda x: x + 0.1, saved.weights.policy["params"])
    weights = saved.weights._replace(policy=saved.weights.policy | {"params": params})
    shutil.rmtree(saved.path)
    write_policy(saved.path, dataclasses.replace(saved, weights=weights))
    edit(saved.path.parent / "resume/resume.json", '"policy/Encoder_0"', '"value/hidden_0"')
    return run


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def assert_base_acts_as(run, source):
    saved = read_policy(run, "run")
    networks, policy = networks_of(saved, None)
    logits = networks.policy_network.apply(*base_of(saved, policy)[:2], OBSERVATIONS)
    expected = ppo_freeze.load_policy(source)(OBSERVATIONS)
    actions = networks.parametric_action_distribution.mode(logits)
    np.testing.assert_allclose(actions, expected, atol=1e-5)
    assert not np.allclose(ppo_freeze.load_policy(run)(OBSERVATIONS), expected, atol=1e-3)


@pytest.mark.slow
def test_a_frozen_base_is_in_the_policy_itself(tuned, tmp_path):
    run = shutil.copytree(tuned, tmp_path / "run")
    edit(run / "config.toml", str(TEACHER), "gone")
    assert_base_acts_as(run, TEACHER)


def test_a_base_that_trained_is_read_from_where_the_config_says(thawed):
    with pytest.warns(UserWarning, match="step 0 is no longer kept.*as that is now"):
        assert_base_acts_as(thawed, TEACHER)


def test_init_from_is_the_kept_step_0_or_else_the_file_that_it_names(tmp_path):
    run, first = shutil.copytree(TEACHER, tmp_path / "run"), tmp_path / "first"
    saved = read_policy(run, "run")
    assert base_of(saved, saved.weights.policy) is None  # from scratch
    edit(run / "config.toml", "init_from = []", f'init_from = ["{first}"]')
    assert_base_acts_as(run, TEACHER / "checkpoints/000000000000")
    (run / "checkpoints/000000000000").rename(first)
    with pytest.warns(UserWarning, match="as that is now"):
        assert_base_acts_as(run, first)
    edit(run / "config.toml", str(first), f"{first}:hidden_0")
    with pytest.raises(NoBaseError, match=r"took only .*first:hidden_0"):
        base_of(saved, saved.weights.policy)


def viewed(page):
    """What each of Brax's viewers in a page is given."""
    packed = re.findall(r'var system = "(.+?)"', html.unescape(page.read_text()))
    return [json.loads(zlib.decompress(base64.b64decode(each))) for each in packed]


def test_the_viewer_plays_both_from_one_start_without_gl_or_ffmpeg(
    cli, tuned, tmp_path, monkeypatch
):
    monkeypatch.setenv("PATH", "")
    status, _, error = cli("eval", tuned, "--video", "v.html", "--video-seconds", 0.3)
    assert (status, error) == (0, "")
    systems = viewed(tmp_path / "v.html")
    assert [each["opt"]["timestep"] for each in systems] == [0.05, 0.05]
    assert systems[0]["geoms"]["ball"][0]["name"] == "Sphere"
    base, ours = (np.array([x["pos"][0][:2] for x in each["states"]["x"]]) for each in systems)
    assert base.shape == (7, 2)
    assert (base[0] == ours[0]).all()
    assert (base[1] != ours[1]).any()
    action = ppo_freeze.load_policy(TEACHER)(np.r_[base[0], 5 + 10 * base[0]])
    np.testing.assert_allclose(base[1], np.clip(base[0] + 0.3 * action, -1, 1), atol=1e-3)


def test_a_policy_keeps_its_memory_through_a_video(cli, tmp_path):
    file = tmp_path / "lstm.onnx"
    onnx_files.save(onnx_files.recurrent_policy(), file)
    status, _, error = cli("eval", file, "--env", PUCK, "--video", "v.html", "--video-seconds", 0.3)
    assert status == 0, error
    (system,) = viewed(tmp_path / "v.html")
    places = np.array([x["pos"][0][:2] for x in system["states"]["x"]])
    seen = np.hstack([places, 5 + 10 * places])[:-1].astype(np.float32)

    def moved_by(actions):
        return np.clip(places[:-1] + 0.3 * np.asarray(actions), -1, 1)

    pairs = {"h_in": "h_out", "c_in": "c_out"}
    forgetful = [onnx_files.expected_episode(file, row[None], pairs)[0] for row in seen]
    remembering = onnx_files.expected_episode(file, seen, pairs)
    np.testing.assert_allclose(places[1:], moved_by(remembering), atol=2e-3)
    assert np.abs(places[1:] - moved_by(forgetful)).max() > 0.01


def test_a_base_that_is_gone_leaves_one_panel_and_a_warning(cli, thawed, tmp_path):
    edit(thawed / "config.toml", str(TEACHER), "gone")
    status, _, error = cli("eval", thawed, "--video", "v.html")
    assert (status, len(viewed(tmp_path / "v.html"))) == (0, 1)
    assert "--video shows no base: the run started from gone, but there is no file" in error


def red(image):
    pixels = np.asarray(image, int)
    return pixels[..., 0] > 2 * pixels[..., 1] + 40


def test_an_mp4_has_two_labelled_panels_in_real_time(cli, tuned, working_gl, tmp_path, monkeypatch):
    import mediapy

    monkeypatch.setenv("MUJOCO_GL", working_gl)
    status, output, error = cli("eval", tuned, "--video", "v.mp4", "--video-size", "160x120")
    assert (status, error) == (0, "")
    assert "v.mp4: 0.5 s of the base" in output  # the episode is shorter than the default
    frames = mediapy.read_video(tmp_path / "v.mp4")
    assert (frames.shape, frames.metadata.fps) == ((11, 120, 324, 3), 20)
    left, right = frames[0, :, :160].astype(int), frames[0, :, 164:].astype(int)
    assert min(red(left).sum(), red(right).sum()) > 30
    assert np.abs(left - right)[:16].max() > 100  # the labels
    assert sorted(os.listdir(tmp_path)) == ["v.mp4"]


def rolling(steps, speed):
    poses = [{"qpos": np.array([speed * step, 0.0])} for step in range(steps + 1)]
    return Clip(poses, [0.0] * len(poses), 0.01, True)


def test_the_camera_follows_and_a_clip_that_ended_stays(working_gl, tmp_path):
    model, clips = load_object(PUCK, "env").mj_model, {"a": rolling(8, 1), "b": rolling(40, 1)}
    (tmp_path / "v.gif").write_bytes(video(model, clips, (128, 96), ".gif", working_gl))
    with Image.open(tmp_path / "v.gif") as gif:
        frames = [(red(x.convert("RGB")), x.info["duration"]) for x in ImageSequence.Iterator(gif)]
    assert sum(duration for _, duration in frames) == 440  # 0.4 s, and the last frame
    for ball, _ in frames:
        for panel in (ball[:, :128], ball[:, 132:]):
            assert np.nonzero(panel)[1].mean() == pytest.approx(64, abs=3)


def test_a_robot_that_stays_put_gets_a_still_camera():
    (views,) = cameras(load_object(PUCK, "env").mj_model, [rolling(10, 0.01)], 1)
    np.testing.assert_allclose([view["lookat"] for view in views], [[0.05, 0, 0.1]] * 11)


def pushed(env, seconds):
    """A clip in which each action is 0.1, and is held for two steps."""
    push = np.full((1, env.action_size), 0.1, np.float32)
    networks = SimpleNamespace(
        policy_network=SimpleNamespace(apply=lambda *_: (push, push)),
        parametric_action_distribution=NormalDistribution(env.action_size),
    )
    return PoseRecorder(Simulation(100, 2, "xla"), env, networks, 0, False)(None, None, seconds)


def test_an_env_without_dt_goes_by_mujocos_clock(root):
    clip = pushed(ppo_freeze.load_env(f"{root}/envs/arm.py:Arm"), 0.08)
    assert (len(clip.poses), clip.interval) == (3, pytest.approx(2 * 2 * 0.01))
    assert clip.poses[-1]["qpos"][0] > clip.poses[0]["qpos"][0]


@pytest.mark.parametrize(
    ("name", "backend"), [("inverted_pendulum", "spring"), ("CartpoleBalance", None)]
)
@pytest.mark.slow
def test_braxs_and_playgrounds_envs_have_a_model_and_a_pose(name, backend):
    env = ppo_freeze.load_env(name, backend, "delay=1")
    env.step = lambda state, action: state  # the physics is slow to compile, and not at issue
    clip = pushed(env, 0.04)
    assert clip.interval == pytest.approx(2 * float(env.dt))
    assert clip.poses[0]["qpos"].shape == (2,)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--video v.avi", "--video: expected a name that ends in .mp4, .gif or .html"),
        ("--video v.mp4 --video-size 301x200", "--video-size: expected WIDTHxHEIGHT, each even"),
        ("--video v.mp4 --video-seconds 0", "--video-seconds: expected a finite number, above 0"),
        ("--video-seconds 3", "--video-seconds needs --video"),
        ("--video v.html --video-size 64x64", "--video-size is for .mp4 and .gif"),
        ("--video mine.gif", "--video: mine.gif exists"),
        ("--video v.html --env TOY:Point", "--video: Point has no MuJoCo model"),
        ("--video v.html --env PUCK:Poseless", "--video: the state of Poseless has no pose"),
    ],
)
def test_a_mistake_exits_2_before_scoring(cli, tmp_path, arguments, message):
    (tmp_path / "mine.gif").write_text("mine")
    words = [x.replace("TOY", toy.__file__).replace("PUCK", str(FILE)) for x in arguments.split()]
    status, output, error = cli("eval", TEACHER, *words)
    assert (status, output) == (2, "")
    assert message in error
    assert [each.read_text() for each in tmp_path.iterdir()] == ["mine"]


def refusal(cli):
    """The run doesn't exist, so any other complaint came before it was read."""
    status, output, error = cli("eval", "nowhere", "--video", "v.mp4")
    assert (status, output) == (2, "")
    return error


def test_without_the_extra_it_says_what_to_install(cli, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "pip install '.[video]'" in refusal(cli)


def test_without_a_capable_ffmpeg_it_says_what_to_install(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "needs ffmpeg on the PATH (on Debian and Ubuntu: apt install ffmpeg" in refusal(cli)
    (tmp_path / "ffmpeg").write_text("#!/bin/sh\necho Unknown encoder >&2\nexit 1\n")
    (tmp_path / "ffmpeg").chmod(0o755)
    assert "install an ffmpeg that can write h264" in refusal(cli)


def test_without_gl_it_says_what_to_install(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("ppo_freeze.evaluation.film.check_encoder", lambda suffix: None)
    monkeypatch.setenv("MUJOCO_GL", "opengl")
    assert re.search(r"(?s)MUJOCO_GL is opengl.*Unset it.*invalid value", refusal(cli))
    monkeypatch.delenv("MUJOCO_GL")
    (tmp_path / "broken.py").write_text("raise OSError('no such library')")
    monkeypatch.setattr("ppo_freeze.evaluation.video._RENDERER", tmp_path / "broken.py")
    assert re.search(r"(?s)no OpenGL works.*apt install libosmesa6.*no such library", refusal(cli))
