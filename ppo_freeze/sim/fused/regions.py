"""A kernel that is yet to be built, as a JAX primitive.

It knows which of its arguments each result needs. So JAX's own removal of dead code finds, through
any wrappers, which results are ever read, and the kernel is then built for those alone.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from ppo_freeze.sim.fused import cache
from ppo_freeze.sim.fused.engines import parameters_in
from ppo_freeze.sim.fused.graph import FusionError
from ppo_freeze.sim.fused.program import Program, Region, program_of


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A region, and the positions of the arguments and results that are in use."""

    region: Region
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @property
    def results(self) -> list[Any]:
        """Their shapes and types, for one env."""
        return [self.region.outputs[i].aval for i in self.outputs]

    def program(self) -> Program:
        return program_of(self.region).part(self.inputs, self.outputs)


def region_equation(region: Region) -> Any:
    kernel = Kernel(region, *(tuple(range(len(x))) for x in (region.inputs, region.outputs)))
    return region.eqns[0].replace(
        primitive=region_p,
        params={"kernel": kernel, "batch": ()},
        invars=list(region.inputs),
        outvars=list(region.outputs),
    )


def kernels_in(jaxpr: Any) -> Iterator[Kernel]:
    return parameters_in(jaxpr, region_p, "kernel")


def with_inner(eqn: Any, change: Callable[[Any], Any]) -> Any:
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
    """Returns an equation that computes the results of `eqn` by calling `function` on its
    arguments.
    """
    (made,) = jax.make_jaxpr(jax.jit(function))(*(x.aval for x in eqn.invars)).eqns
    return made.replace(invars=eqn.invars, outvars=eqn.outvars)


def _pruned(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    eqn = rest[-1]  # JAX 0.12 passes one more argument before it
    kernel: Kernel = eqn.params["kernel"]
    if not any(used):
        return [False] * len(eqn.invars), None
    outputs, dependencies = tuple(compress(kernel.outputs, used)), _dependencies(kernel.region)
    bits = functools.reduce(operator.or_, (dependencies[i] for i in outputs))
    read = [bool(bits >> i & 1) for i in kernel.inputs]
    return read, eqn.replace(
        params={
            **eqn.params,
            "kernel": Kernel(kernel.region, (*compress(kernel.inputs, read),), outputs),
        },
        invars=list(compress(eqn.invars, read)),
        outvars=list(compress(eqn.outvars, used)),
    )


def _dependencies(region: Region) -> list[int]:
    def trace() -> list[int]:
        cache.announce(f"tracing the physics of {region.name}, for a kernel (once: it is cached)")
        return program_of(region).dependencies()

    return cache.remembered(region.key, trace)


def _batched(args: Sequence[Any], axes: Any, *, kernel: Kernel, batch: tuple[int, ...]) -> Any:
    pairs = list(zip(args, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    rows = [batching.bdim_at_front(x, axis, size) for x, axis in pairs]
    return region_p.bind(*rows, kernel=kernel, batch=(size, *batch)), [0] * len(kernel.outputs)


def _refuse(*_: Any, **__: Any) -> Any:
    raise FusionError("a wrapper differentiates the env, or runs it before the trainer does")


region_p = Primitive("region")
region_p.multiple_results = True
region_p.def_abstract_eval(
    lambda *_, kernel, batch: [
        jax.core.ShapedArray((*batch, *x.shape), x.dtype, x.weak_type) for x in kernel.results
    ]
)
partial_eval.dce_rules[region_p] = _pruned
batching.primitive_batchers[region_p] = _batched
ad.primitive_jvps[region_p] = _refuse
region_p.def_impl(_refuse)
mlir.register_lowering(region_p, _refuse)
