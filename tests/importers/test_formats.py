"""What it takes to add a format: a row of the table, and a reader that gives a JAX function."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from onnx_files import observations, session

from ppo_freeze import export_policy, load_policy
from ppo_freeze.errors import UsageError, refusing
from ppo_freeze.importers import formats
from ppo_freeze.importers.imported import from_function, reading
from ppo_freeze.store.policy import read_policy

SHAPES = {"mean": (4,), "w0": (4, 8), "b0": (8,), "w1": (8, 2), "b1": (2,)}


def read_npz(path, assume):
    with reading(path, assume, takes=["policy_obs_key"]), refusing("it is damaged"):
        arrays = dict(np.load(path))

        def act(obs):
            hidden = jax.nn.elu((obs - arrays["mean"]) @ arrays["w0"] + arrays["b0"])
            return jnp.tanh(hidden @ arrays["w1"] + arrays["b1"])

        return from_function(act, len(arrays["w0"]), assume)


@pytest.fixture
def arrays(tmp_path, monkeypatch):
    row = formats.Format("an MLP's npz", lambda file: file.has_member(r"w0\.npy"), read_npz)
    monkeypatch.setattr(formats, "FORMATS", [row, *formats.FORMATS])
    monkeypatch.chdir(tmp_path)
    generator = np.random.default_rng(0)
    arrays = {name: generator.standard_normal(shape) for name, shape in SHAPES.items()}
    np.savez("mlp.npz", **arrays)
    return arrays


def test_a_row_of_the_table_makes_a_format_load_and_export(arrays):
    obs = observations(5, 4)
    hidden = (obs - arrays["mean"]) @ arrays["w0"] + arrays["b0"]
    expected = np.tanh(np.where(hidden > 0, hidden, np.expm1(hidden)) @ arrays["w1"] + arrays["b1"])
    np.testing.assert_allclose(load_policy("mlp.npz")(obs), expected, atol=1e-5)
    export_policy("mlp.npz", "mlp.onnx")
    (exported,) = session("mlp.onnx").run(None, {"obs": obs})
    np.testing.assert_allclose(exported, expected, atol=1e-5)


def test_a_function_s_layers_become_the_base_s_modules(arrays):
    saved = read_policy("mlp.npz", "base")
    params = saved.weights.policy["params"]
    assert jax.tree.map(np.shape, params) == {
        "Encoder_0": {"Dense_0": {"kernel": (4, 8), "bias": (8,)}},
        "BCModel_0": {"Dense_0": {"kernel": (8, 2), "bias": (2,)}},
    }
    np.testing.assert_allclose(params["BCModel_0"]["Dense_0"]["kernel"], arrays["w1"], rtol=1e-6)
    assert saved.description.graph.high == [1, 1]


def test_a_reader_s_errors_name_the_file(arrays):
    np.savez("part.npz", w0=arrays["w0"])
    with pytest.raises(UsageError, match=r"part\.npz: it is damaged: KeyError"):
        load_policy("part.npz")


def test_an_error_lists_each_format_of_the_table(tmp_path):
    (tmp_path / "notes").write_text("no policy")
    with pytest.raises(UsageError, match="seems to be text") as refusal:
        load_policy(tmp_path / "notes")
    for each in formats.FORMATS:
        assert each.name in str(refusal.value)
