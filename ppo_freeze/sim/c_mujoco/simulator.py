"""Stepping rows of NumPy arrays with `mujoco.batch`. Nothing here is traced."""

import contextlib
import os
import threading
from collections.abc import Iterator, Sequence

import mujoco
import numpy as np
from mujoco.batch import Batch, SimulationError

# MuJoCo prints a warning only while its count is 0, and a blow-up restarts the counts at 0 or 1.
_QUIET = 2


def thread_count() -> int:
    """Returns the number of cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class Simulator:
    """Steps any number of envs of one model. Its results depend on its arguments alone.

    Attributes:
        inputs: the fields of the data that it is given.
        varying: the fields of the model that it is given for each env.
    """

    def __init__(
        self, model: mujoco.MjModel, inputs: Sequence[str], varying: Sequence[str]
    ) -> None:
        self.model, self.inputs, self.varying = model, inputs, varying
        self._batches: dict[int, _Envs] = {}
        self._lock = threading.Lock()  # each of JAX's devices calls from a thread of its own

    def __call__(
        self, data: np.ndarray, models: np.ndarray, steps: int, outputs: Sequence[str]
    ) -> np.ndarray:
        """Returns the `outputs` after that many steps, or after `mj_forward` for none.

        In each array a row is one env's fields, side by side. An env in which MuJoCo warned or
        failed gets NaN, where MuJoCo itself would restart it or drop contacts, and go on.
        """
        with self._lock:
            if len(data) not in self._batches:
                self._batches[len(data)] = _Envs(self.model, len(data), self.varying)
            envs = self._batches[len(data)]
            envs.set_models(models)
            batch = envs.batch
            results = [batch.bind(name) for name in outputs]
            for field, values in _columns(list(map(batch.bind, self.inputs)), data):
                field[...] = values
            batch.warning[..., 1] = _QUIET
            with contextlib.suppress(SimulationError):  # `status` says in which envs
                if steps:
                    batch.step(nstep=steps)
                else:
                    batch.forward()
            rows = np.concatenate([x.reshape(len(data), -1) for x in results], 1, dtype=data.dtype)
            warned = (batch.warning[..., 1] != _QUIET).any(axis=1)
            rows[warned | (batch.status != 0) | envs.invalid] = np.nan
            return rows


class _Envs:
    """A batch, and the model that each of its envs last had."""

    def __init__(self, model: mujoco.MjModel, size: int, varying: Sequence[str]) -> None:
        self.batch = Batch(model, size, min(thread_count(), size))
        self.invalid = np.zeros(size, bool)  # MuJoCo rejected the env's model
        self._fields = list(map(self.batch.expand, varying))
        self._last = np.full((size, sum(x[0].size for x in self._fields)), np.nan, np.float32)

    def set_models(self, models: np.ndarray) -> None:
        """Gives each env its fields. What follows from them is derived only where they changed."""
        changed = (models != self._last).any(axis=1)
        if not changed.any():
            return
        self._last = models.copy()
        self._write(changed)
        with contextlib.suppress(SimulationError):
            self.batch.set_const(changed)
        self.invalid[changed] = self.batch.status[changed] != 0
        self._write(changed)  # where the env gives a derived constant itself, that one holds

    def _write(self, changed: np.ndarray) -> None:
        for field, values in _columns(self._fields, self._last):
            field[changed] = values[changed]


def _columns(fields: list[np.ndarray], rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Returns each field with its part of the rows, in its own shape."""
    start = 0
    for field in fields:
        stop = start + field[0].size
        yield field, rows[:, start:stop].reshape(field.shape)
        start = stop
