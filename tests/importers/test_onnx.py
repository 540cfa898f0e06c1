"""ONNX files as policies: their layouts, their weights' names and their bounds."""

import jax
import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx_files import Net, expected, observations, playground_policy, save

import ppo_freeze
from ppo_freeze.jaxprs import trace
from ppo_freeze.networks.frozen import SplitNetwork
from ppo_freeze.networks.policy import Policy
from ppo_freeze.onnx.graph import OPERATORS
from ppo_freeze.params.tree import leaves_of
from ppo_freeze.store.policy import read_policy


def close(actual, wanted):
    np.testing.assert_allclose(actual, wanted, atol=1e-5)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "policy.onnx"


def residual_on(path, sizes, actions=2, **options):
    networks = ppo_freeze.make_residual_networks(sizes, actions, base=path, **options)
    return networks, jax.jit(networks.policy_network.init)(jax.random.PRNGKey(0))


def first_action(path, sizes, obs, **options):
    networks, variables = residual_on(path, sizes, **options)
    logits = jax.jit(networks.policy_network.apply)(None, variables, obs)
    return networks.parametric_action_distribution.mode(logits)


def test_a_policy_takes_any_leading_axes_and_the_key_that_fits(file):
    policy = ppo_freeze.load_policy(save(playground_policy(), file))
    obs = observations(6, 4)
    wanted = expected(file, obs=obs)
    close(policy(obs[0]), wanted[0])
    close(policy(obs.reshape(2, 3, 4)), wanted.reshape(2, 3, 2))
    close(policy({"other": obs[:, :3], "proprio": obs}), wanted)
    with pytest.raises(ValueError, match=r"shape \(4,\), got \(6, 3\)"):
        policy(obs[:, :3])


@pytest.mark.parametrize("shape", [[4], [1, 4], ["n", 4], [1, 1, 4], [32, 4]], ids=str)
def test_the_batch_may_be_fixed_open_or_missing(shape, file):
    net, kernel, obs = Net(), observations(4, 2, seed=2), observations(5, 4)
    save(net.model({"obs": shape}, {"action": net.MatMul("obs", kernel)}), file)
    close(ppo_freeze.load_policy(file)(obs), obs @ kernel)


def test_weights_may_lie_beside_the_file_and_be_listed_as_inputs(file, tmp_path):
    model, obs = playground_policy(), observations(3, 4)
    wanted = expected(save(model, tmp_path / "whole.onnx"), obs=obs)
    for x in model.graph.initializer:
        model.graph.input.append(helper.make_tensor_value_info(x.name, x.data_type, x.dims))
    save(model, file, save_as_external_data=True, location="weights.data", size_threshold=0)
    close(ppo_freeze.load_policy(file.rename(tmp_path / "no suffix"))(obs), wanted)


def test_a_branch_on_a_shape_is_taken_once(file):
    net, obs = Net(), observations(3, 4)
    x = net.dense("obs", 4, 2)

    def branch(op):
        result = helper.make_tensor_value_info(op, TensorProto.FLOAT, None)
        return helper.make_graph([helper.make_node(op, [x], [op])], op, [], [result])

    wide = net.Greater(net.Gather(net.Shape("obs"), 1), 3)
    action = net.If(wide, then_branch=branch("Tanh"), else_branch=branch("Neg"))
    save(net.model({"obs": [1, 4]}, {"action": action}), file)
    close(ppo_freeze.load_policy(file)(obs), expected(file, obs=obs))


def test_several_inputs_are_matched_by_name_or_size_or_lie_end_to_end(file):
    net = Net()
    joined = net.Concat("now", net.Flatten("past"), axis=1)
    save(net.model({"now": [1, 3], "past": [1, 2, 3]}, {"a": net.dense(joined, 9, 2)}), file)
    now, past = observations(5, 3), observations(5, 2, 3, seed=2)
    wanted, flat = expected(file, now=now, past=past), np.hstack([now, past.reshape(5, 6)])
    policy = ppo_freeze.load_policy(file)
    for obs in ({"now": now, "past": past, "state": -now}, {"h": past, "x": now}, flat):
        close(policy(obs), wanted)
        close(first_action(file, jax.tree.map(lambda x: x.shape[1:], obs), obs), wanted)


def test_an_ambiguous_key_must_be_chosen(file):
    save(playground_policy(), file)
    obs = {"a": observations(3, 4), "b": observations(3, 4, seed=2)}
    with pytest.raises(ValueError, match="`assume` policy_obs_key=KEY"):
        residual_on(file, {"a": 4, "b": 4})
    wanted = expected(file, obs=obs["b"])
    close(first_action(file, {"a": 4, "b": 4}, obs, assume="policy_obs_key=b"), wanted)
    close(first_action(file, {"a": 4, "state": 4}, {"a": obs["a"], "state": obs["b"]}), wanted)


