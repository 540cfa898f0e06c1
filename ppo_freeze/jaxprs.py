"""A function's jaxpr as one flat list of the equations that its results depend on."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

# Primitives that only call a jaxpr, and the parameter that holds it.
_CALLS = {
    "jit": "jaxpr",
    "checkpoint": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


@dataclasses.dataclass(eq=False)
class Slot:
    """An array in a program. JAX's variables won't do, since calls of one function share them."""

    aval: Any
    constant: Any = None


class Equation(NamedTuple):
    primitive: Any
    params: dict[str, Any]
    inputs: list[Slot]
    outputs: list[Slot]

    @property
    def result(self) -> Any:
        """The shape and dtype of the first output."""
        return self.outputs[0].aval

    def evaluate(self, *operands: Any, **changes: Any) -> list[Any]:
        """Lets JAX compute the outputs."""
        results = self.primitive.bind(*operands, **self.params | changes)
        return results if self.primitive.multiple_results else [results]


class Program(NamedTuple):
    inputs: Any  # the argument's structure, with None for each leaf that no result needs
    equations: list[Equation]
    outputs: list[Slot]


def trace(function: Callable[[Any], list[jax.Array]], argument: Any) -> Program:
    """Returns the program of `function`, for an `argument` of these shapes."""
    inputs = jax.tree.map(Slot, argument)
    equations: list[Equation] = []
    outputs = _inline(jax.make_jaxpr(function)(argument), jax.tree.leaves(inputs), equations)
    needed, live = set(outputs), []
    for equation in reversed(equations):
        if not needed.isdisjoint(equation.outputs):
            needed.update(equation.inputs)
            live.append(equation)
    return Program(jax.tree.map(lambda x: x if x in needed else None, inputs), live[::-1], outputs)


def _inline(called: Any, operands: Sequence[Slot], equations: list[Equation]) -> list[Slot]:
    """Adds the equations of a jaxpr, closed or not, to `equations`, and returns its outputs."""
    jaxpr, consts = getattr(called, "jaxpr", called), getattr(called, "consts", ())
    slots = {var: Slot(var.aval, x) for var, x in zip(jaxpr.constvars, consts, strict=True)}
    slots.update(zip(jaxpr.invars, operands, strict=True))

    def read(var: Any) -> Slot:
        if isinstance(var, Literal):
            aval: Any = var.aval
            return Slot(aval, np.asarray(var.val, aval.dtype))
        return slots[var]

    for eqn in jaxpr.eqns:
        inputs = [read(var) for var in eqn.invars]
        if eqn.primitive.name in _CALLS:
            outputs = _inline(eqn.params[_CALLS[eqn.primitive.name]], inputs, equations)
        else:
            outputs = [Slot(var.aval) for var in eqn.outvars]
            equations.append(Equation(eqn.primitive, eqn.params, inputs, outputs))
        slots.update(zip(eqn.outvars, outputs, strict=True))
    return [read(var) for var in jaxpr.outvars]
