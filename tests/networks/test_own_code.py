"""When `export` imports the Python files that a run names."""

import functools
from pathlib import Path

import numpy as np
import pytest
from onnx_files import observations, session

import ppo_freeze

NETWORK = """
from pathlib import Path

import ppo_freeze

Path("imported").touch()


def make(*arguments, **keywords):
    return ppo_freeze.make_recurrent_networks(*arguments, **keywords, memory_size=4)
"""


def test_export_imports_no_file_when_the_checkpoint_describes_the_network(cli, point, tmp_path):
    (tmp_path / "mine.py").write_text(NETWORK)
    untrained = "--num-timesteps=0", "--run-evals=false", "--out=run"
    assert cli("train", "--env", point, "--network=mine.py:make", *untrained)[0] == 0
    (tmp_path / "theirs.py").write_text(NETWORK)  # a new name, since a module is imported once
    config = tmp_path / "run/config.toml"
    config.write_text(config.read_text().replace("mine.py", "theirs.py"))
    Path("imported").unlink()
    assert cli("export", "run")[0] == 0
    assert not Path("imported").exists()


ALTERING = """
import ppo_freeze


def make(observation_size, action_size, preprocess_observations_fn):
    def doubled(obs, normalizer):
        return 2 * obs

    return ppo_freeze.make_recurrent_networks(observation_size, action_size, doubled, memory_size=4)
"""


def test_export_imports_a_factory_that_alters_a_built_in_network(cli, point, tmp_path):
    (tmp_path / "altering.py").write_text(ALTERING)
    untrained = "--num-timesteps=0", "--run-evals=false", "--out=run"
    assert cli("train", "--env", point, "--network=altering.py:make", *untrained)[0] == 0
    assert cli("export", "run")[0] == 0
    obs, zeros = observations(1, 4), np.zeros((1, 4), np.float32)
    action = session("policy.onnx").run(None, {"obs": obs, "state_0": zeros, "state_1": zeros})[0]
    plain = functools.partial(ppo_freeze.make_recurrent_networks, memory_size=4)
    policy = ppo_freeze.load_policy("run", plain)
    np.testing.assert_allclose(action, policy.step(2 * obs, policy.initial_state(1))[0], atol=1e-5)
    with pytest.raises(ValueError, match="pass the `network_factory`"):
        ppo_freeze.load_policy("run")
