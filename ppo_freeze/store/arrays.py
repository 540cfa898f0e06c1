"""A folder of arrays in Orbax's format, with a JSON record of what they are."""

import contextlib
import functools
import hashlib
import json
import logging
import re
import sys
import tempfile
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from brax.training.types import UInt64

from ppo_freeze.errors import UsageError, brief
from ppo_freeze.params.tree import to_numpy
from ppo_freeze.store.migrations import FORMAT_VERSION, check_version

# Orbax takes other paths for patterns or URLs, and TensorStore rewrites or refuses some.
_PLAIN_PATH = re.compile(r"(?!.*\.__lock)[\w ./+=,@-]*")


class DamagedError(UsageError):
    """A checkpoint is not as it was written."""


def write_arrays(folder: Path, tree: Any) -> None:
    """Writes through a link, so that Orbax neither sees the parent's name nor makes it again."""
    folder.parent.mkdir(exist_ok=True)
    _hide_repeated_errors()
    with _linked({"parent": folder.parent}) as links:
        _checkpointer().save(links / "parent" / folder.name, _on_host(tree))
    for note in folder.glob("commit_success.txt"):
        note.write_text("Checkpoint commit was successful\n")  # Orbax adds the absolute path


def read_arrays(folder: Path) -> Any:
    """Dicts and lists of NumPy arrays, whatever devices they were saved from."""
    checkpointer = _checkpointer()
    with _readable(folder.resolve()) as path:
        try:
            layout = checkpointer.metadata(path).item_metadata
            as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), layout)
            return checkpointer.restore(path, ocp.args.PyTreeRestore(restore_args=as_numpy))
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
    """Returns the arrays and their record, if every file is as it was written."""
    record, folder = read_record(record_file), record_file.parent
    for name, digest in record["sha256"].items():
        if not (folder / name).is_file() or _digest(folder / name) != digest:
            raise DamagedError(f"{folder} is damaged: {name} is missing or has changed")
    return read_arrays(folder), record


def _readable(folder: Path) -> contextlib.AbstractContextManager[Path]:
    """Returns a context with the folder, or with links to its files if Orbax would misread it.

    Where Orbax wrote under a name like `a[1]`, the arrays are only in its process's subfolder.
    """
    unmerged = [] if (folder / "manifest.ocdbt").exists() else [*folder.glob("ocdbt.process_0/*")]
    if not unmerged and _PLAIN_PATH.fullmatch(str(folder)):
        return contextlib.nullcontext(folder)
    return _linked({path.name: path for path in [*folder.iterdir(), *unmerged]})


@contextlib.contextmanager
def _linked(targets: Mapping[str, Path]) -> Iterator[Path]:
    """Gives a temporary folder with a plain path, which holds a link to each target."""
    parent = None if _PLAIN_PATH.fullmatch(tempfile.gettempdir()) else "/tmp"
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        for name, target in targets.items():
            Path(folder, name).symlink_to(target.absolute())
        yield Path(folder)


@functools.cache
def _hide_repeated_errors() -> None:
    """Hides the tracebacks that background threads print for a failed write, which also raises.

    Orbax logs one, and each of TensorStore's other writes finds its event loop closed, even later.
    """
    report = sys.unraisablehook

    def report_others(unraisable: Any) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            report(unraisable)

    sys.unraisablehook = report_others
    logging.getLogger("absl").addFilter(lambda record: not _is_orbax_traceback(record))


def _is_orbax_traceback(record: logging.LogRecord) -> bool:
    """Goes by the frames, since the record names absl's own file if its logger was made early."""
    frames = traceback.extract_tb(record.exc_info[2]) if record.exc_info else []
    return any("orbax" in Path(frame.filename).parts for frame in frames)


def _on_host(tree: Any) -> Any:
    """Brax's counter turns its leaves back into JAX arrays, so it goes as a plain dict."""

    def plain(node: Any) -> Any:
        return jax.tree.map(to_numpy, vars(node) if isinstance(node, UInt64) else node)

    return jax.tree.map(plain, tree, is_leaf=lambda node: isinstance(node, UInt64))


def _checkpointer() -> ocp.Checkpointer:
    """Returns a checkpointer that waits for no other process, since each reads and writes alone."""
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
