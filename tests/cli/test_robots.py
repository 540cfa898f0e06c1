"""Playground's robots on the command line: where their files come from, and their recipes."""

import jax
import pytest
from mujoco_playground._src import mjx_env
from mujoco_playground.config.locomotion_params import brax_ppo_config
from toy import resolved as recipe

import ppo_freeze

GO1 = "Go1JoystickFlatTerrain"


def test_menagerie_root_gives_the_robot_and_leaves_playground_as_it_was(menagerie, monkeypatch):
    monkeypatch.setenv("MENAGERIE_ROOT", str(menagerie))
    before = mjx_env.MENAGERIE_PATH
    assert ppo_freeze.load_env(GO1).mj_model.nmeshvert == 5 * 8
    assert before == mjx_env.MENAGERIE_PATH


@pytest.mark.parametrize(("name", "cause"), [(".", "lacks a file of Go1"), ("gone", "no folder")])
def test_a_menagerie_without_the_robot_is_named(name, cause, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("MENAGERIE_ROOT", str(tmp_path / name))
    status, _, error = cli("train", "--env", GO1)
    assert status == 2
    assert cause in error


@pytest.mark.parametrize("git", ["#!/bin/sh\nexit 128\n", None], ids=["failing git", "no git"])
def test_a_failed_download_says_what_to_set(git, cli, tmp_path, monkeypatch):
    if git:
        (tmp_path / "git").write_text(git)
        (tmp_path / "git").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("MENAGERIE_ROOT", raising=False)
    monkeypatch.setattr(mjx_env, "EXTERNAL_DEPS_PATH", tmp_path)
    monkeypatch.setattr(mjx_env, "MENAGERIE_PATH", tmp_path / "menagerie")
    status, _, error = cli("train", "--env", GO1)
    assert status == 2
    assert "could not download" in error
    assert "Set MENAGERIE_ROOT" in error


def test_a_robot_gets_a_laptops_sizes_on_a_cpu_and_playgrounds_on_a_gpu(monkeypatch):
    theirs, ours = brax_ppo_config(GO1), recipe(env=GO1)
    assert (ours["num_envs"], ours["policy_hidden_layer_sizes"]) == (512, (128, 128))
    assert ours["num_timesteps"] <= theirs.num_timesteps / 20
    assert ours["value_obs_key"] == theirs.network_factory.value_obs_key
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert recipe(env=GO1)["num_envs"] == theirs.num_envs


@pytest.mark.parametrize("flags", [{"freeze": "hidden_0"}, {"init_from": "x:hidden_0"}])
def test_naming_a_layer_changes_nothing_else_in_the_recipe(flags):
    assert recipe(env=GO1, out="a").items() <= recipe(env=GO1, out="a", **flags).items()


@pytest.mark.parametrize("env", [GO1, "CheetahRun", "hopper"])
def test_a_base_under_a_shift_is_repaired_and_not_held_back(env):
    repair, kept = (recipe(env=env, base="x", env_shift=x) for x in ("friction=0.5", None))
    assert repair["learning_rate"] == ((500_000, 1e-3), (1_500_000, 1e-4))
    assert not repair.keys() & {"max_kl", "pretrained_kl_cost"}
    assert (kept["learning_rate"], kept["pretrained_kl_cost"]) == (1e-4, 0.1)


def test_a_repair_leaves_the_rate_to_an_envs_own_adaptive_schedule(tmp_path):
    own = '{"learning_rate_schedule": "ADAPTIVE_KL"}'
    (tmp_path / "e.py").write_text(f"import toy\nclass E(toy.Point): recipe = {own}")
    assert recipe(env=f"{tmp_path}/e.py:E", base="x", env_shift="delay=1")["learning_rate"] == 1e-3
