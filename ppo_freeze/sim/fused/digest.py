"""Digests of models and of traced code. They name a kernel in the cache without building it."""

import dataclasses
import functools
import hashlib
import importlib.metadata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import brax
import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal
from mujoco import mjx


@dataclasses.dataclass(frozen=True)
class Keyed:
    """Something that its digest stands for, in comparisons and in other digests."""

    key: str


def digest(*values: Any) -> str:
    """Changes with anything in the values that a kernel could depend on."""
    parts = [_code_digest(), jax.config.values["jax_threefry_partitionable"], values]
    return hashlib.sha256(b"".join(_contents(parts))).hexdigest()


def canonical(eqns: Sequence[Any], given: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
    """Equations with their variables numbered, so that the same code always has the same digest."""
    numbers = {var: i for i, var in enumerate([*given, *(x for e in eqns for x in e.outvars)])}

    def named(atoms: Sequence[Any]) -> list[Any]:
        return [
            (
                np.asarray(x.val) if isinstance(x, Literal) else numbers[x],
                str(x.aval.dtype),
                x.aval.shape,
            )  # type: ignore[attr-defined]
            for x in atoms
        ]

    steps = [(eqn.primitive.name, eqn.params, named(eqn.invars)) for eqn in eqns]
    return [named(given), steps, named(outputs)]


def _contents(value: Any) -> Iterator[bytes]:
    if isinstance(value, Keyed):
        yield value.key.encode()
    elif isinstance(value, ClosedJaxpr | Jaxpr):
        jaxpr = getattr(value, "jaxpr", value)
        code = canonical(jaxpr.eqns, [*jaxpr.constvars, *jaxpr.invars], jaxpr.outvars)
        yield from _contents([code, getattr(value, "consts", ())])
    elif dataclasses.is_dataclass(value):
        # `mj_model` is MuJoCo's own copy of the model, which no step reads.
        names = [field.name for field in dataclasses.fields(value) if field.name != "mj_model"]
        yield from _contents([getattr(value, name) for name in names])
    elif isinstance(value, Mapping):
        yield from _contents(list(value.items()))
    elif isinstance(value, list | tuple):
        yield b"["
        for item in value:
            yield from _contents(item)
        yield b"]"
    elif isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        yield b"key"  # a kernel holds no typed key as a constant
    elif hasattr(value, "__array__"):
        array = np.asarray(value)
        yield f"{array.dtype}{array.shape}".encode() + array.tobytes()
    elif not (callable(value) or hasattr(value, "call_wrapped")):  # rules for derivatives
        yield f"{value!r};".encode()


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
