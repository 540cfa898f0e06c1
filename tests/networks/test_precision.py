import functools
import re

import pytest
import toy

WIDE = functools.partial(toy.SMALL, policy_hidden_layer_sizes=(64,))


def products(precision):
    seed = toy.ready(network_factory=WIDE, matmul_precision=precision)
    return re.findall(r"dot_general.*", toy.runner(seed).lower().as_text())


def test_float32_reaches_every_product():
    assert {"HIGHEST" in line for line in products("float32")} == {True}


def test_bfloat16_reaches_wide_layers_forward_and_back_but_not_the_last():
    results = {line.rpartition("-> ")[2] for line in products("bfloat16")}
    assert {"tensor<64x64xbf16>", "tensor<64x4xbf16>", "tensor<64x4xf32>"} <= results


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
