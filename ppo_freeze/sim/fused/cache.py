"""Where kernels are kept between runs, with what was learned in building them."""

import contextlib
import hashlib
import json
import uuid
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import platformdirs

from ppo_freeze.sim.fused.graph import FusionError

_listener: ContextVar[Callable[[str], None]] = ContextVar("listener", default=lambda message: None)


def path_of(key: str, suffix: str) -> Path:
    return platformdirs.user_cache_path("ppo_freeze") / "kernels" / f"fused_{key[:24]}{suffix}"


def keep(content: bytes, destination: Path) -> None:
    """Puts a file in the cache in one move. A read-only cache only costs the next run time."""
    arriving = destination.with_suffix(f".{uuid.uuid4().hex}.tmp")
    with contextlib.suppress(OSError):
        destination.parent.mkdir(parents=True, exist_ok=True)
        try:
            arriving.write_bytes(content)
            arriving.replace(destination)
        finally:
            arriving.unlink(missing_ok=True)


def keep_library(key: str, content: bytes) -> None:
    """Puts a kernel in the cache, with a digest of its bytes."""
    keep(content, path_of(key, ".so"))
    keep(hashlib.sha256(content).digest(), path_of(key, ".sha256"))


def library(key: str) -> Path:
    """Returns a kernel's file, or raises `OSError` unless it is whole: loading a part crashes."""
    path = path_of(key, ".so")
    if hashlib.sha256(path.read_bytes()).digest() != path_of(key, ".sha256").read_bytes():
        raise OSError(f"{path} is damaged")
    return path


def remembered(key: str, compute: Callable[[], Any]) -> Any:
    """Returns what `compute` returned, as JSON, the first time that it was called for this key."""
    path = path_of(key, ".json")
    with contextlib.suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    with remembering_refusal(key):
        result = compute()
    keep(json.dumps(result).encode(), path)
    return result


@contextlib.contextmanager
def remembering_refusal(key: str) -> Iterator[None]:
    """Raises at once what it raised last time, which would recur after as long a wait."""
    raise_if_refused(key)
    try:
        yield
    except FusionError as error:
        keep(str(error).encode(), path_of(key, ".refused"))
        raise


def raise_if_refused(key: str) -> None:
    path = path_of(key, ".refused")
    with contextlib.suppress(OSError):
        raise FusionError(f"{path.read_text(encoding='utf-8')}; to try again, delete {path}")


@contextlib.contextmanager
def announcing(listener: Callable[[str], None]) -> Iterator[None]:
    """Tells `listener` of each long wait for what the cache lacks, while it lasts."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def announce(message: str) -> None:
    _listener.get()(message)
