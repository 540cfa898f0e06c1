"""JAX's cache of compiled programs, which each command turns on while it runs."""

import contextlib
import glob
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import platformdirs
from jax.experimental.compilation_cache import compilation_cache

_FOLDER, _LEAST_SECONDS = "jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"
_DAMAGED = re.compile("Error reading persistent compilation cache entry for '(.*?)'")


@contextlib.contextmanager
def cached_compilations() -> Iterator[None]:
    """Keeps compiled programs between runs. The user's own settings of JAX win."""
    before = {name: jax.config.values[name] for name in (_FOLDER, _LEAST_SECONDS)}
    if before[_FOLDER] is None:
        _set_folder(_default_folder())
    if _LEAST_SECONDS.upper() not in os.environ:
        jax.config.update(_LEAST_SECONDS, 0)  # making an env compiles dozens of tiny programs
    try:
        with _deleting_damaged_entries():
            yield
    finally:
        jax.config.update(_LEAST_SECONDS, before[_LEAST_SECONDS])
        if before[_FOLDER] is None:
            _set_folder(None)


def drop_unshared_cache() -> None:
    """Turns the cache off for a run on several hosts' GPUs, unless the user has named its folder.

    Only process 0 writes to it. Where the others can't read that, they compile while it doesn't,
    and wait forever for its share of XLA's autotuning.
    """
    ours = jax.config.values[_FOLDER] == _default_folder()
    if ours and jax.process_count() > 1 and jax.default_backend() == "gpu":
        _set_folder(None)


@contextlib.contextmanager
def _deleting_damaged_entries() -> Iterator[None]:
    """Deletes the entries that JAX warns of. It then compiles again, but never writes over one."""
    with warnings.catch_warnings():
        show = warnings.showwarning

        def delete_or_show(message: Warning | str, *args: Any, **keywords: Any) -> None:
            found = _DAMAGED.match(str(message))
            if not found:
                return show(message, *args, **keywords)
            for entry in Path(jax.config.values[_FOLDER]).glob(f"{glob.escape(found[1])}-*-cache"):
                with contextlib.suppress(OSError):
                    entry.unlink()

        warnings.filterwarnings("always", _DAMAGED.pattern)
        warnings.showwarning = delete_or_show
        yield


def _set_folder(folder: str | None) -> None:
    jax.config.update(_FOLDER, folder)
    compilation_cache.reset_cache()  # JAX looks at the setting only once


def _default_folder() -> str:
    return str(platformdirs.user_cache_path("ppo_freeze") / "jax")