def test_one_input_may_be_several_keys_end_to_end(file):
    save(playground_policy(inputs=7), file)
    obs = {"a": observations(3, 1), "b": observations(3, 2, 3, seed=2), "c": observations(3, 2)}
    sizes, keys = {"a": 1, "b": (2, 3), "c": 2}, "policy_obs_key=b+a"
    wanted = expected(file, obs=np.hstack([obs["b"].reshape(3, 6), obs["a"]]))
    close(ppo_freeze.load_policy(file, assume=keys)(obs), wanted)
    close(first_action(file, sizes, obs, assume=keys), wanted)
    with pytest.raises(ValueError, match=r"policy_obs_key=KEY\+KEY"):
        residual_on(file, sizes)
    with pytest.raises(ValueError, match=r"reads obs \(7,\) from b\+c"):
        residual_on(file, sizes, assume="policy_obs_key=b+c")


def test_an_image_is_read_only_in_the_files_own_layout(file):
    net = Net()
    x = net.Flatten(net.Conv("image", net.random(1, 3, 3, 3)))
    save(net.model({"image": [1, 3, 4, 4]}, {"a": net.dense(x, 4, 2)}), file)
    obs = {"pixels/view": observations(2, 3, 4, 4), "state": observations(2, 5)}
    sizes = {"pixels/view": (3, 4, 4), "state": 5}
    close(first_action(file, sizes, obs), expected(file, image=obs["pixels/view"]))
    with pytest.raises(ValueError, match=r"takes image \(3, 4, 4\), but"):
        residual_on(file, sizes | {"pixels/view": (4, 4, 3)})


def test_the_action_is_chosen_among_several_outputs(file, capsys):
    net, obs = Net(), observations(3, 4)
    mean, log_std = net.dense("obs", 4, 2), net.dense("obs", 4, 2)
    drawn = net.Add(mean, net.RandomNormalLike(mean))
    outputs = {"value": net.dense("obs", 4, 1), "actions": drawn, "log_std": log_std, "mu": mean}
    save(net.model({"obs": [1, 4]}, outputs), file)
    close(ppo_freeze.load_policy(file)(obs), expected(file, "mu", obs=obs))
    assert "assumed output=mu" in "".join(capsys.readouterr())
    chosen = ppo_freeze.load_policy(file, assume={"output": "log_std"})
    close(chosen(obs), expected(file, "log_std", obs=obs))
    with pytest.raises(ValueError, match="drawn at random, by RandomNormalLike"):
        ppo_freeze.load_policy(file, assume={"output": "actions"})


def constant(net, mean):
    return net.Identity(net.random(1, 2))


def constant_in_the_means_shape(net, mean):
    return net.Expand(net.random(2), net.Shape(mean))


def constant_plus_zeros(net, mean):
    return net.Add(net.Mul(mean, 0.0), net.random(2))


def index_as_a_float(net, mean):
    return net.Cast(net.ArgMax(mean, axis=1), to=TensorProto.FLOAT)


def row_of_a_table(net, mean):
    return net.Gather(net.random(2, 2), net.ArgMax(mean, axis=1, keepdims=0))


@pytest.mark.parametrize(
    "decoy",
    [constant, constant_in_the_means_shape, constant_plus_zeros, index_as_a_float, row_of_a_table],
)
def test_a_constant_or_a_choice_is_never_the_action(decoy, file):
    net, obs = Net(), observations(3, 4)
    mean = net.dense("obs", 4, 2)
    other = decoy(net, mean)
    save(net.model({"obs": [1, 4]}, {"action_info": other, "mean": mean}), file)
    close(ppo_freeze.load_policy(file)(obs), expected(file, "mean", obs=obs))
    save(net.model({"obs": [1, 4]}, {"action": other}), file)
    with pytest.raises(ValueError, match=r"its output action is (constant|discrete)"):
        ppo_freeze.load_policy(file)


@pytest.mark.parametrize(("action", "other", "width"), [("action", "logits", 2), ("21", "22", 1)])
def test_what_lies_beside_a_discrete_action_does_not_stand_in_for_it(action, other, width, file):
    net = Net()
    choice = index_as_a_float(net, net.dense("obs", 4, 2))
    save(net.model({"obs": [1, 4]}, {action: choice, other: net.dense("obs", 4, width)}), file)
    with pytest.raises(ValueError, match=f"its output {action} is discrete"):
        ppo_freeze.load_policy(file)


