"""A physics step as a function of flat arrays, and everything that determines it."""

import dataclasses
import functools
import hashlib
import importlib.metadata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import brax
import jax
import numpy as np
from mujoco import mjx

from ppo_freeze.sim.fused.engines import Engine


@dataclasses.dataclass(frozen=True)
class Physics:
    """One env's physics step, with the model's constant fields filled in.

    Its arguments are the state's leaves, the action, and the `varying` leaves of the model.
    """

    engine: Engine
    sys: Any  # concrete: where a field varies, it holds the env's own value
    varying: tuple[int, ...]  # positions among the leaves of `sys`
    state_tree: Any
    args: tuple[jax.ShapeDtypeStruct, ...]
    n_frames: int

    @property
    def state_args(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        return self.args[: self.state_tree.num_leaves]

    def model(self, fields: Sequence[Any]) -> Any:
        """`sys`, with `fields` in the places that vary."""
        leaves, tree = jax.tree.flatten(self.sys)
        for position, field in zip(self.varying, fields, strict=True):
            leaves[position] = field
        return jax.tree.unflatten(tree, leaves)

    def substep(self, *args: Any) -> list[jax.Array]:
        """One of the engine's own substeps."""
        action, *fields = args[len(self.state_args) :]
        state = jax.tree.unflatten(self.state_tree, args[: len(self.state_args)])
        return jax.tree.leaves(self.engine.step(self.model(fields), state, action))

    def step(self, *args: Any) -> list[jax.Array]:
        """What the kernel must equal: all the substeps, through XLA."""
        state, rest = list(args[: len(self.state_args)]), args[len(self.state_args) :]
        return jax.lax.fori_loop(0, self.n_frames, lambda _, s: self.substep(*s, *rest), state)

    def fingerprint(self) -> str:
        """Changes whenever the kernel would, so that a cached kernel needs no tracing."""
        shapes = [(arg.shape, str(arg.dtype)) for arg in self.args]
        settings = (self.engine.name, self.varying, shapes, self.n_frames, _code_digest())
        return hashlib.sha256(b"".join([repr(settings).encode(), *_contents(self.sys)])).hexdigest()


def _contents(value: Any) -> Iterator[bytes]:
    if dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            if field.name != "mj_model":  # MuJoCo's copy of the model, which no step reads
                yield from _contents(getattr(value, field.name))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _contents(item)
    elif isinstance(value, np.ndarray | jax.Array):
        yield f"{value.dtype}{value.shape}".encode() + np.asarray(value).tobytes()
    else:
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
