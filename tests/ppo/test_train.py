"""`train` as a caller of Brax's trainer meets it."""

import inspect
import itertools

import jax
import numpy as np
import optax
import pytest
import toy
from brax.envs import training as wrappers
from brax.training.acme import running_statistics
from brax.training.agents.ppo import checkpoint, networks
from brax.training.agents.ppo import train as brax_ppo
from toy import STRIDE

import ppo_freeze
from ppo_freeze.config.run import Config
from ppo_freeze.training.schedule import RunSchedule


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, calls, env = tmp_path_factory.mktemp("run"), [], toy.Point()
    before = dict(vars(env))
    result = ppo_freeze.train(
        env,
        60 * STRIDE - 5,
        **toy.options(num_evals=4, out=folder / "run", save_checkpoint_path=folder / "brax"),
        progress_fn=lambda step, metrics: calls.append(("progress", step, metrics)),
        policy_params_fn=lambda step, _, params: calls.append(("params", step, params)),
        log_training_metrics=True,
        training_metrics_steps=25 * STRIDE,
    )
    assert vars(env) == before
    return folder, calls, result


def test_every_keyword_of_brax_is_here_with_its_default():
    ours = inspect.signature(ppo_freeze.train).parameters
    for name, theirs in inspect.signature(brax_ppo.train).parameters.items():
        assert ours[name].default == (
            None if inspect.isfunction(theirs.default) else theirs.default
        )


def test_it_learns(run):
    summary = toy.summary(run[0] / "run")
    assert summary["initial_return"] < 3 < 7 < summary["final_return"]  # of at most 10


def test_the_budget_is_rounded_up_once_and_callbacks_come_on_time(run):
    steps = [0, 20 * STRIDE, 40 * STRIDE, 60 * STRIDE]
    progress = [(step, metrics) for kind, step, metrics in run[1] if kind == "progress"]
    assert [step for step, metrics in progress if "eval/episode_reward" in metrics] == steps
    assert [step for step, x in progress if "episode/sum_reward" in x] == [25 * STRIDE, 50 * STRIDE]
    params = {step: params for kind, step, params in run[1] if kind == "params"}
    assert list(params) == steps
    assert toy.same(params[steps[-1]], run[2][1])
    assert not toy.same(params[0], run[2][1])


def test_metrics_have_braxs_names(run):
    training = "sps walltime total_loss policy_loss v_loss entropy_loss kl_mean learning_rate"
    evaluation = "episode_reward episode_reward_std avg_episode_length epoch_eval_time sps walltime"
    names = [f"training/{x}" for x in training.split()] + [f"eval/{x}" for x in evaluation.split()]
    assert set(names) <= run[2][2].keys()


@pytest.mark.slow
def test_the_first_minibatch_of_each_iteration_has_a_ratio_of_one(tmp_path):
    # As many envs as a minibatch has steps. XLA may round a product of another shape differently,
    # and the tiny deviation that this policy ends with would magnify that.
    sizes = {"num_envs": 64, "batch_size": 32, "unroll_length": 2}
    toy.train(60, **sizes, run_evals=False, out=tmp_path / "run")
    errors = [row["training/first_ratio_error"] for row in toy.rows(tmp_path / "run")[1:]]
    assert len(errors) == 60
    assert max(errors) < 1e-5


def test_brax_reads_what_is_returned_and_what_is_saved(run):
    folder, _, (make_policy, params, _) = run
    obs, key = np.linspace(-2, 9, 12, dtype=np.float32).reshape(3, 4), jax.random.PRNGKey(0)
    theirs = networks.make_inference_fn(toy.SMALL((4,), 2, running_statistics.normalize))
    expected = theirs(params, deterministic=True)(obs, key)[0]
    last = folder / "brax" / f"{60 * STRIDE:012d}"
    for action in (
        make_policy(params, deterministic=True)(obs, key)[0],
        theirs(checkpoint.load(last), deterministic=True)(obs, key)[0],
        checkpoint.load_policy(last)(obs, key)[0],
        ppo_freeze.load_policy(folder / "brax")(obs),
        ppo_freeze.load_policy(folder / "run")(obs),
    ):
        np.testing.assert_allclose(action, expected, atol=1e-6)


