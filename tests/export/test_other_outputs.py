"""The outputs of an imported file beside its action, once a residual has changed that action."""

import functools

import jax
import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx_files import Net, flagged_policy, observations, recurrent_policy, save, session

import ppo_freeze
from ppo_freeze.errors import UsageError
from ppo_freeze.export.controller import Controller
from ppo_freeze.onnx.from_jax.model import OnnxExport
from ppo_freeze.onnx.spec import GraphSpec

OBS = 3 * observations(16, 4)
SCALE, HOME = np.float32([0.25, -0.5]), np.float32([0.8, -1.5])
close = functools.partial(np.testing.assert_allclose, atol=2e-5)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "policy.onnx"


def exports(path, sizes=4, **options):
    """The export of a new residual on the file, and that of one whose weights have moved."""
    networks = ppo_freeze.make_residual_networks(
        sizes, 2, base=path, policy_hidden_layer_sizes=[3], **options
    )
    shapes = jax.tree.map(lambda size: (size,), sizes)
    fresh = jax.jit(networks.policy_network.init)(jax.random.PRNGKey(0))
    residual = jax.tree.map(lambda x: x + 0.1, fresh["params"]["ResidualPolicy_0"])
    moved = {**fresh, "params": {**fresh["params"], "ResidualPolicy_0": residual}}
    for variables in (fresh, moved):
        controller = Controller(networks, None, variables, shapes)
        yield OnnxExport(controller, GraphSpec(**networks.options["spec"])).serialize()


def outputs(model, **feed):
    runner = session(model)
    names = [each.name for each in runner.get_outputs()]
    return dict(zip(names, runner.run(None, feed), strict=True))


def copied(net, head):
    return head, head


def squashed(net, head):
    return net.Tanh(head), head


def half_clipped_and_scaled(net, head):
    mean, _ = net.Split(net.dense(head, 2, 4), axis=1, outputs=2)
    return net.Div(net.Clip(mean, -3.0, 3.0), 3.0), mean


def chunked(net, head):
    """As torch writes `chunk`, which finds the middle from the shape."""
    both = net.dense(head, 2, 4)
    middle = net.Div(net.Gather(net.Shape(both), [1]), [2])
    mean = net.Slice(both, [0], middle, [1])
    return net.Tanh(mean), mean


def reordered_around_a_pose(net, head):
    return net.Add(net.Slice("obs", [0], [2], [1]), net.Gather(head, [1, 0], axis=1)), head


# How the action and the targets' source end a network, and the action for a source.
TAILS = {
    copied: lambda x: x,
    squashed: np.tanh,
    chunked: np.tanh,
    half_clipped_and_scaled: lambda x: x.clip(-3, 3) / 3,
    reordered_around_a_pose: lambda x: x[:, ::-1] + OBS[:, :2],
}


def with_targets(tail):
    net = Net(11)
    hidden = net.Elu(net.dense("obs", 4, 5))
    action, source = tail(net, net.dense(hidden, 5, 2))
    targets, value = net.Add(net.Mul(source, SCALE), HOME), net.dense(hidden, 5, 1)
    return net.model({"obs": ["n", 4]}, {"actions": action, "targets": targets, "value": value})


@pytest.mark.parametrize("tail", TAILS)
def test_targets_follow_the_new_action_and_a_value_stays(tail, file):
    theirs = outputs(save(with_targets(tail), file), obs=OBS)
    fresh, moved = (outputs(model, obs=OBS) for model in exports(file))
    for name in theirs:  # where the action has saturated too
        close(fresh[name], theirs[name])
    assert np.abs(moved["actions"] - theirs["actions"]).max() > 0.05
    close(TAILS[tail]((moved["targets"] - HOME) / SCALE), moved["actions"])
    close(moved["value"], theirs["value"])


def test_targets_follow_the_repair_of_an_export_too(file):
    _, first = exports(save(with_targets(copied), file))
    file.write_bytes(first)
    _, second = exports(file)
    before, after = outputs(first, obs=OBS), outputs(second, obs=OBS)
    assert np.abs(after["actions"] - before["actions"]).max() > 0.05
    close(after["targets"], after["actions"] * SCALE + HOME)


