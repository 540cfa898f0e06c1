"""What a second start can take from the first, and what no start should load."""

import os
import subprocess
import sys

import pytest
import walker

# Prints a digest of the iteration's program.
TRACE_ONLY = """
import hashlib, sys
from ppo_freeze.cli.main import main
from ppo_freeze.training.runner import Runner

def stop(self, last):
    print(hashlib.sha256(self.lower().as_text().encode()).hexdigest())
    raise KeyboardInterrupt

Runner._train = stop
main(sys.argv[1:])
"""
SLOW_IMPORTS = """
import sys
from ppo_freeze.cli.main import main

assert main(sys.argv[1:]) == 0
print([name for name in ("warp", "torch") if name in sys.modules])
"""


@pytest.mark.slow
def test_each_process_traces_the_same_repair(cli, tmp_path):
    robot = walker.write(tmp_path)
    flags = ["train", "--env", robot, "--physics", "mujoco", "--no-run-evals", "--no-verbose"]
    assert cli(*flags, "--num-timesteps", "0", "--out", "base")[0] == 0
    flags += ["--base", "base", "--freeze", "Encoder_0,BCModel_0", "--env-shift", "mass=1..2"]

    def printed(seed):
        command = [sys.executable, "-c", TRACE_ONLY, *flags, f"--seed={seed}", f"--out=run{seed}"]
        variables = os.environ | {"PYTHONHASHSEED": str(seed)}  # which orders sets of names
        done = subprocess.run(command, env=variables, capture_output=True, text=True, check=True)
        return done.stdout.strip()

    first, second = printed(1), printed(2)
    assert len(first) == 64
    assert first == second


@pytest.mark.slow
@pytest.mark.parametrize(("more", "loaded"), [([], []), (["--env-args", "impl=warp"], ["warp"])])
def test_the_command_loads_warp_only_if_asked_and_torch_not_for_playground(more, loaded):
    flags = ["train", "--env", "CartpoleBalance", "--dry-run", *more]
    command = [sys.executable, "-c", SLOW_IMPORTS, *flags]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == str(loaded)
