"""Recognizing sums and products that are equal, in whatever order they were written.

An engine computes both halves of a symmetric matrix, for instance. Each node is evaluated modulo a
large prime, with random numbers for whatever is no sum or product. Two different polynomials then
have the same value with a chance of about one in 10^36.
"""

import math
import operator
import random
from collections.abc import Iterable, Sequence

RING = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "neg": operator.neg}
_PRIME = 2**127 - 25  # not 2^127 - 1, modulo which floats 2^127 apart would be equal


class Polynomials:
    """The value of each node of a graph, and the first node that has each value."""

    def __init__(self) -> None:
        self._values: dict[int, int] = {}
        self._nodes: dict[int, int] = {}
        self._random = random.Random(0)

    def value(self, op: str, args: Sequence[int]) -> int:
        for node in args:
            if node not in self._values:
                self.add(node, self._random.randrange(_PRIME))
        return RING[op](*map(self._values.get, args)) % _PRIME  # type: ignore[operator]

    def find(self, value: int) -> int | None:
        return self._nodes.get(value)

    def add(self, node: int, value: int) -> None:
        self._values[node] = value
        self._nodes.setdefault(value, node)

    def add_constant(self, node: int, number: float) -> None:
        if math.isfinite(number):
            numerator, denominator = number.as_integer_ratio()
            self.add(node, numerator * pow(denominator, -1, _PRIME) % _PRIME)

    def forget(self, nodes: Iterable[int]) -> None:
        """Drops these nodes, so that they are no longer found."""
        for node in nodes:
            if self._nodes.get(value := self._values.get(node, -1)) == node:
                del self._nodes[value]
