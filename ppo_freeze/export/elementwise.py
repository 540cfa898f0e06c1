"""ONNX for the primitives that treat each element alone."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ppo_freeze.export.graph import OnnxBuilder, Rows, UntranslatableError, Value, spare_axes
from ppo_freeze.jaxprs import Equation

Operand = str | np.ndarray

# ONNX has these under the same name, capitalized.
_NAMESAKES = (
    *("add", "sub", "mul", "div", "neg", "abs", "sign", "min", "max", "floor", "ceil"),
    *("sqrt", "exp", "log", "erf", "sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "and", "or", "xor", "not"),
)
_NODES = {name: name.capitalize() for name in _NAMESAKES} | {
    "logistic": "Sigmoid",
    "pow": "Pow",
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
}


def _elementwise(graph: OnnxBuilder, equation: Equation, *values: Value) -> Rows:
    """JAX's operands are scalars or have the result's rank, so ONNX broadcasts them alike."""
    shape, name = equation.result.shape, equation.primitive.name
    spare = spare_axes(shape)
    operands = [
        graph.operand(x, (x.shape or (1,) * len(shape))[spare:])
        if isinstance(x, Rows) or x.shape
        else x
        for x in values
    ]
    if name in ("and", "or", "xor", "not") and equation.result.dtype != bool:
        raise UntranslatableError("on integers")
    if name in _NODES:
        return Rows(graph.add(_NODES[name], *operands), shape[spare:])
    return Rows(_FORMULAS[name](graph, equation, *operands), shape[spare:])


def _number(equation: Equation, value: float) -> np.ndarray:
    return np.array(value, equation.inputs[0].aval.dtype)


def _select_n(graph: OnnxBuilder, equation: Equation, which: Operand, *cases: Operand) -> str:
    if equation.inputs[0].aval.dtype != bool:
        raise UntranslatableError("by an integer")
    no, yes = cases
    if equation.result.dtype == bool:  # onnxruntime's Where takes no booleans
        otherwise = graph.add("And", graph.add("Not", which), no)
        return graph.add("Or", graph.add("And", which, yes), otherwise)
    return graph.add("Where", which, yes, no)


def _round(graph: OnnxBuilder, equation: Equation, x: Operand) -> str:
    if equation.params["rounding_method"] != jax.lax.RoundingMethod.TO_NEAREST_EVEN:
        raise UntranslatableError("away from zero")
    return graph.add("Round", x)


def _atan2(graph: OnnxBuilder, equation: Equation, y: Operand, x: Operand) -> str:
    """Builds atan2 from the angle within a quadrant, which is 0 where both arguments are."""
    zero, pi = _number(equation, 0), _number(equation, np.pi)
    angle = graph.add("Atan", graph.add("Abs", graph.add("Div", y, x)))
    angle = graph.add("Where", graph.add("Equal", y, zero), zero, angle)
    angle = graph.add("Where", graph.add("Less", x, zero), graph.add("Sub", pi, angle), angle)
    return graph.add("Where", graph.add("Less", y, zero), graph.add("Neg", angle), angle)


_FORMULAS: dict[str, Callable[..., str]] = {
    "select_n": _select_n,
    "round": _round,
    "atan2": _atan2,
    "convert_element_type": lambda g, equation, x: g.cast(x, equation.result.dtype),
    "ne": lambda g, equation, a, b: g.add("Not", g.add("Equal", a, b)),
    "rem": lambda g, equation, a, b: g.add("Mod", a, b, fmod=1),
    "clamp": lambda g, equation, low, x, high: g.add("Min", g.add("Max", x, low), high),
    "square": lambda g, equation, x: g.add("Mul", x, x),
    "integer_pow": lambda g, equation, x: g.add("Pow", x, _number(equation, equation.params["y"])),
    "rsqrt": lambda g, equation, x: g.add("Reciprocal", g.add("Sqrt", x)),
    "log1p": lambda g, equation, x: g.add("Log", g.add("Add", x, _number(equation, 1))),
    "expm1": lambda g, equation, x: g.add("Sub", g.add("Exp", x), _number(equation, 1)),
    "erfc": lambda g, equation, x: g.add("Sub", _number(equation, 1), g.add("Erf", x)),
    "is_finite": lambda g, equation, x: g.add("Less", g.add("Abs", x), _number(equation, np.inf)),
}
RULES: dict[str, Callable[..., Any]] = dict.fromkeys([*_NODES, *_FORMULAS], _elementwise)