def test_a_sample_is_drawn_around_the_new_action(file):
    """The graph is that of ML-Agents, which clips and scales the mean and the sample apart."""
    net = Net(9)
    mean = net.dense("obs_0", 4, 2)
    std = net.Exp(net.Add(net.Mul(mean, 0.0), np.log(np.float32([[0.03, 0.06]]))))
    sample = net.Add(mean, net.Mul(net.RandomNormalLike(mean), std))
    made = {
        "version_number": net.Identity(np.float32([3])),
        "continuous_actions": net.Div(net.Clip(sample, min=-3.0, max=3.0), 3.0),
        "deterministic_continuous_actions": net.Div(net.Clip(mean, min=-3.0, max=3.0), 3.0),
    }
    obs = np.tile(observations(4), (4000, 1))
    old = outputs(save(net.model({"obs_0": ["batch", 4]}, made), file), obs_0=obs)
    _, moved = exports(file)
    version, samples, action = outputs(moved, obs_0=obs).values()
    assert version == 3 and np.abs(action - old["deterministic_continuous_actions"]).min() > 0.01
    np.testing.assert_allclose(samples.mean(axis=0), action[0], atol=2e-3)
    np.testing.assert_allclose(samples.std(axis=0), [0.01, 0.02], rtol=0.1)


def test_an_output_that_cannot_follow_the_action_is_refused(file):
    net = Net()
    head = net.dense("obs", 4, 2)
    made = {"actions": net.LpNormalization(head), "targets": net.Mul(head, SCALE)}
    save(net.model({"obs": [1, 4]}, made), file)
    with pytest.raises(UsageError, match="so targets would be the old policy's"):
        next(exports(file))


def test_a_recurrent_file_keeps_its_value(file):
    model = recurrent_policy()
    lstm = next(node for node in model.graph.node if node.op_type == "LSTM")
    for name, result in zip(("h_out", "c_out"), lstm.output[1:], strict=True):
        model.graph.node.remove(next(x for x in model.graph.node if x.input == [result]))
        lstm.output[list(lstm.output).index(result)] = name  # as torch writes it
    model.graph.node.append(onnx.helper.make_node("ReduceSum", lstm.output[:1], ["value"]))
    model.graph.output.append(onnx.helper.make_tensor_value_info("value", 1, [1, 1, 1, 1]))
    feed = {"obs": OBS[:1], "h_in": observations(1, 1, 3), "c_in": observations(1, 1, 3, seed=2)}
    theirs = outputs(save(model, file), **feed)
    ours = outputs(next(exports(file)), **feed)
    for name in theirs:
        close(ours[name], theirs[name])


def test_an_output_may_be_a_weight_that_no_node_reads(file):
    net = Net()
    model = net.model({"obs": [1, 4]}, {"actions": net.dense("obs", 4, 2)})
    model.graph.initializer.append(onnx.numpy_helper.from_array(HOME, "home"))
    model.graph.output.append(onnx.helper.make_tensor_value_info("home", TensorProto.FLOAT, [2]))
    close(outputs(next(exports(save(model, file))), obs=OBS[:1])["home"], HOME)


@pytest.mark.parametrize("at_start", [0, 1])
def test_a_flag_still_clears_the_state_and_the_residuals_memory_too(at_start, file):
    save(flagged_policy("flag", at_start), file)
    feed = {"obs": OBS[:2], "h_in": observations(1, 2, 3)}
    feed["flag"] = np.float32([at_start, 1 - at_start])
    with pytest.warns(UserWarning, match="the policy has a memory"):
        fresh, moved = exports(file, memory="gru", memory_size=2)
    (name,) = {each.name for each in session(fresh).get_inputs()} - feed.keys()
    empty, full = ({name: np.full((2, 2), x, np.float32)} for x in (0, 1))
    theirs, ours = outputs(file, **feed), outputs(fresh, **feed, **empty)
    for output in theirs:
        close(ours[output], theirs[output])
    change = outputs(moved, **feed, **full)["actions"] - outputs(moved, **feed, **empty)["actions"]
    assert not change[0].any() and change[1].all()


def test_one_input_for_two_keys_stays_one_input(file):
    save(with_targets(copied), file)
    sizes, keys = {"command": 1, "joints": 3}, "policy_obs_key=joints+command"
    fresh = next(exports(file, sizes, assume=keys))
    close(outputs(fresh, obs=OBS)["targets"], outputs(file, obs=OBS)["targets"])
