import json
import signal

import numpy as np
import pytest
import toy

import ppo_freeze
from ppo_freeze.bc.clone import _split
from ppo_freeze.bc.demos import read_demos
from ppo_freeze.config.commands import Cloning
from ppo_freeze.store.run_folder import RunFolder

OBS = np.random.default_rng(0).normal(size=(600, 3)).astype(np.float32) * [1, 100, 0] + 7
ACTIONS = np.tanh((OBS[:, :2] - 7) / [1, 100])
EPISODES = np.arange(600) // 20
QUICK = "--encoder-sizes", 32, "--batch-size", 32, "--learning-rate", 0.01


def read(tmp_path, **arrays):
    np.savez(tmp_path / "demos.npz", **arrays)
    return read_demos(str(tmp_path / "demos.npz"), "state")


@pytest.mark.parametrize(
    "arrays",
    [
        {"observations": OBS, "actions": ACTIONS, "episode": EPISODES + 5},
        {"obs": OBS, "acts": ACTIONS, "dones": np.arange(600) % 20 == 19},
        {"States": OBS.reshape(30, 20, 3), "Action": ACTIONS.reshape(30, 20, 2)},
        {
            "observations/state": OBS,
            "observations/x": ACTIONS,
            "actions": ACTIONS,
            "episode": EPISODES,
        },
    ],
)
def test_the_usual_spellings_read_alike(tmp_path, arrays):
    assert toy.same(read(tmp_path, **arrays)[:4], (np.float32(OBS), np.float32(ACTIONS), EPISODES))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": OBS, "actions": ACTIONS}, "none of the arrays.*It has: x, actions"),
        ({"obs": OBS, "states": OBS, "actions": ACTIONS}, "both obs and states"),
        ({"obs": OBS[1:], "actions": ACTIONS}, r"\(599, 3\) and \(600, 2\)"),
        (
            {"obs": np.where(OBS[4, 1] == OBS, np.nan, OBS), "actions": ACTIONS},
            r"obs\[4, 1\] is nan",
        ),
        ({"obs": np.array([[1], [2, 3]], object), "actions": ACTIONS}, "differ in length"),
        ({"obs": OBS[:0], "actions": ACTIONS[:0]}, "no steps"),
    ],
)
def test_bad_demonstrations_are_refused_with_their_place(tmp_path, arrays, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, **arrays)


def test_whole_episodes_are_held_out(tmp_path):
    demos = read(tmp_path, obs=OBS, actions=ACTIONS, episode=EPISODES)
    training, validation = _split(demos, Cloning(demos="x", out="y"))
    assert (len(training), len(validation)) == (540, 60)
    assert not set(EPISODES[training]) & set(EPISODES[validation])


@pytest.mark.parametrize("reach", [1, 5])
@pytest.mark.slow
def test_a_clone_learns_despite_a_constant_column_and_any_bounds(cli, reach):
    np.savez("demos.npz", obs=OBS, actions=reach * ACTIONS, episode=EPISODES)
    assert (
        cli(
            "bc",
            "--demos",
            "demos.npz",
            "--out",
            "clone",
            "--epochs",
            200,
            "--patience",
            200,
            *QUICK,
        )[0]
        == 0
    )
    errors = ppo_freeze.load_policy("clone")(OBS + np.array([0, 0, 1e-3])) / reach - ACTIONS
    assert abs(errors).mean() < 0.05


def test_cloning_stops_early_on_noise_and_keeps_frozen_modules(cli, tmp_path, at_full_size):
    np.savez("demos.npz", obs=OBS, actions=ACTIONS, episode=EPISODES)
    np.savez("noise.npz", obs=OBS, actions=np.random.default_rng(1).uniform(-1, 1, (600, 2)))
    cli("bc", "--demos", "demos.npz", "--out", "first", "--epochs", 2, *QUICK)
    flags = "--init-from", "first", "--freeze", "Encoder_0", "--optimizer", "adamw", "--patience", 2
    assert cli("bc", "--demos", "noise.npz", "--out", "second", *flags, *QUICK[2:])[0] == 0
    summary = json.loads((tmp_path / "second/summary.json").read_text())
    losses = [row["validation_loss"] for row in toy.rows(tmp_path / "second")]
    assert len(losses) == summary["epoch"] + 2 < 50
    assert summary["loss"] == min(losses)
    assert summary["moved"]["Encoder_0"] == 0 < summary["moved"]["BCModel_0"]


def test_a_validation_loss_that_only_levels_off_does_not_stop_a_clone(cli, tmp_path):
    shaken = ACTIONS + np.random.default_rng(0).normal(0, 0.1, ACTIONS.shape)
    np.savez("demos.npz", obs=OBS, actions=shaken, episode=EPISODES)
    assert cli("bc", "--demos", "demos.npz", "--out", "clone", "--epochs", 150, *QUICK)[0] == 0
    losses = [row["validation_loss"] for row in toy.rows(tmp_path / "clone")]
    assert np.argmin(losses) < 140
    assert json.loads((tmp_path / "clone/summary.json").read_text())["epoch"] == 150


