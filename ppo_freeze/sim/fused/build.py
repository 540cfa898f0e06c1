"""Compiling a kernel with the system's C++ compiler or nvcc."""

import contextlib
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

import jax

from ppo_freeze.sim.fused import cpp, cuda
from ppo_freeze.sim.fused.graph import FusionError
from ppo_freeze.sim.fused.program import Program

# On straight-line code -O2 takes far longer to compile than -O1, and runs no faster.
# GCC fuses multiplies with adds only under -fexpensive-optimizations, which Clang ignores.
_FLAGS = "-std=c++17 -O1 -fexpensive-optimizations -ffp-contract=fast -fPIC -fvisibility=hidden -w"
# Division and square roots to within 2 ulp take no branch, which the exact ones do.
_CUDA_FLAGS = "-std=c++17 --ftz=true --prec-div=false --prec-sqrt=false -w"
_MOST_COMPILERS, _SECONDS_BETWEEN_LINES = 16, 10
_LINES_SHOWN = 3


class Target(NamedTuple):
    """How to make a kernel for one kind of processor."""

    platform: str  # XLA's name for it
    sources: Callable[[Program], dict[str, str]]
    compiler: list[str]
    identity: list[str]  # whatever else tells one compiler or processor from another


def current_target() -> Target:
    """Returns the target for the devices that JAX computes on."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return cpu_target()
    if "cuda" not in device.client.platform_version.lower():
        raise FusionError(f"kernels run on CPUs and NVIDIA GPUs, not on a {device.device_kind}")
    return cuda_target(device.compute_capability)


def cpu_target() -> Target:
    """Returns the target for this processor, with `$CXX` or else the system's compiler."""
    if sys.platform == "win32":
        raise FusionError("kernels are not built on Windows; they are under WSL")
    on_x86 = platform.machine().lower() in ("x86_64", "amd64")  # Arm always has NEON
    command = _find("C++", "CXX", ["c++", "g++", "clang++"]) + _FLAGS.split()
    command += ["-pthread", *(["-march=native"] if on_x86 else [])]
    # The predefined macros name the compiler's version and each feature of the processor.
    macros = _run([*command, "-dM", "-E", "-x", "c++", os.devnull])
    return Target("cpu", cpp.sources, command, sorted(macros.splitlines()))


def cuda_target(capability: str) -> Target:
    """Returns the target for a compute capability such as "9.0", with `$NVCC`, or pip's nvcc, or
    the system's.
    """
    nvcc = _find("CUDA", "NVCC", [*_nvcc_from_pip(), "nvcc"])
    command = [*nvcc, *_CUDA_FLAGS.split(), f"-arch=sm_{capability.replace('.', '')}"]
    command += ["-Xcompiler", "-fPIC,-fvisibility=hidden"]
    return Target("CUDA", cuda.sources, command, [_run([*nvcc, "--version"])])


@contextlib.contextmanager
def compiling(
    programs: Mapping[Path, Program], target: Target, announce: Callable[[str], None]
) -> Iterator[Callable[[], None]]:
    """Compiles each program into the library at its path, in the background.

    It gives the function that waits for them. Each library's folder is made, and worked in.
    """
    command = [*target.compiler, "-I", str(Path(__file__).parent), "-I", jax.ffi.include_dir()]
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_COMPILERS))
    jobs: list[Future[str]] = []

    def wait() -> None:
        last = time.monotonic()
        for done, job in enumerate(as_completed(jobs), start=1):
            job.result()
            if done < len(jobs) and time.monotonic() - last > _SECONDS_BETWEEN_LINES:
                announce(f"  compiled {done} of {len(jobs)} files")
                last = time.monotonic()
        for library in programs:
            objects = map(str, sorted(library.parent.glob("*.o")))
            _run([*command, "-shared", *objects, "-o", str(library)])

    try:
        for library, program in programs.items():
            library.parent.mkdir(exist_ok=True)
            files = {library.parent / name: text for name, text in target.sources(program).items()}
            for file, text in files.items():
                file.write_text(text)
            sources = [str(file) for file in files if file.suffix != ".h"]
            jobs += [pool.submit(_run, [*command, "-c", x, "-o", f"{x}.o"]) for x in sources]
        announce(f"compiling the kernels, in {len(jobs)} files")
        yield wait
    finally:
        pool.shutdown(cancel_futures=True)


def _nvcc_from_pip() -> list[str]:
    """Returns the path of the nvcc that JAX's CUDA 13 build installs, which is not on the PATH."""
    package = importlib.util.find_spec("nvidia")
    folders = (package and package.submodule_search_locations) or []
    return [str(path) for folder in folders for path in Path(folder).glob("cu*/bin/nvcc")]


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
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise FusionError(f"the compiler ({command[0]}) cannot start: {error.strerror}") from None
    if done.returncode:
        raise FusionError(f"the compiler ({command[0]}) failed: {_cause(done)}")
    return done.stdout


def _cause(done: subprocess.CompletedProcess[str]) -> str:
    """Returns the first lines that a failed compiler printed, in one line, and how it ended.

    The first have the cause, in any language. The linker's word "error" comes only after it.
    """
    lines = [line.strip() for line in (done.stderr.strip() or done.stdout).splitlines()]
    lines = [line[:300] for line in lines if line]
    errors = [line for line in lines if "error" in line.lower()]
    shown = dict.fromkeys(lines[:_LINES_SHOWN] + errors[:1])
    end = f"exit status {done.returncode}" if done.returncode > 0 else f"signal {-done.returncode}"
    return "; ".join([*shown, end])
