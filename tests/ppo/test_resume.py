import dataclasses
import errno
import json
import os
import shutil
import signal

import jax
import numpy as np
import optax
import pytest
import toy
from brax.training.agents.ppo.networks import make_ppo_networks
from toy import STRIDE

import ppo_freeze
from ppo_freeze.errors import RunError, UsageWarning
from ppo_freeze.store import arrays
from ppo_freeze.store.policy import read_policy, task_changes
from ppo_freeze.store.run_folder import RunFolder


def steps(run):
    return sorted(
        int(x.name) // STRIDE for x in (run / "checkpoints").iterdir() if x.name.isdigit()
    )


def losses(run):
    return [(row["env_steps"], row.get("training/total_loss")) for row in toy.rows(run)]


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    """Six iterations, unbroken, with a checkpoint after each."""
    run = tmp_path_factory.mktemp("straight")
    return run, toy.train(6, out=run, num_evals=7)[1]


@pytest.fixture
def copy(straight, tmp_path):
    return shutil.copytree(straight[0], tmp_path / "run")


@pytest.mark.slow
def test_resuming_is_exact_with_fused_physics_a_schedule_and_an_optimizer(tmp_path):
    env = ppo_freeze.load_env("inverted_pendulum", "positional")
    options = {
        "physics": "fused",
        "discounting": optax.linear_schedule(0.5, 0.99, 5 * STRIDE),
        "optimizer": optax.chain(optax.add_noise(1e-3, 0.5, key=0), optax.adamw(1e-2)),
        "learning_rate_schedule": "ADAPTIVE_KL",
        "run_evals": False,
    }
    whole = toy.train(5, env, out=tmp_path / "whole", **options)[1]
    toy.train(2, env, out=tmp_path / "parts", **options)
    assert toy.same(toy.train(5, env, resume=tmp_path / "parts", **options)[1], whole)
    assert losses(tmp_path / "parts") == losses(tmp_path / "whole")


def test_evaluating_logging_and_saving_change_nothing(straight):
    assert toy.same(toy.train(6, num_evals=0, log_training_metrics=True)[1], straight[1])


def test_the_latest_few_and_the_best_are_kept(straight):
    returns = [row["eval/episode_reward"] for row in toy.rows(straight[0])]
    assert len(returns) == 7
    assert steps(straight[0])[-3:] == [4, 5, 6]
    assert len(steps(straight[0])) <= 4


def test_the_best_checkpoint_outlives_later_ones(straight, tmp_path):
    saved = read_policy(straight[0], "run")
    with RunFolder(tmp_path, new=True, keep=2) as folder:
        for number, score in enumerate([1.0, 9.0, 2.0, None, 3.0]):
            folder.save(number * STRIDE, dataclasses.replace(saved, score=score))
    assert steps(tmp_path) == [1, 3, 4]
    assert [read_policy(tmp_path, "run", best=best).score for best in (True, False)] == [9, 3]


@pytest.mark.parametrize(
    ("number", "exit"),
    [
        pytest.param(signal.SIGINT, KeyboardInterrupt, marks=pytest.mark.slow),
        (signal.SIGTERM, SystemExit),
    ],
)
def test_a_signal_saves_and_stops(straight, tmp_path, capsys, number, exit):
    def interrupt(step, _):
        if step == 2 * STRIDE:
            os.kill(os.getpid(), number)

    before = signal.getsignal(number)
    with pytest.raises(exit):
        toy.train(6, out=tmp_path, log_training_metrics=True, progress_fn=interrupt, run_evals=True)
    assert (steps(tmp_path), signal.getsignal(number)) == ([0, 2], before)
    # The saved options are enough.
    _, params, _ = ppo_freeze.train(toy.Point(), 6 * STRIDE, resume=tmp_path)
    assert "after (deterministic)" in capsys.readouterr().out
    assert toy.same(params, straight[1])
    assert losses(tmp_path) == losses(straight[0])
    assert toy.summary(tmp_path)["moved"] == toy.summary(straight[0])["moved"]


@pytest.mark.parametrize("part", ["policy", "resume"])
def test_a_damaged_newest_checkpoint_falls_back_to_the_one_before(straight, copy, part):
    files = [x for x in (copy / f"checkpoints/{6 * STRIDE:012d}" / part).rglob("*") if x.is_file()]
    largest = max(files, key=lambda file: file.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:-1] + b"?")
    with (copy / "metrics.jsonl").open("a") as file:
        file.write('{"env_steps": 8')
    with pytest.warns(UserWarning, match=f"damaged.*Falling back to .*{5 * STRIDE}"):
        _, params, _ = toy.train(6, resume=copy)
    assert toy.same(params, straight[1])
    assert losses(copy) == losses(straight[0])