def clone(cli, out, *flags, **arrays):
    np.savez(f"{out}.npz", **arrays)
    status, said, warned = cli("bc", "--demos", f"{out}.npz", "--out", out, *flags)
    assert status == 0
    return said + warned


def test_a_clone_settles_on_the_weighted_mean_of_conflicting_actions(cli, tmp_path):
    even = np.arange(600) % 2 == 0
    actions, weights = np.where(even, 0.8, -0.8), np.where(even, 3e30, 1e30)
    flags = *QUICK, "--validation-fraction", 0
    said = clone(cli, "a", *flags, obs=np.ones((600, 1)), actions=actions, weights=weights)
    assert ppo_freeze.load_policy("a")(np.ones(1)) == pytest.approx(0.4, abs=0.02)
    # The weighted variance: (3 * 0.4**2 + 1.2**2) / 4.
    assert toy.summary(tmp_path / "a")["loss"] == pytest.approx(0.48, abs=0.02)
    assert toy.summary(tmp_path / "a")["sample_weights"] == "weights"
    assert "steps are weighted by 'weights', from 1e+30 to 3e+30" in said


def test_the_validation_loss_is_the_weighted_mean_over_steps_that_have_weight(cli, tmp_path):
    weights = np.r_[np.zeros(100), np.random.default_rng(2).exponential(size=500)]
    actions = np.where(weights[:, None] > 0, ACTIONS, 50)
    said = clone(cli, "a", "--epochs", 2, *QUICK, obs=OBS, actions=actions, weights=weights)
    policy = ppo_freeze.load_policy("a")
    errors = np.mean((policy(OBS) - ACTIONS) ** 2, axis=1)
    expected = np.average(errors[550:], weights=weights[550:])
    assert toy.summary(tmp_path / "a")["loss"] == pytest.approx(expected, rel=1e-4)
    assert "100 of weight 0 are left out" in said
    assert abs(policy(OBS * 1000)).max() <= 1  # the actions of 50 didn't set the bounds


def test_actions_beyond_the_bounds_of_the_starting_policy_are_warned_of(cli):
    assert "warning" not in clone(cli, "a", "--epochs", 2, *QUICK, obs=OBS, actions=ACTIONS)
    flags = "--init-from", "a", "--epochs", 2, *QUICK[2:]
    assert "keeps its bounds, -1 to 1" in clone(cli, "b", *flags, obs=OBS, actions=3 * ACTIONS)


@pytest.mark.parametrize("signals", [[signal.SIGINT], [signal.SIGINT] * 2, [signal.SIGTERM]])
def test_an_interrupted_clone_keeps_its_best_epoch(cli, tmp_path, monkeypatch, signals):
    log = RunFolder.log

    def log_and_interrupt(folder, row):
        log(folder, row)
        for number in signals * (row["epoch"] == 4):
            assert signal.getsignal(number) != signal.SIG_DFL  # which would end the tests
            signal.raise_signal(number)

    monkeypatch.setattr(RunFolder, "log", log_and_interrupt)
    noise = np.random.default_rng(1).uniform(-1, 1, (600, 2))
    np.savez("demos.npz", obs=OBS, actions=noise)
    command = "bc", "--demos", "demos.npz", "--out", "a", *QUICK
    try:
        status, said, _ = cli(*command)
        assert "--init-from a" in said
    except SystemExit as stop:
        status = stop.code
    assert status == 128 + signals[0]
    losses = [row["validation_loss"] for row in toy.rows(tmp_path / "a")]
    error = np.mean((ppo_freeze.load_policy("a")(OBS[540:]) - noise[540:]) ** 2)
    assert len(losses) == 4
    assert error == pytest.approx(min(losses), rel=1e-4)
    status, _, refusal = cli(*command)
    assert status == 2
    assert "resume" not in refusal


def test_a_clone_is_on_disk_while_it_trains(cli, tmp_path, monkeypatch):
    log, found = RunFolder.log, []

    def look_and_log(folder, row):
        folder.wait()
        found.append(len(list(tmp_path.glob("a/checkpoints/0*"))))
        log(folder, row)

    monkeypatch.setattr(RunFolder, "log", look_and_log)
    monkeypatch.setattr("ppo_freeze.bc.run._SECONDS_BETWEEN_SAVES", 0)
    clone(cli, "a", "--epochs", 3, *QUICK, obs=OBS, actions=ACTIONS)
    assert found == [0, 1, 1]


def test_a_clone_takes_a_history_in_the_shape_that_it_was_recorded_in(cli):
    history = np.stack([OBS, OBS], axis=1)
    clone(cli, "a", "--epochs", 2, *QUICK, obs=history, actions=ACTIONS, episode=EPISODES)
    assert ppo_freeze.load_policy("a")(history).shape == ACTIONS.shape
