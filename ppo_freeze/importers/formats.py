"""The one list of the formats that we read, and reading a path in whichever it is."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ppo_freeze.errors import UsageError
from ppo_freeze.importers import brax, sniffing
from ppo_freeze.importers.assumptions import Imported
from ppo_freeze.imports import require


def _read_onnx(path: Path, assume: Mapping[str, Any]) -> Imported:
    from ppo_freeze.importers.onnx.policy import read  # only now, since onnx is slow to import

    return read(path, assume)


def _read_torchscript(path: Path, assume: Mapping[str, Any]) -> Imported:
    _require_torch(path, sniffing.TORCHSCRIPT)
    from ppo_freeze.importers.pytorch.script import read

    return read(path, assume)


def _read_rsl_rl(path: Path, assume: Mapping[str, Any]) -> Imported:
    _require_torch(path, sniffing.TORCH_CHECKPOINT)
    from ppo_freeze.importers.pytorch.rsl_rl import read

    return read(path, assume)


def _require_torch(path: Path, kind: str) -> None:
    try:
        require("torch", "torch")
    except UsageError as error:
        raise UsageError(f"{path} is {kind}, but {error}") from None


# By what `sniffing` takes a path for.
READERS: dict[str, Callable[[Path, Mapping[str, Any]], Imported]] = {
    sniffing.ONNX: _read_onnx,
    sniffing.TORCHSCRIPT: _read_torchscript,
    sniffing.TORCH_CHECKPOINT: _read_rsl_rl,
    sniffing.FOLDER: brax.read_folder,
    sniffing.PICKLE: brax.read_params,
}
READABLE = (
    "an ONNX file, TorchScript, rsl_rl's checkpoint, a run folder or checkpoint, "
    "or Brax's checkpoint folder or pickle"
)


def import_policy(path: Path, assume: Mapping[str, Any]) -> Imported:
    """Reads a path by its content, whatever its name. `assume` is checked already."""
    kind, advice = sniffing.identify(path)
    if kind not in READERS:
        raise UsageError(f"{path} seems to be {kind}. {advice}".strip() + f"\n  We read {READABLE}")
    return READERS[kind](path, assume)
