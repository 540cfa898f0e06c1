"""Each command as a function: the same result, from objects as from names."""

import functools
import inspect
import json
import subprocess
import sys
import tomllib

import jax
import numpy as np
import onnxruntime
import optax
import pytest
import toy
from brax.envs.base import Wrapper
from brax.io import model
from brax.training.agents.ppo.networks import make_ppo_networks
from onnx_files import playground_policy, save

import ppo_freeze
from ppo_freeze import PPONetworkParams, UsageError
from ppo_freeze.cli.commands import COMMANDS
from ppo_freeze.resolve.envs import shifts_inside
from ppo_freeze.resolve.run import resolve_finetune
from ppo_freeze.store.policy import read_policy

BASE = ["Encoder_0", "BCModel_0"]
OBS = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)
UNTRAINED = {"num_timesteps": 0, "num_evals": 0, "verbose": False}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save(playground_policy(), tmp_path_factory.mktemp("base") / "base.onnx")


@pytest.fixture(scope="module")
def run(point, base, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "repair"
    return ppo_freeze.finetune(point, base=base, env_shift="delay=1", freeze=BASE, out=out)


def weights(path):
    return read_policy(path, "run").weights


def config(run):
    return tomllib.loads((run.path / "config.toml").read_text())


@pytest.mark.parametrize("name", COMMANDS)
def test_each_flag_is_a_keyword_of_the_commands_function(name):
    function = getattr(ppo_freeze, COMMANDS[name].function)
    assert inspect.signature(function).parameters.keys() == COMMANDS[name].options.keys()
    with pytest.raises(TypeError, match=f"{function.__name__}.* no keyword 'ou'"):
        function("x", ou="y")


def test_finetune_gives_the_commands_run_bit_for_bit(run, cli, point, base, tmp_path):
    flags = f"--env {point} --base {base} --env-shift delay=1 --freeze Encoder_0,BCModel_0"
    assert cli("train", *flags.split(), "--out", "typed")[0] == 0
    assert toy.same(weights(run), weights("typed"))
    assert config(run) == tomllib.loads((tmp_path / "typed/config.toml").read_text())
    assert run.summary == json.loads((run.path / "summary.json").read_text())
    assert run.summary["moved"]["policy/ResidualPolicy_0"] > 0
    np.testing.assert_array_equal(run.policy(OBS), ppo_freeze.load_policy("typed")(OBS))


def test_a_run_its_folder_and_its_policy_score_what_the_command_prints(run, cli):
    scores = [ppo_freeze.evaluate_policy(each) for each in (run, run.path, run.policy)]
    for score in scores:
        assert score.measures["return"].mean == pytest.approx(run.summary["final_return"])
    assert cli("eval", run.path)[1] == f"{scores[0]}\n"


def test_a_sweep_gives_numbers_and_a_plot(run, tmp_path):
    sweep = ppo_freeze.evaluate_policy(run, sweep="delay=0/1", plot=tmp_path / "sweep.png")
    before, after = (sweep.scores[name][1].measures["return"] for name in ("base", "fine-tuned"))
    assert before.mean == pytest.approx(run.summary["initial_return"])
    assert after.mean == pytest.approx(run.summary["final_return"])
    assert sweep.plot.read_bytes().startswith(b"\x89PNG")


def test_an_env_object_is_scored_as_it_is(run):
    unshifted = ppo_freeze.evaluate_policy(run, env=toy.Point()).measures["return"].mean
    assert unshifted == pytest.approx(run.summary["final_unshifted_return"])
    assert unshifted != pytest.approx(run.summary["final_return"])


def test_each_result_leads_to_the_next_function(run, point, tmp_path):
    demos = ppo_freeze.collect_demos(run, tmp_path / "demos.npz", episodes=8)
    assert (demos.episodes, demos.steps) == (8, 80)
    clone = ppo_freeze.clone_policy(demos, tmp_path / "clone", epochs=1, encoder_sizes=[8])
    assert clone.summary == toy.summary(clone.path)
    tuned = ppo_freeze.finetune(point, base=clone, out=tmp_path / "tuned", **UNTRAINED)
    assert config(tuned)["base"] == str(clone.path)
    exported = ppo_freeze.export_policy(tuned, tmp_path / "policy.onnx")
    (actions,) = onnxruntime.InferenceSession(exported.path).run(None, {"obs": OBS})
    np.testing.assert_allclose(actions, clone.policy(OBS), atol=1e-5)
    assert "policy/ResidualPolicy_0" in ppo_freeze.inspect_policy(tuned).modules
    assert ppo_freeze.report_runs([run, clone], tmp_path / "report.html").runs == 2


def test_a_run_from_objects_is_evaluated_and_exported_by_the_commands(base, cli):
    modules = {"Encoder_0": "still", "BCModel_0": "still", "ResidualPolicy_0": "learn"}
    labels = PPONetworkParams(policy={"params": modules}, value="learn")
    optimizer = optax.multi_transform(
        {"still": optax.set_to_zero(), "learn": optax.sgd(0.1)}, labels
    )
    run = ppo_freeze.finetune(toy.Point(gain=0.2), base=base, optimizer=optimizer, out="run")
    assert sorted(run.summary["frozen"]) == ["policy/BCModel_0", "policy/Encoder_0"]
    assert config(run)["env_args"] == {"gain": 0.2}
    status, output, _ = cli("eval", "run")
    assert status == 0
    assert f" {run.summary['final_return']:.3g} (standard" in output
    assert run.summary["check"]["verdict"] == "worse"  # at such a rate
    assert cli("export", "run", "--force")[0] == 0


def test_an_env_that_no_name_would_make_again_stays_an_object(base, cli):
    env = toy.Point()
    env._obs = lambda place: -toy.Point()._obs(place)
    options = {"env_shift": "delay=1", "num_timesteps": 0, "verbose": False}
    run = ppo_freeze.finetune(env, base=base, out="run", **options)
    assert config(run)["python_objects"] == ["env"]
    status, _, error = cli("eval", "run")
    assert status == 2
    assert "doesn't say which env" in error
    score = ppo_freeze.evaluate_policy(run).measures["return"].mean
    assert score == pytest.approx(run.summary["final_return"])


@pytest.mark.slow
def test_a_run_keeps_the_network_and_the_function_that_no_file_holds(point, cli):
    own = ppo_freeze.finetune(point, network_factory=toy.own_networks, out="own", **UNTRAINED)
    expected = ppo_freeze.load_policy("own", toy.own_networks)(OBS)
    np.testing.assert_array_equal(own.policy(OBS), expected)
    assert ppo_freeze.export_policy(own, "own.onnx").difference < 1e-5
    controlled = ppo_freeze.finetune(point, base=lambda obs: -obs[:2], out=None, **UNTRAINED)
    assert controlled.path is None
    np.testing.assert_allclose(controlled.policy(OBS), -OBS[:, :2])


def test_a_loaded_policy_is_a_base_as_it_was_loaded(point, cli, tmp_path):
    tanh = functools.partial(make_ppo_networks, activation=jax.nn.tanh)
    model.save_params("params.pkl", toy.train(0, network_factory=tanh)[1])
    policy = ppo_freeze.load_policy("params.pkl", assume={"activation": "tanh"})
    assert not np.allclose(policy(OBS), ppo_freeze.load_policy("params.pkl")(OBS))
    run = ppo_freeze.finetune(point, base=policy, freeze=BASE, out="run", **UNTRAINED)
    np.testing.assert_allclose(run.policy(OBS), policy(OBS), atol=1e-6)
    # Its path alone would give another policy, so the config doesn't name it.
    assert cli("train", "--resume", "run")[0] == 0
    assert config(run)["python_objects"] == ["base"]


def test_several_seeds_give_a_run_each(point, cli):
    run = ppo_freeze.finetune(point, num_seeds=2, seed=3, out="run", **UNTRAINED)
    assert run.summary == toy.summary(run.path)
    assert [each.path.name for each in run.seeds.values()] == ["seed-3", "seed-4"]
    assert not np.allclose(run.seeds[3].policy(OBS), run.seeds[4].policy(OBS))
    with pytest.raises(UsageError, match=r"Choose one: seeds\[3\]"):
        run.policy(OBS)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ppo_freeze.finetune(toy.Point), "got a class, not an env"),
        (lambda: ppo_freeze.finetune(toy.Point(), env_args={"gain": 1}), "is made already"),
        (lambda: ppo_freeze.finetune(base=3), "expected a path, a run or what load_policy"),
        (lambda: ppo_freeze.finetune(freeze={"Encoder_0": "zero"}), "has the label 'zero'"),
        (lambda: ppo_freeze.evaluate_policy(np.tanh), "doesn't say which env it is for"),
        (lambda: ppo_freeze.export_policy(np.tanh), "expected a path, a run or what"),
        (lambda: ppo_freeze.evaluate_policy("ant", video_seconds=1), "needs `video`"),
        (lambda: ppo_freeze.clone_policy("demos.npz"), "`out` is needed"),
    ],
)
def test_a_mistake_is_refused_in_python_as_on_the_command_line(call, message, cli, tmp_path):
    with pytest.raises(UsageError, match=message):
        call()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("wrap", [lambda env: env, Wrapper], ids=["as loaded", "wrapped"])
