"""What policies do on observations that are far from any in training."""

import dataclasses
import functools
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toy
import walker
from onnx_files import Net, expected, save, session

import ppo_freeze
from ppo_freeze.networks.residual import with_residual_scale
from ppo_freeze.store.policy import read_policy, write_policy

FROZEN = ["Encoder_0", "BCModel_0"]
STRANGE = np.float32(
    [
        [0.3, -0.2, -1, 0],  # a history of zeros
        [0.3, -0.2, 1, 1],  # upside down
        [300, -0.2, -1, -1],  # a spike
    ]
)


class Upright(toy.Point):
    """Its last two entries are like the vertical part of gravity: nearly always -1."""

    def _obs(self, place):
        return jnp.concatenate([place, 1e-4 * place**2 - 1])


def linear_base(path, inputs=4):
    net = Net()
    action = net.dense(net.Elu(net.dense("obs", inputs, 8)), 8, 2)
    return save(net.model({"obs": ["batch", inputs]}, {"action": action}), path)


def residual(base, **options):
    sizes = {"policy_hidden_layer_sizes": (8,), "value_hidden_layer_sizes": (8,)}
    return functools.partial(ppo_freeze.make_residual_networks, base=base, **sizes | options)


def clipped(obs, normalizer):
    return np.clip(obs, normalizer.mean - 5 * normalizer.std, normalizer.mean + 5 * normalizer.std)


@pytest.fixture(scope="module")
def repair(tmp_path_factory):
    """A folder with `base.onnx`, and a `run` that has put a residual on it."""
    folder = tmp_path_factory.mktemp("repair")
    factory = residual(linear_base(folder / "base.onnx"))
    toy.train(3, Upright(), network_factory=factory, freeze=FROZEN, out=folder / "run")
    return folder


def test_an_export_stays_within_the_bound_that_it_states(repair, cli):
    status, output, _ = cli("export", repair / "run")
    assert status == 0
    differences = expected("policy.onnx", obs=STRANGE) - expected(repair / "base.onnx", obs=STRANGE)
    assert 0 < abs(differences).max() <= 1 + 1e-4
    metadata = session("policy.onnx").get_modelmeta().custom_metadata_map
    assert metadata == {"ppo_freeze.residual_bound": "1.0"}
    assert toy.summary(repair / "run")["residual_bound"] == 1
    assert "adds at most 1 to" in output
    assert "adds at most 1 to" in cli("inspect", repair / "run")[1]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"lora": FROZEN}])
def test_an_export_states_no_bound_once_its_base_has_trained(repair, cli, options):
    """Not even after a second run, in which it was frozen."""
    toy.train(1, Upright(), init_from=repair / "run", network_factory=None, out="free", **options)
    toy.train(0, Upright(), init_from="free", network_factory=None, freeze=FROZEN, out="second")
    assert "the base has trained too" in " ".join(cli("export", "second")[1].split())
    assert session("policy.onnx").get_modelmeta().custom_metadata_map == {}
    assert "the base has trained too" in " ".join(cli("inspect", "free")[1].split())


