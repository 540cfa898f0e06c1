"""Reading `brax.io.model.save_params` files without running whatever they name."""

import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from brax.training.acme import running_statistics
from brax.training.types import UInt64

from ppo_freeze.errors import UsageError, brief
from ppo_freeze.params.tree import PPONetworkParams

MAX_BYTES = 2**33


def _jax_array(make: Callable[..., Any], args: Any, state: Any, _: Any) -> np.ndarray:
    array = make(*args)
    array.__setstate__(state)
    return array


_NUMPY = {
    (f"numpy.{core}.{module}", name): getattr(getattr(np._core, module), name)  # type: ignore[attr-defined]
    for core in ("core", "_core")
    for module, name in [
        ("multiarray", "_reconstruct"),
        ("multiarray", "scalar"),
        ("numeric", "_frombuffer"),
    ]
}
_ALLOWED: dict[tuple[str, str], Any] = {
    **_NUMPY,
    ("numpy", "ndarray"): np.ndarray,
    ("numpy", "dtype"): lambda code, *_: _numeric_dtype(code),
    ("jax._src.array", "_reconstruct_array"): _jax_array,
    ("flax.core.frozen_dict", "FrozenDict"): dict,
    ("brax.training.types", "UInt64"): UInt64,
    ("brax.training.agents.ppo.losses", "PPONetworkParams"): PPONetworkParams,
    **{
        (running_statistics.__name__, name): getattr(running_statistics, name)
        for name in ("RunningStatisticsState", "NormalizationMode")
    },
}


def read_pickle(path: Path) -> Any:
    if path.stat().st_size > MAX_BYTES:
        raise UsageError(f"{path} is larger than the limit of {MAX_BYTES >> 30} GiB for a pickle")
    try:
        with path.open("rb") as file:
            return _Unpickler(file).load()
    except UsageError as error:
        raise UsageError(f"{path} is refused: {error}") from None
    except Exception as error:  # unpickling other bytes can raise anything
        raise UsageError(
            f"{path} is no pickle from brax.io.model.save_params: {brief(error)}"
        ) from error


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED:
            raise UsageError(
                f"it names {module}.{name}; only arrays and Brax's containers are read"
            )
        return _ALLOWED[module, name]


def _numeric_dtype(code: str) -> np.dtype[Any]:
    if np.dtype(code).kind not in "biuf":
        raise UsageError(f"it holds an array of {np.dtype(code).name}, not of numbers")
    return np.dtype(code, copy=True)
