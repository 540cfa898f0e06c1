"""Where each of a run's values comes from."""

import re
import shutil

import jax
import pytest
import toy
from brax import envs
from flax.core import FrozenDict

import ppo_freeze
from ppo_freeze import PPONetworkParams, UsageError
from ppo_freeze.config.settings import Origin, Settings
from ppo_freeze.config.train import OPTIONS
from ppo_freeze.resolve import recipe
from ppo_freeze.resolve.run import resolve_finetune

GO1 = "Go1JoystickFlatTerrain"


@pytest.fixture
def recipes(tmp_path, monkeypatch):
    """A copy of the package's recipes, to add files to."""
    folder = shutil.copytree(recipe.FOLDER, tmp_path / "recipes")
    monkeypatch.setattr(recipe, "FOLDER", folder)
    return folder


def test_a_dry_run_says_where_each_value_came_from_and_compiles_nothing(cli, tmp_path):
    (tmp_path / "mine.toml").write_text("seed = 7\nnum_envs = 64\ndiscounting = 0.5")
    compiled = []

    def listen(event, *_, **__):
        if "compile" in event:
            compiled.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        status, output, _ = cli("train", "--config=mine.toml", "--num-envs=100", "--dry-run")
        assert not compiled
        jax.jit(lambda x: x + 1)(1.0)
        assert compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert status == 0
    rows = {line.split()[0]: line.split()[1:] for line in output.splitlines() if line.strip()}
    assert OPTIONS.keys() <= rows.keys()
    assert rows["num_envs"] == ["100", "flag"]
    assert rows["discounting"] == ["0.5", "file", "mine.toml"]
    assert rows["init_noise_std"] == ["0.4", "recipe", "50-ant-repair"]
    assert rows["base"] == ["ant", "task", "ant"]
    assert rows["batch_size"] == ["75", "derived"]
    assert rows["gae_lambda"] == ["0.95", "default"]
    assert [path.name for path in tmp_path.iterdir()] == ["mine.toml"]


def test_the_short_help_has_the_usual_flags_and_its_examples_resolve(cli, capsys):
    with pytest.raises(SystemExit):
        cli("train", "--help")
    flags, _, examples = capsys.readouterr().out.partition("Examples:")
    assert 15 < len(re.findall(r"^  --", flags, re.M)) < 25
    assert "--gae-lambda" not in flags
    lines = re.findall(r"ppo-freeze (train (?!--resume).*)", examples.replace("\\\n", ""))
    assert len(lines) >= 4
    for line in lines:
        assert cli(*line.split(), "--dry-run")[0] == 0


def test_a_recipe_is_one_file(recipes):
    (recipes / "50-pusher.toml").write_text(
        'when = { env = "pusher" }\nnum_timesteps = 1000\n'
        'learning_rate = { share_of = "num_timesteps", points = [[0.5, 0.1], [1, 0.01]] }\n'
        '[[also]]\nwhen = { job = ["repair", "fine-tuning"] }\ngae_lambda = 0.5\n'
    )
    scratch, tuned = toy.resolved(env="pusher"), toy.resolved(env="pusher", base="x")
    assert scratch["learning_rate"] == ((500, 0.1), (1000, 0.01))
    assert (scratch.get("gae_lambda"), tuned["gae_lambda"]) == (None, 0.5)
    assert toy.resolved(env="pusher", num_timesteps=10)["learning_rate"] == ((5, 0.1), (10, 0.01))
    assert toy.resolved(env="swimmer")["num_timesteps"] == 5_000_000


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('when = { robot = "x" }', "no condition is named 'robot'"),
        ('when = { env = "other", job = "repairs" }', "no job is named 'repairs'"),
        ("num_env = 3", "Did you mean 'num_envs'"),
        ("num_envs = -3", "`num_envs`: expected"),
    ],
)
def test_a_mistake_in_a_recipe_names_the_file(recipes, text, message):
    (recipes / "50-mine.toml").write_text(text)
    with pytest.raises(UsageError, match=f"the recipe 50-mine: .*{message}"):
        toy.resolved(env="ant")


def test_every_section_of_every_recipe_is_valid(monkeypatch):
    monkeypatch.setattr(recipe.Situation, "meets", lambda self, when: True)
    laid = recipe.lay_recipes(recipe.read_recipes(), recipe.Situation(), Settings())
    assert {"backend", "distill_steps", "unshifted_share"} <= laid.keys()


