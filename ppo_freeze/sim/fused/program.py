"""A stretch of an env's jaxpr, and the scalar program that computes it. Neither knows a target."""

import dataclasses
import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from jax.extend.core import Literal

from ppo_freeze.sim.fused.arrays import (
    Ids,
    as_halves,
    as_keys,
    as_words,
    each,
    is_key,
    placeholders,
)
from ppo_freeze.sim.fused.digest import Keyed, canonical, digest
from ppo_freeze.sim.fused.graph import ScalarGraph
from ppo_freeze.sim.fused.lower import Scope
from ppo_freeze.sim.fused.opaque import count_calls


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Region(Keyed):
    """The equations, for one env, that become one kernel."""

    name: str  # of the env's method, for messages
    eqns: Sequence[Any]
    constants: Mapping[Any, Any]
    inputs: Sequence[Any]
    outputs: Sequence[Any]

    @classmethod
    def of(
        cls, name: str, eqns: Sequence[Any], constants: Mapping[Any, Any], outputs: Sequence[Any]
    ) -> Self:
        made = {var for eqn in eqns for var in eqn.outvars}
        read = dict.fromkeys(variables(var for eqn in eqns for var in eqn.invars))
        constants = {var: constants[var] for var in read if var in constants}
        inputs = [var for var in read if var not in made and var not in constants]
        code = canonical(eqns, [*constants, *inputs], outputs)
        return cls(digest(code, list(constants.values())), name, eqns, constants, inputs, outputs)


@dataclasses.dataclass(frozen=True)
class Program:
    """The nodes of each argument's and each result's elements, all of them 32-bit numbers."""

    graph: ScalarGraph
    inputs: list[list[int]]
    outputs: list[list[int]]

    @property
    def work(self) -> tuple[int, ...]:
        """The nodes to compute, in order."""
        return self.graph.work(self.graph.needed(node for ids in self.outputs for node in ids))

    def dependencies(self) -> list[int]:
        """Returns for each result a bit for each argument that it is computed from."""
        bits = {node: 1 << i for i, ids in enumerate(self.inputs) for node in ids}

        def joined(nodes: Iterable[int]) -> int:
            return functools.reduce(operator.or_, (bits[node] for node in nodes), 0)

        for node in self.graph.needed(node for ids in self.outputs for node in ids):
            bits.setdefault(node, joined(self.graph.sources(node)))
        return list(map(joined, self.outputs))

    def part(self, inputs: Iterable[int], outputs: Iterable[int]) -> "Program":
        """Returns the program of the arguments and results at these positions."""
        return Program(
            self.graph, [self.inputs[i] for i in inputs], [self.outputs[i] for i in outputs]
        )


@functools.lru_cache(maxsize=4)
def program_of(region: Region) -> Program:
    """Traces the engine and flattens everything to scalars, which takes seconds."""
    graph = ScalarGraph()
    scope = Scope(graph, region.constants)
    inputs = [placeholders(graph, as_words(var.aval)) for var in region.inputs]
    for var, ids in zip(region.inputs, inputs, strict=True):
        if var.aval.dtype == bool:
            ids = each(graph, "convert", ids, kind="bool")
        scope.known[var] = as_keys(graph, ids) if is_key(var.aval) else ids
    for eqn in region.eqns:
        scope.run(eqn)
        if count_calls(eqn):
            _spread_nans(scope, eqn)
    outputs = [_as_words(graph, scope.read(var), var.aval) for var in region.outputs]
    return Program(graph, *([ids.ravel().tolist() for ids in x] for x in (inputs, outputs)))


def variables(atoms: Iterable[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def _as_words(graph: ScalarGraph, ids: Ids, aval: Any) -> Ids:
    if aval.dtype == bool:
        return each(graph, "convert", ids, kind="int")
    return as_halves(graph, ids) if is_key(aval) else ids


def _spread_nans(scope: Scope, physics: Any) -> None:
    """Makes physics that reads a NaN give nothing else, since `x * 0` was folded to 0."""
    graph = scope.graph
    given, made = (
        {node for var in atoms if var.aval.dtype == np.float32 for node in scope.read(var).flat}
        for atoms in (physics.invars, physics.outvars)
    )
    broken, nan = graph.const(False, "bool"), graph.const(np.nan, "float")
    for node in sorted(given.intersection(graph.needed(made - given))):
        broken = graph.apply("or", broken, graph.apply("ne", int(node), int(node)))
    for var in physics.outvars:
        if var.aval.dtype == np.float32:
            scope.known[var] = each(graph, "select", broken, nan, scope.known[var])
