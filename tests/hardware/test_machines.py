"""What changes with the machine, on stand-ins for a GPU and for Windows."""

import os
import sys
import types
import warnings

import jax
import pytest
import toy
from mujoco_playground.config import dm_control_suite_params

import ppo_freeze
from ppo_freeze import hardware
from ppo_freeze.errors import RunError, UsageWarning
from ppo_freeze.networks.precision import name_of
from ppo_freeze.resolve.run import resolve_finetune
from ppo_freeze.sim.fused import FusionError, build
from ppo_freeze.sim.xla import warp_hint
from ppo_freeze.store import files, run_folder
from ppo_freeze.store.boards import WeightsAndBiases

REPAIR = {"env": "Go1JoystickFlatTerrain", "base": "x", "env_shift": "delay=1"}


def pretend_gpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")


def script(path, output):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\necho '{output}'\n")
    path.chmod(0o755)


def recipe(**flags):
    return toy.resolved(out="run", **flags)


def gradient_steps(values):
    minibatch = values["batch_size"] * values["unroll_length"] * values.get("action_repeat", 1)
    return values["num_timesteps"] / minibatch * values["num_updates_per_batch"]


@pytest.mark.parametrize("flags", [{}, {"task": "humanoid"}, {"env": "hopper"}, REPAIR], ids=str)
def test_a_gpu_gets_more_envs_and_as_many_gradient_steps(flags, monkeypatch):
    laptop = recipe(**flags)
    pretend_gpu(monkeypatch)
    assert recipe(**flags)["num_envs"] == 4 * laptop["num_envs"]
    for values in (recipe(**flags), recipe(**flags, num_envs=4096)):
        assert gradient_steps(values) == gradient_steps(laptop)


def test_a_repairs_rate_falls_until_the_end_of_a_gpus_budget(monkeypatch):
    pretend_gpu(monkeypatch)
    assert recipe()["learning_rate"] == ((800_000, 1e-3), (2_600_000, 3e-4), (5_000_000, 5e-5))
    assert recipe(num_timesteps=9_000_000)["learning_rate"][-1] == (9_000_000, 5e-5)


@pytest.mark.parametrize("flags", [{"batch_size": 64}, {"num_envs": 64}, {"num_timesteps": 10**6}])
def test_sizes_that_fitted_a_laptops_recipe_mean_the_same_on_a_gpu(flags, monkeypatch):
    laptop = recipe(**flags)
    pretend_gpu(monkeypatch)
    assert recipe(**flags) == laptop


def test_more_envs_say_how_many_gradient_steps_they_cost():
    (note,) = resolve_finetune({"num_envs": 4096}).notes
    assert f"{39 * 32:,} gradient steps of {306 * 32:,}" in note  # iterations for 2.5M steps
    assert "gradient" not in resolve_finetune({"num_envs": 480}).notes[0]


def test_playgrounds_budget_is_what_braxs_trainer_runs():
    assert dm_control_suite_params.brax_ppo_config("CheetahRun").num_timesteps == 60_000_000
    # An iteration for each of ten resets before each of nine evaluations.
    assert recipe(env="CheetahRun")["num_timesteps"] == 9 * 10 * 1024 * 32 * 30


def test_a_gpu_multiplies_in_float32_unless_jax_is_told_otherwise(monkeypatch):
    pretend_gpu(monkeypatch)
    assert hardware.resolved_precision("auto") == name_of("auto") == "float32"
    assert hardware.resolved_precision("bfloat16") == "bfloat16"
    with jax.default_matmul_precision("tensorfloat32"):
        assert hardware.resolved_precision("auto") == "auto"


def test_only_playgrounds_envs_on_a_gpu_are_told_of_warp(monkeypatch):
    env = ppo_freeze.load_env("CartpoleBalance")
    assert not warp_hint(env)
    pretend_gpu(monkeypatch)
    assert "impl=warp" in warp_hint(env)
    assert not warp_hint(types.SimpleNamespace())


@pytest.fixture
def card(tmp_path, monkeypatch):
    """Sets what nvidia-smi prints, on a machine where JAX was free to choose its platform."""
    monkeypatch.setattr(type(jax.config), "values", jax.config.values | {"jax_platforms": None})
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    return lambda output: script(tmp_path / "nvidia-smi", output)


@pytest.mark.parametrize(
    ("output", "remedy"),
    [
        ("NVIDIA H100 80GB HBM3, 580.65.06, 9.0", r"'\.\[cuda\]'"),
        ("NVIDIA A100, 535.104.05, 8.0", r"'\.\[cuda12\]'"),
        ("Tesla V100, 580.65.06, 7.0", r"'\.\[cuda12\]'"),
        ("Tesla T4, 515.48, 7.5", "needs driver 525"),
    ],
)
def test_an_unused_card_is_named_with_the_extra_that_fits_it(output, remedy, card):
    card(output)
    with pytest.warns(UsageWarning, match=remedy):
        hardware.warn_of_unused_gpu()


def test_nothing_is_said_without_a_card_or_with_a_hidden_one(card, monkeypatch):
    with warnings.catch_warnings(action="error"):
        hardware.warn_of_unused_gpu()
        card("No devices were found")
        hardware.warn_of_unused_gpu()
        card("Tesla T4, 580.65, 7.5")
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        hardware.warn_of_unused_gpu()


def test_pips_nvcc_is_found_off_the_path_and_the_users_wins(tmp_path, monkeypatch):
    script(tmp_path / "nvidia/cu13/bin/nvcc", "pip")
    script(tmp_path / "own", "own")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "nvidia", raising=False)
    monkeypatch.delenv("NVCC", raising=False)
    assert build.cuda_target("9.0").identity == ["pip\n"]
    monkeypatch.setenv("NVCC", str(tmp_path / "own"))
    assert build.cuda_target("9.0").identity == ["own\n"]


def test_a_run_folder_is_written_by_the_rules_of_windows(tmp_path, monkeypatch):
    def open_no_folder(path, *args, **keywords):
        if os.path.isdir(path):
            raise PermissionError(path)
        return os.open(path, *args, **keywords)

    def sync_if_writable(descriptor):
        os.write(descriptor, b"")
        os.fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(files, "ON_WINDOWS", True)
        windows = vars(os) | {"open": open_no_folder, "fsync": sync_if_writable}
        for module in (files, run_folder):
            patch.setattr(module, "os", types.SimpleNamespace(**windows))
        with run_folder.RunFolder(tmp_path / "run", new=True) as folder:
            with files.arriving(folder.path / "saved") as partial:
                partial.mkdir()
                (partial / "weights").write_text("1")
            folder.path.rename(tmp_path / "moved")
            with pytest.raises(RunError, match="was moved"):
                folder.log({})
    assert (tmp_path / "moved/saved/weights").read_text() == "1"


def test_windows_is_left_to_xlas_physics(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(FusionError, match="Windows"):
        build.cpu_target()


def test_long_paths_make_short_and_distinct_groups_for_wandb(monkeypatch):
    groups = []
    wandb = types.SimpleNamespace(Histogram=None, init=lambda group, **_: groups.append(group))
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    for path in ("/a" + "/deep" * 40 + "/ant", "/b" + "/deep" * 40 + "/ant", "/runs/ant", None):
        WeightsAndBiases("legs", path, {})
    assert groups[2:] == ["/runs/ant", None]
    assert groups[0] != groups[1]
    assert all(len(group) <= 128 and group.endswith("/ant") for group in groups[:2])
