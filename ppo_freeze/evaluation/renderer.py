"""A program that draws MuJoCo frames: a pickled job on its input, raw RGB on its output.

It has a process to itself, because MuJoCo chooses its OpenGL once, as it is imported, and because
a bad driver crashes. `video.py` runs it.
"""

import os
import pickle
import sys
from typing import Any, BinaryIO


def render(model: Any, size: tuple[int, int], shots: list[Any], out: BinaryIO) -> None:
    """Draws each shot: the fields of MuJoCo's data and of its camera. `model` may be MJCF text."""
    import mujoco

    mujoco.set_mju_user_warning(lambda message: None)  # or it writes MUJOCO_LOG.TXT
    model = mujoco.MjModel.from_xml_string(model) if isinstance(model, str) else model
    model.vis.global_.offwidth, model.vis.global_.offheight = size
    model.vis.quality.shadowsize = 0  # shadows and reflections are most of the work in software
    data, camera = mujoco.MjData(model), mujoco.MjvCamera()
    with mujoco.Renderer(model, width=size[0], height=size[1]) as renderer:
        for flag in (mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION):
            renderer.scene.flags[flag] = False
        for pose, view in shots:
            for name, value in pose.items():
                setattr(data, name, value)
            for name, value in view.items():
                setattr(camera, name, value)
            mujoco.mj_fwdPosition(model, data)
            renderer.update_scene(data, camera)
            out.write(renderer.render().tobytes())


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "wb") as frames:
        os.dup2(2, 1)  # so that nothing a library prints lands among the frames
        model, size, shots = pickle.load(sys.stdin.buffer)
        render(model, size, shots, frames)
