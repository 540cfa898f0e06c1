"""The export command, on saved policies with random weights and normalizers."""

import dataclasses
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
import toy
from brax.training import distribution
from brax.training.acme import running_statistics
from brax.training.agents.ppo.networks import PPONetworks
from brax.training.networks import ACTIVATION, FeedForwardNetwork

from ppo_freeze import load_policy
from ppo_freeze.export import agreement as check
from ppo_freeze.imports import load_object
from ppo_freeze.networks.description import Description
from ppo_freeze.networks.modules import BaseSpec
from ppo_freeze.onnx.from_jax import rules
from ppo_freeze.store.config_file import config_text
from ppo_freeze.store.policy import SavedPolicy, read_policy, write_policy
from ppo_freeze.store.weights import Weights

MEAN, STD = 5, 3  # about those of every key but pixels
KEYED = {"state": (4,), "extra": (3,), "secret": (6,)}
CAMERAS = {"pixels/left": (11, 9, 3), "pixels/right": (8, 8, 1), "state": (4,), "secret": (6,)}
LOW, HIGH = (-0.5, -1.0), (0.25, 2.0)
SMALL = {"policy_hidden_layer_sizes": [8, 8]}
NO_ACTIVATIONS = {"compact", "logsumexp", "one_hot"}  # in Brax's table, though no MLP can use them


def save(kind, options, shapes=(4,), *, factory=None, path="saved", normalize=True, **record):
    rng = np.random.default_rng(0)

    def weight(place, x):
        if around := {"mean": MEAN, "std": STD, "var": 2, "scale": 2, "bound": 9}.get(
            place[-1].key
        ):
            return rng.uniform(around - 1, around + 1, x.shape).astype(np.float32)
        fan_in = np.prod(x.shape[:-1]) if x.ndim > 1 else 4
        return (rng.normal(size=x.shape) / np.sqrt(fan_in)).astype(np.float32)

    def statistic(around):
        def one(shape):
            return rng.uniform(around - 1, around + 1, shape).astype(np.float32)

        if isinstance(shapes, dict):
            return {key: one(x) for key, x in shapes.items() if not key.startswith("pixels/")}
        return one(shapes)

    description = Description(kind, options, shapes, 2, normalize)
    init = description.build(factory).policy_network.init
    policy = jax.tree.map_with_path(weight, jax.eval_shape(init, jax.random.PRNGKey(0)))
    normalizer = running_statistics.RunningStatisticsState(
        mean=statistic(MEAN), std=statistic(STD), count=np.float32(9), summed_variance=statistic(2)
    )
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    write_policy(Path(path), SavedPolicy(Weights(normalizer, policy, None), description, **record))


def observations(shapes, size=100, name=""):
    if isinstance(shapes, dict):
        return {key: observations(shape, size, key) for key, shape in shapes.items()}
    rng, shape = np.random.default_rng(list(name.encode())), (size, *shapes)
    drawn = rng.random(shape) if name.startswith("pixels/") else rng.normal(MEAN, STD, shape)
    return drawn.astype(np.float32)


def run_onnx(obs, inputs=("obs",)):
    session = onnxruntime.InferenceSession("policy.onnx")
    assert [each.name for each in session.get_inputs()] == list(inputs)
    feed = {name: obs[name] for name in inputs} if isinstance(obs, dict) else {inputs[0]: obs}
    return session.run(None, feed)[0]


def run_jax(obs):
    return jax.export.deserialize(bytearray(Path("policy.jaxexport").read_bytes())).call(obs)


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5)


@pytest.fixture
def exported(cli):
    """Exports `saved`, holds onnxruntime to `load_policy`, and gives the actions."""

    def run(shapes=(4,), inputs=("obs",), flags=(), factory=None, path="saved"):
        status, _, errors = cli("export", path, *flags)
        assert (status, errors) == (0, "")
        obs = observations(shapes)
        actions = run_onnx(obs, inputs)
        assert_close(actions, load_policy(path, factory, best="--best" in flags)(obs))
        assert actions.std(axis=0).min() > 1e-3
        return actions

    return run


def base(squash="tanh", **options):
    spec = BaseSpec(4, 2, (8,), "elu", squash, LOW, HIGH)
    return {"spec": dataclasses.asdict(spec), **options}


@pytest.mark.parametrize("activation", sorted(ACTIVATION.keys() - NO_ACTIVATIONS))
def test_every_activation_is_exported(exported, activation):
    options = {"policy_hidden_layer_sizes": [8], "activation": activation}
    save("brax_mlp_unsquashed", options)  # so that no saturated tanh hides a difference
    exported()


