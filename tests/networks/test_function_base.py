"""A hand-written controller as the base of a residual."""

import functools

import numpy as np
import onnx_files
import pytest
import toy

import ppo_freeze
from ppo_freeze.errors import UsageError, UsageWarning

OBS = onnx_files.observations(5, 4)


def steer(obs):
    return -0.5 * obs[:2]  # of one observation: on a batch, this would take two rows


def on(base):
    factory = functools.partial(ppo_freeze.make_residual_networks, base=base)
    return {"network_factory": factory, "run_evals": False}


def test_it_starts_as_the_function_and_needs_it_to_load_or_resume(tmp_path):
    toy.train(0, out=tmp_path, **on(steer))
    np.testing.assert_array_equal(
        ppo_freeze.load_policy(tmp_path, base=steer)(OBS), -OBS[:, :2] / 2
    )
    with pytest.raises(UsageError, match=r"the function steer, .* give it again"):
        ppo_freeze.load_policy(tmp_path)
    with pytest.warns(UsageWarning, match="gives other actions than steer"):
        ppo_freeze.load_policy(tmp_path, base=lambda obs: obs[:2])
    with pytest.raises(UsageError, match=r"network_factory|give it again"):
        ppo_freeze.train(toy.Point(), toy.STRIDE, resume=tmp_path)
    toy.train(2, resume=tmp_path, **on(steer))
    assert toy.summary(tmp_path)["moved"]["policy/ResidualPolicy_0"] > 0


@pytest.mark.slow
def test_resuming_is_exact(tmp_path):
    toy.train(0, out=tmp_path, **on(steer))
    assert toy.same(toy.train(2, resume=tmp_path, **on(steer))[1], toy.train(2, **on(steer))[1])


def test_the_commands_find_it_again(cli, point, tmp_path):
    (tmp_path / "control.py").write_text("def steer(obs):\n    return -0.5 * obs[:2]\n")
    flags = "--base", "control.py:steer", "--num-timesteps", 0, "--no-run-evals", "--out", "run"
    assert cli("train", "--env", point, *flags)[0] == 0
    assert cli("eval", "run", "--episodes", 2)[0] == 0
    assert cli("inspect", "run")[0] == 0
    assert cli("export", "run", "--out", "policy.onnx")[0] == 0
    np.testing.assert_allclose(onnx_files.expected("policy.onnx", obs=OBS), -OBS[:, :2] / 2)


@pytest.mark.parametrize(
    ("base", "message"),
    [(lambda obs: obs, r"shape \(4,\), but the env takes"), (np.linalg.norm, "JAX can't run norm")],
)
def test_a_function_that_is_no_policy_is_refused(base, message):
    with pytest.raises(UsageError, match=message):
        toy.ready(network_factory=on(base)["network_factory"])
