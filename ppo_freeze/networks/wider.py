"""A base in an env whose observation has more entries, at its end, than the base takes."""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping
from typing import Any

HINT = "If the observation has only gained entries at its end, set `widen`"
_asked = contextvars.ContextVar("widen", default=False)


@contextlib.contextmanager
def widening(asked: bool) -> Iterator[None]:
    """Tells any base that is made meanwhile of `widen`, however deep in a user's factory."""
    token = _asked.set(asked)
    try:
        yield
    finally:
        _asked.reset(token)


def is_widening() -> bool:
    return _asked.get()


def narrowed(shapes: Any, key: str, size: int) -> Any:
    """Returns the shapes with the flat array at `key` cut to `size`, or None if it isn't longer."""
    shape: Any = shapes.get(key) if isinstance(shapes, Mapping) else shapes
    if not (isinstance(shape, tuple) and len(shape) == 1 and shape[0] > size):
        return None
    return {**shapes, key: (size,)} if isinstance(shapes, Mapping) else (size,)
