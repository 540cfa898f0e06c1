"""Clips as an MP4 or a GIF: side by side, each under its label, at the speed of real time.

A camera follows the robot, `renderer.py` draws each frame, and ffmpeg encodes them.
"""

import contextlib
import copy
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import mujoco
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ppo_freeze.console import Console, Progress, amount
from ppo_freeze.errors import RunError, UsageError, brief
from ppo_freeze.evaluation.poses import Clip, Pose, placed
from ppo_freeze.imports import require

Camera = dict[str, float | np.ndarray]  # fields of MuJoCo's free camera

_FRAMES_A_SECOND = 25  # roughly: frames are a whole number of env steps apart
_GAP = 4  # pixels between panels
_SHADE = (0, 0, 0, 170)  # behind a caption
_STEADYING_SECONDS = 1.0
_MARGIN = 1.2
_ROAMING = 1.8  # a robot that stays within this many of its own radii gets a still camera
_RENDERER = Path(__file__).with_name("renderer.py")
CODECS = {".mp4": "h264", ".gif": "gif"}
_INSTALL = "on Debian and Ubuntu: apt install ffmpeg; on macOS: brew install ffmpeg"


def video(
    model: mujoco.MjModel, clips: Mapping[str, Clip], size: tuple[int, int], suffix: str, gl: str
) -> bytes:
    """Returns the file's content.

    `size` is one panel's. A clip that ends first stays on its last pose.
    """
    interval = next(iter(clips.values())).interval
    stride = max(round(1 / (_FRAMES_A_SECOND * interval)), 1)
    last = max(len(clip.poses) for clip in clips.values()) - 1
    steps = range(0, last + stride, stride)
    views = cameras(model, list(clips.values()), size[0] / size[1])
    shots = []
    for step in steps:
        for clip, view in zip(clips.values(), views, strict=True):
            if _is_new(clip, step, stride):
                held = _held(clip, step)
                shots.append((clip.poses[held], view[held]))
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
        contextlib.closing(frames(gl, _staged(model), size, shots)) as drawn,
        Progress(Console(), len(steps)) as progress,
    ):
        return _encode(images(drawn, progress), whole, 1 / (stride * interval), suffix)


def _held(clip: Clip, step: int) -> int:
    return min(step, len(clip.poses) - 1)


def _is_new(clip: Clip, step: int, stride: int) -> bool:
    return step - stride < len(clip.poses) - 1


