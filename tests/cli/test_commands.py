import importlib.metadata
import re
import shutil
import subprocess
import sys
import tomllib

import pytest
import toy
from toy import STRIDE

from ppo_freeze.cli.commands import COMMANDS
from ppo_freeze.resolve.run import resolve_finetune
from ppo_freeze.store.policy import read_policy


def score(output):
    return float(re.findall(r"return +([\d,.-]+)", output)[-1].replace(",", ""))


@pytest.mark.slow
def test_the_main_job_repairs_the_ant(root, tmp_path, monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")
    command = [sys.executable, root / "train.py", "--freeze", "Encoder_0,BCModel_0"]
    command += ["--num-timesteps", "400k", "--num-evals", "2"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    assert re.search(r"Encoder_0 +[\d,]+ +frozen +loaded", done.stdout)
    assert "401,408 env steps (400,000 rounded up)" in done.stdout
    (run,) = (tmp_path / "runs").iterdir()
    summary = toy.summary(run)
    assert summary["physics"] == "fused"
    assert summary["frozen"] == ["policy/BCModel_0", "policy/Encoder_0"]
    assert summary["final_return"] > summary["initial_return"] + 1000
    assert max(row.get("training/first_ratio_error", 0) for row in toy.rows(run)) < 1e-5


@pytest.mark.slow
def test_train_collect_clone_and_fine_tune(cli, point, tmp_path):
    assert cli("train", "--env", point, "--num_timesteps", 60 * STRIDE, "--out", "teacher")[0] == 0
    taught = toy.summary(tmp_path / "teacher")["final_return"]
    assert score(cli("eval", "teacher")[1]) == pytest.approx(taught, abs=0.01)
    assert score(cli("eval", "teacher", "--env-shift", "delay=3")[1]) < taught - 1
    assert cli("collect", "teacher", "--episodes", 300, "--out", "demos.npz")[0] == 0
    assert cli("collect", "teacher", "--out", "demos.npz")[0] == 2
    assert cli("bc", "--demos", "demos.npz", "--out", "base")[0] == 0
    flags = "--base", "base", "--freeze", "Encoder_0", "--freeze", "BCModel_0", "--out", "tuned"
    assert cli("train", "--env", point, *flags)[0] == 0
    assert toy.summary(tmp_path / "tuned")["initial_return"] == pytest.approx(taught, rel=0.05)

    (tmp_path / "base").rename(tmp_path / "gone")  # a run needs its base no longer
    assert cli("train", "--resume", "tuned", "--num-timesteps", 6 * STRIDE)[0] == 0
    assert toy.summary(tmp_path / "tuned")["env_steps"] == 6 * STRIDE
    status, output, _ = cli("inspect", "tuned")
    assert status == 0
    assert re.search(r"frozen +policy/BCModel_0, policy/Encoder_0", output)


@pytest.mark.slow
def test_a_saved_config_repeats_its_run_and_flags_win(cli, point, root, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import optax\ndef slow(learning_rate): return optax.sgd(learning_rate)"
    )
    own = "--network", f"{root}/tests/toy.py:own_networks", "--optimizer", "mine.py:slow"
    flags = "--discounting", "0.5@0,0.9@300", "--module-learning-rates", "value=1e-3"
    assert cli("train", "--env", point, *own, *flags, "--out", "first")[0] == 0
    assert cli("train", "--config", "first/config.toml", "--out", "again")[0] == 0
    assert cli("train", "--config", "first/config.toml", "--out", "other", "--seed", 1)[0] == 0
    first, again, other = (read_policy(name, "run").weights for name in ("first", "again", "other"))
    assert toy.same(first, again)
    assert not toy.same(first, other)
    assert tomllib.loads((tmp_path / "other/config.toml").read_text())["seed"] == 1
    final = toy.summary(tmp_path / "first")["final_return"]
    assert score(cli("eval", "first")[1]) == pytest.approx(final, abs=0.01)


def test_a_config_file_as_windows_saves_it_reads_the_same(tmp_path):
    text = 'Env = "ant"\r\n\r\nNUM-ENVS = 100\r\nfreeze = "a, b"\r\nbase = "runs/x"\r\n'
    (tmp_path / "c.toml").write_bytes(text.encode("utf-8-sig"))
    job = resolve_finetune({"config": tmp_path / "c.toml"})
    values, notes = job.config.settings, job.notes
    assert (values["num_envs"], values["batch_size"], values["freeze"]) == (100, 75, ("a", "b"))
    assert values["base"] == str(tmp_path / "runs/x")
    assert "`batch_size` is 75" in notes[0]


@pytest.mark.slow
def test_a_brax_checkpoint_is_fine_tuned_with_its_own_network(cli, samples, tmp_path):
    flags = "--env", "inverted_pendulum", "--episode-length", 200, "--num-timesteps", 0
    status, output, _ = cli(
        "train", *flags, "--init-from", samples / "ppo_brax0121", "--out", "run"
    )
    assert status == 0
    assert "assumed normalize_observations=True,activation=swish" in output
    assert toy.summary(tmp_path / "run")["initial_return"] == 200


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --freeze Encoder0", r"(?s)--freeze: .*mean 'Encoder_0'.*BCModel_0, Encoder_0"),
        ("train --env hoper", r"(?s)--env: .*mean 'hopper'.*choices: ant"),
        ("train --env=", "--env: it is empty"),
        ("train --resume=", "--resume: it is empty"),
        ("train --env nowhere.py:Env", "no file .*nowhere.py"),
        ("train --env ant --env-args legs=5", "legs"),
        ("train --backend bullet", "positional, spring, generalized, mjx"),
        ("train --base nowhere", r"(?s)--base: there is no file.*bundled policy: ant"),
        ("train --task humanoid --env ant", "--task: humanoid has its own env"),
        ("train --init-from nowhere", "--init-from: there is no file"),
        ("train --resume nowhere", "no run folder"),
        ("train --config nowhere.toml", "No such file"),
        ("train --num-envs -4", "--num-envs: expected a whole number from 1"),
        ("train --learning-rate nan", "--learning-rate: expected a finite number"),
        ("train --num-envs 100 --batch-size 64", "--batch-size 75, or --num-envs 128"),
        ("train --num-env 4", "Did you mean '--num-envs'"),
        ("train --freeze Encoder_0 BCModel_0", "commas"),
        ("train --optimizer adamm", "Did you mean 'adam'"),
        ("train --optimizer adam(decay=1)", "unexpected keyword argument 'decay'"),
        ("train --optimizer adam(print(1))", "expected plain values"),
        ("train --process-id 1", "go together"),
        ("eval nowhere", "there is no file or folder 'nowhere'"),
        (
            "eval ant --env hopper",
            r"shape \(27,\) and gives 8 actions, but the env has \(11,\) and 3",
        ),
        ("inspect .", "holds no checkpoint"),
        ("bc --demos nowhere.npz --out clone", "No such file"),
        ("evl", "Did you mean 'eval'"),
    ],
)
def test_a_mistake_exits_2_with_its_cause_and_writes_nothing(cli, tmp_path, arguments, message):
    status, output, error = cli(*arguments.split())
    assert (status, output) == (2, "")
    assert re.search(message, error), error
    assert not list(tmp_path.iterdir())


