import os
import struct
import sys

import jax
import numpy as np
import pytest
import toy
from tensorboardX.proto.event_pb2 import Event
from toy import STRIDE

from ppo_freeze.errors import RunError
from ppo_freeze.store.boards import TensorBoard


def events(folder):
    """A record is its length, a checksum, the event and a checksum."""
    for file in sorted(folder.iterdir()):
        data = file.read_bytes()
        while data:
            (size,) = struct.unpack("<Q", data[:8])
            yield Event.FromString(data[12 : 12 + size])
            data = data[16 + size :]


def test_tensorboard_gets_the_curves_and_a_histogram_for_each_module(tmp_path, at_full_size):
    toy.train(2, out=tmp_path, tensorboard=True, num_evals=2)
    _, params, _ = toy.train(3, resume=tmp_path)
    seen = list(events(tmp_path / "tensorboard"))
    values = {(event.step, x.tag): x for event in seen for x in event.summary.value}
    for row in toy.rows(tmp_path):
        step = row.pop("env_steps")
        assert {name: values[step, name].simple_value for name in row} == pytest.approx(row)
    layer = jax.device_get(params[1]["params"]["hidden_0"])
    histogram = values[3 * STRIDE, "weights/policy/hidden_0"].histo
    assert histogram.num == sum(histogram.bucket) == 4 * 16 + 16
    assert histogram.sum == pytest.approx(np.sum(layer["kernel"]) + np.sum(layer["bias"]), abs=1e-4)
    assert [event.step for event in seen if event.HasField("session_log")] == [0, 2 * STRIDE + 1]
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_tensorboard_names_a_full_disk(tmp_path, monkeypatch):
    monkeypatch.setattr("tensorboardX.record_writer.open_file", lambda _: open("/dev/full", "wb"))  # noqa: SIM115
    with pytest.raises(RunError, match="No space left"):
        TensorBoard(tmp_path, 0)


def test_wandb_gets_the_config_metrics_and_histograms_offline(tmp_path, monkeypatch):
    import wandb

    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "DIR": tmp_path}.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    _, _, metrics = toy.train(2, wandb="legs", num_evals=2)
    wandb.teardown()
    (log,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    wanted = "legs", "unroll_length", "weights/value/hidden_0", str(metrics["eval/episode_reward"])
    assert [text for text in wanted if text.encode() not in log.read_bytes()] == []


def test_what_a_board_needs_is_named(monkeypatch):
    with pytest.raises(ValueError, match="needs `out`"):
        toy.train(1, tensorboard=True)
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(ValueError, match=r"pip install '\.\[wandb\]'"):
        toy.train(1, wandb="legs")
