"""Has JAX draw the same random bits with one native call.

On a CPU each draw is otherwise a loop, and those are a third of what XLA compiles for a toy run.
"""

import ctypes
import subprocess
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.extend.random import threefry2x32_p
from jax.interpreters import mlir

HERE = Path(__file__).parent


def install():
    """The kernels have the same cipher, so this also compares theirs with JAX's own."""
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
