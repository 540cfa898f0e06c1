"""Reading one array out of an env's observations, which may be nested dicts."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from brax.training.networks import normalizer_select
from flax import traverse_util

from ppo_freeze.errors import UsageError, unknown


@dataclasses.dataclass(frozen=True)
class Reader:
    """Gives one key's observations as flat rows. Where they are one array, any key means that."""

    shapes: Any
    key: str
    preprocess: Callable[..., Any] | None = None  # the normalizer's; None reads raw observations

    @property
    def shape(self) -> tuple[int, ...]:
        if not isinstance(self.shapes, Mapping):
            return self.shapes
        if self.key not in (shapes := entries(self.shapes)):
            raise UsageError(f"in this env, {unknown('observation', self.key, shapes)}")
        return shapes[self.key]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __call__(self, obs: Any, normalizer: Any = None) -> jax.Array:
        key, preprocess = self.key, self.preprocess
        if isinstance(obs, Mapping):  # as in Brax, pixels are not normalized
            obs, preprocess = entries(obs)[key], None if key.startswith("pixels/") else preprocess
        if preprocess and normalizer and isinstance(normalizer.mean, Mapping):
            for name in [key] if key in normalizer.mean else key.split("/"):
                normalizer = normalizer_select(normalizer, name)
        obs = preprocess(obs, normalizer) if preprocess else obs
        return jax.lax.collapse(jnp.asarray(obs), obs.ndim - len(self.shape))


def shapes_of(observation_size: Any) -> Any:
    """Returns each array's shape as a tuple. Brax gives a number for a flat one, and JSON lists."""
    if isinstance(observation_size, Mapping):
        return {key: shapes_of(size) for key, size in observation_size.items()}
    return tuple(np.ravel(observation_size).tolist())


def entries(tree: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arrays or shapes of nested dicts by their paths, such as `arm/angle`."""
    return traverse_util.flatten_dict(dict(tree), sep="/")


def leading_axes(obs: Any, shapes: Any) -> tuple[int, ...]:
    """Returns the axes that `obs` has in front of one env's `shapes`."""
    if isinstance(obs, Mapping):
        given, known = entries(obs), entries(shapes)
        key = min(known, key=lambda key: key not in given)
        obs, shapes = given[key], known[key]
    return jnp.shape(obs)[: jnp.ndim(obs) - len(shapes)]


def is_shape(node: Any) -> bool:
    return isinstance(node, tuple)
