"""Small ONNX files made for tests, and onnxruntime's actions for them."""

import jax
import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper


class Net:
    """Builds a graph: `net.Relu(x)` adds a node. An array among its inputs becomes a weight."""

    def __init__(self, opset=13, seed=0):
        self.opset, self.nodes, self.weights = opset, [], []
        self._generator = np.random.default_rng(seed)

    def __getattr__(self, op):
        def add(*inputs, outputs=1, **attributes):
            names = [x if isinstance(x, str) else self._weight(x) for x in inputs]
            made = [f"{op}_{len(self.nodes)}_{i}" for i in range(outputs)]
            self.nodes.append(helper.make_node(op, names, made, **attributes))
            return made if outputs > 1 else made[0]

        return add

    def random(self, *shape):
        return (0.5 * self._generator.standard_normal(shape)).astype(np.float32)

    def dense(self, x, inputs, outputs):
        """As PyTorch writes a linear layer."""
        return self.Gemm(x, self.random(outputs, inputs), self.random(outputs), transB=1)

    def model(self, inputs, outputs, dtype=TensorProto.FLOAT):
        """`inputs` has a shape for each name, and `outputs` a tensor for each name."""
        ends = [helper.make_node("Identity", [x], [name]) for name, x in outputs.items()]
        graph = helper.make_graph(
            self.nodes + ends,
            "test",
            [helper.make_tensor_value_info(name, dtype, x) for name, x in inputs.items()],
            [helper.make_tensor_value_info(name, dtype, None) for name in outputs],
            self.weights[::-1],
        )
        opsets = [helper.make_opsetid("", self.opset)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        return onnx.shape_inference.infer_shapes(model)

    def _weight(self, value):
        value = np.asarray(value, np.float32) if isinstance(value, float) else np.asarray(value)
        self.weights.append(numpy_helper.from_array(value, f"weight_{len(self.weights)}"))
        return self.weights[-1].name


def save(model, path, **options):
    onnx.save(model, path, **options)
    return path


def playground_policy(inputs=4, actions=2):
    """As Playground exports: statistics, swish layers, a head with the noise, and a tanh."""
    net = Net(11)
    x = net.Mul(net.Sub("obs", net.random(inputs)), 0.2 * abs(net.random(inputs)) + 0.05)
    for sizes in ((inputs, 8), (8, 8)):
        x = net.Gemm(x, net.random(*sizes), net.random(sizes[1]))
        x = net.Mul(x, net.Sigmoid(x))
    mean, _ = net.Split(net.dense(x, 8, 2 * actions), axis=-1, outputs=2)
    return net.model({"obs": [1, inputs]}, {"continuous_actions": net.Tanh(mean)})


def recurrent_policy(op="LSTM", names=("h_in", "c_in", "h_out", "c_out"), batch=1):
    """As Isaac Lab exports: 4 observations, a memory of 3, and 2 actions.

    `names` has the inputs of state and then their outputs, which the file lists in reverse.
    """
    net, gates, parts = Net(), {"LSTM": 12, "GRU": 9}[op], len(names) // 2
    weights = net.random(1, gates, 4), net.random(1, gates, 3), net.random(1, 2 * gates)
    x = net.Unsqueeze("obs", [0])
    x, *after = getattr(net, op)(x, *weights, "", *names[:parts], hidden_size=3, outputs=1 + parts)
    action = net.dense(net.Elu(net.dense(net.Squeeze(x, [0, 1]), 3, 5)), 5, 2)
    inputs = {"obs": [batch, 4]} | {name: [1, batch, 3] for name in names[:parts]}
    outputs = dict(zip(names[parts:][::-1], after[::-1], strict=True))
    return net.model(inputs, {"actions": action} | outputs)


def flagged_policy(flag, at_start, state="h_in"):
    """A GRU whose state is cleared where the input `flag` is `at_start`, as in sb3-contrib."""
    net = Net()
    kept = net.Reshape(net.Sub(1.0, flag) if at_start else flag, [1, -1, 1])
    weights, start = (net.random(1, 9, 4), net.random(1, 9, 3)), net.Mul(kept, state)
    _, after = net.GRU(net.Unsqueeze("obs", [0]), *weights, "", "", start, hidden_size=3, outputs=2)
    inputs = {"obs": ["batch", 4], state: [1, "batch", 3], flag: ["batch"]}
    return net.model(inputs, {"actions": net.dense(net.Squeeze(after, [0]), 3, 2), "h_out": after})


def session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(path, options)


def expected(path, output=None, **rows):
    """onnxruntime's flat output for each observation, fed one at a time."""
    runner, results = session(path), []
    shapes = {
        x.name: [n if isinstance(n, int) else 1 for n in x.shape] for x in runner.get_inputs()
    }
    for row in zip(*rows.values(), strict=True):
        feed = {name: x.reshape(shapes[name]) for name, x in zip(rows, row, strict=True)}
        results.append(runner.run(output and [output], feed)[0].ravel())
    return np.array(results)


def expected_episode(path, rows, pairs):
    """onnxruntime's action at each step, where the output `pairs[name]` comes back as `name`."""
    runner, actions = session(path), []
    shapes = {
        x.name: [n if isinstance(n, int) else 1 for n in x.shape] for x in runner.get_inputs()
    }
    state = {name: np.zeros(shapes[name], np.float32) for name in pairs}
    for row in rows:
        feed = state | {"obs": np.broadcast_to(row, shapes["obs"])}
        action, *after = runner.run(["actions", *pairs.values()], feed)
        state = dict(zip(pairs, after, strict=True))
        actions.append(action[0])
    return np.array(actions)


def imported_episode(saved, rows):
    """The imported graph's action at each step of an episode."""
    graph, actions = saved.description.graph, []
    step, state = jax.jit(graph.step), graph.initial_state()
    for row in rows:
        action, state = step(saved.weights.policy, row, state)
        actions.append(action)
    return np.array(actions)


def observations(*shape, seed=1):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)
