"""Dividing an env's jaxpr between kernels and XLA.

Each call of the engine, or loop around one, gets a kernel, which also takes as much of the env's
own code as it can. For most envs that is the whole step. The rest, such as a renderer or a large
network, stays with XLA.

Until it is built, a kernel is the primitive `region_p`, which knows the arguments that each result
needs. So JAX's own removal of dead code finds, through any wrappers, which results are ever read,
and the kernel is then built for those alone.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import compress
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ppo_freeze._compat import register_dce_rule
from ppo_freeze.jaxprs import calling, known_constants, parameters_in, with_inner
from ppo_freeze.sim.fused import cache
from ppo_freeze.sim.fused.digest import canonical, digest
from ppo_freeze.sim.fused.graph import MOST_NODES, FusionError, ScalarGraph
from ppo_freeze.sim.fused.lower import Scope
from ppo_freeze.sim.fused.opaque import count_calls, engine_p, opaque_engines
from ppo_freeze.sim.fused.program import Program, Region, program_of, variables

_MOST_OPERATIONS = 10_000  # in one equation of the env's own, beyond which XLA does as well
_MOST_ELEMENTS = 100_000


def as_kernels(function: Callable[..., Any], name: str, *args: Any) -> Any:
    """Traces `function(*args)` with one `region_p` in place of each kernel's equations."""
    with opaque_engines():
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    # A randomized model's fields are tracers, and so become arguments of the kernels.
    jaxpr = _partitioned(closed.jaxpr, known_constants(closed), name)
    results = jax.core.eval_jaxpr(jaxpr, closed.consts, *jax.tree.leaves(args))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _partitioned(jaxpr: Any, constants: Mapping[Any, Any], name: str) -> Any:
    if not any(map(count_calls, jaxpr.eqns)):
        return jaxpr
    code = canonical(jaxpr.eqns, [*jaxpr.constvars, *jaxpr.invars], ())
    key = digest(code, [constants.get(var) for var in jaxpr.constvars])
    unfit = set(cache.remembered(key, lambda: list(_unfit(jaxpr.eqns, constants))))
    stages: dict[int, list[Any]] = {}
    for eqn, stage in zip(jaxpr.eqns, _stages(jaxpr.eqns, unfit), strict=True):
        stages.setdefault(stage, []).append(eqn)

    result: list[Any] = []
    for stage, eqns in sorted(stages.items()):
        if stage % 2 == 0:
            result += [_left_to_xla(eqn, name) for eqn in eqns]
            continue
        later = [eqn.invars for number in stages if number > stage for eqn in stages[number]]
        read = {var for atoms in (*later, jaxpr.outvars) for var in variables(atoms)}
        outputs = [var for eqn in eqns for var in eqn.outvars if var in read]
        result.append(_region_equation(Region.of(name, eqns, constants, outputs)))
    return jaxpr.replace(eqns=result)


def _left_to_xla(eqn: Any, name: str) -> Any:
    """Returns the equation, with kernels for any physics inside it."""
    if eqn.primitive is not engine_p:
        return with_inner(eqn, lambda inner: _partitioned(inner, {}, name))
    call, axes = eqn.params["call"].mapped  # the env has its own `vmap`
    row = functools.partial(as_kernels, functools.partial(engine_p.bind, call=call), name)
    return calling(jax.vmap(row, axes), eqn)


def _unfit(eqns: Sequence[Any], constants: Mapping[Any, Any]) -> Iterator[int]:
    """Returns the positions of the equations that no kernel can hold, found by trying each."""
    scope = Scope(ScalarGraph(), constants, trial=True)
    for position, eqn in enumerate(eqns):
        calls = count_calls(eqn)
        sizes = [var.aval.size for var in (*eqn.invars, *eqn.outvars)]
        if eqn.effects or calls > 1 or (not calls and max(sizes, default=0) > _MOST_ELEMENTS):
            yield position
            continue
        room = MOST_NODES if calls else _MOST_OPERATIONS + sum(sizes[: len(eqn.invars)])
        scope.graph.limit = len(scope.graph.nodes) + room
        try:
            scope.run(eqn)
        except FusionError:
            if eqn.primitive is engine_p:  # its state holds a type that kernels lack
                raise
            yield position


def _stages(eqns: Sequence[Any], unfit: set[int]) -> list[int]:
    """Returns when each equation runs.

    Odd stages are kernels, and the even ones between them are XLA's.
    """
    parents = _parents(eqns)
    physics = [i for i, eqn in enumerate(eqns) if i not in unfit and count_calls(eqn)]
    stages: list[int] = []
    for i in range(len(eqns)):  # each as early as it can
        earliest = max((stages[parent] for parent in parents[i]), default=0)
        if i in physics:
            earliest = 2 * physics.index(i) + 1
        stages.append(earliest + (i in unfit and earliest % 2))
    stuck = set(unfit)
    for i in reversed(range(len(eqns))):  # and from XLA on into the next kernel, if it can
        if stages[i] % 2 == 0 and i not in stuck and stages[i] < 2 * len(physics):
            stages[i] += 1
        elif stages[i] % 2 == 0:
            stuck.update(parent for parent in parents[i] if stages[parent] == stages[i])
    return stages


def _parents(eqns: Sequence[Any]) -> list[set[int]]:
    """Returns the equations that each must follow: those it reads, and the last with an effect."""
    makers: dict[Any, int] = {}
    parents = []
    for position, eqn in enumerate(eqns):
        effect = ["effect"] if eqn.effects else []
        parents.append({makers[x] for x in (*variables(eqn.invars), *effect) if x in makers})
        makers |= dict.fromkeys((*eqn.outvars, *effect), position)
    return parents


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


def _region_equation(region: Region) -> Any:
    inputs = tuple(range(len(region.inputs)))
    outputs = tuple(range(len(region.outputs)))
    kernel = Kernel(region, inputs, outputs)
    return region.eqns[0].replace(
        primitive=region_p,
        params={"kernel": kernel, "batch": ()},
        invars=list(region.inputs),
        outvars=list(region.outputs),
    )


def kernels_in(jaxpr: Any) -> Iterator[Kernel]:
    return parameters_in(jaxpr, region_p, "kernel")


def _pruned(used: list[bool], eqn: Any) -> tuple[list[bool], Any]:
    kernel: Kernel = eqn.params["kernel"]
    if not any(used):
        return [False] * len(eqn.invars), None
    outputs = tuple(compress(kernel.outputs, used))
    dependencies = _dependencies(kernel.region)
    bits = functools.reduce(operator.or_, (dependencies[i] for i in outputs))
    read = [bool(bits >> i & 1) for i in kernel.inputs]
    pruned = Kernel(kernel.region, tuple(compress(kernel.inputs, read)), outputs)
    return read, eqn.replace(
        params={**eqn.params, "kernel": pruned},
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
register_dce_rule(region_p, _pruned)
batching.primitive_batchers[region_p] = _batched
ad.primitive_jvps[region_p] = _refuse
region_p.def_impl(_refuse)
mlir.register_lowering(region_p, _refuse)
