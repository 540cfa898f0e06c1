"""What repeated flags, an env's arguments and a named optimizer add up to."""

import shlex

import pytest
import toy

from ppo_freeze.cli.flags import parse
from ppo_freeze.errors import UsageError


def parsed(line):
    command, *arguments = shlex.split(line)
    return parse(command, arguments)


def resolved(line):
    return toy.resolved(**parsed(f"train {line}"))


@pytest.mark.parametrize(
    ("flag", "first", "second"),
    [
        ("train --env-shift", "mass=2", "delay=1"),
        ("eval x --env-shift", "mass=2", "delay=1"),
        ("train --env-args", "a=1", "b=[2,3]"),
        ("train --assume", "activation=tanh", "critic=false"),
        ("inspect x --assume", "activation=tanh", "critic=false"),
        ("train --module-learning-rates", "policy=1e-4", "value=1e-3"),
        ("train --loss-terms", "a=x.py:a", "b=x.py:b"),
        ("train --freeze", "A", "B"),
        ("eval x --metrics", "falls", "slip"),
        ("export x --input-names", "obs", "h"),
        ("bc --obs-key", "a", "b"),
    ],
)
def test_a_second_list_or_table_adds_to_the_first(flag, first, second):
    name = flag.split()[-1]
    assert parsed(f"{flag} {first} {name} {second}") == parsed(f"{flag} {first},{second}")


def test_none_drops_what_came_before_and_a_shape_is_one_value():
    assert parsed("train --env-shift mass=2 --env-shift none") == {"env_shift": None}
    assert parsed("train --freeze A --freeze none --freeze B") == {"freeze": ("B",)}
    flag = "--policy-hidden-layer-sizes"
    assert parsed(f"train {flag} 64,64 {flag} 8") == {"policy_hidden_layer_sizes": (8,)}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a=[1,2.5],b=3", {"a": [1, 2.5], "b": 3}),
        ("a=[[1, 2], [3]], b=(4,5), c=[]", {"a": [[1, 2], [3]], "b": (4, 5), "c": []}),
        ("feet=[FL_foot,FR_*,true]", {"feet": ["FL_foot", "FR_*", True]}),
        (
            "terms=[clock,{name=gravity,scale=2}]",
            {"terms": ["clock", {"name": "gravity", "scale": 2}]},
        ),
        ("a='x,y',b={'c': 1, 'd': ']'}", {"a": "x,y", "b": {"c": 1, "d": "]"}}),
        ("model=bob's/a[1.xml,range=0..1", {"model": "bob's/a[1.xml", "range": "0..1"}),
        ("feet=[FR][LR]", {"feet": "[FR][LR]"}),
        ("[]", {}),
    ],
)
def test_an_envs_argument_may_be_a_list(text, expected):
    assert parsed(f"train --env-args {shlex.quote(text)}") == {"env_args": expected}


@pytest.mark.parametrize(
    ("text", "message"), [("a=[1,2", "never closed"), (f"a={'[' * 5000}", "nested more than")]
)
def test_a_broken_list_is_refused(text, message):
    with pytest.raises(UsageError, match=f"`env_args`: .*{message}"):
        parsed(f"train --env-args {text}")


@pytest.mark.parametrize("option", ["--resume {}", "--config {}/config.toml"])
def test_arguments_are_laid_over_the_saved_ones_of_the_same_env(tmp_path, option):
    (tmp_path / "config.toml").write_text(
        'env = "ant"\nepisode_length = 9\nenv_args = {a = 1, b = 2}'
    )
    saved = option.format(tmp_path)
    assert resolved(f"{saved} --env-args b=3,c=4")["env_args"] == {"a": 1, "b": 3, "c": 4}
    assert resolved(f"{saved} --env hopper --env-args c=4")["env_args"] == {"c": 4}
    assert resolved(f"{saved} --env-args none")["env_args"] is None


def test_a_configs_model_stays_beside_it_when_a_flag_adds_an_argument(tmp_path):
    (tmp_path / "c.toml").write_text('env = "robot.toml"\nenv_args = {model = "scene.xml"}')
    arguments = resolved(f"--config {tmp_path}/c.toml --env-args start.joints=0")["env_args"]
    assert arguments == {"model": str(tmp_path / "scene.xml"), "start.joints": 0}


@pytest.mark.parametrize(
    "job",
    [
        "--task ant",
        "--env hopper --base x --env-shift mass=2",
        "--env hopper --teacher x",
        "--env robot.toml",
        "--env Go1JoystickFlatTerrain --teacher x",
    ],
)
@pytest.mark.parametrize("optimizer", ["adam", "'adamw(weight_decay=0.1)'"])
def test_naming_an_optimizer_changes_nothing_else_in_the_recipe(job, optimizer):
    default, named = resolved(f"{job} --out a"), resolved(f"{job} --out a --optimizer {optimizer}")
    del named["optimizer"]
    assert named == default
    assert named["learning_rate"][0][1] > named["learning_rate"][-1][1]


def test_a_repair_on_too_few_envs_to_spare_one_keeps_none_unshifted():
    shares = [resolved(f"--task ant --num-envs {n}")["unshifted_share"] for n in (1, 3)]
    assert shares == [0, 0.25]


def test_an_optimizer_with_a_rate_of_its_own_gets_no_schedule():
    assert resolved("--task ant --optimizer adam(3e-4)")["learning_rate"] == 1e-3
