"""ONNX files with a state, against onnxruntime over an episode."""

import base64

import jax
import numpy as np
import onnx
import pytest
from onnx_files import (
    Net,
    expected,
    expected_episode,
    flagged_policy,
    imported_episode,
    observations,
    playground_policy,
    recurrent_policy,
    save,
    session,
)

import ppo_freeze
from ppo_freeze.errors import UsageError, UsageWarning
from ppo_freeze.onnx.spec import GraphSpec
from ppo_freeze.store.policy import read_policy

OBS = observations(20, 4)


@pytest.fixture(scope="module")
def lstm(tmp_path_factory):
    return read_policy(save(recurrent_policy(), tmp_path_factory.mktemp("lstm") / "p.onnx"), "path")


def cell(state, *outputs):
    """A memory that is spelled out. The last of `outputs` carries it, and the others are decoys."""
    net = Net()
    memory = net.Tanh(net.Add(net.dense("obs", 4, 3), net.dense(state, 3, 3)))
    made = {name: net.Neg(memory) for name in outputs} | {outputs[-1]: memory}
    inputs = {"obs": ["batch", 4], state: ["batch", 3]}
    return net.model(inputs, made | {"actions": net.dense(memory, 3, 2)})


FILES = {
    "isaac lab": (recurrent_policy(), {"h_in": "h_out", "c_in": "c_out"}),
    "gru, open batch": (recurrent_policy("GRU", ["h0", "hn"], "batch"), {"h0": "hn"}),
    "unnamed, batch of 5": (recurrent_policy("LSTM", "pqrs", 5), {"p": "r", "q": "s"}),
    "spelled out": (cell("state_0", "next_state_1", "next_state_0"), {"state_0": "next_state_0"}),
    "by shape": (cell("memory", "second"), {"memory": "second"}),
}


@pytest.mark.parametrize("name", FILES)
def test_a_state_is_carried_as_in_onnxruntime(name, tmp_path):
    model, pairs = FILES[name]
    path = save(model, tmp_path / "p.onnx")
    actions = imported_episode(read_policy(path, "path"), OBS)
    np.testing.assert_allclose(actions, expected_episode(path, OBS, pairs), atol=1e-5)


def test_assume_settles_which_output_is_the_state(tmp_path):
    path = save(cell("memory", "first", "second"), tmp_path / "p.onnx")
    actions = imported_episode(read_policy(path, "path", assume="state=memory=second"), OBS)
    np.testing.assert_allclose(
        actions, expected_episode(path, OBS, {"memory": "second"}), atol=1e-5
    )
    assert read_policy(path, "path", assume="state=none").description.observation_size == (7,)


@pytest.mark.parametrize(
    ("flag", "at_start", "name"), [("episode_starts", 1, "h_in"), ("arg_2", 0, "arg_1")]
)
def test_an_input_that_clears_the_state_is_no_observation(flag, at_start, name, tmp_path):
    path = save(flagged_policy(flag, at_start, name), tmp_path / "p.onnx")
    runner, state, theirs = session(path), observations(1, 1, 3), []
    for step, row in enumerate(OBS):
        value = np.float32([1 - at_start if step else at_start])
        action, state = runner.run(None, {"obs": row[None], name: state, flag: value})
        theirs.append(action[0])
    np.testing.assert_allclose(imported_episode(read_policy(path, "path"), OBS), theirs, atol=1e-5)


def test_a_number_that_does_more_than_clear_the_state_is_observed_or_refused(tmp_path):
    def with_input(name):
        net = Net()
        memory = net.Tanh(net.Add(net.dense("obs", 4, 3), net.Mul("memory", net.Add(name, 0.5))))
        inputs = {"obs": [1, 4], "memory": [1, 3], name: [1, 1]}
        model = net.model(inputs, {"actions": net.dense(memory, 3, 2), "next_memory": memory})
        return save(model, tmp_path / f"{name}.onnx")

    assert read_policy(with_input("phase"), "path").description.observation_size == (5,)
    with pytest.raises(UsageError, match="is_first seems to mark an episode's start"):
        read_policy(with_input("is_first"), "path")


def test_layers_over_a_window_of_history_need_no_state(tmp_path):
    net, both = Net(14), {"direction": "bidirectional", "hidden_size": 2}
    x = net.Transpose("obs", perm=[1, 0, 2])
    lstm = net.random(2, 8, 4), net.random(2, 8, 2), net.random(2, 16)
    gru = net.random(1, 6, 4), net.random(1, 6, 2), net.random(1, 12)
    parts = [
        *net.LSTM(x, *lstm, "", net.random(2, 1, 2), outputs=3, **both),
        *net.GRU(x, *gru, hidden_size=2, linear_before_reset=1, outputs=2),
        net.GRU(x, *gru[:2], hidden_size=2, direction="reverse"),
    ]
    action = net.Concat(*[net.Reshape(part, [1, -1]) for part in parts], axis=1)
    path = save(net.model({"obs": [1, 3, 4]}, {"action": action}), tmp_path / "p.onnx")
    obs = observations(5, 3, 4)
    np.testing.assert_allclose(
        ppo_freeze.load_policy(path)(obs), expected(path, obs=obs), atol=1e-5
    )


def test_a_layer_that_was_exported_without_its_state_warns(tmp_path):
    net = Net()
    action = net.GRU("obs", net.random(1, 6, 4), net.random(1, 6, 2), hidden_size=2)
    path = save(net.model({"obs": [1, 1, 4]}, {"action": action}), tmp_path / "p.onnx")
    with pytest.warns(UsageWarning, match="remembers nothing"):
        read_policy(path, "path")


def test_envs_along_leading_axes_keep_their_own_states(lstm):
    graph, rows = lstm.description.graph, observations(3, 2, 5, 4)
    assert {name: x.shape for name, x in graph.initial_state().items()} == {
        "h_in": (3,),
        "c_in": (3,),
    }
    step = jax.jit(graph.step)
    state = {name: np.tile(x, (2, 5, 1)) for name, x in graph.initial_state().items()}
    for row in rows:
        actions, state = step(lstm.weights.policy, row, state)
    alone = expected_episode(lstm.path, rows[:, 1, 3], {"h_in": "h_out", "c_in": "c_out"})
    np.testing.assert_allclose(actions[1, 3], alone[-1], atol=1e-5)


def test_recurrent_weights_are_leaves_of_the_encoder(lstm):
    assert jax.tree.map(np.shape, lstm.weights.policy["params"]) == {
        "Encoder_0": {
            "LSTM_0": {"kernel": (4, 12), "recurrent_kernel": (3, 12), "bias": (24,)},
            "Dense_0": {"kernel": (3, 5), "bias": (5,)},
        },
        "BCModel_0": {"Dense_0": {"kernel": (5, 2), "bias": (2,)}},
    }


def test_the_shell_declares_the_state_but_does_not_compute_it(lstm):
    shell = onnx.load_model_from_string(base64.b64decode(lstm.description.graph.shell)).graph
    assert [x.name for x in shell.input] == ["obs", "h_in", "c_in"]
    assert [x.name for x in shell.output] == ["actions", "c_out", "h_out"]
    assert not shell.node and not shell.initializer


def test_a_spec_that_was_saved_without_states_is_feed_forward(tmp_path):
    saved = read_policy(save(playground_policy(), tmp_path / "p.onnx"), "path")
    fields = {name: x for name, x in saved.description.options["spec"].items() if name != "states"}
    assert GraphSpec(**fields).initial_state() == {}
