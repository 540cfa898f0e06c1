import functools

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
import toy
from brax.training.networks import FeedForwardNetwork
from flax import linen as nn
from onnx_files import playground_policy, save

import ppo_freeze
from ppo_freeze.errors import UsageError

OBS = np.random.default_rng(0).normal(size=(8, 6)).astype(np.float32)


class Sensing(toy.Point):
    """Two more entries, which lie from 19 to 21."""

    def _obs(self, place):
        return jnp.concatenate([super()._obs(place), 20 + place])


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """A trained run, and a file."""
    folder = tmp_path_factory.mktemp("old")
    toy.train(1, out=folder / "run")
    save(playground_policy(), folder / "file.onnx")
    return folder


def residual(base, **options):
    sizes = {"policy_hidden_layer_sizes": (8,), "value_hidden_layer_sizes": (8,)}
    return functools.partial(ppo_freeze.make_residual_networks, base=base, **sizes | options)


def test_old_statistics_stay_while_new_ones_learn_across_a_resume(old, tmp_path):
    options = {"init_from": old / "run", "widen": True, "network_factory": None}
    toy.train(1, Sensing(), out=tmp_path, **options)
    resumed = toy.train(2, Sensing(), resume=tmp_path, run_evals=False, **options)[1]
    assert toy.same(resumed, toy.train(2, Sensing(), **options)[1])
    before = toy.train(0, init_from=old / "run")[1][0]
    assert toy.same((resumed[0].mean[:4], resumed[0].std[:4]), (before.mean, before.std))
    np.testing.assert_allclose(resumed[0].mean[4:], 20, atol=0.5)
    assert (resumed[0].std[4:] < 1).all()
    assert resumed[1]["params"]["hidden_0"]["kernel"][4:].all()


@pytest.mark.parametrize("name", ["run", "file.onnx"])
@pytest.mark.parametrize("how", ["init_from", "base"])
def test_at_step_0_it_acts_as_before_and_without_the_option_is_told_of_it(old, name, how):
    options = {"init_from": old / name, "network_factory": None}
    options = {"network_factory": residual(old / name)} if how == "base" else options
    make_policy, params, _ = toy.train(0, Sensing(), widen=True, **options)
    action = make_policy(params, True)(OBS, jax.random.PRNGKey(0))[0]
    np.testing.assert_allclose(action, ppo_freeze.load_policy(old / name)(OBS[:, :4]), atol=1e-6)
    with pytest.raises(UsageError, match="set `widen`"):
        toy.train(0, Sensing(), **options)


@pytest.mark.parametrize("how", ["init_from", "base"])
@pytest.mark.slow
def test_a_widened_import_learns_to_read_the_new_entries_and_is_exported(old, how, cli):
    options = {"init_from": old / "file.onnx", "network_factory": None}
    if how == "base":
        options = {"network_factory": residual(old / "file.onnx")}
    toy.train(1, Sensing(), widen=True, freeze=["Encoder_0", "BCModel_0"], out="run", **options)
    policy = ppo_freeze.load_policy("run")
    assert (policy(OBS) != policy(OBS + np.array([0, 0, 0, 0, 1, 1]))).any()
    assert cli("export", "run", "--out=new.onnx")[0] == 0
    action = onnxruntime.InferenceSession("new.onnx").run(None, {"obs": OBS[:1]})[0]
    np.testing.assert_allclose(action, policy(OBS[:1]), atol=1e-5)


@pytest.mark.slow
def test_a_trained_residual_with_memory_gains_rows_in_the_middle(old, tmp_path):
    toy.train(1, network_factory=residual(old / "run", memory="gru", memory_size=4), out=tmp_path)
    options = {"init_from": tmp_path, "network_factory": None, "widen": True}
    make_policy, params, _ = toy.train(0, Sensing(), **options)
    new, was = make_policy(params, True), ppo_freeze.load_policy(tmp_path)
    expected = was.step(OBS[:, :4], was.initial_state(8))[0]
    np.testing.assert_allclose(new.step(OBS, new.initial_state(8))[0], expected, atol=1e-6)


def test_what_cannot_be_widened_is_refused(old):
    def normed(size, *args, **options):
        module = nn.Sequential([nn.LayerNorm(), nn.Dense(4)])
        policy = FeedForwardNetwork(
            lambda key: module.init(key, jnp.zeros(size)), lambda _, x, obs: module.apply(x, obs)
        )
        return toy.SMALL(size, *args, **options).replace(policy_network=policy)

    first = toy.train(0, network_factory=normed)[1]
    with pytest.raises(UsageError, match="straight into a dense layer"):
        toy.ready(Sensing(), network_factory=normed, restore_params=first, widen=True)
    with pytest.raises(UsageError, match="no policy is loaded that takes fewer"):
        toy.ready(init_from=old / "run", widen=True)
    with pytest.raises(UsageError, match="reads the new entries, and it is frozen"):
        toy.ready(Sensing(), init_from=old / "run", widen=True, freeze=["policy/hidden_0"])
