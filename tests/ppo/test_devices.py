import json
import os
import subprocess
import sys
import time

import pytest
import toy
from toy import STRIDE


@pytest.fixture(scope="module")
def four(root, tmp_path_factory):
    run = tmp_path_factory.mktemp("four")
    with_memory = tmp_path_factory.mktemp("memory")
    settings = {"JAX_NUM_CPU_DEVICES": "4", "PYTHONPATH": f"{root}:{root}/tests"}
    command = [sys.executable, root / "tests/ppo/four_devices.py", run, with_memory]
    output = subprocess.check_output(command, env=os.environ | settings, text=True)
    return run, json.loads(output.splitlines()[-1])


@pytest.mark.slow
def test_four_devices_update_as_one_does_with_envs_of_their_own_and_resume_on_one(four, capsys):
    run, found = four
    ratio_error, resumed_gap = found["memory"]
    assert ratio_error < 1e-5  # each device's update replays its own envs' memory
    assert resumed_gap == 0
    assert found["devices"] == 4
    assert found["gap"][0] < 1e-10 < 1e-3 < found["gap"][1]
    assert found["distinct"] == [16, 16]
    toy.train(3, resume=run, verbose=True)
    assert "with fresh episodes, since device count was 4 and is 1" in capsys.readouterr().out
    assert [row["env_steps"] // STRIDE for row in toy.rows(run)] == [0, 1, 2, 3]


# Each process prints a digest of its own replica at the end.
HOST = """
import hashlib, sys
from ppo_freeze.cli.main import main
from ppo_freeze.training.runner import Seed
summary = Seed.summary
def show(self):
    import jax
    leaves = jax.tree.leaves(self.weights())
    print("replica", hashlib.sha256(b"".join(x.tobytes() for x in leaves)).hexdigest())
    return summary(self)
Seed.summary = show
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, pytest.param(1, marks=pytest.mark.by_hand)])
def test_two_processes_outlive_neither_each_other_nor_their_run(hosts, point, tmp_path, victim):
    pair = hosts(
        "-c",
        HOST,
        "train",
        "--env",
        point,
        "--out",
        tmp_path,
        "--num-timesteps",
        "1B",
        "--checkpoint-seconds",
        0,
    )
    while not any(int(x.name) for x in tmp_path.glob("checkpoints/0*")):
        assert all(process.poll() is None for process in pair), pair[0].communicate()[0]
        time.sleep(0.1)
    pair[victim].kill()
    assert pair[1 - victim].wait(timeout=30) != 0

    total = len(toy.rows(tmp_path)) + 2
    pair = hosts("-c", HOST, "train", "--resume", tmp_path, "--num-timesteps", total * STRIDE)
    leader, follower = (process.communicate(timeout=200)[0] for process in pair)
    assert [process.returncode for process in pair] == [0, 0], leader + follower
    assert "on 2 hosts" in leader
    assert "fresh episodes" not in leader
    assert "budget" not in follower
    replicas = [line for line in (leader + follower).splitlines() if line.startswith("replica")]
    assert replicas == [replicas[0]] * 2
    assert [row["env_steps"] // STRIDE for row in toy.rows(tmp_path)] == list(range(total + 1))
