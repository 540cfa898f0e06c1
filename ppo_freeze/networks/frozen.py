"""Frozen weights inside any network, found by reading its jaxpr.

`Trace` says what depends on what. From that follow the normalizer's keys that must be held, and a
`SplitNetwork`, whose frozen front runs once a step and not in each update.
"""

import dataclasses
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, Var
from jax.extend.core.primitives import dot_general_p

from ppo_freeze.jaxprs import calling
from ppo_freeze.networks.observations import (
    Key,
    Observation,
    ObservationSpec,
    Statistics,
    batch_spec,
    by_key,
)
from ppo_freeze.networks.policy import Network, Policy, RecurrentNetwork, as_steps
from ppo_freeze.params.tree import Tree, leaves_of

_TRIAL_ROWS = 8
_ROUNDING = 0.02  # of the largest output, which allows for bfloat16
# Storing features costs memory in the rollout: allow this many times the observations' size,
# or for small observations this many numbers.
_GROWTH = 2
_SMALL = 1024


class Trace:
    """The jaxpr of a network's step on a batch of one, with its variables sorted by role."""

    def __init__(
        self, network: Network, statistics: Statistics, variables: Tree, obs_spec: ObservationSpec
    ) -> None:
        args = statistics, variables, batch_spec(obs_spec, 1), network.initial_state((1,))
        closed, (output, _) = jax.make_jaxpr(network.step, return_shape=True)(*args)
        self.jaxpr = closed.jaxpr
        self.output_tree = jax.tree.structure(output)
        self.statistics, *rest = jax.tree.unflatten(jax.tree.structure(args), self.jaxpr.invars)
        self.weights, self.inputs, self.states = map(jax.tree.leaves, rest)
        results = list(self.jaxpr.outvars)
        size = len(jax.tree.leaves(output))
        self.outputs, self.next_states = results[:size], results[size:]
        self._shared = [*self.jaxpr.constvars, *jax.tree.leaves(self.statistics), *self.weights]
        self._values = [*closed.consts, *jax.tree.leaves((statistics, variables))]

    def downstream(self, sources: Iterable[Var]) -> set[Var]:
        """Returns `sources` and all that is computed from them, in this step or a later one."""
        reached = set(sources)
        for eqn in self.jaxpr.eqns:
            if not reached.isdisjoint(_variables_in(eqn.invars)):
                reached.update(eqn.outvars)
        later = set()
        for state, next_state in zip(self.states, self.next_states, strict=True):
            if not reached.isdisjoint(_variables_in([next_state])):
                later.add(state)
        return reached if later <= reached else self.downstream(reached | later)

    def run(self, given: list[Var], values: list[jax.Array], wanted: list[Any]) -> list[jax.Array]:
        """Computes the `wanted` variables, for a batch of `values` of the `given` ones."""
        needed = set(_variables_in(wanted)) - set(given)
        equations = []
        for eqn in reversed(self.jaxpr.eqns):
            if not needed.isdisjoint(eqn.outvars):
                equations.append(_on_vectors(eqn))
                needed |= set(_variables_in(eqn.invars)) - set(given)
        part = self.jaxpr.replace(
            constvars=[], invars=[*self._shared, *given], outvars=wanted, eqns=equations[::-1]
        )
        return jax.vmap(lambda row: jax.core.eval_jaxpr(part, [], *self._values, *row))(values)


def _on_vectors(eqn: Any) -> Any:
    """Returns the equation, but a product of one row and a matrix as that of a vector.

    Under `vmap` the row's own axis would stay, and XLA then transposes the batch for each gradient.
    """
    if eqn.primitive is not dot_general_p:
        return eqn
    row, matrix = (x.aval for x in eqn.invars)
    is_row = row.ndim > 1 and row.size == row.shape[-1] and matrix.ndim == 2
    if not is_row or eqn.params["dimension_numbers"] != _by_matrix(row.ndim - 1):
        return eqn
    params = eqn.params | {"dimension_numbers": _by_matrix(0)}

    def product(row: jax.Array, matrix: jax.Array) -> list[jax.Array]:
        return [dot_general_p.bind(row.ravel(), matrix, **params).reshape(*row.shape[:-1], -1)]

    return calling(product, eqn)