def test_restoring_with_no_steps_gives_the_weights_back(run):
    folder, _, (_, params, _) = run
    for source in ({"restore_params": params}, {"restore_checkpoint_path": folder / "brax"}):
        assert toy.same(toy.train(0, **source)[1][1:], params[1:])
    _, fresh_critic, _ = toy.train(0, restore_params=params, restore_value_fn=False)
    assert toy.same(fresh_critic[:2], params[:2])
    assert not toy.same(fresh_critic[2], params[2])


def test_modules_come_from_two_checkpoints(run, capsys):
    first, last = (run[0] / "brax" / f"{n * STRIDE:012d}" for n in (20, 60))
    sources = [f"{first}:policy/hidden_0", f"{last}:policy/hidden_1"]
    with pytest.warns(UserWarning, match="another normalizer"):
        _, (_, policy, _), _ = toy.train(0, init_from=sources, verbose=True)
    for name, path in (("hidden_0", first), ("hidden_1", last)):
        assert toy.same(policy["params"][name], checkpoint.load(path)[1]["params"][name])
    lines = capsys.readouterr().out.splitlines()
    assert any("value/hidden_0" in line and "fresh" in line for line in lines)
    assert any(f"unused in {last}: policy/hidden_0, value" in line for line in lines)


@pytest.mark.parametrize("optimizer", [pytest.param(None, marks=pytest.mark.slow), optax.sgd(1e-3)])
@pytest.mark.slow
def test_the_adaptive_rate_scales_any_optimizer(optimizer):
    options = {"optimizer": optimizer, "run_evals": False, "learning_rate_schedule": "ADAPTIVE_KL"}
    options["learning_rate"] = 1e-2
    start = toy.train(0)[1]
    limits = {"learning_rate_schedule_min_lr": 0.0, "learning_rate_schedule_max_lr": 0.0}
    _, still, metrics = toy.train(2, desired_kl=1e6, **limits, **options)
    assert metrics["training/learning_rate"] < 1e-2 / 2
    _, moved, metrics = toy.train(2, desired_kl=1e6, learning_rate_schedule_max_lr=0.1, **options)
    assert metrics["training/learning_rate"] > 1e-2 * 2

    def distance(params):
        return optax.tree.norm(optax.tree.sub(params[1], start[1]))

    assert distance(moved) > 5 * distance(still)


def test_a_module_can_have_its_own_rate():
    start = toy.train(0)[1]
    options = {"num_updates_per_batch": 1, "num_minibatches": 1, "batch_size": 16}
    _, after, _ = toy.train(1, module_learning_rates={"value": 1e-4}, run_evals=False, **options)
    for part, rate in ((1, 3e-3), (2, 1e-4)):  # Adam's first step has the size of its rate
        change = optax.tree.sub(after[part], start[part])["params"]["hidden_0"]["kernel"]
        assert np.median(abs(change)) == pytest.approx(rate, rel=0.01)


@pytest.mark.parametrize("how", ["wrap_env_fn", "wrap_env"])
@pytest.mark.slow
def test_braxs_own_wrappers_can_run_the_episodes(how):
    env, options = toy.Point(gain=0.15), {"wrap_env_fn": wrappers.wrap}
    if how == "wrap_env":
        env, options = wrappers.wrap(env, 10, 2), {"wrap_env": False}
    seen = []
    _, _, metrics = toy.train(
        120, env, action_repeat=2, num_evals=2, progress_fn=lambda _, x: seen.append(x), **options
    )
    assert metrics["eval/avg_episode_length"] == 10
    assert metrics["eval/episode_reward"] > seen[0]["eval/episode_reward"] + 3


