"""Frames to an MP4 or a GIF, through ffmpeg."""

import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ppo_freeze.errors import RunError, UsageError, brief
from ppo_freeze.imports import require

CODECS = {".mp4": "h264", ".gif": "gif"}
_INSTALL = "on Debian and Ubuntu: apt install ffmpeg; on macOS: brew install ffmpeg"


def check_encoder(suffix: str) -> None:
    """Says what to install, unless a frame can be encoded."""
    require("video", "mediapy")
    if not shutil.which("ffmpeg"):
        raise UsageError(f"`video`: {suffix} needs ffmpeg on the PATH ({_INSTALL})")
    import numpy as np

    try:
        encode([np.zeros((64, 64, 3), np.uint8)], (64, 64), 25, suffix)
    except RunError as error:
        raise UsageError(
            f"`video`: install an ffmpeg that can write {CODECS[suffix]} ({_INSTALL})\n  {error}"
        ) from None


def encode(images: Iterable[Any], size: tuple[int, int], rate: float, suffix: str) -> bytes:
    """Returns the file's content.

    `size` is the width and height, and `rate` the frames a second.
    """
    import mediapy

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"video{suffix}")
        try:
            with mediapy.VideoWriter(path, size[::-1], codec=CODECS[suffix], fps=rate) as writer:
                for image in images:
                    writer.add_image(image)
            return path.read_bytes()
        except RunError:
            raise
        except (RuntimeError, OSError) as error:
            raise RunError(f"ffmpeg failed: {brief(error)}") from None
