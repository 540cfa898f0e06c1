"""The one list of the formats that we read, and reading a path in whichever it is."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ppo_freeze.errors import UsageError
from ppo_freeze.importers import brax, sniffing
from ppo_freeze.importers.assumptions import Imported


def _read_onnx(path: Path, assume: Mapping[str, Any]) -> Imported:
    from ppo_freeze.importers.onnx.policy import read  # only now, since onnx is slow to import

    return read(path, assume)


# By what `sniffing` takes a path for.
READERS: dict[str, Callable[[Path, Mapping[str, Any]], Imported]] = {
    sniffing.ONNX: _read_onnx,
    sniffing.FOLDER: brax.read_folder,
    sniffing.PICKLE: brax.read_params,
}
READABLE = "an ONNX file, a run folder or checkpoint, or Brax's checkpoint folder or pickle"


def import_policy(path: Path, assume: Mapping[str, Any]) -> Imported:
    """Reads a path by its content, whatever its name. `assume` is checked already."""
    kind, advice = sniffing.identify(path)
    if kind not in READERS:
        raise UsageError(f"{path} seems to be {kind}. {advice}".strip() + f"\n  We read {READABLE}")
    return READERS[kind](path, assume)
