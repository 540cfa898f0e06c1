"""ONNX files that have functions of their own."""

import numpy as np
import onnx.parser
import pytest
from onnx import helper
from onnx_files import expected, observations, save

import ppo_freeze
from ppo_freeze.errors import UsageError

HEAD = '<domain: "own", opset_import: ["": 18, "own": 1]>'


def model_of(body, *functions):
    text = f"""<ir_version: 10, opset_import: ["": 18, "own": 1]>
        policy (float[1, 4] obs) => (float[1, 4] action) {{ {body} }}"""
    return onnx.parser.parse_model("\n".join([text, *(f"{HEAD} {x}" for x in functions)]))


def test_a_call_gets_the_defaults_of_its_function_at_any_depth(tmp_path):
    model = model_of(
        """a = own.Leaky(obs)  b = own.Leaky<slope = 0.9>(a)  c = own.Outer(b)
           d = own.Passing(c)  action = own.Passing<given = 0.7>(d)""",
        "Leaky <slope: float = 0.5> (x) => (y) { y = LeakyRelu<alpha: float = @slope>(x) }",
        "Outer <own: float = 0.8> (x) => (y) { y = own.Leaky<slope: float = @own>(x) }",
        "Passing <given> (x) => (y) { y = own.Leaky<slope: float = @given>(x) }",
    )
    obs, slope = observations(5, 4), 0.5 * 0.9 * 0.8 * 0.5 * 0.7
    actions = ppo_freeze.load_policy(save(model, tmp_path / "p.onnx"))(obs)
    np.testing.assert_allclose(actions, np.where(obs > 0, obs, slope * obs), atol=1e-6)


def doubling(depth):
    functions = ["F0 (x) => (y) { y = Tanh(x) }"]
    for i in range(depth):
        functions.append(f"F{i + 1} (x) => (y) {{ t = own.F{i}(x)  y = own.F{i}(t) }}")
    return model_of(f"action = own.F{depth}(obs)", *functions)


def test_functions_that_call_functions_act_as_in_onnxruntime(tmp_path):
    path, obs = save(doubling(3), tmp_path / "p.onnx"), observations(5, 4)
    np.testing.assert_allclose(
        ppo_freeze.load_policy(path)(obs), expected(path, obs=obs), atol=1e-6
    )


def flat(count):
    model = model_of("action = Tanh(obs)")
    model.graph.node.extend(helper.make_node("Tanh", ["obs"], [f"y{i}"]) for i in range(count))
    return model


def chained(depth):
    functions = [f"F{i + 1} (x) => (y) {{ y = own.F{i}(x) }}" for i in range(depth)]
    return model_of(f"action = own.F{depth}(obs)", "F0 (x) => (y) { y = Tanh(x) }", *functions)


@pytest.mark.parametrize(
    ("make", "size", "message"),
    [
        (doubling, 18, "the limit of 10,000 nodes"),
        (flat, 10_000, "the limit of 10,000 nodes"),
        (chained, 200, "the limit of 100 levels"),
    ],
)
def test_a_graph_past_the_limits_is_refused(make, size, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        ppo_freeze.load_policy(save(make(size), tmp_path / "p.onnx"))
