"""Compiling a kernel with the system's C++ compiler, and where the result is kept."""

import contextlib
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import platformdirs

from ppo_freeze.sim.fused.graph import FusionError

# On straight-line code -O2 takes far longer to compile than -O1, and runs no faster.
# GCC fuses multiplies with adds only under -fexpensive-optimizations, which Clang ignores.
_FLAGS = "-std=c++17 -O1 -fexpensive-optimizations -ffp-contract=fast -fPIC -fvisibility=hidden -w"


def compiler() -> list[str]:
    """The command that compiles for this processor: `$CXX`, or else the system's compiler."""
    chosen = shlex.split(os.environ.get("CXX", ""))
    candidates = [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]
    for command in candidates:
        if shutil.which(command[0]):
            on_x86 = platform.machine().lower() in ("x86_64", "amd64")  # Arm always has NEON
            return [*command, *_FLAGS.split(), *(["-march=native"] if on_x86 else [])]
    tried = ", ".join(command[0] for command in candidates)
    raise FusionError(f"no C++ compiler was found (tried {tried}); install g++ or set CXX")


def library_path(recipe: str) -> Path:
    """Where the kernel that `recipe` determines is cached, for this compiler and processor."""
    command = compiler()
    # The predefined macros name the compiler's version and each feature of the processor.
    macros = _run([*command, "-dM", "-E", "-x", "c++", os.devnull])
    identity = "\n".join([recipe, *command, *sorted(macros.splitlines())])
    digest = hashlib.sha256(identity.encode()).hexdigest()[:24]
    return platformdirs.user_cache_path("ppo_freeze") / "kernels" / f"fused_{digest}.so"


def compile_library(sources: dict[str, str], library: Path) -> None:
    """Compiles `sources` into `library`, working in the library's folder."""
    command = [*compiler(), "-I", str(Path(__file__).parent), "-I", jax.ffi.include_dir()]

    def compile_file(name: str) -> str:
        source = library.parent / name
        source.write_text(sources[name])
        _run([*command, "-c", str(source), "-o", f"{source}.o"])
        return f"{source}.o"

    with ThreadPoolExecutor() as pool:
        objects = list(pool.map(compile_file, sources))
    _run([*command, "-shared", "-pthread", *objects, "-o", str(library)])


def keep(library: Path, destination: Path) -> None:
    """Puts a library in the cache in one move. A read-only cache only costs the next run time."""
    with contextlib.suppress(OSError):
        destination.parent.mkdir(parents=True, exist_ok=True)
        arriving = destination.with_suffix(f".{uuid.uuid4().hex}.tmp")
        shutil.copy(library, arriving)
        arriving.replace(destination)


def _run(command: list[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error" in line]
        cause = errors[0][:200] if errors else f"exit status {done.returncode}"
        raise FusionError(f"the C++ compiler ({command[0]}) failed: {cause}")
    return done.stdout
