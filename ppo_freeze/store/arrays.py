"""A folder of arrays in Orbax's format, with a JSON record of what they are."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from brax.training.types import UInt64

from ppo_freeze.errors import UsageError, brief
from ppo_freeze.params.tree import to_numpy
from ppo_freeze.store.version import FORMAT_VERSION, check_version


class DamagedError(UsageError):
    """A checkpoint is not as it was written."""


def write_arrays(folder: Path, tree: Any) -> None:
    _checkpointer().save(folder.absolute(), _on_host(tree))
    for note in folder.glob("commit_success.txt"):
        note.write_text("Checkpoint commit was successful\n")  # Orbax adds the absolute path


def read_arrays(folder: Path) -> Any:
    """Dicts and lists of NumPy arrays, whatever devices they were saved from."""
    checkpointer, folder = _checkpointer(), folder.absolute()
    try:
        layout = checkpointer.metadata(folder).item_metadata
        as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), layout)
        return checkpointer.restore(folder, ocp.args.PyTreeRestore(restore_args=as_numpy))
    except Exception as error:  # TensorStore raises plain Exception
        raise DamagedError(f"{folder} is damaged: {brief(error)}") from error


def write_recorded(record_file: Path, tree: Any, record: Mapping[str, Any]) -> None:
    """Writes the arrays beside `record_file`, which also gets a digest of each file."""
    folder = record_file.parent
    write_arrays(folder, tree)
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    digests = {path.relative_to(folder).as_posix(): _digest(path) for path in files}
    whole = {"format_version": FORMAT_VERSION, **record, "sha256": digests}
    record_file.write_text(json.dumps(whole, indent=1) + "\n")


def read_record(record_file: Path) -> dict[str, Any]:
    try:
        record = json.loads(record_file.read_bytes())
        version = int(record["format_version"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DamagedError(f"{record_file} is damaged: {brief(error)}") from error
    check_version(version, record_file)
    return record


def read_recorded(record_file: Path) -> tuple[Any, dict[str, Any]]:
    """The arrays and their record, if every file is as it was written."""
    record, folder = read_record(record_file), record_file.parent
    for name, digest in record["sha256"].items():
        if not (folder / name).is_file() or _digest(folder / name) != digest:
            raise DamagedError(f"{folder} is damaged: {name} is missing or has changed")
    return read_arrays(folder), record


def _on_host(tree: Any) -> Any:
    """Brax's counter turns its leaves back into JAX arrays, so it goes as a plain dict."""

    def plain(node: Any) -> Any:
        return jax.tree.map(to_numpy, vars(node) if isinstance(node, UInt64) else node)

    return jax.tree.map(plain, tree, is_leaf=lambda node: isinstance(node, UInt64))


def _checkpointer() -> ocp.Checkpointer:
    """One that waits for no other process, since each reads and writes on its own."""
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