def _caption(panel: Image.Image, label: str, clip: Clip, step: int) -> None:
    """Writes the label at the top, and the time and the return so far at the bottom."""
    ended = "ended at " if clip.ended and step == len(clip.poses) - 1 else ""
    status = f"{ended}{step * clip.interval:.1f} s   return {amount(clip.returns[step])}"
    unit = max(min(panel.width // 24, panel.height // 18), 9)
    pad = unit // 3
    pen = ImageDraw.Draw(panel, "RGBA")

    font = ImageFont.load_default(unit)
    left, _, right, bottom = pen.textbbox((pad, pad), label, font, "la")
    pen.rectangle((left - pad, 0, right + pad, bottom + pad), fill=_SHADE)
    pen.text((pad, pad), label, "white", font, "la")

    font = ImageFont.load_default(round(unit * 0.8))
    corner = pad, panel.height - pad
    left, top, right, _ = pen.textbbox(corner, status, font, "ld")
    pen.rectangle((left - pad, top - pad, right + pad, panel.height), fill=_SHADE)
    pen.text(corner, status, "white", font, "ld")


def cameras(model: mujoco.MjModel, clips: Sequence[Clip], aspect: float) -> list[list[Camera]]:
    """Returns the fields of a free camera, at each pose of each clip.

    All clips are at the same scale.
    """
    moves = (model.body_weldid > 0) | (model.body_mocapid >= 0)
    geoms = moves[model.geom_bodyid] if moves[model.geom_bodyid].any() else slice(None)
    radii = model.geom_rbound[geoms]
    tracks = []  # each is [time, geom, 3]
    for clip in clips:
        tracks.append(np.array([data.geom_xpos[geoms].copy() for data in placed(model, clip)]))

    def reach(paths: list[np.ndarray], share: float) -> float:
        """Returns how far the geoms get from the point looked at, for that share of the time."""
        reaches = []
        for track, path in zip(tracks, paths, strict=True):
            distances = np.linalg.norm(track - path[:, None], axis=2) + radii
            reaches.append(float(np.quantile(distances.max(axis=1), share)))
        return max(reaches)

    following = [_steadied(_middle(track, axis=1), clips[0].interval) for track in tracks]
    centre = _middle(np.concatenate(tracks), axis=(0, 1))
    still = [np.broadcast_to(centre, path.shape) for path in following]
    # Not all of the time, or a dropped object would shrink the robot for the whole clip.
    paths, radius = following, reach(following, 0.9)
    whole = reach(still, 1)
    if whole < _ROAMING * radius:
        paths, radius = still, whole

    half_angle = np.arctan(np.tan(np.radians(model.vis.global_.fovy) / 2) * min(aspect, 1))
    *across, height = np.ptp(np.concatenate(tracks), axis=1).max(axis=0)
    flat = height < 0.1 * min(across)  # as a reacher or a swimmer is, which is best seen from above
    view = {
        "distance": _MARGIN * radius / np.sin(half_angle),
        "azimuth": 90,
        "elevation": -65 if flat else -20,
    }
    return [[{"lookat": point, **view} for point in path] for path in paths]


def _staged(model: mujoco.MjModel) -> mujoco.MjModel:
    """Returns a copy to draw. A plane has no edge in the physics, so a large one gets none here."""
    model = copy.copy(model)
    for geom in np.flatnonzero(model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE):
        size = model.geom_size[geom, :2]
        material = model.geom_matid[geom]
        if size.min() >= 10:
            if material >= 0 and not model.mat_texuniform[material]:
                model.mat_texrepeat[material] /= size
                model.mat_texuniform[material] = True
            size[:] = 0
    return model


def _middle(places: np.ndarray, axis: int | tuple[int, int]) -> np.ndarray:
    return (places.min(axis=axis) + places.max(axis=axis)) / 2


def _steadied(path: np.ndarray, interval: float) -> np.ndarray:
    """Returns a moving mean, so that the camera doesn't bob with the gait.

    It keeps both ends in place.
    """
    import pandas as pd  # slow to load, and most evaluations film nothing

    half = min(round(_STEADYING_SECONDS / interval / 2), len(path) - 1)
    padded = np.pad(path, ((half, half), (0, 0)), "reflect", reflect_type="odd")
    return pd.DataFrame(padded).rolling(2 * half + 1).mean().to_numpy()[2 * half :]


def working_gl() -> str:
    """Returns the user's MUJOCO_GL, or else the first that draws a frame, with the GPU's first."""
    chosen = os.environ.get("MUJOCO_GL")
    usual = {"linux": ["egl", "osmesa", "glfw"], "darwin": ["cgl", "glfw"]}
    names = [chosen] if chosen else usual.get(sys.platform, ["glfw"])
    failures = []
    for name in names:
        try:
            list(frames(name, "<mujoco/>", (16, 16), [({}, {})]))
        except RunError as error:
            failures.append(f"\n  {error}")
        else:
            return name
    advice = "no OpenGL works here. Install"
    if chosen:
        advice = f"MUJOCO_GL is {chosen}, which doesn't work. Unset it, or install"
    raise UsageError(
        f"`video`: {advice} EGL or OSMesa (on Debian and Ubuntu: "
        f"apt install libosmesa6). A video that ends in .html needs no OpenGL.{''.join(failures)}"
    )


def frames(
    gl: str, model: mujoco.MjModel | str, size: tuple[int, int], shots: list[tuple[Pose, Camera]]
) -> Generator[bytes, None, None]:
    """Yields the RGB of each shot as it is drawn. `renderer.render` describes the arguments."""
    length = size[0] * size[1] * 3
    with tempfile.TemporaryFile() as job, tempfile.TemporaryFile() as log:
        pickle.dump((model, size, shots), job)
        job.seek(0)
        command = [sys.executable, "-P", str(_RENDERER)]
        variables = {**os.environ, "MUJOCO_GL": gl}
        with subprocess.Popen(
            command, stdin=job, stdout=subprocess.PIPE, stderr=log, env=variables
        ) as process:
            assert process.stdout
            for _ in shots:
                frame = process.stdout.read(length)
                if len(frame) < length:
                    status = process.wait()
                    log.seek(0)
                    raise RunError(f"drawing with {gl} failed: {_cause(log.read(), status)}")
                yield frame


def _cause(log: bytes, status: int) -> str:
    """Returns the first exception, since cleaning up after it tends to raise others."""
    lines = log.decode(errors="replace").splitlines()
    if not lines:
        return f"exit status {status}"
    errors = [line for line in lines if line.partition(":")[0].lower().endswith("error")]
    cause = errors[0] if errors else lines[-1]
    return cause.strip()[:200]


def check_encoder(suffix: str) -> None:
    """Says what to install, unless a frame can be encoded."""
    require("video", "mediapy")
    if not shutil.which("ffmpeg"):
        raise UsageError(f"`video`: {suffix} needs ffmpeg on the PATH ({_INSTALL})")
    try:
        _encode([np.zeros((64, 64, 3), np.uint8)], (64, 64), 25, suffix)
    except RunError as error:
        raise UsageError(
            f"`video`: install an ffmpeg that can write {CODECS[suffix]} ({_INSTALL})\n  {error}"
        ) from None


def _encode(images: Iterable[np.ndarray], size: tuple[int, int], rate: float, suffix: str) -> bytes:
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