@pytest.mark.parametrize("during_the_save", [False, True])
def test_a_run_that_died_before_its_first_checkpoint_starts_again(straight, copy, during_the_save):
    shutil.rmtree(copy / "checkpoints")
    if during_the_save:
        (copy / f"checkpoints/.{0:012d}.abc.partial").mkdir(parents=True)
    else:
        (copy / "metrics.jsonl").write_text('{"env_steps": 0}\n')
    toy.train(0, resume=copy, run_evals=False)
    assert (steps(copy), losses(copy)) == ([0], [(0, None)])


def test_a_run_whose_checkpoints_are_gone_is_refused_and_keeps_its_metrics(straight, copy):
    shutil.rmtree(copy / "checkpoints")
    with pytest.raises(ValueError, match=f"metrics up to step {6 * STRIDE}, but no checkpoint"):
        toy.train(6, resume=copy)
    assert (toy.rows(copy), toy.summary(copy)) == (toy.rows(straight[0]), toy.summary(straight[0]))


@pytest.mark.parametrize("line", [b'{"env_st', b"[1]", b'{"env_steps": null}', b"\0\xff", b""])
def test_a_damaged_row_costs_no_other(tmp_path, line):
    rows = [b'{"env_steps": 0}', line, b'{"env_steps": 1}', b'{"env_steps": 2}']
    (tmp_path / "metrics.jsonl").write_bytes(b"\n".join(rows))
    with RunFolder(tmp_path, new=False) as folder, pytest.warns(UserWarning, match="1 damaged"):
        folder.rewind(1)
    assert toy.rows(tmp_path) == [{"env_steps": 0}, {"env_steps": 1}]


def test_resuming_a_finished_run_changes_nothing(straight, copy, recwarn):
    assert toy.same(toy.train(6, resume=copy, out=copy)[1], straight[1])
    assert losses(copy) == losses(straight[0])
    assert toy.summary(copy) == toy.summary(straight[0])
    assert not [each for each in recwarn if each.category is UsageWarning]


def test_a_finished_run_of_format_1_keeps_how_far_it_moved(root, tmp_path):
    run = shutil.copytree(root / "tests/data/format_1", tmp_path / "run")
    before = toy.summary(run)
    ppo_freeze.train(toy.Point(), before["env_steps"], resume=run, run_evals=False)
    assert toy.summary(run)["moved"] == before["moved"]


def test_another_env_is_named_and_its_returns_are_ranked_apart(copy):
    with pytest.raises(ValueError, match=r"gain was 0.3 and is 0.0, and no steps are left"):
        toy.train(6, toy.Point(gain=0.0), resume=copy)
    with pytest.warns(UserWarning, match="episode_length was 10 and is 2"):
        toy.train(7, resume=copy, episode_length=2)
    with pytest.warns(UserWarning, match="the best in its last env"):
        best = read_policy(copy, "run", best=True)
    assert int(best.path.parent.name) == 7 * STRIDE
    assert toy.summary(copy)["initial_return"] is None


def test_an_env_is_the_same_wherever_its_file_lies():
    then = {"env": "/old/arm.py:Arm", "env_args": {"sizes": [1, 2]}, "env_shift": None}
    now = {"env": "/new/arm.py:Arm", "env_args": {"sizes": (1, 2)}, "env_shift": "", "new": 1}
    assert task_changes(then, now) == []
    for name, value in {"env": "arm.py:Leg", "env_args": {}, "env_shift": "mass=2"}.items():
        assert [x.split()[0] for x in task_changes(then, now | {name: value})] == [name]


def test_no_checkpoint_is_deleted_for_one_that_does_not_open(straight, copy, monkeypatch):
    saved = read_policy(copy, "run")
    monkeypatch.setattr(arrays, "write_arrays", lambda folder, tree: folder.mkdir())
    with pytest.raises(RunError, match="damaged"), RunFolder(copy, new=False, keep=2) as folder:
        folder.save(7 * STRIDE, saved)
    assert steps(copy) == steps(straight[0])


@pytest.mark.parametrize("when", ["write_arrays", "_on_host", "read_arrays"])
def test_a_folder_that_is_renamed_during_a_save_stays_in_one_piece(copy, monkeypatch, when):
    saved, original, before = read_policy(copy, "run"), getattr(arrays, when), steps(copy)

    def rename_first(*args):
        monkeypatch.undo()
        copy.rename(copy.with_name("moved"))
        return original(*args)

    monkeypatch.setattr(arrays, when, rename_first)
    with pytest.raises(RunError, match="was moved"), RunFolder(copy, new=False) as folder:
        folder.save(7 * STRIDE, saved)
    assert os.listdir(copy.parent) == ["moved"]
    assert steps(copy.with_name("moved")) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "`seed` was 0, and can't become 1"),
        ({"num_envs": 8}, "num_envs was 16, and is now 8"),
        ({"freeze": "policy/hidden_0"}, r"frozen was \[\]"),
        ({"optimizer": optax.sgd(1e-2), "learning_rate": 1e-4}, "optimizer/.* but absent"),
        ({"normalize_observations": False}, "normalize_observations was True"),
        ({"network_factory": make_ppo_networks}, r"shape \(32,\) in the network, but \(16,\)"),
    ],
)
def test_a_run_of_another_shape_is_refused_with_the_cause(straight, copy, change, message):
    with pytest.raises(ValueError, match=message):
        toy.train(8, resume=copy, **change)
    assert (copy / "config.toml").read_text() == (straight[0] / "config.toml").read_text()
    assert toy.summary(copy) == toy.summary(straight[0])


