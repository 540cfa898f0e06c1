"""The size of each entry of a clone's action, such as 2 mm beside a gripper's 1.

A clone learns its actions in these units. A residual's scale, bound and noise are given for the
widest entry, and each other entry gets its share of them.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from ppo_freeze.params.tree import Tree

_NEARLY_ONE = 0.9999  # a tanh can't be undone at 1
_JITTER = 1e-4  # an entry that varies by less than this share of its value is constant
_NORMALIZED = 0.5  # an entry within ±1 that spans this much of it is taken as it is


class Units(NamedTuple):
    """The middle of each entry's range, and half its width."""

    center: np.ndarray
    size: np.ndarray

    @classmethod
    def of_actions(cls, actions: np.ndarray) -> Self:
        """Returns the units of demonstrations. An entry that never varies gets the smallest."""
        low, high = actions.min(axis=0).astype(float), actions.max(axis=0).astype(float)
        size = high / 2 - low / 2
        varies = size > _JITTER * np.maximum(-low, high)
        size[~varies] = size[varies].min() if varies.any() else 1
        is_normalized = (low >= -1) & (high <= 1) & (size >= _NORMALIZED)
        return cls(np.where(is_normalized, 0, low / 2 + high / 2), np.where(is_normalized, 1, size))

    @classmethod
    def of_spec(cls, spec: Mapping[str, Any]) -> Self:
        """Returns those that a base's spec has. Any other base has units of 1."""
        return cls(np.array(spec.get("center") or 0.0), np.array(spec.get("units") or 1.0))

    @property
    def are_plain(self) -> bool:
        return bool(np.all(self.center == 0) and np.all(self.size == 1))

    @property
    def widest(self) -> float:
        return float(self.size.max())

    @property
    def shares(self) -> np.ndarray:
        """Each entry's size, as a share of the widest's."""
        return self.size / self.widest

    def fields(self) -> dict[str, Any]:
        """Returns the units as a spec holds them."""
        if self.are_plain:
            return {}
        return {"center": tuple(self.center.tolist()), "units": tuple(self.size.tolist())}

    def of_head(self, squash: str, chunk: int) -> "Units":
        """Returns the offset and the factor of each output of the last layer, before its squash."""
        center, size = self
        if squash == "tanh":  # which is flat near its ends
            center = np.clip(center, -_NEARLY_ONE, _NEARLY_ONE)
            center, size = np.arctanh(center), np.minimum(size / (1 - center**2), 1)
        return Units(np.tile(center, chunk), np.tile(size, chunk))


def converted_head(layer: Tree, old: Mapping[str, Any], new: Mapping[str, Any]) -> Tree:
    """Returns the last layer of a clone of the spec `old`, for a network of the spec `new`.

    It then gives the same actions there. A network that is no clone has an empty spec.
    """

    def head(spec: Mapping[str, Any]) -> Units:
        return Units.of_spec(spec).of_head(spec.get("squash", ""), spec.get("chunk", 1))

    def flat(units: Units) -> Units:
        return Units(*(np.resize(x, layer["bias"].shape) for x in units))

    before, after = flat(head(old)), flat(head(new))
    factor = before.size / after.size
    bias = layer["bias"] * factor + (before.center - after.center) / after.size
    return {"kernel": np.float32(layer["kernel"] * factor), "bias": np.float32(bias)}