def _by_matrix(axis: int) -> Any:
    """Returns the dimension numbers of `x @ matrix`, where this is the last axis of `x`."""
    return ((axis,), (0,)), ((), ())


def _variables_in(atoms: Iterable[Any]) -> list[Var]:
    """Returns the operands of a jaxpr that are no literals."""
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def normalized_inputs(
    network: Network,
    statistics: Statistics,
    variables: Tree,
    obs_spec: ObservationSpec,
    positions: Collection[int],
) -> set[Key]:
    """Returns the keys of the normalizer that stand in front of the weights at `positions`."""
    trace = Trace(network, statistics, variables, obs_spec)
    weights = trace.downstream(trace.weights[i] for i in positions)
    weights -= trace.downstream(trace.inputs + trace.states)
    meets_weights: set[Var] = set()
    for eqn in trace.jaxpr.eqns:
        operands = _variables_in(eqn.invars)
        if not weights.isdisjoint(operands):
            meets_weights.update(operands)
    means, stds = by_key(trace.statistics.mean), by_key(trace.statistics.std)
    keys = set()
    for key in means:
        if trace.downstream(jax.tree.leaves([means[key], stds[key]])) & meets_weights:
            keys.add(key)
    return keys


def moves_action(
    policy: Policy,
    statistics: Statistics,
    variables: Tree,
    obs_spec: ObservationSpec,
    positions: Collection[int],
) -> bool:
    """Returns whether the deterministic action depends on any of the weights at `positions`."""
    acting = RecurrentNetwork(policy.network.init, policy.act, policy.initial_state)
    trace = Trace(Network(acting), statistics, variables, obs_spec)
    reached = trace.downstream(trace.weights[i] for i in positions)
    return not reached.isdisjoint(_variables_in(trace.outputs))