def test_a_shift_is_not_laid_on_one_that_the_object_has(point, wrap, run):
    env = wrap(ppo_freeze.load_env(point, shift="delay=2"))
    with pytest.raises(UsageError, match="has the shift delay=2 already"):
        ppo_freeze.finetune(env, env_shift="delay=1")
    made, _ = resolve_finetune({"env": env, "config": run.path / "config.toml"}).start()
    assert shifts_inside(made) == "delay=2"


def test_an_env_that_was_changed_after_loading_is_not_named(point):
    env = ppo_freeze.load_env(point)
    assert toy.resolved(env=env)["env"] == point
    env.gain = 0.1
    assert toy.resolved(env=env)["env"] is env


@pytest.mark.slow
def test_a_run_with_no_folder_is_scored_as_it_was_trained(point):
    options = {"env_shift": "delay=1", "seed": 5, "num_timesteps": 1}
    run = ppo_freeze.finetune(point, out=None, **options)
    score = ppo_freeze.evaluate_policy(run)
    assert len(score.returns) == toy.QUICK["num_eval_envs"]
    assert score.measures["return"].mean == pytest.approx(run.summary["final_return"])


@pytest.mark.slow
def test_a_run_stays_itself_in_another_directory_and_after_resuming(point, cli, monkeypatch):
    first = ppo_freeze.finetune(point, out="run", **UNTRAINED)
    actions = ppo_freeze.load_policy("run")(OBS)
    monkeypatch.chdir(first.path / "checkpoints")
    later = ppo_freeze.finetune(resume=first, num_timesteps=toy.STRIDE)
    np.testing.assert_array_equal(first.policy(OBS), actions)
    assert not np.allclose(later.policy(OBS), actions)


