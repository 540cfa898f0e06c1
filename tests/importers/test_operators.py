"""Imported graphs against onnxruntime. Each case is one graph with many operators side by side."""

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper
from onnx_files import Net, expected, observations, save

import ppo_freeze

END = np.iinfo(np.int64).max


def moved(net, op, x, since, **settings):
    """A node whose settings are attributes before the opset `since`, and inputs from then on."""
    if net.opset < since:
        return getattr(net, op)(x, **settings)
    return getattr(net, op)(x, *settings.values())


def activations(net, x):
    plain = "Relu Elu Selu Sigmoid Tanh Softplus Softsign LeakyRelu HardSigmoid Erf Exp Sin Cos"
    plain += " Abs Neg Sign Floor Ceil Atan Identity Dropout Shrink"
    plain += " Celu HardSwish Mish Gelu Round ThresholdedRelu" * (net.opset >= 20)
    yield from (getattr(net, op)(x) for op in plain.split())
    yield net.Elu(x, alpha=0.3)
    yield net.LeakyRelu(x, alpha=0.2)
    yield net.PRelu(x, net.random(6))
    yield moved(net, "Clip", x, 11, min=-0.5, max=0.25)
    yield net.Log(net.Sqrt(net.Add(net.Pow(x, 2.0), 1.0)))
    yield net.Pow(net.Abs(x), 1.5)
    yield net.Where(net.And(net.Greater(x, 0.0), net.Not(net.Less(x, 0.5))), x, net.random(6))
    yield net.Mean(net.Min(x, 0.1), net.Max(x, net.random(6), -0.2), net.Sum(x, x, x))
    yield net.Cast(net.Div(net.Cast(net.Mul(x, 9.0), to=TensorProto.INT64), 2), to=1)
    if net.opset >= 20:
        yield net.Gelu(x, approximate="tanh")
        yield net.Clip(x, "", 0.5)
        yield net.Mod(x, 0.7, fmod=1)


def moves(net, x):
    yield moved(net, "Slice", x, 10, starts=[1, -4], ends=[END, -1], axes=[1, 3])
    yield net.Gather(x, [[0, 2], [4, 1]], axis=3)
    yield net.Gather(x, 1, axis=1)
    yield net.Transpose(x, perm=[0, 3, 1, 2])
    yield net.Reshape(x, [0, -1, 3])
    yield net.Tile(x, [1, 2, 1, 1])
    yield moved(net, "Squeeze", moved(net, "Unsqueeze", x, 13, axes=[1, 5]), 13, axes=[1])
    yield net.Expand(net.Gather(x, [0], axis=1), [3, 1, 1])
    yield net.Split(x, axis=3, outputs=2, **{"num_outputs": 2} if net.opset >= 18 else {})[1]
    uneven = ((), {"split": [1, 5]}) if net.opset < 13 else (([1, 5],), {})
    yield net.Split(x, *uneven[0], axis=3, outputs=2, **uneven[1])[1]
    yield moved(net, "Pad", x, 11, pads=[0, 0, 1, 0, 0, 0, 2, 1], value=0.5)
    # As PyTorch writes x.view(x.size(0), -1), with the shape in a Constant node.
    rest = net.Constant(value=numpy_helper.from_array(np.array([-1])))
    batch = moved(net, "Unsqueeze", net.Gather(net.Shape(x), 0), 13, axes=[0])
    yield net.Reshape(
        net.Add(x, net.ConstantOfShape(net.Shape(x))), net.Concat(batch, rest, axis=0)
    )
    if net.opset >= 13:
        yield net.Slice(x, [-1], [-END], [3], [-2])
        yield net.Gather(x, [-1], axis=2)
        yield net.Pad(x, [0, 0, 1, 2, 0, 0, 0, 1], mode="reflect")
        yield net.GatherND(x, [[[1, 2], [0, -1]]], batch_dims=1)
        yield net.GatherElements(x, np.arange(12).reshape(1, 2, 1, 6) % 5, axis=2)
        yield net.ScatterND(x, [[0, 1, 2]], net.random(1, 6))
        yield net.Gather(net.random(6, 2), net.ArgMax(x, axis=3))
        yield net.CumSum(x, -1, exclusive=1, reverse=1)


