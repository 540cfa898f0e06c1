import functools
import re
import types

import jax
import numpy as np
import pytest
import toy
from onnx_files import observations, playground_policy, save

import ppo_freeze

WIDE = functools.partial(toy.SMALL, policy_hidden_layer_sizes=(64,))


def products(precision):
    seed = toy.ready(network_factory=WIDE, matmul_precision=precision)
    return re.findall(r"dot_general.*", toy.runner(seed).lower().as_text())


def test_float32_reaches_every_product():
    assert {"HIGHEST" in line for line in products("float32")} == {True}


def test_bfloat16_reaches_wide_layers_forward_and_back_but_not_the_last():
    results = {line.rpartition("-> ")[2] for line in products("bfloat16")}
    assert {"tensor<64x64xbf16>", "tensor<64x4xbf16>", "tensor<64x4xf32>"} <= results


@pytest.mark.slow
def test_a_run_in_bfloat16_keeps_float32_weights_and_says_so(tmp_path):
    options = {"network_factory": WIDE, "matmul_precision": "bfloat16", "run_evals": False}
    _, params, metrics = toy.train(2, out=tmp_path, **options)
    assert params[1]["params"]["hidden_0"]["kernel"].dtype == "float32"
    assert metrics["training/first_ratio_error"] < 0.02
    assert toy.summary(tmp_path)["matmul_precision"] == "bfloat16"
    assert toy.summary(tmp_path)["moved"]["policy/hidden_0"] > 0


def test_bfloat16_is_refused_where_it_would_change_nothing():
    with pytest.raises(ValueError, match="the networks have none"):
        toy.ready(matmul_precision="bfloat16")


@pytest.fixture
def on_a_gpu(monkeypatch):
    """Makes the choice of a precision take JAX's backend for a GPU."""
    backend = types.SimpleNamespace(**vars(jax) | {"default_backend": lambda: "gpu"})
    monkeypatch.setattr("ppo_freeze.hardware.jax", backend)


def test_on_a_gpu_a_loaded_policy_multiplies_in_float32(on_a_gpu):
    text = jax.jit(ppo_freeze.load_policy("ant")).lower(np.zeros(27)).as_text()
    assert {"HIGHEST" in line for line in re.findall(r"dot_general.*", text)} == {True}


def test_on_a_gpu_the_policy_that_train_returns_multiplies_in_float32(on_a_gpu):
    seed = toy.ready()
    policy = seed.setup.make_policy(
        (seed.state.normalizer.statistics, seed.state.learner.params.policy)
    )
    text = jax.jit(policy).lower(np.zeros(4), jax.random.PRNGKey(0)).as_text()
    assert {"HIGHEST" in line for line in re.findall(r"dot_general.*", text)} == {True}


@pytest.mark.parametrize("command", ["eval", "collect", "bc"])
def test_on_a_gpu_the_commands_multiply_in_float32(on_a_gpu, cli, point, tmp_path, command):
    save(playground_policy(), "p.onnx")
    np.savez("rows.npz", observations=observations(40, 4), actions=observations(40, 2))
    arguments = "p.onnx", "--env", point, "--episodes=2", "--episode-length=2"
    if command == "bc":
        arguments = "--demos=rows.npz", "--epochs=1", "--encoder-sizes=4", "--out=clone"
    jax.config.update("jax_dump_ir_to", str(tmp_path / "programs"))
    try:
        assert cli(command, *arguments)[0] == 0
    finally:
        jax.config.update("jax_dump_ir_to", "")
    programs = [file.read_text() for file in (tmp_path / "programs").glob("*compile.mlir")]
    text = "".join(each for each in programs if "stablehlo.while" in each)  # episodes or an epoch
    assert {"HIGHEST" in line for line in re.findall(r"stablehlo.dot_general.*", text)} == {True}
