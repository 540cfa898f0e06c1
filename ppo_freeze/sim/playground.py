"""MuJoCo Playground's envs, and the files of their robots."""

import contextlib
import functools
import importlib.util
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from brax.envs.base import Env
from flax.traverse_util import flatten_dict

from ppo_freeze._compat import accept_old_keywords
from ppo_freeze.console import FLAGS
from ppo_freeze.errors import UsageError, brief
from ppo_freeze.imports import quietly, without

_MENAGERIE = "https://github.com/google-deepmind/mujoco_menagerie"


@functools.cache
def suites() -> dict[str, str]:
    """Returns the suite of each env, by name. There are none unless Playground is installed."""
    if importlib.util.find_spec("mujoco_playground") is None:
        return {}
    # It loads PyTorch, for a wrapper that only a user's own program could want.
    unneeded = ["torch"] if FLAGS.get() else []
    with quietly(), without(*unneeded):
        import mujoco_playground
    names = ("dm_control_suite", "locomotion", "manipulation")
    return {env: suite for suite in names for env in getattr(mujoco_playground, suite).ALL_ENVS}


def make(name: str, /, backend: str = "mjx", **overrides: Any) -> Env:
    from mujoco_playground import registry

    if backend != "mjx":
        raise ValueError("Playground's envs run on mjx alone")
    accept_old_keywords()
    has_robot_files = suites()[name] != "dm_control_suite"
    with _menagerie(name) if has_robot_files else contextlib.nullcontext():
        return registry.load(name, config_overrides={"impl": "jax", **overrides})


def class_of(name: str) -> type:
    import mujoco_playground

    constructor = getattr(mujoco_playground, suites()[name])._envs[name]
    return getattr(constructor, "func", constructor)


def names_and_overrides(env: Env) -> dict[str, dict[str, Any]]:
    """Returns each name that stands for the env's class, and how its config differs from that's."""
    import mujoco_playground

    config = flatten_dict(env._config.to_dict(), sep=".")
    found = {}
    for name in suites():
        if class_of(name) is type(env):
            default = mujoco_playground.registry.get_default_config(name).to_dict()
            default = flatten_dict(default, sep=".") | {"impl": "jax"}
            found[name] = {key: x for key, x in config.items() if repr(x) != repr(default.get(key))}
    return found


@contextlib.contextmanager
def _menagerie(name: str) -> Iterator[None]:
    """Makes Playground read robots from `$MENAGERIE_ROOT`, or its own clone, while it lasts."""
    from etils import epath
    from mujoco_playground._src import mjx_env

    remedy = f"Set MENAGERIE_ROOT to a clone of {_MENAGERIE} at {mjx_env.MENAGERIE_COMMIT_SHA[:7]}"
    if root := os.environ.get("MENAGERIE_ROOT"):
        folder = Path(root).expanduser()
        if not os.path.isdir(folder):
            raise UsageError(f"MENAGERIE_ROOT is {root}, which is no folder.\n  {remedy}")
    else:
        folder = Path(mjx_env.MENAGERIE_PATH)
        try:
            mjx_env.ensure_menagerie_exists()
        except (OSError, subprocess.CalledProcessError) as error:
            raise UsageError(
                f"{name} needs its robot's files, which git could not download into {folder} "
                f"({brief(error)}).\n  {remedy}"
            ) from error
    try:
        with mock.patch.object(mjx_env, "MENAGERIE_PATH", epath.Path(folder)):
            yield
    except (FileNotFoundError, ValueError) as error:
        if isinstance(error, ValueError) and "opening file" not in str(error):
            raise
        raise UsageError(
            f"{folder} lacks a file of {name} ({brief(error)}).\n  {remedy}"
        ) from error
