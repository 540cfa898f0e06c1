"""Opening a PyTorch file, with its size and its checksums checked first."""

import pickle
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch

from ppo_freeze.errors import UsageError
from ppo_freeze.importers.onnx.file import check_size, refusing
from ppo_freeze.importers.pytorch.vetting import vetted_archive
from ppo_freeze.importers.sniffing import TO_ONNX

_DAMAGED = "it is damaged or cut short"


def load_module(path: Path) -> Any:
    """Returns a TorchScript module in evaluation mode. Its methods are yet to be vetted."""
    _check_archive(path)
    with refusing(_DAMAGED):
        archive = vetted_archive(path)
    with refusing("it is damaged, or needs operators that torch lacks"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.jit.load(archive, map_location="cpu").eval()


def load_checkpoint(path: Path) -> Any:
    """Returns what `torch.save` wrote, if that is only tensors and plain containers."""
    _check_archive(path)
    with refusing(_DAMAGED), warnings.catch_warnings(), path.open("rb") as file:
        warnings.simplefilter("ignore")
        try:
            return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            named = re.search(r"GLOBAL (\S{1,100})", str(error))
            if not named:
                raise UsageError(f"{_DAMAGED}, or holds more than tensors. {TO_ONNX}") from None
            raise UsageError(
                f"it names {named[1]}, and only tensors and plain containers are read. {TO_ONNX}"
            ) from None


def _check_archive(path: Path) -> None:
    """Compares the checksums, since torch doesn't, and would read damaged weights silently."""
    check_size(path.stat().st_size, "reading it")
    if not zipfile.is_zipfile(path):  # the format before PyTorch 1.6
        return
    with refusing(_DAMAGED), zipfile.ZipFile(path) as archive:
        check_size(sum(member.file_size for member in archive.infolist()), "its contents")
        if all(member.CRC or not member.file_size for member in archive.infolist()):
            for name in filter(None, [archive.testzip()]):
                raise UsageError(f"it is damaged: {name} fails its checksum. Download it again")
