"""Clips side by side, each under its label, at the speed of real time."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ppo_freeze.console import Console, Progress, amount
from ppo_freeze.evaluation.camera import cameras, staged
from ppo_freeze.evaluation.encoder import encode
from ppo_freeze.evaluation.gl import frames
from ppo_freeze.evaluation.poses import Clip

_FRAMES_A_SECOND = 25  # roughly: frames are a whole number of env steps apart
_GAP = 4  # pixels between panels


def video(
    model: Any, clips: Mapping[str, Clip], size: tuple[int, int], suffix: str, gl: str
) -> bytes:
    """Returns the file's content.

    `size` is one panel's. A clip that ends first stays on its last pose.
    """
    interval = next(iter(clips.values())).interval
    stride = max(round(1 / (_FRAMES_A_SECOND * interval)), 1)
    last = max(len(clip.poses) for clip in clips.values()) - 1
    steps = range(0, last + stride, stride)
    views = cameras(model, list(clips.values()), size[0] / size[1])
    shots = [
        (clip.poses[_held(clip, step)], view[_held(clip, step)])
        for step in steps
        for clip, view in zip(clips.values(), views, strict=True)
        if _is_new(clip, step, stride)
    ]
    whole = len(clips) * (size[0] + _GAP) - _GAP, size[1]

    def images(drawn: Iterator[bytes], progress: Progress) -> Iterator[np.ndarray]:
        canvas = Image.new("RGB", whole, "white")
        for done, step in enumerate(steps, 1):
            for column, (label, clip) in enumerate(clips.items()):
                if _is_new(clip, step, stride):
                    panel = Image.frombytes("RGB", size, next(drawn))
                    _caption(panel, label, clip, _held(clip, step))
                    canvas.paste(panel, (column * (size[0] + _GAP), 0))
            yield np.asarray(canvas)
            progress.update(done, f"frame {done} of {len(steps)}")

    with (
        contextlib.closing(frames(gl, staged(model), size, shots)) as drawn,
        Progress(Console(), len(steps)) as progress,
    ):
        return encode(images(drawn, progress), whole, 1 / (stride * interval), suffix)


def _held(clip: Clip, step: int) -> int:
    return min(step, len(clip.poses) - 1)


def _is_new(clip: Clip, step: int, stride: int) -> bool:
    return step - stride < len(clip.poses) - 1


def _caption(panel: Image.Image, label: str, clip: Clip, step: int) -> None:
    """Writes the label at the top, and the time and the return so far at the bottom."""
    ended = "ended at " if clip.ended and step == len(clip.poses) - 1 else ""
    status = f"{ended}{step * clip.interval:.1f} s   return {amount(clip.returns[step])}"
    unit = max(min(panel.width // 24, panel.height // 18), 9)
    pen, pad = ImageDraw.Draw(panel, "RGBA"), unit // 3
    for text, y, anchor, scale in ((label, pad, "la", 1), (status, panel.height - pad, "ld", 0.8)):
        font = ImageFont.load_default(round(unit * scale))
        left, top, right, bottom = pen.textbbox((pad, y), text, font, anchor)
        edges = (0, bottom + pad) if anchor == "la" else (top - pad, panel.height)
        pen.rectangle((left - pad, edges[0], right + pad, edges[1]), fill=(0, 0, 0, 170))
        pen.text((pad, y), text, "white", font, anchor)
