"""What reaches the terminal: no escape sequence of the user's, no traceback, and each cause."""

import os
import shutil
import subprocess
import sys

import pytest
import toy

import ppo_freeze
from ppo_freeze.console import Console, Progress
from ppo_freeze.errors import warn
from ppo_freeze.sim.fused import FusionError
from ppo_freeze.sim.fused.build import cpu_target

NAME, SPELT = "a\x1b]0;title\x07\x9b2J", r"a\x1b]0;title\x07\x9b2J"


def test_a_files_name_is_spelt_out_in_facts_warnings_and_errors(cli, root, tmp_path):
    shutil.copytree(root / "tests/data/format_1", tmp_path / NAME)
    _, output, warning = cli("inspect", NAME, "--assume", "critic=false")
    _, _, error = cli("train", "--env", "ant", "--out", NAME)
    _, _, no_flag = cli("train", f"--{NAME}")
    assert [SPELT in text for text in (output, warning, error, no_flag)] == [True] * 4


def test_a_metrics_name_is_spelt_out_in_tables_and_progress(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    console = Console()
    console.rich.width = 200
    console.table((NAME, "n"), [(NAME, "1")])
    console.facts({NAME: "1"})
    assert capsys.readouterr().out.count(SPELT) == 3
    with Progress(console, 2) as progress:
        progress.update(1, NAME, news=True)
    assert SPELT in capsys.readouterr().out


def test_pythons_errors_and_warnings_spell_it_out_too(tmp_path):
    (tmp_path / NAME).mkdir()
    with pytest.raises(ValueError, match="holds no checkpoint") as error:
        ppo_freeze.load_policy(tmp_path / NAME)
    with pytest.warns(UserWarning) as warnings:
        warn(NAME)
    assert SPELT in str(error.value)
    assert str(warnings[0].message) == SPELT


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("echo 'cc1plus: out of memory' >&2; exit 1", "cc1plus: out of memory; exit status 1"),
        ("echo 'Agree to the license'; exit 69", "Agree to the license; exit status 69"),
        ("printf 'ld: cannot find -lm\\ncollect2: error: ld\\n' >&2; exit 1", "cannot find -lm"),
        ("seq 50 >&2; echo 'a.cc: error: late' >&2; exit 1", "1; 2; 3; a.cc: error: late"),
        ("kill -9 $$", "signal 9"),
    ],
)
def test_a_compilers_message_is_kept(tmp_path, monkeypatch, script, cause):
    compiler = tmp_path / "cxx"
    compiler.write_text(f"#!/bin/sh\n{script}\n")
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    with pytest.raises(FusionError, match=cause):
        cpu_target()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--env .e:Point", "--env: expected file.py:name or module:name"),
        ("--env ./e:Point", "--env: expected file.py:name or module:name"),
        ("--env ant --network ..e:make", "--network-factory: expected file.py:name"),
        ("--env e.py:Odd", "the `recipe` of"),
        ("--optimizer builtins:dict", "makes no optimizer"),
    ],
)
def test_a_name_of_no_usable_object_takes_a_line(cli, tmp_path, arguments, message):
    (tmp_path / "e.py").write_text("class Odd: recipe = 5")
    status, _, error = cli("train", *arguments.split())
    assert (status, message in error) == (2, True), error


@pytest.mark.slow
def test_a_checkpoint_that_cannot_be_written_takes_a_line(tmp_path):
    """In a new process, since it matters whether Orbax or the command line is loaded first."""
    script = (
        "import resource, sys; resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))\n"
        "from ppo_freeze.cli.main import main; sys.exit(main())"
    )
    flags = "--num-timesteps=0", "--no-run-evals", "--policy-hidden-layer-sizes=256,256"
    command = [sys.executable, "-c", script, "train", f"--env={toy.__file__}:Point", *flags]
    settings = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    done = subprocess.run(
        [*command, f"--out={tmp_path}"], env=settings, capture_output=True, text=True
    )
    (line,) = done.stderr.splitlines()
    assert (done.returncode, "cannot write" in line, "File too large" in line) == (1, True, True)
