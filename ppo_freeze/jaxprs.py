"""Reading and rewriting jaxprs.

`trace` gives a function as one flat list of the equations that its results depend on. The
functions after it work on JAX's own equations.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Primitive, jaxprs_in_params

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
    needed = set(outputs)
    live = []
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


def parameters_in(jaxpr: Jaxpr, primitive: Primitive, name: str) -> Iterator[Any]:
    """Yields the parameter `name` of each use of `primitive`, in inner jaxprs too."""
    for eqn in jaxpr.eqns:
        if eqn.primitive is primitive:
            yield eqn.params[name]
        for inner in jaxprs_in_params(eqn.params):
            yield from parameters_in(inner, primitive, name)


def known_constants(closed: ClosedJaxpr) -> dict[Any, Any]:
    """Returns the value of each variable that a jaxpr closes over, but for those being traced."""
    pairs = zip(closed.jaxpr.constvars, closed.consts, strict=True)
    return {var: x for var, x in pairs if not isinstance(x, jax.core.Tracer)}


def with_inner(eqn: Any, change: Callable[[Jaxpr], Jaxpr]) -> Any:
    """Returns the equation, with `change` applied to each jaxpr that it calls."""

    def changed(value: Any) -> Any:
        if isinstance(value, Jaxpr):
            return change(value)
        if isinstance(value, ClosedJaxpr):
            jaxpr = change(value.jaxpr)
            return value if jaxpr is value.jaxpr else value.replace(jaxpr=jaxpr)
        return tuple(map(changed, value)) if type(value) is tuple else value

    return eqn.replace(params={name: changed(value) for name, value in eqn.params.items()})


def calling(function: Callable[..., Sequence[jax.Array]], eqn: Any) -> Any:
    """Returns an equation that gets the results of `eqn` by calling `function` on its operands."""
    (made,) = jax.make_jaxpr(jax.jit(function))(*(x.aval for x in eqn.invars)).eqns
    return made.replace(invars=eqn.invars, outvars=eqn.outvars)