@pytest.mark.parametrize("activation", sorted(NO_ACTIVATIONS))
def test_the_rest_of_braxs_table_makes_no_network(cli, activation):
    with pytest.raises((TypeError, IndexError, AttributeError)):
        save("brax_mlp", {**SMALL, "activation": activation})


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("brax_mlp", {"distribution_type": "tanh_normal"}),
        ("brax_mlp", {"distribution_type": "normal", "noise_std_type": "log"}),
        ("brax_mlp", {"distribution_type": "normal", "state_dependent_std": True}),
        ("brax_mlp", {"distribution_type": "normal", "mean_clip_scale": 0.3}),
    ],
)
def test_each_distribution_gives_its_mode(exported, kind, options):
    save(kind, SMALL | options)
    exported()


@pytest.mark.parametrize("squash", ["tanh", "softsign", "none"])
def test_a_cloned_base_takes_its_own_statistics_along(exported, squash):
    save("base", base(squash), normalize=False)
    exported()


def test_a_residuals_sum_is_clipped_to_the_bases_bounds(exported):
    save("base", base(policy_hidden_layer_sizes=[32], activation="linear"))
    actions = exported()
    assert (tuple(actions.min(axis=0)), tuple(actions.max(axis=0))) == (LOW, HIGH)
    assert ((actions > LOW) & (actions < HIGH)).any(axis=0).all()


@pytest.mark.parametrize(
    ("kind", "options", "inputs"),
    [
        ("brax_mlp", {**SMALL, "policy_obs_key": "extra"}, ["extra"]),
        ("base", base(**SMALL, policy_obs_key="extra"), ["extra", "state"]),
        ("base", base(policy_obs_key="extra"), ["state"]),
    ],
)
def test_only_the_keys_that_the_action_depends_on_are_inputs(exported, kind, options, inputs):
    save(kind, {**options, "value_obs_key": "secret"}, KEYED)
    exported(KEYED, inputs)


def test_an_observation_may_be_named_action(exported):
    shapes = {"action": (2,), "state": (4,)}
    save("brax_mlp", {**SMALL, "policy_obs_key": "action"}, shapes)
    exported(shapes, ["action"])
    assert onnx.load("policy.onnx").graph.output[0].name == "next_action"


@pytest.mark.parametrize(
    "options",
    [
        {"policy_obs_key": "state", "normalise_channels": True, "cnn_max_pool": True},
        {"cnn_global_pool": "spatial_softmax", "cnn_activation": "elu", "cnn_padding": "valid"},
        {"cnn_global_pool": "none", "distribution_type": "normal", "mean_clip_scale": 2.0},
        {"cnn_global_pool": "max"},
    ],
)
def test_braxs_vision_networks_are_exported(exported, options):
    layers = {"cnn_output_channels": [4, 5], "cnn_kernel_size": [4, 2], "cnn_stride": [2, 1]}
    save("brax_vision", SMALL | layers | options | {"value_obs_key": "secret"}, CAMERAS)
    exported(CAMERAS, ["pixels/left", "pixels/right", *["state"] * ("policy_obs_key" in options)])


def test_the_bundled_ant_takes_any_batch_size_and_the_command_describes_it(cli):
    status, output, _ = cli("export", "ant")
    assert status == 0
    assert "obs float32[batch, 27]" in output and "action float32[batch, 8]" in output
    assert float(output.split("largest difference")[1].split()[0]) < 1e-5
    model = onnx.load("policy.onnx")
    assert (model.ir_version, [each.version for each in model.opset_import]) == (7, [13])
    obs = check.draw(read_policy("ant", "run"), "obs", (1000, 27), np.random.default_rng(1))
    expected = np.asarray(load_policy("ant")(obs))
    for size in (1, 27, 1000):
        assert_close(run_onnx(obs[:size]), expected[:size])


@pytest.mark.parametrize("source", ["checkpoint", "params.pkl"])
@pytest.mark.parametrize(
    "sample", ["ppo_brax0142", "ppo_normal_dict_brax0142", "bc_brax0142", "ppo_brax0121"]
)
def test_what_brax_saved_gives_braxs_own_actions(cli, samples, sample, source):
    unrecorded = "normal" in sample and source == "params.pkl"
    flags = ["--assume", "activation=tanh"] * unrecorded
    assert cli("export", samples / sample / source, *flags)[0] == 0
    for name in ("expected.npz", "expected_wide.npz"):
        expected = np.load(samples / sample / name)
        key, inputs = ("obs", ["obs"]) if "obs" in expected else ("obs_state", ["state"])
        assert_close(run_onnx(expected[key], inputs), expected["action"])


def test_a_runs_config_supplies_its_own_network_and_best_picks_the_checkpoint(exported, root):
    path = "run/checkpoints/{}/policy".format
    factory, task = toy.own_networks, {"env": "any"}
    save("custom", {}, factory=factory, path=path(1), task=task, score=2.0)
    save("custom", {}, factory=factory, path=path(2), task=task, score=1.0, normalize=False)
    config = {"network_factory": f"{root}/tests/toy.py:own_networks"}
    Path("run/config.toml").write_text(config_text(config))
    best = exported(flags=["--best"], factory=factory, path="run")
    Path("policy.onnx").unlink()
    assert not np.allclose(best, exported(factory=factory, path="run"))


