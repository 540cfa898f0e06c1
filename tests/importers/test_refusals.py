"""Files that can't be used: each gives a short error that says why."""

import io
import os
import sys
import zipfile

import h5py
import numpy as np
import onnx
import pytest
from onnx_files import Net, playground_policy, save


def zipped(*names):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, b"")
    return buffer.getvalue()


def hdf5():
    h5py.File(buffer := io.BytesIO(), "w").close()
    return buffer.getvalue()


def graph(action, inputs=None, **outputs):
    net = Net()
    made = {"action": action(net)} | {name: make(net) for name, make in outputs.items()}
    return net.model(inputs or {"obs": [1, 4]}, made).SerializeToString()


def declaring_a_huge_weight():
    model = playground_policy()
    model.graph.initializer[0].dims[:] = [2**20, 2**20]
    return model.SerializeToString()


WHOLE = playground_policy().SerializeToString()
FILES = {
    "seems to be empty": b"",
    "a Stable-Baselines3 model. Export the policy to ONNX": zipped("data", "policy.pth"),
    "(npz)": zipped("w.npy"),
    "zip file that is damaged": zipped("m/data.pkl")[:40],
    "an HDF5 file": hdf5(),
    "a safetensors file": (128).to_bytes(8, "little") + b'{"w":{}}',
    "JSON text": b'{"kernel": [1]}',
    "a Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
    "a web page": b"\n\n<!DOCTYPE html>\n<html>",
    "damaged or cut short": WHOLE[: len(WHOLE) // 2],
    "is no ONNX model": np.random.default_rng(0).bytes(500),
    "its weights would take 4,096.0 GiB": declaring_a_huge_weight(),
    "its input obs would take": graph(lambda net: net.Relu("obs"), {"obs": [1, 2**40]}),
    "constants that it computes would take": graph(
        lambda net: net.Add("obs", net.ConstantOfShape([2**20, 2**20, 4]))
    ),
    "its tensor Expand_0_0 would take": graph(lambda net: net.Expand("obs", [2**30, 4])),
    "the operator Det,": graph(lambda net: net.Det(net.Reshape("obs", [2, 2]))),
    "it has clip, which is not supported": graph(
        lambda net: net.GRU("obs", net.random(1, 6, 4), net.random(1, 6, 2), clip=1.0),
        {"obs": [1, 1, 4]},
    ),
    "it may be first or second": graph(
        lambda net: net.Add("obs", "memory"),
        {"obs": [1, 4], "memory": [1, 4]},
        first=lambda net: net.Tanh("obs"),
        second=lambda net: net.Relu("obs"),
    ),
    "carries it to the next step: none fits": graph(
        lambda net: net.GRU("obs", net.random(1, 6, 4), net.random(1, 6, 2), "", "", "start"),
        {"obs": [1, 1, 4], "start": [1, 1, 2]},
    ),
    "only the batch may be left open": graph(lambda net: net.Relu("obs"), {"obs": ["n", "t", 4]}),
    "is discrete": graph(lambda net: net.ArgMax("obs", axis=1)),
    "onnxruntime and the ONNX standard pad differently": graph(
        lambda net: net.MaxPool("obs", kernel_shape=[3], dilations=[2], auto_pad="SAME_UPPER"),
        {"obs": [1, 1, 7]},
    ),
    "holds NaNs": graph(lambda net: net.MatMul("obs", np.nan * net.random(4, 2))),
    "its MatMul node": graph(lambda net: net.MatMul("obs", net.random(5, 2))),
}


def refusal(cli, *arguments):
    status, _, error = cli(*arguments)
    assert status == 2 and len(error.splitlines()) <= 3 and len(error) < 500, error
    return error


@pytest.mark.parametrize("message", FILES)
def test_a_file_that_cannot_be_read_says_why(message, cli, tmp_path):
    (tmp_path / "policy.onnx").write_bytes(FILES[message])
    error = refusal(cli, "inspect", "policy.onnx")
    assert message in error
    assert ("seems to be" in error) == ("We read an ONNX file" in error)


@pytest.mark.parametrize("members", [["m/data.pkl"], ["m/data.pkl", "m/constants.pkl"]])
def test_without_torch_its_files_say_what_to_install(members, cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    (tmp_path / "policy.pt").write_bytes(zipped(*members))
    assert "pip install '.[torch]'" in refusal(cli, "inspect", "policy.pt")


def test_an_enormous_file_is_refused_by_its_size(cli):
    os.truncate(save(playground_policy(), "policy.onnx"), 2**33)
    assert "8.0 GiB, past the limit of 1 GiB" in refusal(cli, "inspect", "policy.onnx")


def test_weights_beside_the_file_must_be_there_and_whole(cli, tmp_path):
    apart = {"save_as_external_data": True, "location": "p.data", "size_threshold": 0}
    save(playground_policy(), "p.onnx", **apart)
    model = onnx.load("p.onnx", load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = "../p.data"
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/p.onnx").write_bytes(model.SerializeToString())
    assert "outside" in refusal(cli, "inspect", "inner/p.onnx")
    os.truncate("p.data", 100)
    assert "p.data, which is cut short" in refusal(cli, "inspect", "p.onnx")
    os.remove("p.data")
    assert "p.data, which must lie beside it" in refusal(cli, "inspect", "p.onnx")


@pytest.mark.parametrize("command", ["train --base", "train --init-from", "eval"])
def test_a_policy_of_the_wrong_sizes_is_refused(command, cli, point):
    words = *command.split(), "p.onnx", "--env", point
    save(playground_policy(inputs=5), "p.onnx")
    assert "takes 5 observations and gives 2 actions, but the env has 4" in refusal(cli, *words)
    save(playground_policy(actions=3), "p.onnx")
    assert "gives 3 actions, but the env has 2" in refusal(cli, *words)
