import jax
import numpy as np
import onnxruntime
import optax
import pytest
import toy
from brax.training.networks import FeedForwardNetwork
from flax import nnx, traverse_util
from onnx_files import playground_policy, save

import ppo_freeze
from ppo_freeze.errors import UsageError
from ppo_freeze.store.policy import read_policy

OBS = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)
OWN = {"network_factory": toy.own_networks}


@pytest.fixture(scope="module")
def adapted():
    """A run's options, and its first and its last weights."""
    first = toy.train(0, **OWN)[1]
    options = OWN | {"lora": ["Encoder_0"], "lora_rank": 2, "freeze": ["BCModel_0"]}
    options |= {"optimizer": optax.adamw(1e-2, weight_decay=1), "restore_params": first}
    return options, first, toy.train(2, **options)[1]


def test_only_a_low_rank_change_reaches_a_selected_layer(adapted):
    options, first, last = adapted
    assert toy.same(toy.train(0, **options)[1], first)
    old, new = (traverse_util.flatten_dict(x[1]["params"], sep="/") for x in (first, last))
    moved = {name for name in old if not toy.same(old[name], new[name])}
    assert {x for x in moved if "Residual" not in x} == {
        f"Encoder_0/Dense_{i}/kernel" for i in (0, 1)
    }
    change = new["Encoder_0/Dense_1/kernel"] - old["Encoder_0/Dense_1/kernel"]
    assert np.linalg.matrix_rank(change, tol=1e-5) == 2


@pytest.mark.slow
def test_resuming_is_exact(adapted, tmp_path):
    options, _, last = adapted
    toy.train(1, out=tmp_path, **options)
    assert toy.same(toy.train(2, resume=tmp_path, run_evals=False, **options)[1], last)
    assert toy.same(read_policy(tmp_path, "run").weights.policy, last[1])


def test_an_import_is_exported_merged(cli, point, tmp_path):
    file = save(playground_policy(), tmp_path / "base.onnx")
    flags = f"--env={point}", f"--init-from={file}", "--lora=Encoder_0,BCModel_0", "--no-run-evals"
    assert cli("train", *flags, "--out=run")[0] == 0
    assert cli("export", "run", "--out=new.onnx")[0] == 0
    old, new = (read_policy(x, "run").weights.policy["params"] for x in (file, "run"))
    assert jax.tree.map(np.shape, old) == jax.tree.map(np.shape, {k: new[k] for k in old})
    action = onnxruntime.InferenceSession("new.onnx").run(None, {"obs": OBS[:1]})[0]
    np.testing.assert_allclose(action, ppo_freeze.load_policy("run")(OBS[:1]), atol=1e-5)
    assert abs(action - ppo_freeze.load_policy(file)(OBS[:1])).max() > 1e-4


@pytest.mark.slow
def test_an_nnx_layer_takes_an_adapter():
    def networks(*args, **options):
        graph = nnx.graphdef(nnx.Linear(4, 4, rngs=nnx.Rngs(0)))
        policy = FeedForwardNetwork(
            lambda key: nnx.state(nnx.Linear(4, 4, rngs=nnx.Rngs(key))),
            lambda _, state, obs: nnx.merge(graph, state)(obs),
        )
        return toy.SMALL(*args, **options).replace(policy_network=policy)

    first = toy.train(0, network_factory=networks)[1]
    options = {"restore_params": first, "lora": ["policy"], "lora_rank": 1}
    last = toy.train(1, network_factory=networks, **options)[1]
    assert np.linalg.matrix_rank(last[1]["kernel"][...] - first[1]["kernel"][...], tol=1e-5) == 1
    assert toy.same(last[1]["bias"], first[1]["bias"])


def frozen_by_label():
    labels = {"Encoder_0": "off", "BCModel_0": "on", "ResidualPolicy_0": "on"}
    return optax.multi_transform({"on": optax.adam(1e-3), "off": optax.set_to_zero()}, labels)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"freeze": ["Encoder_0"]}, "Encoder_0 is in both `freeze` and `lora`"),
        ({"unfreeze": {"Dense_1": 5}}, "both `unfreeze` and `lora`"),
        ({"lora": ["BatchNorm_0"]}, "no dense layer"),
        ({"lora": ["Encoder0"]}, "Did you mean 'Encoder_0'"),
        ({"optimizer": frozen_by_label()}, "never moves the adapters of policy/Encoder_0"),
    ],
)
def test_an_adapter_that_cannot_work_is_refused(options, message):
    with pytest.raises(UsageError, match=message):
        toy.ready(**OWN | {"lora": ["Encoder_0"]} | options)