@pytest.mark.parametrize("as_object", [False, True])
def test_a_clone_remembers_its_shifted_env(run, point, as_object, tmp_path):
    demos = ppo_freeze.collect_demos(run, tmp_path / "demos.npz", episodes=8)
    env, options = toy.Point() if as_object else point, {"epochs": 1, "encoder_sizes": [8]}
    clone = ppo_freeze.clone_policy(demos, tmp_path / "c", env=env, env_shift="delay=1", **options)
    task = read_policy(clone, "run").task
    assert (task["env"], task["env_shift"]) == (point, "delay=1")


@pytest.mark.slow
def test_a_function_caches_what_it_compiles_and_leaves_jax_as_it_was(point, tmp_path, monkeypatch):
    for name in ("JAX_COMPILATION_CACHE_DIR", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    script = f"""
import jax, ppo_freeze
jax.numpy.sin(1.0)  # JAX has now decided that there is no cache
before = dict(jax.config.values)
ppo_freeze.finetune({point!r}, num_timesteps=0, num_evals=0, out=None)
assert jax.config.values == before
jax.numpy.sinh(1.0)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    cached = [path.name for path in (tmp_path / "ppo_freeze/jax").iterdir()]
    assert any("init" in name for name in cached)
    assert not any("sinh" in name for name in cached)
