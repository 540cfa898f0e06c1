"""Makes the README's moving picture: the Go1 before and after its repair.

It is the video of `ppo-freeze eval`, made small enough for a page.
"""

import argparse
import io
import sys
import tempfile
from pathlib import Path
from typing import Any

from PIL import Image

from benchmarks import ROOT
from benchmarks.options import absolute, add_places, use_menagerie
from benchmarks.processes import command
from benchmarks.results import Results

MOST_BYTES, PANEL, MILLISECONDS_A_FRAME = 1_500_000, "320x240", 80


def add_options(parser: argparse.ArgumentParser) -> None:
    add_places(parser, "models")
    text = "a finished run of the README's repair"
    parser.add_argument("--go1", type=absolute, required=True, metavar="RUN", help=text)
    parser.add_argument("--seed", type=int, default=0, help="decides the episode that is filmed")
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--out", type=absolute, default=ROOT / "docs", metavar="DIR")


def run(options: argparse.Namespace, results: Results) -> None:
    use_menagerie(options)
    content = film(options.go1, options)
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "go1.gif").write_bytes(content)
    results.add("film", "go1", {"bytes": len(content)})


def film(run: Path, options: argparse.Namespace) -> bytes:
    """Returns the command's video as a GIF, with fewer frames and as many colours as fit."""
    import mediapy

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "video.mp4")
        flags = ["--video", path, "--video-size", PANEL, "--video-seconds", options.seconds]
        command(["eval", run, *flags, "--episodes", 2, "--seed", options.seed], Path(folder, "log"))
        video: Any = mediapy.read_video(path)
    stride = max(round(video.metadata.fps * MILLISECONDS_A_FRAME / 1000), 1)
    frames = [Image.fromarray(frame) for frame in video[::stride]]
    duration = round(1000 * stride / video.metadata.fps)
    for colours in (128, 64, 32, 16):
        palette, file = frames[0].quantize(colours), io.BytesIO()
        first, *rest = (x.quantize(palette=palette, dither=Image.Dither.NONE) for x in frames)
        first.save(file, "GIF", save_all=True, append_images=rest, duration=duration, loop=0)
        if file.tell() < MOST_BYTES:
            return file.getvalue()
    sys.exit(f"error: the GIF has over {MOST_BYTES:,} bytes. Give fewer --seconds")
