"""A graph of scalar operations that simplifies itself as it grows. It knows no target."""

import math
import operator
import random
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

ScalarType = Literal["float", "int", "uint", "bool"]
DTYPES: dict[ScalarType, type] = {
    "float": np.float32,
    "int": np.int32,
    "uint": np.uint32,
    "bool": np.bool_,
}
MOST_NODES = 1_000_000  # beyond which a kernel would take many minutes to compile
_RING = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "neg": operator.neg}
_PRIME = 2**127 - 25  # not 2^127 - 1, modulo which floats 2^127 apart would be equal


class FusionError(RuntimeError):
    """The physics cannot run as a fused kernel. The message says why."""


class Node(NamedTuple):
    """One scalar: an operation on earlier nodes, an `input`, or a `const` with its bytes.

    Two calls give many scalars, each a `result` node: a `cycle`, and a `routine`, whose payload
    names a function that each target's header defines. A `repeat` has no results, since its own
    nodes are read after it. A `key` pairs the halves of a random key, and is never printed.
    """

    op: str
    kind: ScalarType
    args: tuple[int, ...] = ()
    payload: Any = None


class Cycle(NamedTuple):
    """The payload of an inner loop. The node's first arguments are what `state` starts as.

    Compute `test`; unless `going`, stop with `state` as the results; compute `body`; replace
    `state` by `following`; and again.
    """

    state: tuple[int, ...]
    test: tuple[int, ...]
    going: int
    body: tuple[int, ...]
    following: tuple[int, ...]


class Repeat(NamedTuple):
    """The payload of a loop of fixed length. The node's first arguments are what `state` starts as.

    Compute `body`, `times` times, and replace `state` by `following` in between. Both then keep
    the values of the last round, so whatever only that round needs is computed once, afterwards.
    """

    state: tuple[int, ...]
    body: tuple[int, ...]
    following: tuple[int, ...]
    times: int


# What each operation means, which is also how constants are folded.
OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,  # integers truncate toward zero on the way back to their kind
    "rem": np.fmod,
    "neg": np.negative,
    "abs": np.abs,
    "sign": np.sign,
    "min": np.minimum,
    "max": np.maximum,
    "sqrt": np.sqrt,
    "pow": np.power,
    "exp": np.exp,
    "log": np.log,
    "log1p": np.log1p,
    "tanh": np.tanh,
    "floor": np.floor,
    "rint": np.rint,
    "sin": np.sin,
    "cos": np.cos,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan2": np.arctan2,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "is_finite": np.isfinite,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "select": np.where,
    "convert": lambda x: x,
    "bits_as_float": lambda x: x.view(np.float32),
}
_PREDICATES = {"lt", "le", "eq", "ne", "is_finite"}
_COMMUTATIVE = {"add", "mul", "min", "max", "eq", "ne", "and", "or", "xor"}
_IDENTITY = {"add": 0, "sub": 0, "mul": 1, "div": 1, "pow": 1, "min": np.inf, "max": -np.inf}


def kind_of(dtype: Any) -> ScalarType:
    """Returns the scalar kind that holds `dtype`."""
    for kind, held in DTYPES.items():
        if np.dtype(dtype) == held:
            return kind
    raise FusionError(f"the step computes in {dtype}, and kernels hold only 32-bit numbers")


def _suits_unsigned(op: str, operand: Node, kind: ScalarType | None) -> bool:
    """Kernels do with unsigned integers what random numbers need, and only move typed keys."""
    if op == "convert":
        return (operand.kind, kind) not in (("float", "uint"), ("bool", "uint"), ("uint", "bool"))
    return operand.op != "key" and op not in ("neg", "abs", "sign")