def test_what_was_a_python_object_must_be_given_again(tmp_path):
    toy.train(0, out=tmp_path, gae_lambda=lambda step: 0.9, run_evals=False)
    with pytest.raises(ValueError, match="`gae_lambda` as a Python object"):
        toy.train(1, resume=tmp_path)


def test_a_run_never_overwrites_another_and_two_never_share_a_folder(copy):
    with pytest.raises(ValueError, match="not empty"):
        toy.train(1, out=copy)
    with RunFolder(copy, new=False), pytest.raises(ValueError, match="another process"):
        toy.train(8, resume=copy)


def test_a_full_disk_is_named_and_harms_no_checkpoint(straight, copy, monkeypatch):
    def full(folder, tree):
        folder.mkdir()
        (folder / "half").write_text("...")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(arrays, "write_arrays", full)
    with pytest.raises(RunError, match="No space left on device"):
        toy.train(8, resume=copy)
    assert sorted(os.listdir(copy / "checkpoints")) == sorted(
        os.listdir(straight[0] / "checkpoints")
    )
    assert toy.same(read_policy(copy, "run").weights, straight[1])


def test_a_newer_format_is_refused(copy):
    record = copy / f"checkpoints/{6 * STRIDE:012d}/policy/policy.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 99}))
    for use in (lambda: ppo_freeze.load_policy(copy), lambda: toy.train(8, resume=copy)):
        with pytest.raises(ValueError, match=r"format version 99.*Install a newer"):
            use()


def test_the_kept_run_folder_of_format_1_opens_and_resumes(root, tmp_path, capsys):
    """Never make this folder again: it stands for the runs that users have."""
    run = shutil.copytree(root / "tests/data/format_1", tmp_path / "run")
    expected = json.loads((root / "tests/data/format_1.json").read_text())
    obs = np.array(expected["observations"])
    np.testing.assert_allclose(ppo_freeze.load_policy(run)(obs), expected["actions"], atol=1e-6)
    ppo_freeze.train(toy.Point(), 3 * STRIDE, resume=run)
    assert "fresh episodes" not in capsys.readouterr().out
    assert [row["env_steps"] // STRIDE for row in toy.rows(run)] == [0, 1, 2, 3]
    np.testing.assert_allclose(ppo_freeze.load_policy(run)(obs), expected["resumed"], atol=1e-4)


@pytest.mark.parametrize("physics", ["fused", "xla"])
@pytest.mark.slow
def test_a_fused_mjx_run_of_format_1_goes_on_as_it_did(physics, root, cli, tmp_path):
    """Its envs have all of MJX's fields. The release that made it also took the expected steps."""
    run = shutil.copytree(root / "tests/data/format_1_mjx", tmp_path / "run")
    expected = json.loads((root / "tests/data/format_1_mjx.json").read_text())
    flags = "--num-timesteps", 160, "--physics", physics
    status, output, _ = cli("train", "--resume", run, *flags)
    assert status == 0
    assert ("other rounding" in output) == (physics == "xla")
    actions = ppo_freeze.load_policy(run)(np.array(expected["observations"]))
    np.testing.assert_allclose(actions, expected["resumed"], atol=1e-4)
    returns = [row["episode/sum_reward"] for row in toy.rows(run) if "episode/sum_reward" in row]
    np.testing.assert_allclose(returns, expected["returns"], rtol=1e-4)


def test_an_env_that_now_reads_a_field_that_was_not_kept_resumes_with_fresh_episodes(
    tmp_path, capsys
):
    class Windy(toy.Point):
        blows = False

        def reset(self, rng):
            state = super().reset(rng)
            return state.replace(info=state.info | {"wind": jax.random.normal(rng)})

        def step(self, state, action):
            wind = state.info["wind"]
            state = super().step(state, action + wind if self.blows else action)
            return state.replace(info=state.info | {"wind": wind})

    toy.train(1, Windy(), out=tmp_path / "run", run_evals=False)
    Windy.blows = True
    ppo_freeze.train(Windy(), 2 * STRIDE, resume=tmp_path / "run")
    assert "fresh episodes, since the env now reads info/wind" in capsys.readouterr().out
