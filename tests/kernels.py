"""Running a loop's code on a batch of envs. Results are shaped like the first arguments."""

import ctypes
import subprocess
from pathlib import Path

import jax
import numpy as np

from ppo_freeze.sim.fused import build, cuda

ON_THE_HOST = """
#include "step.h"
extern "C" void run(const Buffers* b, int size) { for (int i = 0; i < size; ++i) step_env(*b, i); }
"""


def cuda_on_the_host(loop, args, folder):
    (folder / "step.h").write_text(cuda.sources(loop)["step.h"])
    (folder / "host.cc").write_text(ON_THE_HOST)
    include = f"-I{Path(cuda.__file__).parent}"
    command = ["c++", "-shared", "-fPIC", include, "host.cc", "-o", "host.so"]
    subprocess.run(command, cwd=folder, check=True)
    results = [np.zeros_like(x) for x in args[: len(loop.outputs)]]
    pointers = np.array([x.ctypes.data for x in args + results], np.uintp)
    ctypes.CDLL(folder / "host.so").run(pointers.ctypes, len(args[0]))
    return results


def on_the_cpu(loop, args, folder):
    build.compile_library(loop, build.cpu_target(), folder / "kernel.so")
    handler = ctypes.CDLL(folder / "kernel.so").FusedStep
    jax.ffi.register_ffi_target(folder.name, jax.ffi.pycapsule(handler), "cpu")
    return jax.ffi.ffi_call(folder.name, args[: len(loop.outputs)])(*args)
