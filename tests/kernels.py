"""Running a function's kernel on a batch of envs. Results are shaped like the first arguments."""

import ctypes
import subprocess
from pathlib import Path

import jax
import numpy as np

from ppo_freeze.sim.fused import build, cuda
from ppo_freeze.sim.fused.opaque import opaque_engines
from ppo_freeze.sim.fused.program import Region, program_of

ON_THE_HOST = """
#include "step.h"
extern "C" void run(const Buffers* b, int size) { for (int i = 0; i < size; ++i) step_env(*b, i); }
"""


def trace(function, shapes):
    with opaque_engines():
        closed = jax.make_jaxpr(function)(*shapes)
    jaxpr, constants = closed.jaxpr, dict(zip(closed.jaxpr.constvars, closed.consts, strict=True))
    region = Region(str(id(jaxpr)), "step", jaxpr.eqns, constants, jaxpr.invars, jaxpr.outvars)
    return program_of(region)


def compile_library(program, target, library):
    with build.compiling({library: program}, target, print) as wait:
        wait()


def cuda_on_the_host(program, args, folder):
    (folder / "step.h").write_text(cuda.sources(program)["step.h"])
    (folder / "host.cc").write_text(ON_THE_HOST)
    include = f"-I{Path(cuda.__file__).parent}"
    command = ["c++", "-shared", "-fPIC", include, "host.cc", "-o", "host.so"]
    subprocess.run(command, cwd=folder, check=True)
    results = [np.zeros_like(x) for x in args[: len(program.outputs)]]
    pointers = np.array([x.ctypes.data for x in results + args], np.uintp)
    ctypes.CDLL(folder / "host.so").run(pointers.ctypes, len(args[0]))
    return results


def on_the_cpu(program, args, folder):
    compile_library(program, build.cpu_target(), folder / "kernel.so")
    handler = ctypes.CDLL(folder / "kernel.so").FusedStep
    jax.ffi.register_ffi_target(folder.name, jax.ffi.pycapsule(handler), "cpu")
    return jax.ffi.ffi_call(folder.name, args[: len(program.outputs)])(*args)