def rows_interact(
    network: Network, statistics: Statistics, variables: Tree, obs_spec: ObservationSpec
) -> bool:
    """Returns whether a network gives a batch other outputs than it gives each row alone.

    It is tried on random observations, and again with a row of NaN, which shows the faintest
    mixing. Weights that are zero are made random, since they hide what lies before them.
    """
    random = np.random.default_rng(0)

    def nonzero(x: jax.Array) -> np.ndarray:
        return np.where(x == 0, random.normal(0, 0.1, np.shape(x)), x).astype(jnp.result_type(x))

    def draw(x: jax.ShapeDtypeStruct) -> np.ndarray:
        return random.uniform(0, 2, (_TRIAL_ROWS, *x.shape)).astype(x.dtype)

    def spoil(x: np.ndarray) -> np.ndarray:
        return np.insert(x[1:], _TRIAL_ROWS // 2, np.nan if x.dtype.kind == "f" else 0, axis=0)

    @jax.jit
    def agree(variables: Tree, obs: Observation) -> jax.Array:
        together = network.first_step(statistics, variables, obs)
        rows = jax.tree.map(lambda x: x[:, None], obs)
        alone = jax.vmap(lambda row: network.first_step(statistics, variables, row))(rows)
        return jnp.array(jax.tree.leaves(jax.tree.map(_close, together, alone))).all()

    leaves = [nonzero(x.value) if x.is_weight else x.value for x in leaves_of(variables)]
    variables = jax.tree.unflatten(jax.tree.structure(variables), leaves)
    obs = jax.tree.map(draw, obs_spec)
    return not (agree(variables, obs) and agree(variables, jax.tree.map(spoil, obs)))


def _close(together: jax.Array, alone: jax.Array) -> jax.Array:
    tolerance = _ROUNDING * jnp.nanmax(jnp.abs(together), initial=0)
    return jnp.allclose(together, _squeezed(alone), atol=tolerance, equal_nan=True)


def _squeezed(x: jax.Array) -> jax.Array:
    """Drops the batch of one. An output that had none, such as a noise level, keeps its shape."""
    return x[:, 0] if x.shape[1:2] == (1,) else x


class _Cut(NamedTuple):
    trace: Trace
    boundary: list[Var]  # the variables that the second stage reads of the first
    learned: list[int]  # the positions of the state's leaves that a trainable weight touches
    frozen: list[int]  # those of the others


@dataclasses.dataclass(frozen=True)
class SplitNetwork:
    """A network in two stages: first what no trainable weight touches, and then the rest.

    Each moves its own part of the state on. Where a cut would save nothing or store too much, the
    features are None and the second stage does all. A cut network runs row by row, so its rows
    must not interact.
    """

    whole: Network
    obs_spec: ObservationSpec
    trainable: frozenset[int] | None  # positions among the variables' leaves; None: don't cut
    costly_front: bool = False  # whether the first stage is worth storing even with no weights

    def features(
        self, statistics: Statistics, variables: Tree, obs: Observation, state: Tree
    ) -> tuple[Tree, Tree]:
        """Runs the first stage on a batch. Returns what the second needs, and the state."""
        cut = self._cut(statistics, variables)
        if not cut:
            return None, state
        trace = cut.trace
        rows = [jnp.expand_dims(x, 1) for x in jax.tree.leaves((obs, state))]
        wanted = cut.boundary + [trace.next_states[i] for i in cut.frozen]
        values = trace.run(trace.inputs + trace.states, rows, wanted)
        size = len(cut.boundary)
        return values[:size], _with_leaves(state, cut.frozen, values[size:])

    def finish(
        self, statistics: Statistics, variables: Tree, obs: Observation, features: Tree, state: Tree
    ) -> tuple[Tree, Tree]:
        """Runs the second stage on a batch. Returns the network's output, and the state."""
        cut = None if features is None else self._cut(statistics, variables)
        if not cut:
            return self.whole.step(statistics, variables, obs, state)
        return _finish(cut, features, state)

    def unroll(
        self,
        statistics: Statistics,
        variables: Tree,
        obs: Observation,
        features: Tree,
        state: Tree,
        ended: jax.Array,
    ) -> tuple[Tree, Tree]:
        """Like `Network.unroll`, from stored features. Only a memory that learns needs a loop."""
        cut = None if features is None else self._cut(statistics, variables)
        if not cut:
            return self.whole.unroll(statistics, variables, obs, state, ended)
        if not cut.learned:
            return _finish(cut, as_steps(features), state)
        return self.whole.scan(lambda *x: _finish(cut, *x), features, state, ended)

    def _cut(self, statistics: Statistics, variables: Tree) -> _Cut | None:
        if self.trainable is None:
            return None
        trace = Trace(self.whole, statistics, variables, self.obs_spec)
        learned = trace.downstream(trace.weights[i] for i in self.trainable)
        fixed = trace.downstream(trace.inputs + trace.states) - learned
        read: list[Var] = []  # by the second stage
        for eqn in trace.jaxpr.eqns:
            if not learned.isdisjoint(eqn.outvars):
                read += _variables_in(eqn.invars)
        read += _variables_in(trace.outputs)
        cut = _Cut(
            trace,
            boundary=[var for var in dict.fromkeys(read) if var in fixed],
            learned=[i for i, var in enumerate(trace.states) if var in learned],
            frozen=[i for i, var in enumerate(trace.states) if var in fixed],
        )
        if cut.frozen or self.costly_front:
            return cut
        frozen_weights = [w for i, w in enumerate(trace.weights) if i not in self.trainable]
        saves_work = not trace.downstream(frozen_weights).isdisjoint(cut.boundary)
        fits = _size(cut.boundary) <= max(_GROWTH * _size(trace.inputs), _SMALL)
        return cut if saves_work and fits else None


def _size(variables: Iterable[Any]) -> int:
    return sum(var.aval.size for var in variables)


def _finish(cut: _Cut, features: list[jax.Array], state: Tree) -> tuple[Tree, Tree]:
    trace = cut.trace
    leaves = jax.tree.leaves(state)
    values = trace.run(
        cut.boundary + [trace.states[i] for i in cut.learned],
        features + [jnp.expand_dims(leaves[i], 1) for i in cut.learned],
        trace.outputs + [trace.next_states[i] for i in cut.learned],
    )
    size = len(trace.outputs)
    output = jax.tree.unflatten(trace.output_tree, map(_squeezed, values[:size]))
    return output, _with_leaves(state, cut.learned, values[size:])


def _with_leaves(state: Tree, positions: list[int], values: list[jax.Array]) -> Tree:
    leaves, structure = jax.tree.flatten(state)
    for position, value in zip(positions, values, strict=True):
        leaves[position] = _squeezed(value)
    return jax.tree.unflatten(structure, leaves)
