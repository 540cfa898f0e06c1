"""Copies of a run's metrics, and histograms of its weights, for TensorBoard and W&B."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from ppo_freeze.errors import UsageError, brief
from ppo_freeze.options import is_plain
from ppo_freeze.params.tree import Tree, by_module, weights_of
from ppo_freeze.store.files import writing


class Board(Protocol):
    def log(self, step: int, metrics: Mapping[str, float]) -> None: ...
    def log_weights(self, step: int, params: Tree) -> None: ...
    def close(self) -> None: ...


class TensorBoard:
    """Events past `step`, which an earlier process wrote before it was stopped, are hidden."""

    def __init__(self, folder: Path, step: int) -> None:
        import tensorboardX

        with writing(folder):
            self._writer = tensorboardX.SummaryWriter(
                str(folder.absolute()), purge_step=step + 1, flush_secs=10
            )

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)

    def log_weights(self, step: int, params: Tree) -> None:
        for name, values in _by_module(params).items():
            self._writer.add_histogram(name, values, step, bins=64)

    def close(self) -> None:
        self._writer.close()


class WeightsAndBiases:
    """Each process is a run there. Those of one run folder share a group."""

    def __init__(self, project: str, group: str | None, settings: Mapping[str, Any]) -> None:
        import wandb

        self._histogram = wandb.Histogram
        config = {name: x for name, x in settings.items() if is_plain(x)}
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


def _by_module(params: Tree) -> dict[str, Any]:
    return {
        f"weights/{module}": np.concatenate([np.ravel(x.value) for x in leaves], dtype=np.float32)
        for module, leaves in by_module(weights_of(params)).items()
    }