def test_the_evaluation_env_may_be_another():
    frozen_in_place = toy.Point(gain=0.0)
    seen = []
    toy.train(2, eval_env=frozen_in_place, num_evals=3, progress_fn=lambda _, x: seen.append(x))
    assert len(seen) == 3
    assert len({metrics["eval/episode_reward"] for metrics in seen}) == 1


@pytest.mark.slow
def test_a_schedule_is_applied_and_logged(tmp_path):
    schedule = optax.linear_schedule(0.5, 0.9, 2 * STRIDE)
    points = [(0, 1e-2), (STRIDE, 0.0)]
    seen = []
    toy.train(
        4,
        discounting=schedule,
        learning_rate=points,
        out=tmp_path,
        num_evals=5,
        policy_params_fn=lambda step, _, params: seen.append(params[1]),
    )
    applied = [row["training/discounting"] for row in toy.rows(tmp_path)[1:]]
    assert applied == pytest.approx([0.5, 0.7, 0.9, 0.9])
    assert [toy.same(a, b) for a, b in itertools.pairwise(seen)] == [False, True, True, True]


def test_steps_are_counted_past_two_to_the_31():
    schedule = optax.linear_schedule(0.0, 1.0, 2**34)
    config = Config.of(toy.options(num_timesteps=2**34 + 1, num_evals=3, discounting=schedule))
    schedule = RunSchedule(config, done=2**33)
    assert schedule.last_step == 2**34 + STRIDE
    assert schedule.values_at(2**33).coefficients.discounting == 0.5
    assert [schedule.reports_at(2**33 + n * STRIDE) for n in range(3)] == [False, True, False]


def test_all_envs_restart_as_often_as_asked():
    config = Config.of(toy.options(num_timesteps=12 * STRIDE, num_evals=3, num_resets_per_eval=2))
    restarts = [n for n in range(12) if RunSchedule(config).values_at(n * STRIDE).restart]
    assert restarts == [0, 3, 6, 9]


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        ({"learning_rat": 1}, TypeError, "Did you mean 'learning_rate'"),
        ({"num_envs": 24}, ValueError, "`batch_size` 12, or `num_envs` 16"),
        ({"discounting": 1.5}, ValueError, "`discounting`.*at most 1"),
        ({"discounting": lambda step: 2.0}, ValueError, "`discounting`.*at most 1"),
        ({"optimizer": optax.adam}, TypeError, "Call it"),
        ({"freeze": ["policy", "value"]}, ValueError, "everything is frozen"),
        ({"episode_length": None}, ValueError, "episode_length"),
        ({"augment_pixels": True}, ValueError, "no observation named pixels"),
        ({"eval_env": toy.Point(privileged=True)}, ValueError, "`eval_env`.*secret"),
        ({"residual_scale": 0.5}, ValueError, "no residual"),
        ({"restore_params": {"a": 1}}, ValueError, r"expected \(normalizer, policy, value\)"),
        ({"num_envs": 10**8}, ValueError, "`num_envs`.* to 4,194,304"),
        ({"batch_size": 2**16, "unroll_length": 2**13}, ValueError, "GiB.*lower `batch_size`"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(mistake, error, message, tmp_path):
    with pytest.raises(error, match=message):
        toy.train(1, out=tmp_path / "run", **mistake)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "idle",
    [
        {"desired_kl": 0.5},
        {"bootstrap_on_timeout": True},
        {"wrap_env": False, "randomization_fn": print},
        {"normalize_observations": False, "hold_normalizer": True},
        {"optimizer": optax.adam(1.0), "learning_rate": 0.5},
    ],
)
def test_an_option_that_can_do_nothing_says_so(idle):
    env = wrappers.wrap(toy.Point(), 10) if "wrap_env" in idle else None
    with pytest.warns(UserWarning, match=f"`{list(idle)[-1]}` has no effect"):
        toy.ready(env, **idle)
