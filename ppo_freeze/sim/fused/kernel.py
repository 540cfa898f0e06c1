"""A physics step's native kernel as a JAX function: from the cache, or built and checked."""

import contextlib
import ctypes
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

from ppo_freeze.sim.fused import build
from ppo_freeze.sim.fused.graph import FusionError
from ppo_freeze.sim.fused.loop import trace_loop
from ppo_freeze.sim.fused.physics import Physics
from ppo_freeze.sim.fused.verify import verify

_loaded: dict[Path, Callable[..., Any]] = {}
_registered: set[str] = set()  # also those that failed their check: XLA refuses a name twice


def load_kernel(physics: Physics, announce: Callable[[str], None]) -> Callable[..., Any]:
    """A function that equals `physics.step`, for one env or under any number of `vmap`s."""
    target = build.current_target()
    path = build.library_path(physics.fingerprint(), target)
    if os.path.exists(refusal := path.with_suffix(".refused")):
        raise FusionError(refusal.read_text(encoding="utf-8"))
    if path not in _loaded:
        try:
            _loaded[path] = _open(path, physics, target)
        except OSError:  # not in the cache, or damaged there
            announce("compiling the physics kernel (once: it is cached)")
            _loaded[path] = _build(path, physics, target)
    return _loaded[path]


def _build(path: Path, physics: Physics, target: build.Target) -> Callable[..., Any]:
    with _remembering_refusal(path):
        loop = trace_loop(physics.substep, physics.args, physics.n_frames)
    try:
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder) / path.name
            build.compile_library(loop, target, library)
            kernel = _open(library, physics, target)
            with _remembering_refusal(path):
                verify(kernel, physics)
            build.keep(library.read_bytes(), path)
    except OSError as error:
        raise FusionError(f"the kernel could not be built: {error}") from error
    return kernel


@contextlib.contextmanager
def _remembering_refusal(path: Path) -> Iterator[None]:
    """What the model is to blame for would recur, after as long a wait, at every start."""
    try:
        yield
    except FusionError as error:
        build.keep(str(error).encode(), path.with_suffix(".refused"))
        raise


def _open(library: Path, physics: Physics, target: build.Target) -> Callable[..., Any]:
    # The target's name holds the kernel's hash, or JAX's compilation cache would confuse kernels.
    handler = ctypes.CDLL(str(library)).FusedStep
    if library.stem not in _registered:
        jax.ffi.register_ffi_target(library.stem, jax.ffi.pycapsule(handler), target.platform)
        _registered.add(library.stem)
    floats = [jax.ShapeDtypeStruct(arg.shape, "float32") for arg in physics.state_args]
    call = jax.ffi.ffi_call(library.stem, floats, vmap_method="broadcast_all")

    @jax.custom_jvp
    def kernel(*args: jax.Array) -> list[jax.Array]:
        results = call(*(arg.astype("float32") for arg in args))
        return [new.astype(old.dtype) for new, old in zip(results, args, strict=False)]

    kernel.defjvp(lambda primals, tangents: jax.jvp(physics.step, primals, tangents))
    return kernel