def test_a_residual_sees_five_deviations_and_adds_a_tanh(repair):
    normalizer, variables, _ = read_policy(repair / "run", "run").weights
    first, last = (variables["params"]["ResidualPolicy_0"][f"Dense_{i}"] for i in (0, 1))
    base = expected(repair / "base.onnx", obs=STRANGE)
    seen = np.hstack([np.clip((STRANGE - normalizer.mean) / normalizer.std, -5, 5), base])
    hidden = np.asarray(jax.nn.swish(seen @ first["kernel"] + first["bias"]))
    actions = base + np.tanh(hidden @ last["kernel"] + last["bias"])
    policy = ppo_freeze.load_policy(repair / "run")
    np.testing.assert_allclose(policy(STRANGE), actions, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("normalized", [pytest.param(True, marks=pytest.mark.slow), False])
def test_the_bound_holds_for_any_weights_and_scale_and_on_a_broken_sensor(
    normalized, cli, tmp_path
):
    """The base reads none of the broken entries, and the residual's memory must outlive them."""
    base = linear_base(tmp_path / "base.onnx", inputs=2)
    factory = residual(base, residual_scale=1e3, residual_bound=0.25, memory="gru", memory_size=4)
    options = {"widen": True, "normalize_observations": normalized}
    toy.train(0, Upright(), network_factory=factory, out="run", **options)
    saved, random = read_policy("run", "run"), np.random.default_rng(0)
    modules = saved.weights.policy["params"]
    modules["ResidualPolicy_0"] = jax.tree.map(
        lambda x: random.normal(size=x.shape).astype(x.dtype), modules["ResidualPolicy_0"]
    )
    statistics = saved.weights.normalizer.replace(std=np.full(4, 0.5, np.float32))
    weights = saved.weights._replace(normalizer=statistics)
    write_policy(tmp_path / "wild", dataclasses.replace(saved, weights=weights))
    assert cli("export", "wild", "--tolerance=1e-2")[0] == 0
    assert cli("export", "wild", "--tolerance=1e-2", "--out=policy.jaxexport")[0] == 0
    in_jax = jax.export.deserialize(bytearray((tmp_path / "policy.jaxexport").read_bytes()))
    exported, policy = session("policy.onnx"), ppo_freeze.load_policy("wild")
    state, memory = policy.initial_state(), np.zeros((1, 4), np.float32)
    for reading in (np.nan, np.inf, -np.inf, 3e38, 0):
        obs = np.float32([[0.3, -0.2, reading, -reading]])
        ours, state = policy.step(obs[0], state)
        jaxs, _ = in_jax.call(obs, [memory])
        theirs, memory = exported.run(None, {"obs": obs, "state_0": memory})
        differences = np.vstack([ours, theirs, jaxs]) - expected(base, obs=obs[:, :2])
        np.testing.assert_allclose(abs(differences), 0.25, atol=1e-5)


def test_a_second_repair_keeps_the_first_ones_bound_unless_it_sets_another(repair, tmp_path):
    factory = residual(repair / "base.onnx", residual_bound=0.5)
    toy.train(0, Upright(), network_factory=factory, out=tmp_path / "first")
    again = {"init_from": tmp_path / "first", "network_factory": None}
    toy.train(0, Upright(), out=tmp_path / "kept", **again)
    toy.train(0, Upright(), out=tmp_path / "set", residual_bound=0.3, **again)
    assert toy.summary(tmp_path / "kept")["residual_bound"] == 0.5
    assert toy.summary(tmp_path / "set")["residual_bound"] == 0.3
    with pytest.raises(ValueError, match=r"saved with 0.3, and 2 would change"):
        toy.train(1, Upright(), resume=tmp_path / "set", residual_bound=2, network_factory=None)
    with pytest.raises(ValueError, match="`residual_bound`: the policy has no residual"):
        toy.ready(residual_bound=1)


def test_a_stored_residual_stays_unbounded_under_todays_factory(root, tmp_path):
    stored = root / "tests/data/format_2"
    run = shutil.copytree(stored / "imported", tmp_path / "run")
    recorded = json.loads((stored / "expected.json").read_text())["imported"]
    obs, options = np.float32(recorded["observations"]), read_policy(run, "run").description.options
    sizes = {name: x for name, x in options.items() if name.endswith("layer_sizes")}
    factory = residual(stored / "base.onnx", **sizes)
    loaded = ppo_freeze.load_policy(run, factory)
    np.testing.assert_allclose(loaded(obs), recorded["actions"], rtol=1e-5, atol=1e-5)
    with pytest.warns(UserWarning, match="saved with no bound"):
        make_policy, params, _ = toy.train(0, init_from=run, network_factory=factory)
    actions = make_policy(params, True)(obs, None)[0]
    np.testing.assert_allclose(actions, recorded["actions"], rtol=1e-5, atol=1e-5)

    toy.train(0, init_from=run, network_factory=None, residual_bound=0.01, out=tmp_path / "safe")
    safe = ppo_freeze.load_policy(tmp_path / "safe")
    base = make_policy((params[0], with_residual_scale(params[1], 0.0)), True)  # it had trained
    differences = safe(obs) - base(obs, None)[0]
    assert 0 < abs(differences).max() <= 0.01 + 1e-5
    assert read_policy(tmp_path / "safe", "run").description.clipped_except == []


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["student", "recurrent"])
def test_a_new_policy_acts_on_an_outlier_as_at_five_deviations(repair, tmp_path, kind):
    options = {
        "teacher": str(repair / "base.onnx"),
        "network_factory": functools.partial(toy.SMALL, distribution_type="normal"),
    }
    if kind == "recurrent":
        factory = functools.partial(ppo_freeze.make_recurrent_networks, memory_size=4)
        options = {"network_factory": factory}
    normalizer = toy.train(1, Upright(), out=tmp_path, **options)[1][0]
    normalizer = jax.tree.map(np.asarray, normalizer)
    policy = ppo_freeze.load_policy(tmp_path)
    far, near = (
        policy.step(obs, policy.initial_state(3))[0]
        for obs in (STRANGE, clipped(STRANGE, normalizer))
    )
    np.testing.assert_allclose(far, near, atol=2e-3)
    if kind == "student":  # as a base, and when it trains on, it still clips
        for start in {"init_from": tmp_path}, {"network_factory": residual(tmp_path)}:
            make_policy, params, _ = toy.train(0, Upright(), **{"network_factory": None} | start)
            np.testing.assert_allclose(make_policy(params, True)(STRANGE, None)[0], far, atol=1e-5)


