"""Empty values, odd paths, odd config files and damaged caches."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import toy

import ppo_freeze
from ppo_freeze.cli.flags import parse
from ppo_freeze.sim.fused import cache

PATH_FLAGS = [
    *(f"train --{name}" for name in ("out", "resume", "config", "base", "init-from")),
    "train --save-checkpoint-path",
    "bc --demos d.npz --out",
    "eval",
    "inspect",
    "report",
    "report . --out",
    "collect ant --out",
    "export ant --out",
    "eval ant --video",
]


def refused(cli, arguments):
    status, _, error = cli(*shlex.split(arguments))
    assert status == 2
    return error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --freeze ''", "To freeze nothing, use --freeze none"),
        ("train --freeze '' --freeze A", "empty entry"),
        ("train --freeze A,,B", "empty entry"),
        ("bc --demos d.npz --out clone --freeze A,", "empty entry"),
        ("train --unfreeze ' '", "is empty"),
        ("train --env-args gain=", "empty entry"),
        ("train --env-shift mass:=2", "empty entry"),
        ("train --init-from ant:", "empty entry"),
        ("train --policy-hidden-layer-sizes ''", r"no layers, use .* \[\]"),
        ("train --resume a --out b", "--out can't be another"),
        ("train --config /dev/zero", "larger than the limit"),
        ("train --out ~nobody_has_this_name/run", "no home folder"),
        *((f"{flag} gs://bucket/a", "is a URL") for flag in PATH_FLAGS),
    ],
)
def test_a_value_that_was_not_meant_is_refused(cli, tmp_path, arguments, message):
    assert re.search(message, refused(cli, arguments))
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    "flag", ["train --out", "train --resume", "train --base", "report", "eval"]
)
def test_a_path_that_is_too_long_or_a_loop_takes_a_line(cli, tmp_path, flag):
    (tmp_path / "loop").symlink_to("loop")
    assert "too long" in refused(cli, f"{flag} {'a' * 300}")
    assert "loop" in refused(cli, f"{flag} loop/a")


def test_a_file_name_that_is_too_long_is_refused_before_the_work(cli):
    assert "too long" in refused(cli, f"export ant --out {'a' * 300}.onnx")


def test_an_env_that_is_unset_is_the_default():
    assert toy.resolved(env=None)["env"] == "ant"


def test_none_and_an_empty_list_can_be_typed():
    flags = parse("train", ["--freeze=none", "--value-hidden-layer-sizes=[]"])
    assert flags == {"freeze": (), "value_hidden_layer_sizes": ()}


@pytest.mark.parametrize("options", [{"freeze": ""}, {"freeze": "A,,B"}, {"init_from": "ant:"}])
def test_python_is_refused_an_empty_entry_too(options):
    with pytest.raises(ppo_freeze.UsageError, match="as from an unset shell variable"):
        toy.train(0, **options)


def test_python_is_refused_a_url_too():
    with pytest.raises(ValueError, match="is a URL"):
        toy.train(1, save_checkpoint_path="gs://bucket/a")
    with pytest.raises(ValueError, match="is a URL"):
        ppo_freeze.load_policy("https://example.invalid/policy.onnx")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param(f"freeze = {'[' * 5000}{']' * 5000}", "nested", id="lists"),
        pytest.param(f"env_args{'.a' * 5000} = 1", "nested", id="keys"),
        pytest.param(f"seed = 1{'0' * 400}", "too large", id="number"),
        ("python_objects = 5", "list of names"),
        ("python_objects = [[1]]", "list of names"),
        ("restore_params = 5", "Python object"),
        ("freeze = ''", "To freeze nothing"),
    ],
)
def test_an_odd_config_is_refused(cli, tmp_path, text, message):
    (tmp_path / "c.toml").write_text(text)
    assert message in refused(cli, "train --config c.toml")


def test_only_a_run_that_can_be_resumed_is_advised_to(cli, root, tmp_path):
    shutil.copytree(root / "tests/data/format_1", tmp_path / "run")
    assert "--resume" in refused(cli, "train --env ant --out run")
    assert "resume" not in refused(cli, "bc --demos d.npz --out run")
    (tmp_path / "run/config.toml").write_text('demos = "d.npz"')
    assert "resume" not in refused(cli, "train --env ant --out run")


def test_a_truncated_kernel_is_not_loaded():
    cache.keep_library("truncated", b"0123456789")
    path = cache.library("truncated")
    os.truncate(path, 5)
    with pytest.raises(OSError, match="damaged"):
        cache.library("truncated")


@pytest.mark.slow
def test_a_truncated_compiled_program_is_replaced(tmp_path):
    script = """
import os, pathlib
import jax
from ppo_freeze.api.compile_cache import cached_compilations
with cached_compilations():
    jax.numpy.sin(1.0)
    (file,) = pathlib.Path(os.environ["JAX_COMPILATION_CACHE_DIR"]).glob("*sin*")
    os.truncate(file, 20)
    jax.clear_caches()
    jax.numpy.sin(1.0)
    assert file.stat().st_size > 20
"""
    settings = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
    settings["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    subprocess.run([sys.executable, "-c", script], env=os.environ | settings, check=True)
