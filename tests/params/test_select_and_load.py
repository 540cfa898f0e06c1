import jax
import numpy as np
import pytest

from ppo_freeze import PPONetworkParams
from ppo_freeze.params.load import load_into
from ppo_freeze.params.select import select


def layer(value=0.0, size=2):
    return {"kernel": np.full(size, value, np.float32)}


def tree(value=0.0):
    encoder = {"Dense_1": layer(value), "Dense_10": layer(value)}
    policy = {"params": {"Encoder_0": encoder, "std_param": {"value": np.full(1, value)}}}
    return PPONetworkParams(policy, {"params": {"Dense_1": layer(value)}})


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Dense_1", {"policy/Encoder_0/Dense_1/kernel", "value/Dense_1/kernel"}),
        ("policy/Encoder_0/Dense_1", {"policy/Encoder_0/Dense_1/kernel"}),
        ("policy/params/Encoder_0/Dense_1", {"policy/Encoder_0/Dense_1/kernel"}),
        ("value", {"value/Dense_1/kernel"}),
        ("Dense_1?", {"policy/Encoder_0/Dense_10/kernel"}),
    ],
)
def test_a_name_selects_whole_components(name, expected):
    assert select(tree(), [name], "freeze") == expected


def test_a_name_that_selects_nothing_gets_the_nearest_and_the_outline():
    with pytest.raises(ValueError, match=r"(?s)'Encoder0'.*mean 'Encoder_0'.*value: +Dense_1"):
        select(tree(), ["Encoder0"], "freeze")


def test_network_params_are_a_pytree():
    doubled = jax.jit(lambda p: jax.tree.map(lambda x: 2 * x, p))(tree(1.0))
    assert doubled.value["params"]["Dense_1"]["kernel"].tolist() == [2, 2]


def test_one_module_loads_under_another_name():
    source = PPONetworkParams({"params": {"Eyes": {"Dense_1": layer(7)}, "Head": layer(8)}}, None)
    loaded = load_into(tree(), source, {"Eyes": "Encoder_0"})
    encoder = loaded.tree.policy["params"]["Encoder_0"]
    assert (encoder["Dense_1"]["kernel"][0], encoder["Dense_10"]["kernel"][0]) == (7, 0)
    assert loaded.names == {"policy/Encoder_0/Dense_1/kernel"}
    assert loaded.unused == {"policy/Head/kernel"}


def test_a_wrong_shape_gives_the_path_and_both_shapes():
    source = PPONetworkParams(None, {"params": {"Dense_1": layer(size=3)}})
    with pytest.raises(ValueError, match=r"value/Dense_1/kernel .*\(2,\).*\(3,\)"):
        load_into(tree(), source)


def test_matching_nothing_is_an_error():
    with pytest.raises(ValueError, match="match nothing"):
        load_into(tree(), PPONetworkParams({"params": {"Other": layer()}}, None))
