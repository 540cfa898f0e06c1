"""Compiling a kernel with the system's C++ compiler or nvcc, and where the result is kept."""

import contextlib
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax
import platformdirs

from ppo_freeze.sim.fused import cpp, cuda
from ppo_freeze.sim.fused.graph import FusionError
from ppo_freeze.sim.fused.loop import Loop

# On straight-line code -O2 takes far longer to compile than -O1, and runs no faster.
# GCC fuses multiplies with adds only under -fexpensive-optimizations, which Clang ignores.
_FLAGS = "-std=c++17 -O1 -fexpensive-optimizations -ffp-contract=fast -fPIC -fvisibility=hidden -w"
# Division and square roots to within 2 ulp take no branch, which the exact ones do.
_CUDA_FLAGS = "-std=c++17 --ftz=true --prec-div=false --prec-sqrt=false -w"


class Target(NamedTuple):
    """How to make a kernel for one kind of processor."""

    platform: str  # XLA's name for it
    sources: Callable[[Loop], dict[str, str]]
    compiler: list[str]
    identity: list[str]  # whatever else tells one compiler or processor from another


def current_target() -> Target:
    """For the devices that JAX computes on."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return cpu_target()
    if "cuda" not in device.client.platform_version.lower():
        raise FusionError(f"kernels run on CPUs and NVIDIA GPUs, not on a {device.device_kind}")
    return cuda_target(device.compute_capability)


def cpu_target() -> Target:
    """For this processor, with `$CXX` or else the system's compiler."""
    on_x86 = platform.machine().lower() in ("x86_64", "amd64")  # Arm always has NEON
    command = _find("C++", "CXX", ["c++", "g++", "clang++"]) + _FLAGS.split()
    command += ["-pthread", *(["-march=native"] if on_x86 else [])]
    # The predefined macros name the compiler's version and each feature of the processor.
    macros = _run([*command, "-dM", "-E", "-x", "c++", os.devnull])
    return Target("cpu", cpp.sources, command, sorted(macros.splitlines()))


def cuda_target(capability: str) -> Target:
    """For a compute capability such as "9.0", with `$NVCC` or else nvcc."""
    nvcc = _find("CUDA", "NVCC", ["nvcc"])
    command = [*nvcc, *_CUDA_FLAGS.split(), f"-arch=sm_{capability.replace('.', '')}"]
    command += ["-Xcompiler", "-fPIC,-fvisibility=hidden"]
    return Target("CUDA", cuda.sources, command, [_run([*nvcc, "--version"])])


def library_path(recipe: str, target: Target) -> Path:
    """Where the kernel that `recipe` determines is cached."""
    identity = "\n".join([recipe, *target.compiler, *target.identity])
    digest = hashlib.sha256(identity.encode()).hexdigest()[:24]
    return platformdirs.user_cache_path("ppo_freeze") / "kernels" / f"fused_{digest}.so"


def compile_library(loop: Loop, target: Target, library: Path) -> None:
    """Compiles the loop into `library`, working in the library's folder."""
    command = [*target.compiler, "-I", str(Path(__file__).parent), "-I", jax.ffi.include_dir()]
    files = {library.parent / name: text for name, text in target.sources(loop).items()}
    for file, text in files.items():
        file.write_text(text)

    def compile_file(source: Path) -> str:
        _run([*command, "-c", str(source), "-o", f"{source}.o"])
        return f"{source}.o"

    with ThreadPoolExecutor() as pool:
        objects = list(pool.map(compile_file, [file for file in files if file.suffix != ".h"]))
    _run([*command, "-shared", *objects, "-o", str(library)])


def keep(content: bytes, destination: Path) -> None:
    """Puts a file in the cache in one move. A read-only cache only costs the next run time."""
    with contextlib.suppress(OSError):
        destination.parent.mkdir(parents=True, exist_ok=True)
        arriving = destination.with_suffix(f".{uuid.uuid4().hex}.tmp")
        arriving.write_bytes(content)
        arriving.replace(destination)


def _find(language: str, variable: str, names: list[str]) -> list[str]:
    chosen = shlex.split(os.environ.get(variable, ""))
    candidates = [chosen] if chosen else [[name] for name in names]
    for command in candidates:
        if shutil.which(command[0]):
            return command
    tried = ", ".join(command[0] for command in candidates)
    raise FusionError(
        f"no {language} compiler was found (tried {tried}); install one or set {variable}"
    )


def _run(command: list[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error" in line]
        cause = errors[0][:200] if errors else f"exit status {done.returncode}"
        raise FusionError(f"the compiler ({command[0]}) failed: {cause}")
    return done.stdout
