"""The scripts that stand in for a GPU, and the one that is to run on one."""

import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import pytest
import toy

from benchmarks import gpu
from benchmarks.compiled_programs import not_donated, waits_in
from benchmarks.peers import config_of
from benchmarks.results import Results
from benchmarks.tables import read_rows

STAND_IN = """
import json, pathlib, sys, time
folder, deed = pathlib.Path(sys.argv[1]), sys.argv[2]
if deed == "crash":
    sys.exit("no such card")
if deed == "hang":
    time.sleep(100)
(folder / "ready").touch()
sys.stdin.readline()
(folder / "result").write_text(json.dumps({"turn": round(1000 * time.time())}))
"""


def descend(weights, _=None):
    return weights - jax.grad(lambda w: jnp.sin(w * w).sum())(weights), None


def waits(function):
    text = jax.jit(function).lower(jnp.ones(3)).compile().as_text()
    return [wait[:3] for wait in waits_in(text)]


def test_a_wait_is_in_the_update_only_in_a_loop_that_takes_gradients():
    def branch(x, _=None):
        return jax.lax.cond(x[0] > 0, jnp.sort, jnp.cos, x), None

    def rollout_then_update(x):
        return jax.lax.scan(descend, jax.lax.scan(branch, x, length=5)[0], length=4)[0]

    def branching_update(x):
        return jax.lax.scan(lambda x, _: branch(descend(x)[0]), x, length=4)[0]

    def stopping_early(x):
        return jax.lax.while_loop(lambda x: x[0] > 0, lambda x: descend(x)[0], x)

    assert waits(rollout_then_update) == [("conditional", 5, False)]
    assert waits(branching_update) == [("conditional", 4, True)]
    assert waits(stopping_early) == [("while", 1, True)]


@pytest.mark.slow
def test_our_update_makes_the_host_wait_nowhere_and_donates_its_state():
    compiled = toy.runner(toy.ready(max_grad_norm=1.0)).lower().compile()
    assert not [wait for wait in waits_in(compiled.as_text()) if wait.in_update]
    assert not not_donated(compiled)


@pytest.mark.parametrize(("donated", "copied"), [(0, []), ((), ["['read']"])])
def test_state_that_is_read_and_not_donated_is_named(donated, copied):
    def step(state):
        return {"read": state["read"] + 1, "unread": jnp.ones(2)}, state["read"].sum()

    lowered = jax.jit(step, donate_argnums=donated).lower({"read": jnp.ones(3), "unread": 0.0})
    assert not_donated(lowered.compile()) == copied


@pytest.mark.slow
def test_a_part_that_crashes_or_hangs_leaves_the_rest_their_turns(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(gpu, "PART", [sys.executable, "-c", STAND_IN])
    found, began = gpu.Findings(tmp_path, Results(tmp_path / "gpu.json", {})), time.time()
    gpu.run_together({x: [x] for x in ("time", "crash", "hang")}, 3, found)
    crashed, hung, timed = read_rows(tmp_path, "gpu")
    assert crashed["failed"] == "status 1"
    assert "no such card" in capsys.readouterr().out
    assert hung["failed"].startswith("out of time")
    assert timed["turn"] / 1000 > began + 1.9


def test_the_flags_for_a_gpu_are_all_understood(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    parts = gpu.parts_for("go1_policy.onnx", rehearse=False)
    configs = {name: config_of(flags) for name, (_, *flags) in parts.items()}
    assert configs["go1-repair-warp"].task.env_args == {"impl": "warp"}
    for ours, theirs in gpu.RATIOS.items():
        assert configs[ours].sizes.num_envs == configs[theirs].sizes.num_envs >= 4096


@pytest.mark.parametrize(
    "parts",
    [
        pytest.param(
            ["go1-repair", "ant-agreement", "ant-xla", "ant-brax"], marks=pytest.mark.slow
        ),
        pytest.param(list(gpu.parts_for("", True)), marks=pytest.mark.by_hand),
    ],
    ids=["some", "all"],
)
def test_the_parts_pass_a_rehearsal(parts, root, tmp_path):
    flags = "--rehearse", "--minutes=60", "--out", tmp_path / "out", "--only", *parts
    subprocess.run([sys.executable, "-m", "benchmarks", "gpu", *flags], cwd=root, check=True)
    *rows, ratios = read_rows(tmp_path / "out", "gpu")
    assert {row["case"] for row in rows} == set(parts)
    assert ratios.keys() & gpu.RATIOS == gpu.RATIOS.keys() & parts
