"""A base in an env whose observation has more entries than the base takes."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

HINT = "If the observation has only gained entries at its end, or a history, set `widen`"

# From an observation's key and a policy's smaller size to the entries that this policy knows, in
# rising order. The key is None for one array. A result of None means the first entries.
Columns = Callable[[str | None, int], Sequence[int] | None]

_asked: contextvars.ContextVar[Columns | None] = contextvars.ContextVar("widen", default=None)


@contextlib.contextmanager
def widening(columns: Columns | None) -> Iterator[None]:
    """Tells any base that is made meanwhile of `widen`, however deep in a user's factory."""
    token = _asked.set(columns)
    try:
        yield
    finally:
        _asked.reset(token)


def asked_columns() -> Columns | None:
    """Returns what `widening` was given, or None outside it."""
    return _asked.get()


def narrowed(shapes: Any, key: str, size: int) -> Any:
    """Returns the shapes with the flat array at `key` cut to `size`, or None if it isn't longer."""
    shape: Any = shapes.get(key) if isinstance(shapes, Mapping) else shapes
    if not (isinstance(shape, tuple) and len(shape) == 1 and shape[0] > size):
        return None
    return {**shapes, key: (size,)} if isinstance(shapes, Mapping) else (size,)
