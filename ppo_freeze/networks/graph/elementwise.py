"""The operators that treat each element alone."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# By ONNX's number for an element type. All floats are computed in float32.
DTYPES = {2: "uint8", 9: "bool"}
DTYPES |= dict.fromkeys([1, 10, 11, 16], "float32") | dict.fromkeys(
    [3, 4, 5, 6, 7, 12, 13], "int32"
)

_NAMESAKES = (
    *("Abs", "Sign", "Floor", "Ceil", "Round", "Sqrt", "Exp", "Expm1", "Log", "Log1p", "Sin"),
    *("Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
    *("Reciprocal", "Add", "Equal", "Less", "Greater", "Where", "IsNaN"),
)


def _divide(a: Any, b: Any) -> Any:
    """Integers round towards zero."""
    if jnp.issubdtype(a.dtype, jnp.floating):
        return jnp.divide(a, b)
    return jax.lax.div(*jnp.broadcast_arrays(a, b))


def _power(x: Any, exponent: Any) -> Any:
    """Raises to a power.

    A whole exponent multiplies, which is quicker and has a gradient at zero.
    """
    if isinstance(exponent, np.ndarray) and not exponent.ndim and float(exponent).is_integer():
        return x ** int(exponent)
    return jnp.power(x, exponent).astype(x.dtype)


def _square_root(x: Any) -> Any:
    """Takes the root, with a slope of 0 at zero, where a norm's gradient would be NaN."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def _hard_sigmoid(x: Any, alpha: float = 0.2, beta: float = 0.5) -> Any:
    return jnp.clip(alpha * x + beta, 0, 1)


def _selu(x: Any, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Any:
    return gamma * jax.nn.elu(x, alpha)


def _shrink(x: Any, bias: float = 0.0, lambd: float = 0.5) -> Any:
    return jnp.where(jnp.abs(x) > lambd, x - jnp.sign(x) * bias, 0)


def _is_infinite(x: Any, detect_negative: int = 1, detect_positive: int = 1) -> Any:
    return ((x == jnp.inf) & bool(detect_positive)) | ((x == -jnp.inf) & bool(detect_negative))


def _dropout(x: Any, ratio: Any = None, training_mode: Any = False, seed: int = 0) -> Any:
    if training_mode:
        raise ValueError("it was exported in training mode")
    return x


OPERATORS: dict[str, Callable[..., Any]] = {name: getattr(jnp, name.lower()) for name in _NAMESAKES}
OPERATORS |= {
    "Identity": lambda x: x,
    "Dropout": _dropout,
    "Cast": lambda x, to, saturate=1, round_mode="up": x.astype(DTYPES[to]),
    "CastLike": lambda x, like, saturate=1: x.astype(jnp.result_type(like)),
    "Neg": jnp.negative,
    "Sub": jnp.subtract,
    "Mul": jnp.multiply,
    "Div": _divide,
    "Pow": _power,
    "Sqrt": _square_root,
    "Mod": lambda a, b, fmod=0: jnp.fmod(a, b) if fmod else jnp.mod(a, b),
    "Erf": jax.lax.erf,
    "Min": lambda *xs: functools.reduce(jnp.minimum, xs),
    "Max": lambda *xs: functools.reduce(jnp.maximum, xs),
    "Sum": lambda *xs: functools.reduce(operator.add, xs),
    "Mean": lambda *xs: functools.reduce(operator.add, xs) / len(xs),
    "Clip": lambda x, min=None, max=None: jnp.clip(x, min, max),
    "LessOrEqual": jnp.less_equal,
    "GreaterOrEqual": jnp.greater_equal,
    "IsInf": _is_infinite,
    "Not": jnp.logical_not,
    "And": jnp.logical_and,
    "Or": jnp.logical_or,
    "Xor": jnp.logical_xor,
    "Relu": jax.nn.relu,
    "LeakyRelu": lambda x, alpha=0.01: jax.nn.leaky_relu(x, alpha),
    "PRelu": lambda x, slope: jnp.where(x < 0, slope * x, x),
    "ThresholdedRelu": lambda x, alpha=1.0: jnp.where(x > alpha, x, 0),
    "Elu": lambda x, alpha=1.0: jax.nn.elu(x, alpha),
    "Celu": lambda x, alpha=1.0: jax.nn.celu(x, alpha),
    "Selu": _selu,
    "Gelu": lambda x, approximate="none": jax.nn.gelu(x, approximate == "tanh"),
    "Sigmoid": jax.nn.sigmoid,
    "HardSigmoid": _hard_sigmoid,
    "Swish": lambda x, alpha=1.0: x * jax.nn.sigmoid(alpha * x),
    "HardSwish": lambda x: x * _hard_sigmoid(x, 1 / 6),
    "Mish": jax.nn.mish,
    "Softplus": jax.nn.softplus,
    "Softsign": jax.nn.soft_sign,
    "Shrink": _shrink,
}
