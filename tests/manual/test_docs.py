"""Runs the manual's examples at tiny sizes, and checks its flags, links and generated pages."""

import re
import runpy
import shlex
from pathlib import Path

import h5py
import numpy as np
import pytest
import toy
from manual import tiny

import ppo_freeze
from ppo_freeze.cli import flags
from ppo_freeze.cli.commands import COMMANDS

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def blocks(page):
    """Each block's language, the file that the reader is to save it as, and its text."""
    pattern = r'^```(\w+)(?: title="(.*?)")?\n(.*?)^```'
    return re.findall(pattern, page.read_text(), re.M | re.S)


def commands(block):
    for line in block.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        if "ppo-freeze" in words:
            yield words[words.index("ppo-freeze") + 1 :]


def has_examples(page):
    return any(language in ("python", "sh") for language, _, _ in blocks(page))


def write_demos(path):
    with h5py.File(path, "w") as file:
        for demo in range(10):
            for name in ("obs/robot0_eef_pos", "obs/object", "actions"):
                file[f"data/demo_{demo}/{name}"] = np.random.default_rng(demo).random((20, 3))


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(has_examples, PAGES)), ids=lambda x: x.name)
def test_a_pages_examples_run_and_learn(page, cli, tmp_path, monkeypatch):
    """The folder is outside the checkout, and has only what the pages say that the reader has."""
    tiny.shrink(monkeypatch.setattr)
    write_demos(tmp_path / "lift.hdf5")
    names = {"env": toy.Point(), "your_options": toy.options(network_factory=toy.own_networks)}
    for language, file, block in blocks(page):
        if file:
            (tmp_path / file).write_text(block)
        elif language == "python":
            exec(block, names)
        elif language == "sh":
            for words in commands(block):
                status, _, error = cli(*words)
                assert status == 0, (words, error)


@pytest.mark.parametrize("page", PAGES, ids=lambda x: x.name)
def test_a_pages_flags_exist_and_its_links_lead_somewhere(page):
    for language, _, block in blocks(page):
        if language in ("sh", "console"):
            for name, *words in commands(block):
                flags.parse(name, words)
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w-]", "", x.lower().replace(" ", "-")) for x in headings]


def test_the_reference_names_every_command_and_export():
    text = (ROOT / "docs/reference.md").read_text()
    assert set(re.findall(r"`ppo_freeze\.(\w+)`", text)) == set(ppo_freeze.__all__)
    assert set(re.findall(r"`ppo-freeze ([a-z]+)", text)) == set(COMMANDS)


def test_the_tables_of_flags_and_keys_are_current():
    for path, text in runpy.run_path(str(ROOT / "docs/tables.py"))["pages"]().items():
        assert path.read_text() == text, "run: python docs/tables.py"


def test_an_example_is_found_by_its_name_unless_the_user_has_envs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = ppo_freeze.finetune("envs/partial.py:Cue", dry_run=True).config
    assert config.task.env == f"{ROOT}/envs/partial.py:Cue"
    (tmp_path / "envs").mkdir()
    with pytest.raises(ppo_freeze.UsageError, match=r"there is no file envs/partial\.py"):
        ppo_freeze.load_env("envs/partial.py:Cue")
