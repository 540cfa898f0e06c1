"""Replacing a jaxpr's regions by native kernels: from the cache, or built and checked."""

import contextlib
import ctypes
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from ppo_freeze.jaxprs import calling, with_inner
from ppo_freeze.sim.fused import build, cache
from ppo_freeze.sim.fused.arrays import as_words, is_key
from ppo_freeze.sim.fused.digest import digest
from ppo_freeze.sim.fused.graph import FusionError
from ppo_freeze.sim.fused.partition import Kernel, kernels_in, region_p

Linker = Callable[[Any], Any]
_checked: set[str] = set()
_registered: set[str] = set()  # also those that failed their check: XLA refuses a name twice


def link(jaxprs: Sequence[Any], prepare_check: Callable[[], Callable[[Linker], None]]) -> Linker:
    """Gets the kernels of these closed jaxprs, and returns a function that makes one call them.

    If any kernel is new, `prepare_check` is called while it compiles. That returns the check, which
    is given the same function, and raises `FusionError` to refuse the kernels.
    """
    target = build.current_target()
    kernels = [kernel for closed in jaxprs for kernel in kernels_in(closed.jaxpr)]
    if not kernels:
        raise FusionError("the env's step never calls pipeline_step or mjx.step")
    names = {kernel: digest(kernel, target.compiler, target.identity) for kernel in kernels}

    def with_kernels(closed: Any) -> Any:
        return closed.replace(jaxpr=_with_calls(closed.jaxpr, names))

    missing = {name: kernel for kernel, name in names.items() if not _is_ready(name, target)}
    if missing:
        together = digest(list(missing))
        cache.raise_if_refused(together)
        with _built(missing, target) as wait:
            check = prepare_check()
            wait()
            cache.announce("checking the kernels against the plain env")
            with cache.remembering_refusal(together):
                check(with_kernels)
    return with_kernels


def _is_ready(name: str, target: build.Target) -> bool:
    with contextlib.suppress(OSError):  # it is not in the cache, or is damaged there
        if name not in _checked:
            _register(cache.library(name), name, target)
            _checked.add(name)
    return name in _checked


@contextlib.contextmanager
def _built(kernels: dict[str, Kernel], target: build.Target) -> Iterator[Callable[[], None]]:
    """Compiles in the background, and gives a function that waits. Only success is cached."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            libraries = {name: Path(folder, name, "kernel.so") for name in kernels}
            programs = {libraries[name]: kernel.program() for name, kernel in kernels.items()}
            with build.compiling(programs, target, cache.announce) as compiled:

                def wait() -> None:
                    compiled()
                    for name, library in libraries.items():
                        _register(library, name, target)

                yield wait
            for name, library in libraries.items():
                cache.keep_library(name, library.read_bytes())
                _checked.add(name)
    except OSError as error:
        raise FusionError(f"the kernel could not be built: {error}") from error


def _register(library: Path, name: str, target: build.Target) -> None:
    # The target's name is the kernel's digest, or JAX's compilation cache would confuse kernels.
    handler = ctypes.CDLL(str(library)).FusedStep
    if name not in _registered:
        jax.ffi.register_ffi_target(f"fused_{name}", jax.ffi.pycapsule(handler), target.platform)
        _registered.add(name)


def _with_calls(jaxpr: Any, names: dict[Kernel, str]) -> Any:
    def linked(eqn: Any) -> Any:
        if eqn.primitive is not region_p:
            return with_inner(eqn, lambda inner: _with_calls(inner, names))
        if eqn.params["kernel"] not in names:
            raise FusionError("the env differs each time that it is traced, as with NumPy's random")
        target = f"fused_{names[eqn.params['kernel']]}"
        return calling(_caller(target, [x.aval for x in eqn.outvars]), eqn)

    if not any(kernels_in(jaxpr)):
        return jaxpr
    return jaxpr.replace(eqns=[linked(eqn) for eqn in jaxpr.eqns])


def _caller(target: str, results: list[Any]) -> Callable[..., list[jax.Array]]:
    call = jax.ffi.ffi_call(target, list(map(as_words, results)), vmap_method="broadcast_all")

    def kernel(*args: jax.Array) -> list[jax.Array]:
        outputs = call(*map(_to_words, args))
        return [_from_words(x, like) for x, like in zip(outputs, results, strict=True)]

    return kernel


def _to_words(x: jax.Array) -> jax.Array:
    return jax.random.key_data(x) if is_key(x) else x.astype(as_words(x).dtype)


def _from_words(words: jax.Array, like: Any) -> jax.Array:
    if is_key(like):
        return jax.random.wrap_key_data(words, impl="threefry2x32")
    return jnp.astype(words, like.dtype)