class ScalarGraph:
    """Nodes in the order they were made, so that each comes after its arguments.

    Constants are folded and equal terms shared. `x * 0` folds to 0, which removes most of what
    a model doesn't use but could hide a NaN; `program.py` makes up for that.
    """

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.values: dict[int, Any] = {}  # of the nodes that are constants
        self.results: dict[int, list[int]] = {}  # of the nodes that are calls
        self.repeats: dict[int, int] = {}  # for each node inside a `repeat`, the innermost one
        self.limit = MOST_NODES
        self.reorders = False  # whether terms are shared that are equal only in exact arithmetic
        self.memo: dict[Any, Any] = {}  # for what one rule leaves for another
        self._ids: dict[Node, int] = {}
        self._polynomials = Polynomials()

    def input(self, kind: ScalarType) -> int:
        """Returns a new scalar whose value arrives at run time."""
        return self._intern(Node("input", kind, payload=len(self.nodes)))

    def const(self, value: Any, kind: ScalarType) -> int:
        """Returns the node that holds `value`."""
        scalar: Any = np.asarray(value).astype(DTYPES[kind])[()]
        node = self._intern(Node("const", kind, payload=scalar.tobytes()))
        if node not in self.values and kind == "float":
            self._polynomials.add_constant(node, float(scalar))
        self.values[node] = scalar
        return node

    def apply(self, op: str, *args: int, kind: ScalarType | None = None) -> int:
        """Returns the node for `op(*args)`. Only conversions need to be told their `kind`."""
        last = self.nodes[args[-1]]
        if "uint" in (kind, last.kind) and not _suits_unsigned(op, last, kind):
            raise FusionError(f"the step has a `{op}` of random keys or unsigned integers")
        if last.kind == "bool" and op in ("min", "max", "lt", "le"):  # a true lane is -1 on a CPU
            numbers = (self.apply("convert", arg, kind="int") for arg in args)
            return self.apply("convert", self.apply(op, *numbers), kind="bool")
        kind = kind or ("bool" if op in _PREDICATES else last.kind)
        if args[0] in self.values and all(arg in self.values for arg in args):
            with np.errstate(all="ignore"):
                return self.const(OPERATIONS[op](*(self.values[arg] for arg in args)), kind)
        if op in _COMMUTATIVE:  # one spelling, with a constant last
            args = tuple(sorted(args, key=lambda arg: (arg in self.values, arg)))
        simpler = self._simplify(op, kind, args)
        if simpler is not None:
            return simpler
        if not self.reorders or kind != "float" or op not in _RING:
            return self._intern(Node(op, kind, args))
        value = self._polynomials.value(op, args)
        if (equal := self._polynomials.find(value)) is None:
            equal = self._intern(Node(op, kind, args))
            self._polynomials.add(equal, value)
        return equal

    def call(
        self, op: str, args: Sequence[int], payload: Any, kinds: Sequence[ScalarType]
    ) -> list[int]:
        """Returns the results of a `cycle` or a `routine`."""
        node = self._intern(Node(op, "float", tuple(args), payload))
        results = [self._intern(Node("result", kind, (node,), i)) for i, kind in enumerate(kinds)]
        self.results[node] = results
        return results

    def is_symmetric_product(self, rows: np.ndarray, columns: np.ndarray) -> bool:
        """Returns whether `rows @ columns.T` may be taken for its own transpose."""
        if not self.reorders or rows.shape != columns.shape:
            return False
        value = np.vectorize(lambda node: self._polynomials.of(int(node)), [object])
        product = value(rows) @ value(columns).T % _PRIME
        return bool((product == product.T).all())

    def repeat(self, args: Sequence[int], repeat: Repeat) -> None:
        """Adds the loop, which from now on is what its state and its body are computed from."""
        node = self._intern(Node("repeat", "float", tuple(args), repeat))
        self.repeats |= dict.fromkeys((*repeat.state, *repeat.body), node)

    def close_loop(self, since: int) -> None:
        """Keeps the nodes made `since` a loop began from standing in for equal ones after it."""
        self._polynomials.forget(
            node for node in range(since, len(self.nodes)) if node not in self.values
        )

    def key(self, high: int, low: int) -> int:
        """Returns one node for a random key, so that arrays of keys are sliced like any others."""
        return self._intern(Node("key", "uint", (high, low)))

    def settle(self, placeholder: int, node: int) -> None:
        """Turns an input into a copy of an earlier node."""
        self.nodes[placeholder] = Node("convert", self.nodes[node].kind, (node,))

    def sources(self, node: int) -> tuple[int, ...]:
        """Returns the nodes that must be computed just before this one."""
        return (self.repeats[node],) if node in self.repeats else self.nodes[node].args

    def work(self, nodes: Iterable[int]) -> tuple[int, ...]:
        """Returns those of `nodes` that are statements of their own, outside any `repeat` made so
        far.
        """
        passive = ("input", "const", "result")
        return tuple(n for n in nodes if self.nodes[n].op not in passive and n not in self.repeats)

    def needed(self, roots: Iterable[int], since: int = 0) -> list[int]:
        """Returns what `roots` are computed from, leaving out the nodes made before `since`.

        The order is depth first, so that a value is used soon after it is made.
        """
        order: dict[int, None] = {}
        stack = [(root, False) for root in roots][::-1]
        while stack:
            node, ready = stack.pop()
            if ready:
                order[node] = None
            elif node >= since and node not in order:
                stack.append((node, True))
                stack += [(arg, False) for arg in sorted(self.sources(node), reverse=True)]
        return list(order)

    def dependents(self, ordered: Iterable[int], sources: Iterable[int]) -> list[int]:
        """Returns those of `ordered` that are computed from any of `sources`."""
        reached, found = set(sources), []
        for node in ordered:
            if not reached.isdisjoint(self.sources(node)):
                reached.add(node)
                found.append(node)
        return found

    def _intern(self, node: Node) -> int:
        if node not in self._ids:
            if len(self.nodes) >= self.limit:
                raise FusionError(f"the step takes more than {MOST_NODES:,} operations")
            self._ids[node] = len(self.nodes)
            self.nodes.append(node)
        return self._ids[node]

    def _simplify(self, op: str, kind: ScalarType, args: tuple[int, ...]) -> int | None:
        first = args[0]
        if op == "select":
            if first in self.values:
                return args[1] if self.values[first] else args[2]
            return args[1] if args[1] == args[2] else None
        if op == "convert":
            return first if self.nodes[first].kind == kind else None
        if op == "neg":
            return self._negated(first)
        if len(args) != 2:
            return None
        simpler = self._drop_constant(op, kind, *args)
        return self._lift_sign(op, *args) if simpler is None else simpler

    def _drop_constant(self, op: str, kind: ScalarType, a: int, b: int) -> int | None:
        if self.values.get(a) == 0 and op in ("sub", "div"):
            return self.apply("neg", b) if op == "sub" else a
        if b not in self.values:
            return None
        value = self.values[b]
        if op in _IDENTITY and value == _IDENTITY[op]:
            return a
        if kind == "bool" and op in ("and", "or"):
            return a if value == (op == "and") else b
        if op == "mul" and value in (0, -1):
            return b if value == 0 else self.apply("neg", a)
        if op == "pow" and value in (0, 2):
            return self.apply("mul", a, a) if value else self.const(1, kind)
        if op == "div" and kind == "float" and value != 0:
            return self.apply("mul", a, self.const(1 / value, kind))
        return None

    def _lift_sign(self, op: str, a: int, b: int) -> int | None:
        """Moves a negation outward, where a sum absorbs it and equal products are found."""
        minus_a, minus_b = self._negated(a), self._negated(b)
        if op in ("mul", "div") and minus_a is not None:
            return self.apply("neg", self.apply(op, minus_a, b))
        if op in ("mul", "div") and minus_b is not None:
            return self.apply("neg", self.apply(op, a, minus_b))
        if op in ("add", "sub") and minus_b is not None:
            return self.apply("sub" if op == "add" else "add", a, minus_b)
        if op == "add" and minus_a is not None:
            return self.apply("sub", b, minus_a)
        return None

    def _negated(self, node: int) -> int | None:
        """Returns `x`, if `node` is `-x`."""
        return self.nodes[node].args[0] if self.nodes[node].op == "neg" else None


class Polynomials:
    """Recognizes sums and products that are equal, in whatever order they were written.

    An engine computes both halves of a symmetric matrix, for instance. Each node is evaluated
    modulo a large prime, with random numbers for whatever is no sum or product. Two different
    polynomials then have the same value with a chance of about one in 10^36.
    """

    def __init__(self) -> None:
        self._values: dict[int, int] = {}
        self._nodes: dict[int, int] = {}
        self._random = random.Random(0)

    def value(self, op: str, args: Sequence[int]) -> int:
        return _RING[op](*map(self.of, args)) % _PRIME  # type: ignore[operator]

    def of(self, node: int) -> int:
        if node not in self._values:
            self.add(node, self._random.randrange(_PRIME))
        return self._values[node]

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
            value = self._values.get(node, -1)
            if self._nodes.get(value) == node:
                del self._nodes[value]