@pytest.mark.parametrize("names", [("onnx::Shape_12", "15"), ("12", "onnx::ReduceMean_15")])
def test_a_name_that_torch_made_up_is_no_hint(names, file):
    net, obs = Net(), observations(3, 4)
    save(net.model({"obs": [1, 4]}, {name: net.dense("obs", 4, 2) for name in names}), file)
    close(ppo_freeze.load_policy(file)(obs), expected(file, names[0], obs=obs))


def test_layers_are_named_and_statistics_are_no_weights(file):
    net = Net()
    x = net.dense(net.Div(net.Sub("obs", net.random(4)), 1 + net.random(4) ** 2), 4, 5)
    x = net.BatchNormalization(x, *net.random(3, 5), 1 + net.random(5) ** 2)
    kernel = net.Constant(value=numpy_helper.from_array(net.random(5, 3)))
    x = net.Add(net.random(3), net.MatMul(x, kernel))
    x = net.Div(x, net.Sqrt(net.ReduceMean(net.Pow(x, 2.0), axes=[1])))
    x = net.dense(net.Add(net.Mul(x, net.random(3)), net.random(3)), 3, 2)
    save(net.model({"obs": [1, 4]}, {"a": net.Mul(net.Tanh(x), net.random(2))}), file)
    leaves = leaves_of(read_policy(file, "path").weights.policy)
    assert {x.name: x.value.shape for x in leaves if x.is_weight} == {
        "Encoder_0/Dense_0/kernel": (4, 5),
        "Encoder_0/Dense_0/bias": (5,),
        "Encoder_0/BatchNorm_0/scale": (5,),
        "Encoder_0/BatchNorm_0/bias": (5,),
        "Encoder_0/Dense_1/kernel": (5, 3),
        "Encoder_0/Dense_1/bias": (3,),
        "Encoder_0/Norm_0/scale": (3,),
        "Encoder_0/Norm_0/bias": (3,),
        "BCModel_0/Dense_0/kernel": (3, 2),
        "BCModel_0/Dense_0/bias": (2,),
    }


@pytest.mark.parametrize(
    ("ending", "low", "high"),
    [
        (lambda net, x: x, [-1e9, -1e9], [1e9, 1e9]),
        (lambda net, x: net.dense(net.Tanh(x), 2, 2), [-1e9, -1e9], [1e9, 1e9]),
        (lambda net, x: net.Tanh(x), [-1, -1], [1, 1]),
        (lambda net, x: net.Clip(x, -3.0, 2.0), [-3, -3], [2, 2]),
        (lambda net, x: net.Relu(x), [0, 0], [1e9, 1e9]),
        (lambda net, x: net.Add(net.Mul(np.float32([2, -3]), net.Tanh(x)), 1.0), [-1, -2], [3, 4]),
    ],
)
def test_actions_are_clipped_only_to_the_graphs_own_bounds(ending, low, high, file):
    net = Net()
    save(net.model({"obs": [1, 4]}, {"a": ending(net, net.dense("obs", 4, 2))}), file)
    networks = ppo_freeze.make_residual_networks(4, 2, base=file)
    far = np.float32([[-1e9, -1e9], [1e9, 1e9]])
    assert np.array_equal(networks.parametric_action_distribution.postprocess(far), [low, high])


def test_a_frozen_graph_is_batched_products_and_absent_from_the_update(file):
    networks, variables = residual_on(save(playground_policy(), file), 4)
    own = frozenset(i for i, x in enumerate(leaves_of(variables)) if "Residual" in x.name)
    shapes, obs = jax.ShapeDtypeStruct((4,), np.float32), observations(7, 4)
    staged = SplitNetwork(Policy.of(networks), shapes, own)

    def products(function, *args):
        def results(given):
            return jax.tree.leaves(function(None, variables, *given, ()))

        shapes = jax.eval_shape(lambda: (obs, *args))
        found = [x for x in trace(results, shapes).equations if x.primitive.name == "dot_general"]
        assert {x.inputs[0].aval.shape[:-1] for x in found} == {(7,)}  # plain matrices
        return [x.inputs[1].aval.shape for x in found]

    assert products(staged.features) == [(4, 8), (8, 8), (8, 4)]
    features = jax.jit(staged.features)(None, variables, obs, ())[0]
    assert products(staged.finish, features) == [(6, 128), (128, 128), (128, 2)]


def test_an_import_that_differs_from_the_reference_is_refused(file, monkeypatch):
    monkeypatch.setitem(OPERATORS, "Sigmoid", jax.nn.hard_sigmoid)
    with pytest.raises(ValueError, match="differ from those of onnx's reference evaluator"):
        ppo_freeze.load_policy(save(playground_policy(), file))
