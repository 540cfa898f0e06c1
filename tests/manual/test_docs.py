"""Runs the docs' code, with every training budget cut to nothing."""

import glob
import re
import shlex
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import toy
from onnx_files import playground_policy, save

import ppo_freeze
from ppo_freeze.cli import flags
from ppo_freeze.cli.commands import COMMANDS
from ppo_freeze.cli.main import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Blocks that need a cluster, or that clone a long run's result, only have their flags checked.
TOO_BIG = re.compile("--distributed|--out teacher/")
SHORTER = {
    "train": {"num_timesteps": 0, "run_evals": False, "physics": "xla"},
    "eval": {"episodes": 2},
    "check": {"episodes": 2, "episode_length": 5, "physics": "xla"},
    "collect": {"episodes": 10},
    "bc": {"epochs": 1},
}
MY_ENV = """
import toy
Env, make_networks = toy.Point, toy.own_networks
"""


def shortened(name):
    """The command's function on the smallest budget. The command line calls it too."""
    function = getattr(ppo_freeze, COMMANDS[name].function)
    return lambda *args, **keywords: function(*args, **keywords | SHORTER[name])


def blocks(page):
    return re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.M | re.S)


def commands(block):
    for line in block.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        if "ppo-freeze" in words:
            yield words[words.index("ppo-freeze") + 1 :]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """What the pages say that the reader has."""
    folder = tmp_path_factory.mktemp("reader")
    runs, short = folder / "runs", ["--num-timesteps=0", "--no-run-evals", "--physics=xla"]
    assert main(["train", "--freeze", "Encoder_0,BCModel_0", *short, f"--out={runs}/ant"]) == 0
    shutil.copytree(runs / "ant", runs / "ant-1")
    shutil.copytree(runs / "ant", runs / "ant-2")
    save(playground_policy(27, 8), folder / "walker.onnx")
    shutil.copytree(ROOT / "envs", folder / "envs")
    (folder / "my_env.py").write_text(MY_ENV)
    own = f"--env={folder}/my_env.py:Env", f"--network={folder}/my_env.py:make_networks"
    assert main(["train", *own, *short, f"--out={runs}/teacher"]) == 0
    shutil.copytree(runs / "teacher", runs / "vision")
    shutil.copytree(runs / "teacher", runs / "clone")
    with h5py.File(folder / "lift.hdf5", "w") as file:
        for demo in range(10):
            for name in ("obs/robot0_eef_pos", "obs/object", "actions"):
                file[f"data/demo_{demo}/{name}"] = np.random.default_rng(demo).random((20, 3))
    return folder


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda x: x.name)
@pytest.mark.slow
def test_a_pages_code_runs(page, files, cli, tmp_path, monkeypatch, request):
    shutil.copytree(files, tmp_path, dirs_exist_ok=True)
    train = ppo_freeze.train

    def untrained(env, *_, **options):
        return train(env, **options | {"num_timesteps": 0, "physics": "xla"})

    monkeypatch.setattr(ppo_freeze, "train", untrained)
    for name in SHORTER:
        monkeypatch.setattr(ppo_freeze, COMMANDS[name].function, shortened(name))
    names = {"env": toy.Point(), "your_options": toy.options(network_factory=toy.own_networks)}
    for language, block in blocks(page):
        if language == "python":
            exec(block, names)
            continue
        for name, *words in commands(block):
            flags.parse(name, words)
            if "--video" in words:
                request.getfixturevalue("working_gl")
                words.append("--video-seconds=0.1")
            if not TOO_BIG.search(block):
                words = [each for word in words for each in glob.glob(word) or [word]]
                status, _, error = cli(name, *words)
                assert status == 0, (name, words, error)


@pytest.mark.parametrize("page", PAGES, ids=lambda x: x.name)
def test_a_pages_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w-]", "", x.lower().replace(" ", "-")) for x in headings]


def test_the_reference_names_every_command_and_export():
    text = (ROOT / "docs/reference.md").read_text()
    assert set(re.findall(r"`ppo_freeze\.(\w+)`", text)) == set(ppo_freeze.__all__)
    assert set(re.findall(r"`ppo-freeze ([a-z]+)", text)) == set(COMMANDS)