def reductions(net, x):
    for name in ["Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp"]:
        yield moved(net, f"Reduce{name}", x, 13 if name == "Sum" else 18, axes=[1, 3])
    yield from (net.Softmax(x), net.Softmax(x, axis=2), net.LogSoftmax(x, axis=1))
    yield net.BatchNormalization(x, *net.random(3, 2), 0.1 + abs(net.random(2)))
    yield net.InstanceNormalization(x, *net.random(2, 2), epsilon=0.01)
    yield net.LpNormalization(x)
    yield net.MatMul(x, net.Transpose(net.random(3, 6)))
    yield net.MatMul(x, net.Transpose(x, perm=[0, 1, 3, 2]))
    yield net.Gemm(net.Flatten(x), net.random(60, 3), net.random(3), alpha=0.5, beta=2.0)
    if net.opset >= 23:
        yield net.LayerNormalization(x, *net.random(2, 5, 6), axis=2)
        yield net.RMSNormalization(x, net.random(6))
        yield net.GroupNormalization(x, *net.random(2, 2), num_groups=1)
        yield net.Einsum(x, net.random(6, 2), equation="bchw,wo->bco")
        yield net.Trilu(x, upper=0)


def windows(net, x):
    yield net.Conv(x, net.random(3, 2, 3, 2), net.random(3), strides=[2, 1], pads=[1, 0, 2, 1])
    yield net.Conv(x, net.random(4, 1, 2, 2), group=2, dilations=[2, 1])
    yield net.Conv(net.Reshape(x, [1, 10, 6]), net.random(2, 10, 3))
    for padding in ("SAME_UPPER", "SAME_LOWER", "VALID"):
        yield net.Conv(x, net.random(1, 2, 2, 3), auto_pad=padding, strides=[2, 2])
    for pool in (net.MaxPool, net.AveragePool):
        yield pool(x, kernel_shape=[2, 2], strides=[2, 2])
        yield pool(x, kernel_shape=[3, 3], pads=[1, 1, 1, 1])
        yield pool(x, kernel_shape=[2, 3], strides=[2, 2], auto_pad="SAME_UPPER")
        if net.opset >= 13:
            yield pool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1)
    yield net.AveragePool(x, kernel_shape=[3, 3], pads=[1, 1, 1, 1], count_include_pad=1)
    yield from (net.GlobalAveragePool(x), net.GlobalMaxPool(x))


@pytest.mark.parametrize("opset", [9, 13, 23])
@pytest.mark.parametrize("operators", [activations, moves, reductions, windows])
def test_operators_compute_what_onnxruntime_does(operators, opset, tmp_path):
    net = Net(opset)
    action = net.Concat(*[net.Flatten(x) for x in operators(net, "obs")], axis=1)
    path = save(net.model({"obs": ["batch", 2, 5, 6]}, {"action": action}), tmp_path / "p.onnx")
    obs = observations(4, 2, 5, 6)
    actions = ppo_freeze.load_policy(path)(obs)
    np.testing.assert_allclose(actions, expected(path, obs=obs), rtol=1e-5, atol=1e-5)


def pools(net, x):
    """Those that onnx's own evaluator gets wrong, or that an export has to spell out."""
    line, cube = net.Reshape(x, [0, 10, 6]), net.Reshape(x, [0, 1, 2, 5, 6])
    for pool in (net.MaxPool, net.AveragePool, net.LpPool):
        yield pool(line, kernel_shape=[3], pads=[1, 1])
        yield pool(x, kernel_shape=[3, 3], pads=[1, 2, 1, 0])
        yield pool(x, kernel_shape=[2, 3], strides=[3, 1], auto_pad="SAME_LOWER")
        yield pool(x, kernel_shape=[2, 2], dilations=[2, 3], strides=[2, 3], ceil_mode=1)
        yield pool(cube, kernel_shape=[2, 1, 2], pads=[1, 0, 0, 0, 0, 1])
    yield net.AveragePool(line, kernel_shape=[3], strides=[2], ceil_mode=1, count_include_pad=1)
    yield net.MaxPool(x, kernel_shape=[2, 2], outputs=2)[0]
    yield from (net.GlobalMaxPool(line), net.GlobalMaxPool(cube), net.GlobalLpPool(x, p=3))


def test_pooling_is_imported_and_exported_as_onnxruntime_does_it(cli):
    net, obs = Net(19), observations(4, 2, 5, 6)
    action = net.Concat(*[net.Flatten(x) for x in pools(net, "obs")], axis=1)
    save(net.model({"obs": ["batch", 2, 5, 6]}, {"action": action}), "p.onnx")
    status, _, error = cli("export", "p.onnx", "--out", "new.onnx")
    assert status == 0, error
    wanted = expected("p.onnx", obs=obs)
    np.testing.assert_allclose(expected("new.onnx", obs=obs), wanted, rtol=1e-5, atol=1e-5)
