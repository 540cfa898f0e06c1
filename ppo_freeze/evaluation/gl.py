"""Finding an OpenGL that works without a screen, and getting frames from it."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Generator
from pathlib import Path
from typing import Any

from ppo_freeze.errors import RunError, UsageError

_RENDERER = Path(__file__).with_name("renderer.py")


def working_gl() -> str:
    """Returns the user's MUJOCO_GL, or else the first that draws a frame: the GPU's before
    software.
    """
    chosen = os.environ.get("MUJOCO_GL")
    usual = {"linux": ["egl", "osmesa", "glfw"], "darwin": ["cgl", "glfw"]}
    failures = []
    for name in [chosen] if chosen else usual.get(sys.platform, ["glfw"]):
        try:
            list(frames(name, "<mujoco/>", (16, 16), [({}, {})]))
        except RunError as error:
            failures.append(f"\n  {error}")
        else:
            return name
    first = f"MUJOCO_GL is {chosen}, which doesn't work. Unset it, or install" if chosen else ""
    raise UsageError(
        f"`video`: {first or 'no OpenGL works here. Install'} EGL or OSMesa (on Debian and Ubuntu: "
        f"apt install libosmesa6). A video that ends in .html needs no OpenGL.{''.join(failures)}"
    )


def frames(
    gl: str, model: Any, size: tuple[int, int], shots: list[Any]
) -> Generator[bytes, None, None]:
    """Returns the RGB of each shot as it is drawn. `renderer.render` describes the arguments."""
    length = size[0] * size[1] * 3
    with tempfile.TemporaryFile() as job, tempfile.TemporaryFile() as log:
        pickle.dump((model, size, shots), job)
        job.seek(0)
        command, variables = [sys.executable, "-P", str(_RENDERER)], {**os.environ, "MUJOCO_GL": gl}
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
    errors = [line for line in lines if line.partition(":")[0].lower().endswith("error")]
    return (errors or lines[-1:] or [f"exit status {status}"])[0].strip()[:200]
