import functools

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
import toy
import walker
from brax.training.networks import FeedForwardNetwork
from flax import linen as nn
from onnx_files import Net, expected, observations, playground_policy, save, session

import ppo_freeze
from ppo_freeze.errors import UsageError
from ppo_freeze.sim.wrappers import core_of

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


@pytest.mark.slow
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
    gained = np.array([0, 0, 0, 0, 1, 1])
    assert (policy(OBS + 20 * gained) != policy(OBS + 21 * gained)).any()
    assert cli("export", "run", "--out=new.onnx")[0] == 0
    action = onnxruntime.InferenceSession("new.onnx").run(None, {"obs": OBS[:1]})[0]
    np.testing.assert_allclose(action, policy(OBS[:1]), atol=1e-5)


@pytest.mark.slow
def test_a_trained_residual_with_memory_gains_rows_in_the_middle(old, tmp_path):
    toy.train(1, network_factory=residual(old / "run", memory="gru", memory_size=4), out=tmp_path)
    options = {"init_from": tmp_path, "network_factory": None, "widen": True}
    make_policy, params, _ = toy.train(0, Sensing(), **options)
    new, was = make_policy(params, True), ppo_freeze.load_policy(tmp_path)
    before = was.step(OBS[:, :4], was.initial_state(8))[0]
    np.testing.assert_allclose(new.step(OBS, new.initial_state(8))[0], before, atol=1e-6)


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


TERMS = ["gravity", "joint_positions", "last_action"]  # 3, 4 and 4 numbers


@pytest.mark.parametrize(
    ("observation", "size", "columns"),
    [
        ({}, 11, np.r_[22:33]),
        ({"order": "newest_first"}, 11, np.r_[0:11]),
        ({"layout": "by_term"}, 11, np.r_[6:9, 17:21, 29:33]),
        ({"layout": "by_term", "order": "newest_first"}, 11, np.r_[0:3, 9:13, 21:25]),
        ({}, 22, np.r_[11:33]),  # it had a history of two
        ({}, 21, np.r_[0:7, 11:18, 22:29]),  # it had the history, and the last term is new
    ],
)
def test_a_narrower_policy_knows_the_newest_steps(tmp_path, observation, size, columns):
    file = walker.write(tmp_path, observation={"terms": TERMS, "history": 3} | observation)
    observer = core_of(ppo_freeze.load_env(file)).observer
    assert observer.columns_of(size) == columns.tolist()
    with pytest.raises(UsageError, match="takes 10 observations, and no number of the newest"):
        observer.columns_of(10)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "how", "layout", "newest"),
    [
        ("file.onnx", "base", "by_step", np.r_[22:33]),
        ("file.onnx", "init_from", "by_term", np.r_[6:9, 17:21, 29:33]),
        ("run", "init_from", "by_term", np.r_[6:9, 17:21, 29:33]),
    ],
)
def test_with_a_new_history_it_acts_on_the_newest_step(tmp_path, cli, name, how, layout, newest):
    file, quick = walker.write(tmp_path, observation={"terms": TERMS}), {"physics": "mujoco"}
    save(playground_policy(11, 4), tmp_path / "file.onnx")
    obs = np.random.default_rng(0).normal(size=(4, 33)).astype(np.float32)
    if name == "run":
        toy.train(1, ppo_freeze.load_env(file), out="run", **quick)
        assert cli("export", "run", "--out=run.onnx")[0] == 0
        before = session("run.onnx").run(None, {"state": obs[:, newest]})[0]
    else:
        before = expected("file.onnx", obs=obs[:, newest])
    options = {"init_from": name, "network_factory": None}
    options = {"network_factory": residual(name)} if how == "base" else options
    env = ppo_freeze.load_env(file, observation={"history": 3, "layout": layout})
    toy.train(0, env, widen=True, out="wide", **quick, **options)
    np.testing.assert_allclose(ppo_freeze.load_policy("wide")(obs), before, atol=1e-5)
    assert cli("export", "wide")[0] == 0
    (port,) = session("policy.onnx").get_inputs()
    np.testing.assert_allclose(expected("policy.onnx", **{port.name: obs}), before, atol=1e-5)


@pytest.mark.slow
def test_a_file_with_other_outputs_keeps_its_input_for_the_newest_step(tmp_path, cli):
    net = Net()
    outputs = {"action": net.dense("obs", 11, 4), "value": net.dense("obs", 11, 1)}
    save(net.model({"obs": [1, 11]}, outputs), tmp_path / "file.onnx")
    env = ppo_freeze.load_env(walker.write(tmp_path, observation={"terms": TERMS, "history": 3}))
    factory = residual("file.onnx", assume={"output": "action"})
    toy.train(0, env, widen=True, network_factory=factory, physics="mujoco", out="wide")
    assert cli("export", "wide")[0] == 0
    newest, older = observations(3, 11), observations(3, 22)
    for name in outputs:
        ours = expected("policy.onnx", name, obs=newest, new_observations=older)
        np.testing.assert_allclose(ours, expected("file.onnx", name, obs=newest), atol=1e-5)
