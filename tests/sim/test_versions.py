"""Brax's envs under whichever MuJoCo is installed."""

import subprocess
import sys

import pytest

OURS = "import ppo_freeze"
BRAX = "from brax import envs"


@pytest.mark.parametrize(
    "imports", [f"{OURS}; assert 'mujoco' not in sys.modules; {BRAX}", f"{BRAX}; {OURS}"]
)
@pytest.mark.slow
def test_a_program_makes_its_own_brax_env_after_importing_both_in_any_order(imports, root):
    make = "print(envs.get_environment('inverted_pendulum', backend='positional').action_size)"
    command = [sys.executable, "-c", f"import sys; {imports}; {make}"]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert done.stdout.split()[-1:] == ["1"], done.stderr