def test_help_names_every_flag_and_loads_no_jax():
    script = (
        "import sys, contextlib; from ppo_freeze.cli.main import main, COMMANDS\n"
        "for name in COMMANDS:\n"
        "    with contextlib.suppress(SystemExit): main([name, '--help-all'])\n"
        "main(['train', '--sed']); assert 'jax' not in sys.modules"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    names = {name for each in COMMANDS.values() for name in each.options}
    missing = {name for name in names if f"--{name.replace('_', '-')} " not in output}
    assert missing == {"run", "log", "eval_env", "restore_params"}


def test_playgrounds_own_recipe_is_used():
    from mujoco_playground.config.dm_control_suite_params import brax_ppo_config

    config = resolve_finetune({"env": "CartpoleBalance"}).config.values()
    theirs = brax_ppo_config("CartpoleBalance").to_dict()
    del theirs["num_resets_per_eval"]
    del theirs["num_timesteps"]  # see tests/hardware/test_machines.py
    assert theirs.items() <= config.items() and config["num_resets_per_eval"] == 0
    assert config["clipping_epsilon"] == 0.3


@pytest.mark.slow
def test_the_pixel_example_learns_behind_its_frozen_encoder(cli, root, tmp_path):
    flags = "--num-timesteps", "60k", "--num-evals", 1, "--out", "run"
    assert cli("train", "--env", f"{root}/envs/beacon.py:Beacon", *flags)[0] == 0
    summary = toy.summary(tmp_path / "run")
    assert summary["final_return"] > 3 * summary["initial_return"]
    assert summary["moved"]["policy/Encoder_0"] == 0


def test_fine_tuning_starts_with_caution_but_a_bundled_task_has_its_own_recipe(point, root):
    def options(**flags):
        return resolve_finetune(flags).config.values()

    cautious = {"critic_warmup_iterations": 10, "max_kl": 0.03, "pretrained_kl_cost": 0.1}
    assert cautious.items() <= options(env="hopper", base="runs/x").items()
    assert cautious.items() <= options(env="hopper", init_from=("runs/x",)).items()
    assert options(env="ant", base="ant", num_timesteps=200_000)["critic_warmup_iterations"] == 2
    assert options(task="humanoid", num_envs=2048)["critic_warmup_iterations"] == 0  # of 4
    assert options(env=f"{root}/envs/beacon.py:Beacon", init_from=("x",))["max_kl"] is None
    assert options(env="ant", base="ant", max_kl=None)["max_kl"] is None
    assert options(env=point, base="runs/x")["learning_rate"] == toy.QUICK["learning_rate"]
    for flags in ({}, {"task": "humanoid"}, {"env": "ant"}, {"env": "ant", "init_from": ("x:A",)}):
        assert options(**flags)["pretrained_kl_cost"] == 0


@pytest.mark.parametrize("resumed", [False, True])
def test_a_run_saved_without_the_kl_options_goes_on_without_them(tmp_path, resumed):
    file = tmp_path / "config.toml"
    file.write_text('format_version = 1\nenv = "hopper"\nbase = "ant"\nepisode_length = 9\n')
    values = toy.resolved(resume=tmp_path) if resumed else toy.resolved(config=file)
    names = "pretrained_kl_cost", "max_kl", "critic_warmup_iterations", "init_noise_std"
    assert not any(values[name] for name in names)


def test_a_folder_named_as_the_bundled_humanoid_stays_the_users(root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert read_policy("humanoid", "run").description.action_size == 17
    shutil.copytree(root / "tests/data/format_1", "humanoid")
    assert read_policy("humanoid", "run").description.action_size == 2
    base = toy.resolved(task="humanoid")["base"]
    assert read_policy(base, "run").description.action_size == 17


def test_the_version_is_the_installed_one(cli):
    assert cli("--version")[:2] == (0, f"ppo-freeze {importlib.metadata.version('ppo-freeze')}\n")
