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
    cache = platformdirs.user_cache_path("ppo_freeze") / "jax"
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache))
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
