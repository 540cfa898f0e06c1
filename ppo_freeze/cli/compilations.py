"""JAX's cache of compiled programs, which the command line turns on."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import platformdirs


@contextlib.contextmanager
def cached_compilations() -> Iterator[None]:
    """Keeps compiled programs between runs, and replaces any that is damaged."""
    # JAX reads these when it is imported. A user's own settings win.
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", _default_folder())
    # Making an env compiles dozens of tiny programs, which add up to a second.
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    import jax
    from jax._src import compilation_cache

    read = compilation_cache.get_executable_and_time

    def read_or_delete(key: str, *args: Any, **keywords: Any) -> Any:
        try:
            return read(key, *args, **keywords)
        except Exception:  # JAX then compiles again, but never writes over a file
            with contextlib.suppress(OSError):
                Path(jax.config.values["jax_compilation_cache_dir"], f"{key}-cache").unlink()
            raise

    compilation_cache.get_executable_and_time = read_or_delete  # type: ignore[assignment]
    try:
        yield
    finally:
        compilation_cache.get_executable_and_time = read


def drop_unshared_cache() -> None:
    """Turns the cache off for a run on several hosts' GPUs, unless the user has named its folder.

    Only process 0 writes to it. Where the others can't read that, they compile while it doesn't,
    and wait forever for its share of XLA's autotuning.
    """
    import jax

    ours = jax.config.values["jax_compilation_cache_dir"] == _default_folder()
    if ours and jax.process_count() > 1 and jax.default_backend() == "gpu":
        jax.config.update("jax_compilation_cache_dir", None)


def _default_folder() -> str:
    return str(platformdirs.user_cache_path("ppo_freeze") / "jax")
