"""Digests of models and of traced code. They name a kernel in the cache without building it."""

import dataclasses
import functools
import hashlib
import importlib.metadata
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import brax
import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal
from mujoco import mjx

_of_jaxprs: weakref.WeakKeyDictionary[Jaxpr, bytes] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Keyed:
    """Something that its digest stands for, in comparisons and in other digests."""

    key: str


def digest(*values: Any) -> str:
    """Changes with anything in the values that a kernel could depend on."""
    parts = [_code_digest(), jax.config.values["jax_threefry_partitionable"], values]
    return hashlib.sha256(_contents(parts)).hexdigest()


def canonical(eqns: Sequence[Any], given: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
    """Equations with their variables numbered, so that the same code always has the same digest."""
    numbers = {var: i for i, var in enumerate([*given, *(x for e in eqns for x in e.outvars)])}

    def named(atoms: Sequence[Any]) -> list[Any]:
        names: list[Any] = []
        for atom in atoms:
            value = np.asarray(atom.val) if isinstance(atom, Literal) else numbers[atom]
            names += [value, _type_name(atom.aval.dtype, atom.aval.shape)]
        return names

    steps = [(eqn.primitive.name, eqn.params, named(eqn.invars)) for eqn in eqns]
    return [named(given), steps, named(outputs)]


@functools.cache
def _type_name(dtype: Any, shape: tuple[int, ...]) -> str:
    return f"{dtype}{shape}"


def _contents(value: Any) -> bytes:
    if isinstance(value, str | int | float | None):
        return f"{value!r};".encode()
    if isinstance(value, list | tuple):
        return b"[%b]" % b"".join(map(_contents, value))
    if isinstance(value, Keyed):
        return value.key.encode()
    if isinstance(value, ClosedJaxpr | Jaxpr):
        jaxpr: Any = getattr(value, "jaxpr", value)
        return _jaxpr_digest(jaxpr) + _contents(getattr(value, "consts", ()))
    if dataclasses.is_dataclass(value):
        # `mj_model` is MuJoCo's own copy of the model, which no step reads.
        names = [field.name for field in dataclasses.fields(value) if field.name != "mj_model"]
        return _contents([getattr(value, name) for name in names])
    if isinstance(value, Mapping):
        return _contents(list(value.items()))
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return b"key"  # a kernel holds no typed key as a constant
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        return f"{array.dtype.str}{array.shape}".encode() + hashlib.sha256(array.tobytes()).digest()
    if callable(value) or hasattr(value, "call_wrapped"):  # rules for derivatives
        return b""
    return f"{value!r};".encode()


def _jaxpr_digest(jaxpr: Jaxpr) -> bytes:
    """Remembers each result, since most of an env's jaxprs are shared by many calls."""
    if jaxpr not in _of_jaxprs:
        code = canonical(jaxpr.eqns, [*jaxpr.constvars, *jaxpr.invars], jaxpr.outvars)
        _of_jaxprs[jaxpr] = hashlib.sha256(_contents(code)).digest()
    return _of_jaxprs[jaxpr]


@functools.cache
def _code_digest() -> str:
    """Covers the engines' source, not just their versions, since people edit their copy."""
    root, here = Path(brax.__file__).parent, Path(__file__).parent
    folders = [root, root / "positional", root / "spring", root / "generalized", here]
    folders.append(Path(mjx.__file__).parent / "_src")
    files = [file for folder in folders for file in folder.glob("*.py")]
    files += [*here.glob("*.h"), *here.glob("*.cuh")]
    versions = [importlib.metadata.version(name) for name in ("jax", "jaxlib", "jaxopt")]
    text = b"".join([repr(versions).encode(), *(file.read_bytes() for file in sorted(files))])
    return hashlib.sha256(text).hexdigest()
