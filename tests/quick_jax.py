"""Has JAX spend less of a test run on compiling. Every program still computes the same bits."""

import ctypes
import functools
import subprocess
import tempfile
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
from jax._src import compilation_cache
from jax._src.interpreters import mlir as lowering
from jax.extend.random import threefry2x32_p
from jax.interpreters import mlir

HERE = Path(__file__).parent


def install(patch):
    _draw_natively()
    _share_programs(patch)
    _share_contexts(patch)


def _share_programs(patch):
    """Tests make the same small programs from new functions, so each stays in memory by its key.

    Only those that took a second also go to the disk, for the other workers.
    """
    programs = {}
    read = compilation_cache.get_executable_and_time
    write = compilation_cache.put_executable_and_time

    def get(key, *how):
        if key not in programs:
            programs[key] = read(key, *how)
        return programs[key]

    def put(key, name, program, backend, seconds):
        programs[key] = program, seconds
        if seconds >= 1:
            write(key, name, program, backend, seconds)

    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    patch.setattr(compilation_cache, "get_executable_and_time", get)
    patch.setattr(compilation_cache, "put_executable_and_time", put)


def _share_contexts(patch):
    """Loads MLIR's dialects once for each thread, and not for each program.

    A run's iteration compiles in another thread meanwhile. Suspect that if a worker ever crashes.
    """
    make = lowering.make_ir_context
    of_thread = functools.cache(lambda _: make())
    patch.setattr(lowering, "make_ir_context", lambda: of_thread(threading.get_ident()))


def _draw_natively():
    """On a CPU each draw is otherwise a loop, and those are a third of what XLA compiles for a toy.

    The kernels have the same cipher, so this also compares theirs with JAX's own.
    """
    expected = _drawn()
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/threefry.so"
        headers = ["-I", jax.ffi.include_dir(), "-I", HERE.parent / "ppo_freeze/sim/fused"]
        command = ["c++", "-std=c++17", "-O2", "-shared", "-fPIC", *headers, HERE / "threefry.cc"]
        subprocess.run([*command, "-o", library], check=True)
        jax.ffi.register_ffi_target("threefry", jax.ffi.pycapsule(ctypes.CDLL(library).Threefry))
    mlir.register_lowering(threefry2x32_p, mlir.lower_fun(_call), platform="cpu")
    jax.clear_caches()
    assert "@threefry" in jax.jit(jax.random.bits).lower(jax.random.key(0)).as_text()
    assert _drawn() == expected


def _drawn():
    return jax.random.bits(jax.random.split(jax.random.key(7))[1], (99,)).tolist()


def _call(*words):
    words = jnp.broadcast_arrays(*words)
    return jax.ffi.ffi_call("threefry", words[:2])(*words)
