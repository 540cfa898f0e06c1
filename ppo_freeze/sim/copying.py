"""Copying an object and all that refers to it, so that the copy never leads back to it.

`copy.deepcopy` won't do: it shares closures and jitted functions, and copies what is large or
can't be copied, such as a renderer.
"""

import collections
import contextlib
import copy
import functools
import types
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from mujoco import mjx

_LEAVES = (type, types.ModuleType, str, int, float, np.ndarray, np.generic, jax.Array, mjx.Model)
_JITTED, _CACHED = type(jax.jit(abs)), type(functools.cache(abs))


def reached(root: Any) -> list[Any]:
    """Returns `root` and all that it holds, the nearest first. Globals are not followed."""
    found = [root]
    seen = {id(root)}
    for each in found:
        for part in _parts(each):
            if id(part) not in seen:
                seen.add(id(part))
                found.append(part)
    return found


def attributes(x: Any) -> dict[str, Any]:
    """Returns the object's own attributes, slots included, and none that it forwards."""
    state: Any = object.__getstate__(x)
    own, slots = state if isinstance(state, tuple) else (state, {})
    return {**(own or {}), **slots}


class Copier:
    """Called with `root` or anything in it, it returns what stands for that in the copy.

    Each of `fresh` is copied, and the first of each pair in `swaps` is replaced by the second.
    Whatever holds one of those, however indirectly, is copied too. The rest is shared.
    """

    def __init__(self, root: Any, fresh: Iterable[Any], swaps: Iterable[tuple[Any, Any]]) -> None:
        self._copies = {id(old): new for old, new in swaps}
        holders = collections.defaultdict(list)
        for each in reached(root):
            for part in _parts(each):
                holders[id(part)].append(id(each))
        self._changing = {*map(id, fresh), *self._copies}
        pending = list(self._changing)
        for each in pending:
            new = set(holders[each]) - self._changing
            pending += new
            self._changing |= new

    def __call__(self, x: Any) -> Any:
        if id(x) in self._changing and id(x) not in self._copies:
            self._copies[id(x)] = self._copy(x)
        return self._copies.get(id(x), x)

    def _copy(self, x: Any) -> Any:
        if isinstance(x, _JITTED):  # with a cache of its own, since the old traces are stale
            state: Any = x.__getstate__()
            static = {name: state[name] for name in ("static_argnums", "static_argnames")}
            return jax.jit(self(state["fun"]), **static)
        if isinstance(x, _CACHED):
            return functools.cache(self(x.__wrapped__))
        if isinstance(x, types.MethodType):
            return types.MethodType(self(x.__func__), self(x.__self__))
        # Recorded before it is filled, since its parts may lead back to it.
        new = self._copies[id(x)] = self._shell(x)
        for name, value in attributes(x).items():
            object.__setattr__(new, name, value)
        for name, value in attributes(x).items():
            object.__setattr__(new, name, self(value))
        if isinstance(x, types.CellType):
            new.cell_contents = self(x.cell_contents)
        elif isinstance(x, dict | list):
            for key, value in x.items() if isinstance(x, dict) else enumerate(x):
                new[key] = self(value)
        return new

    def _shell(self, x: Any) -> Any:
        """Returns a new object like `x`, with those parts that can't be set afterwards."""
        if isinstance(x, types.FunctionType):
            parts = self(x.__defaults__), self(x.__closure__)
            function = types.FunctionType(x.__code__, x.__globals__, x.__name__, *parts)
            function.__kwdefaults__ = self(x.__kwdefaults__)
            return function
        if isinstance(x, functools.partial):
            return functools.partial(self(x.func), *self(x.args), **self(x.keywords))
        if isinstance(x, tuple | set):
            return getattr(x, "_make", type(x))(map(self, x))
        if isinstance(x, types.CellType):
            return types.CellType()
        try:
            return object.__new__(x.__class__)
        except TypeError:  # its base is a built-in type
            return copy.copy(x)


def _parts(x: Any) -> list[Any]:
    if x is None or isinstance(x, _LEAVES):
        return []
    if isinstance(x, _JITTED | _CACHED):
        return [x.__wrapped__]  # type: ignore[union-attr]
    if isinstance(x, types.MethodType):
        return [x.__func__, x.__self__]
    parts = list(attributes(x).values())
    if isinstance(x, types.FunctionType):
        parts += x.__closure__, x.__defaults__, x.__kwdefaults__
    elif isinstance(x, functools.partial):
        parts += x.func, x.args, x.keywords
    elif isinstance(x, types.CellType):
        with contextlib.suppress(ValueError):  # it is empty
            parts.append(x.cell_contents)
    elif isinstance(x, dict | list | tuple | set):
        parts += x.values() if isinstance(x, dict) else x
    return parts
