"""Moved."""

from pathlib import Path

from ppo_freeze.importers.formats import Preview, format_of

TORCHSCRIPT, TORCH_CHECKPOINT = "TorchScript", "rsl_rl's checkpoint"


def identify(path: Path) -> tuple[str, str]:
    found = format_of(Preview.of(path))
    return found.name if found else "", ""
