import shutil
from unittest import mock

import jax
import numpy as np
import pytest
import toy
from toy import STRIDE

import ppo_freeze
from ppo_freeze.store.config_file import has_checkpoint

OPTIONS = {"num_evals": 3, "deterministic_eval": True}


def close(a, b):
    pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
    return all(np.allclose(x, y, rtol=1e-3, atol=1e-4) for x, y in pairs)


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """The folder, params and metrics of seeds 4 and 5, and what `progress_fn` was told."""
    run, told = tmp_path_factory.mktemp("seeds") / "run", []
    _, params, metrics = toy.train(
        4, seed=4, num_seeds=2, out=run, progress_fn=lambda *x: told.append(x), **OPTIONS
    )
    return run, params, metrics, told


def test_each_seed_learns_what_it_would_alone(both):
    run, params, *_ = both
    _, alone, metrics = toy.train(4, seed=5, **OPTIONS)
    assert close(params[1], alone)
    assert not close(params[0], alone)
    final = toy.summary(run / "seed-5")["final_return"]
    assert final == pytest.approx(metrics["eval/episode_reward"], rel=1e-3)


def test_results_are_a_mean_and_a_spread(both):
    run, _, metrics, told = both
    a, b = (toy.summary(run / f"seed-{seed}")["final_return"] for seed in (4, 5))
    expected = pytest.approx([(a + b) / 2, abs(a - b) / 2**0.5])
    assert [metrics[f"eval/episode_reward{end}"] for end in ("", "_seed_std")] == expected
    assert [toy.summary(run)[f"final_return{end}"] for end in ("", "_seed_std")] == expected
    assert [step // STRIDE for step, _ in told] == [0, 2, 4]
    assert told[-1][1] == metrics
    assert (run / "curve.png").exists()


def test_seeds_resume_together_though_one_was_killed_before_its_save(both, tmp_path, capsys):
    run = shutil.copytree(both[0], tmp_path / "run")
    shutil.rmtree(run / f"seed-5/checkpoints/{4 * STRIDE:012d}")
    _, params, _ = ppo_freeze.train(toy.Point(), 4 * STRIDE, resume=run)  # and needs no factory
    assert toy.same(params[0], both[1][0])
    assert close(params[1], both[1][1])
    assert [row["env_steps"] // STRIDE for row in toy.rows(run / "seed-5")] == [0, 1, 2, 3, 4]
    assert " ± " in capsys.readouterr().out
    for changed in ({"num_seeds": 1}, {"seed": 0}):
        with pytest.raises(ValueError, match="can't become"):
            toy.train(4, resume=run, **changed)
    with pytest.raises(ValueError, match="was 1, and can't become 2"):
        toy.train(4, resume=run / "seed-4", num_seeds=2)


@pytest.mark.parametrize("kept", [0, 1])
@pytest.mark.slow
def test_a_seed_that_is_behind_catches_up_before_callbacks_go_on(both, tmp_path, kept):
    run, told = shutil.copytree(both[0], tmp_path / "run"), []
    for seed, count in {4: 2, 5: kept}.items():
        for checkpoint in sorted((run / f"seed-{seed}/checkpoints").glob("0*"))[count:]:
            shutil.rmtree(checkpoint)
    if not kept:
        (run / "seed-5/metrics.jsonl").unlink()
    assert has_checkpoint(run) == bool(kept)
    toy.train(4, resume=run, policy_params_fn=lambda step, _, params: told.append((step, params)))
    ((step, params),) = told
    assert step == 4 * STRIDE
    assert close(params, both[1])
    assert [row["env_steps"] // STRIDE for row in toy.rows(run / "seed-5")] == [0, 1, 2, 3, 4]


def test_seeds_share_a_wandb_group_and_an_unevaluated_return_is_null(tmp_path):
    with mock.patch("ppo_freeze.training.recorder.WeightsAndBiases") as board:
        toy.train(0, num_seeds=2, out=tmp_path, run_evals=False, wandb="legs")
    assert [call.args[1] for call in board.call_args_list] == [str(tmp_path)] * 2
    assert toy.summary(tmp_path)["final_return"] is None


def test_a_report_takes_the_whole_run_and_a_policy_is_one_seeds(both, cli):
    run = both[0]
    assert cli("report", run)[:2] == (0, "report.html: 2 runs\n")
    with pytest.raises(ValueError, match=r"holds 2 seeds\. Choose one, such as .*seed-4"):
        ppo_freeze.load_policy(run)
    obs = np.float32([0.1, 0.2, 6, 7])
    first, second = (ppo_freeze.load_policy(run / f"seed-{seed}")(obs) for seed in (4, 5))
    assert not np.allclose(first, second)
    assert toy.summary(run)["seeds"] == [4, 5]


@pytest.mark.slow
def test_envs_are_still_reset_only_when_one_has_ended():
    assert "stablehlo.case" in toy.runner(toy.ready(), toy.ready(seed=1)).lower().as_text()
