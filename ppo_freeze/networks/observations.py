"""An env's observations, which are one array or nested dicts of arrays, and their shapes.

The code that tells the two forms apart is here, so that the rest can treat them alike.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from brax.training.acme.running_statistics import RunningStatisticsState
from brax.training.networks import normalizer_select
from flax import traverse_util

from ppo_freeze.errors import UsageError, unknown
from ppo_freeze.params.tree import Tree

Observation: TypeAlias = "jax.Array | Mapping[str, Observation]"
# One env's observation, with a shape and a dtype in place of each array.
ObservationSpec: TypeAlias = "jax.ShapeDtypeStruct | Mapping[str, ObservationSpec]"
# The same with only the shapes, as network factories take it and checkpoints keep it.
ObservationShapes: TypeAlias = "tuple[int, ...] | Mapping[str, ObservationShapes]"
Key: TypeAlias = str | None  # of a dict of observations, or None where they are one array
Statistics: TypeAlias = RunningStatisticsState  # Brax's: the mean and deviation of each entry
Preprocess: TypeAlias = Callable[..., Any]  # Brax's `preprocess_observations_fn`


def by_key(tree: Tree) -> dict[Key, Any]:
    """Returns observations, or anything in their form, as a dict. One array gets the key None."""
    return dict(tree) if isinstance(tree, Mapping) else {None: tree}


def from_keys(parts: Mapping[Key, Any]) -> Tree:
    """Undoes `by_key`."""
    return parts[None] if None in parts else dict(parts)


def has_keys(tree: Tree) -> bool:
    """Returns whether observations, or their shapes, are a dict."""
    return isinstance(tree, Mapping)


def entries(tree: Tree) -> dict[str, Any]:
    """Returns the arrays or shapes of nested dicts by their paths, such as `arm/angle`."""
    return traverse_util.flatten_dict(dict(tree), sep="/")


def entry_at(tree: Tree, path: str) -> Any:
    """Returns the array or shape at a path, or None. Where there is only one, any path means it."""
    return entries(tree).get(path) if has_keys(tree) else tree


def is_pixels(key: Key) -> bool:
    """Returns whether the key is that of an image, by Brax's convention."""
    return key is not None and key.startswith("pixels/")


def is_shape(node: object) -> bool:
    return isinstance(node, tuple)


def shapes_of(observation_size: Any) -> ObservationShapes:
    """Returns each array's shape as a tuple. Brax gives a number for a flat one, and JSON lists."""
    if has_keys(observation_size):
        return {key: shapes_of(size) for key, size in observation_size.items()}
    return tuple(np.ravel(observation_size).tolist())


def shapes_in(spec: ObservationSpec) -> ObservationShapes:
    """Returns the shapes without their dtypes."""
    return jax.tree.map(np.shape, spec)


def batch_spec(spec: ObservationSpec, size: int) -> ObservationSpec:
    """Returns the shapes and dtypes of a batch of observations, to trace a network with."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((size, *x.shape), x.dtype), spec)


def zero_batch(spec: ObservationSpec, size: int) -> Observation:
    """Returns a batch of observations that are all zero."""
    return jax.tree.map(lambda x: jnp.zeros((size, *x.shape), x.dtype), spec)


def leading_axes(obs: Observation, shapes: ObservationShapes) -> tuple[int, ...]:
    """Returns the axes that `obs` has in front of one env's `shapes`."""
    array: Any = obs
    shape: Any = shapes
    if has_keys(obs):
        given, known = entries(obs), entries(shapes)
        shared = [key for key in known if key in given]
        key = (shared or list(known))[0]  # if none is shared, the KeyError names a missing one
        array, shape = given[key], known[key]
    return jnp.shape(array)[: jnp.ndim(array) - len(shape)]


def narrowed(shapes: ObservationShapes, key: str, size: int) -> "ObservationShapes | None":
    """Returns the shapes with the flat array at `key` cut to `size`, or None if it isn't longer."""
    shape = shapes.get(key) if isinstance(shapes, Mapping) else shapes
    if not (isinstance(shape, tuple) and len(shape) == 1 and shape[0] > size):
        return None
    return {**shapes, key: (size,)} if isinstance(shapes, Mapping) else (size,)


def checked_observations(obs: Any, shapes: ObservationShapes) -> Observation:
    """Returns observations as arrays, and refuses a wrong width, which would be broadcast."""
    if isinstance(shapes, Mapping):
        if not has_keys(obs):
            raise UsageError(f"the policy takes a dict of observations: {', '.join(shapes)}")
        arrays = dict(obs)
        for key in obs:
            if key in shapes:
                arrays[key] = checked_observations(obs[key], shapes[key])
        return arrays
    if has_keys(obs):
        raise UsageError(f"the policy takes one array of shape {shapes}, not a dict")
    array = jnp.asarray(obs)
    if array.shape[array.ndim - len(shapes) :] != shapes:
        raise UsageError(f"the policy takes observations of shape {shapes}, got {array.shape}")
    return array


@dataclasses.dataclass(frozen=True)
class Reader:
    """Gives one key's observations as flat rows. Where they are one array, any key means that."""

    shapes: ObservationShapes
    key: str
    preprocess: Preprocess | None = None  # None reads raw observations

    @property
    def shape(self) -> tuple[int, ...]:
        shape = entry_at(self.shapes, self.key)
        if shape is None:
            known = entries(self.shapes)
            raise UsageError(f"in this env, {unknown('observation', self.key, known)}")
        return shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __call__(self, obs: Observation, statistics: Statistics | None = None) -> jax.Array:
        array: Any = entries(obs)[self.key] if has_keys(obs) else obs
        is_image = has_keys(obs) and is_pixels(self.key)  # as in Brax, those are not normalized
        if self.preprocess and not is_image:
            array = self.preprocess(array, self._own(statistics))
        return jax.lax.collapse(jnp.asarray(array), array.ndim - len(self.shape))

    def _own(self, statistics: Statistics | None) -> Statistics | None:
        """Returns the statistics of this key alone."""
        if not statistics or not has_keys(statistics.mean):
            return statistics
        path = [self.key] if self.key in statistics.mean else self.key.split("/")
        for name in path:
            statistics = normalizer_select(statistics, name)
        return statistics