def test_the_code_that_chooses_recipes_names_no_env(root):
    from ppo_freeze.sim.playground import suites

    names = "|".join(name for name in [*envs._envs, *suites()] if name != "fast")
    for path in (root / "ppo_freeze/resolve").glob("*.py"):
        assert not re.search(rf"\b({names})\b", path.read_text()), path


def test_a_resumed_run_takes_nothing_from_a_newer_recipe(recipes, point, tmp_path):
    ppo_freeze.finetune(point, num_timesteps=0, num_evals=0, out=tmp_path / "run")
    (recipes / "90-new.toml").write_text('activation = "relu"\ngae_lambda = 0.1')
    assert toy.resolved(env=point)["activation"] == "relu"
    settings = resolve_finetune({"resume": tmp_path / "run"}).config.settings
    assert {settings.origin(name) for name in settings} == {Origin.RUN, Origin.CALLER}
    assert (settings.get("activation"), settings["gae_lambda"]) == (None, 0.95)


@pytest.mark.parametrize(
    "tree",
    [
        {"Encoder_0": True, "BCModel_0": {"Dense_0": True}, "ResidualPolicy_0": False},
        {"params": {"Encoder_0": "frozen", "BCModel_0": {"Dense_0": "frozen"}}, "stats": "x"},
        PPONetworkParams(
            FrozenDict(params={"Encoder_0": True, "BCModel_0": {"Dense_0": True}}), "trainable"
        ),
    ],
)
def test_a_tree_of_labels_freezes_what_names_would(tree):
    assert toy.resolved(freeze=tree)["freeze"] == ("policy/Encoder_0", "policy/BCModel_0/Dense_0")


@pytest.mark.slow
def test_an_env_of_braxs_is_known_by_its_class_unless_it_was_changed():
    env = envs.get_environment("hopper", backend="spring", healthy_reward=2.0)
    by_name = toy.resolved(env="hopper", backend="spring", env_args="healthy_reward=2.0", out="a")
    assert toy.resolved(env=env, out="a") == by_name
    env.sys = env.sys.replace(gravity=env.sys.gravity / 2)
    changed = toy.resolved(env=env, out="a")
    assert (changed["env"], changed["discounting"]) == (env, by_name["discounting"])


@pytest.mark.slow
def test_an_env_of_playgrounds_is_known_with_its_overrides(menagerie, monkeypatch):
    from etils import epath
    from mujoco_playground import registry
    from mujoco_playground._src import mjx_env

    monkeypatch.delenv("MENAGERIE_ROOT", raising=False)
    monkeypatch.setattr(mjx_env, "MENAGERIE_PATH", epath.Path(menagerie))
    overrides = {"reward_config.scales.pose": 0.1}
    env = registry.load(GO1, config_overrides={"impl": "jax", **overrides})
    job = {"base": "x", "env_shift": "mass=2", "out": "a"}
    by_name = toy.resolved(env=GO1, env_args=overrides, backend=None, **job)
    assert toy.resolved(env=env, **job) == by_name


@pytest.mark.parametrize(
    "own",
    [
        {"freeze": []},
        {"freeze": ["Encoder_0"]},
        {"learning_rate": 3e-4},
        {"unfreeze": "BCModel_0@1M"},
        {"freeze": ["Encoder_0", "BCModel_0", "value"]},
        {"optimizer": "adamw"},
        {"optimizer": None},
    ],
)
def test_soap_is_only_for_a_plain_residual_and_a_dry_run_counts_for_your_optimizer(own):
    job = {"freeze": ["Encoder_0", "BCModel_0"]}
    plain, other = toy.resolved(**job), toy.resolved(**job | own)
    by_path = toy.resolved(freeze=["policy/Encoder_0", "policy/BCModel_0"])
    assert plain["optimizer"] == by_path["optimizer"] == "soap"
    assert other.get("optimizer") == own.get("optimizer")
    assert (other["num_timesteps"], other["num_updates_per_batch"]) == (2_500_000, 4)
    assert ppo_freeze.finetune(**job, dry_run=True).gradient_steps == 306 * 8 * 4
