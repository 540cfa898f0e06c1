"""Copies of a run's metrics, and histograms of its weights, for TensorBoard and W&B."""

import hashlib
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from ppo_freeze.config.options import is_plain
from ppo_freeze.errors import UsageError, brief
from ppo_freeze.params.tree import Tree, by_module, weights_of
from ppo_freeze.store.files import writing

_SECONDS_BETWEEN_FLUSHES = 10
_LONGEST_GROUP = 128  # W&B refuses more characters


class Board(Protocol):
    def log(self, step: int, metrics: Mapping[str, float]) -> None: ...
    def log_weights(self, step: int, params: Tree) -> None: ...
    def close(self) -> None: ...


class TensorBoard:
    """Events past `step`, which an earlier process wrote before it was stopped, are hidden.

    It writes in the caller's thread, since `SummaryWriter` hangs once a write fails in its own.
    """

    def __init__(self, folder: Path, step: int) -> None:
        from tensorboardX import event_file_writer, summary
        from tensorboardX.proto.event_pb2 import Event, SessionLog

        self._folder, self._summary, self._event, self._flushed_at = folder, summary, Event, 0.0
        with writing(folder):
            folder.mkdir(exist_ok=True)
            self._writer = event_file_writer.EventsWriter(str(folder.absolute() / "events"))
        self._write(step + 1, session_log=SessionLog(status=SessionLog.START))

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        values = [self._summary.scalar(name, x).value[0] for name, x in metrics.items()]
        self._write(step, summary={"value": values})

    def log_weights(self, step: int, params: Tree) -> None:
        modules = _by_module(params).items()
        values = [self._summary.histogram(name, x, bins=64).value[0] for name, x in modules]
        self._flushed_at = 0.0  # an evaluation shows at once
        self._write(step, summary={"value": values})

    def close(self) -> None:
        with writing(self._folder):
            self._writer.close()

    def _write(self, step: int, **content: Any) -> None:
        now = time.time()
        with writing(self._folder):
            self._writer.write_event(self._event(wall_time=now, step=step, **content))
            if now - self._flushed_at > _SECONDS_BETWEEN_FLUSHES:
                self._writer.flush()
                self._flushed_at = now


class WeightsAndBiases:
    """Each process is a run there. Those of one run folder share a group."""

    def __init__(self, project: str, group: str | None, settings: Mapping[str, Any]) -> None:
        import wandb

        self._histogram = wandb.Histogram
        config = {name: x for name, x in settings.items() if is_plain(x)}
        group = group and _shortened(group)
        try:
            self._run = wandb.init(project=project, group=group, config=config, reinit="create_new")
        except wandb.Error as error:
            raise UsageError(f"`wandb`: {brief(error)}") from None

    def log(self, step: int, metrics: Mapping[str, Any]) -> None:
        self._run.log(dict(metrics), step=step)

    def log_weights(self, step: int, params: Tree) -> None:
        self.log(step, {name: self._histogram(x) for name, x in _by_module(params).items()})

    def close(self) -> None:
        self._run.finish(exit_code=int(sys.exception() is not None))


def _shortened(group: str) -> str:
    """Returns a name that W&B takes: a long path's end, after a digest of all of it."""
    if len(group) <= _LONGEST_GROUP:
        return group
    start = f"{hashlib.sha256(group.encode(errors='replace')).hexdigest()[:8]}..."
    return start + group[len(start) - _LONGEST_GROUP :]


def _by_module(params: Tree) -> dict[str, Any]:
    return {
        f"weights/{module}": np.concatenate([np.ravel(x.value) for x in leaves], dtype=np.float32)
        for module, leaves in by_module(weights_of(params)).items()
    }