def test_the_pixel_example_is_exported_once_its_network_is_named(cli, exported, root):
    path, spec = root / "envs/beacon_pretrained", f"{root}/envs/beacon.py:make_networks"
    status, _, errors = cli("export", path)
    assert status == 2 and "--network-factory" in errors
    shapes = {"pixels/top": (12, 12, 2), "state": (4,)}
    exported(shapes, ["pixels/top"], ["--network", spec], load_object(spec, "network"), path)


def networks_around(function):
    def factory(observation_size, action_size, preprocess_observations_fn):
        policy = FeedForwardNetwork(
            lambda key: {"params": {"kernel": jnp.zeros((4, 4))}},
            lambda _, variables, obs: function(obs) @ variables["params"]["kernel"] / 10,
        )
        return PPONetworks(policy, None, distribution.NormalTanhDistribution(action_size))

    return factory


sorting = networks_around(jnp.sort)
mixing = networks_around(lambda obs: obs - obs.mean(axis=0))
undefined = networks_around(lambda obs: jnp.log(-jnp.abs(obs)))
blind = networks_around(jnp.ones_like)
embedding = networks_around(lambda obs: jnp.arange(9.0)[obs])


def own(name):
    save("custom", {}, factory=globals()[name])
    return "export", "saved", "--network", f"{__file__}:{name}"


def test_a_primitive_with_no_translation_is_named_and_jaxs_format_takes_it(cli):
    command = own("sorting")
    status, _, errors = cli(*command)
    assert status == 2 and "'sort'" in errors and "--out policy.jaxexport" in errors
    assert cli(*command, "--out", "policy.jaxexport")[0] == 0
    for size in (1, 7):
        obs = observations((4,), size)
        assert_close(run_jax(obs), load_policy("saved", sorting)(obs))


def test_jaxs_format_takes_a_dict_of_the_keys_that_are_read(cli):
    save("base", base(**SMALL, policy_obs_key="extra", value_obs_key="secret"), KEYED)
    assert cli("export", "saved", "--out", "policy.jaxexport")[0] == 0
    obs = observations(KEYED)
    assert_close(run_jax({key: obs[key] for key in ("state", "extra")}), load_policy("saved")(obs))


@pytest.mark.parametrize(
    ("name", "out", "expected", "message"),
    [
        ("mixing", "new/policy.onnx", 1, "for a batch of 64"),
        ("mixing", "policy.jaxexport", 1, "for a batch of 64"),
        ("undefined", "policy.onnx", 1, "not finite"),
        ("blind", "policy.onnx", 2, "depends on no observation"),
        ("embedding", "policy.onnx", 2, "doesn't run on float32"),
    ],
)
def test_a_policy_that_fails_leaves_no_file(cli, tmp_path, name, out, expected, message):
    status, _, errors = cli(*own(name), "--out", out)
    assert status == expected and message in errors
    assert [path.name for path in tmp_path.iterdir()] == ["saved"]


def test_a_wrong_translation_is_caught_unless_it_is_within_the_tolerance(cli, monkeypatch):
    save("brax_mlp", SMALL)
    monkeypatch.setitem(rules._NODES, "tanh", "Erf")
    status, _, errors = cli("export", "saved")
    assert status == 1 and "--tolerance" in errors and not Path("policy.onnx").exists()
    assert cli("export", "saved", "--tolerance", 0.5)[0] == 0


def test_the_check_draws_from_the_normalizer_or_else_from_the_bases_statistics(cli):
    save("base", base())
    saved = read_policy("saved", "run")
    fresh = saved.weights._replace(normalizer=running_statistics.init_state(jnp.zeros(4)))
    for policy, mean in [
        (saved, saved.weights.normalizer.mean),
        (dataclasses.replace(saved, weights=fresh), fresh.policy["constants"]["Encoder_0"]["mean"]),
    ]:
        drawn = check.draw(policy, "obs", (100_000, 4), np.random.default_rng(0))
        np.testing.assert_allclose(drawn.mean(axis=0), mean, atol=0.08)


def test_an_existing_file_and_an_unknown_suffix_are_refused(cli):
    Path("policy.onnx").write_text("mine")
    status, _, errors = cli("export", "ant")
    assert status == 2 and "exists" in errors and Path("policy.onnx").read_text() == "mine"
    status, _, errors = cli("export", "ant", "--out", "policy.tflite")
    assert status == 2 and ".onnx, .pt, .jaxexport" in errors


@pytest.mark.parametrize(
    ("library", "out", "extra"),
    [
        ("onnx", "p.onnx", "export"),
        ("onnxruntime", "p.onnx", "export"),
        ("flatbuffers", "p.jaxexport", "export"),
        ("torch", "p.pt", "torch"),
    ],
)
def test_a_missing_extra_names_the_install_command(cli, monkeypatch, library, out, extra):
    monkeypatch.setitem(sys.modules, library, None)
    status, _, errors = cli("export", "ant", "--out", out)
    assert status == 2 and library in errors and f"pip install '.[{extra}]'" in errors
