"""Policies that Brax saved: checkpoint folders and pickles."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ppo_freeze.errors import UsageError
from ppo_freeze.importers.assumptions import Imported
from ppo_freeze.importers.brax_config import describe_saved
from ppo_freeze.importers.brax_pickle import read_pickle
from ppo_freeze.store.arrays import read_arrays
from ppo_freeze.store.weights import as_weights


def read_folder(path: Path, assume: Mapping[str, Any]) -> Imported:
    return _imported(read_arrays(path), path, assume)


def read_params(path: Path, assume: Mapping[str, Any]) -> Imported:
    return _imported(read_pickle(path), path, assume)


def _imported(tree: Any, path: Path, assume: Mapping[str, Any]) -> Imported:
    try:
        weights = as_weights(tree)
    except UsageError as error:
        raise UsageError(f"{path} holds no policy: {error}") from None
    return Imported(weights, *describe_saved(path, weights, assume))