@pytest.mark.slow
def test_a_network_for_a_robot_acts_on_a_history_of_zeros_as_at_five_deviations(tmp_path, cli):
    env = ppo_freeze.load_env(walker.write(tmp_path))
    normalizer = toy.train(1, env, physics="mujoco", out="run")[1][0]
    mean, std = normalizer.mean["state"], normalizer.std["state"]
    far = np.float32([np.zeros_like(mean), mean + 300 * std])
    near = np.float32(np.clip(far, mean - 5 * std, mean + 5 * std))
    assert cli("export", "run")[0] == 0
    actions = [expected("policy.onnx", state=obs) for obs in (far, near)]
    np.testing.assert_allclose(*actions, atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["run", "base.onnx"])
def test_widening_clips_the_new_entries_and_not_the_old(tmp_path, source):
    class Narrow(toy.Point):
        def _obs(self, place):
            return place

    normal = functools.partial(toy.SMALL, distribution_type="normal")
    linear_base(tmp_path / "base.onnx", inputs=2)
    if source == "run":
        toy.train(1, Narrow(), network_factory=normal, out=tmp_path / "run")
    options = {"init_from": tmp_path / source, "widen": True, "network_factory": None}
    normalizer = toy.train(2, Upright(), out=tmp_path / "wide", **options)[1][0]
    near = np.hstack([STRANGE[:, :2], clipped(STRANGE, normalizer)[:, 2:]])
    policy = ppo_freeze.load_policy(tmp_path / "wide")
    np.testing.assert_allclose(policy(STRANGE), policy(near), atol=2e-3)
    assert abs(policy(STRANGE)[2] - policy(STRANGE * [0.5, 1, 1, 1])[2]).max() > 1


def test_a_clone_acts_on_an_outlier_as_at_five_deviations(cli):
    place = np.random.default_rng(0).uniform(-1, 1, (400, 2)).astype(np.float32)
    obs = np.hstack([place, 1e-2 * place**2 - 1])
    np.savez("demos.npz", observations=obs, actions=-0.5 * place)
    options = "--epochs=2", "--validation-fraction=0", "--encoder-sizes=8"
    assert cli("bc", "--demos=demos.npz", "--out=clone", *options)[0] == 0
    near = np.clip(STRANGE, obs.mean(0) - 5 * obs.std(0), obs.mean(0) + 5 * obs.std(0))
    policy = ppo_freeze.load_policy("clone")
    np.testing.assert_allclose(policy(STRANGE), policy(near), atol=1e-3)


class Keyed(Upright):
    """The policy reads `state`. What only the critic reads has any shape."""

    def __init__(self, shape=()):
        super().__init__()
        self.shape = shape

    def _obs(self, place):
        return {"state": super()._obs(place), "other": jnp.full(self.shape, place[0])}


def test_a_residual_clips_the_same_in_an_env_with_other_keys(repair, cli):
    def score(env):
        status, output, _ = cli("eval", repair / "run", "--env", f"{__file__}:{env}")
        assert status == 0
        return next(line for line in output.splitlines() if "(standard" in line)

    assert score("Keyed") == score("Upright")
    factory = residual(repair / "base.onnx")
    toy.train(0, Keyed((3,)), network_factory=factory, out="keyed")
    assert cli("eval", "keyed", "--env", f"{__file__}:Keyed")[0] == 0
