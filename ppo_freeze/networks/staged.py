"""A network cut in two, so that its frozen front runs once a step and not in each update."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ppo_freeze.networks.dataflow import Trace, squeezed, variables_in
from ppo_freeze.networks.policy import Network, as_steps
from ppo_freeze.params.tree import Tree

# Storing features costs memory in the rollout: allow this many times the observations' size,
# or for small observations this many numbers.
_GROWTH, _SMALL = 2, 1024


class _Cut(NamedTuple):
    trace: Trace
    boundary: list[Any]  # the variables that the second stage reads of the first
    learned: list[int]  # the positions of the state's leaves that a trainable weight touches
    frozen: list[int]  # those of the others


@dataclasses.dataclass(frozen=True)
class StagedNetwork:
    """The first stage is what no trainable weight touches, and the second is the rest.

    Each moves its own part of the state on. Where a cut would save nothing or store too much, the
    features are None and the second stage does all. A cut network runs row by row, so its rows
    must not interact.
    """

    whole: Network
    obs_shapes: Any
    trainable: frozenset[int] | None  # positions among the variables' leaves; None: don't cut
    costly_front: bool = False  # whether the first stage is worth storing even with no weights

    def features(self, normalizer: Any, variables: Tree, obs: Any, state: Any) -> tuple[Any, Any]:
        """Runs the first stage on a batch. Returns what the second needs, and the state."""
        cut = self._cut(normalizer, variables)
        if not cut:
            return None, state
        trace, rows = cut.trace, [jnp.expand_dims(x, 1) for x in jax.tree.leaves((obs, state))]
        wanted = cut.boundary + [trace.next_states[i] for i in cut.frozen]
        values, size = trace.run(trace.inputs + trace.states, rows, wanted), len(cut.boundary)
        return values[:size], _with_leaves(state, cut.frozen, values[size:])

    def finish(
        self, normalizer: Any, variables: Tree, obs: Any, features: Any, state: Any
    ) -> tuple[Any, Any]:
        """Runs the second stage on a batch. Returns the network's output, and the state."""
        cut = None if features is None else self._cut(normalizer, variables)
        return (
            _finish(cut, features, state)
            if cut
            else self.whole.step(normalizer, variables, obs, state)
        )

    def unroll(
        self, normalizer: Any, variables: Tree, obs: Any, features: Any, state: Any, ended: Any
    ) -> tuple[Any, Any]:
        """Like `Network.unroll`, from stored features. Only a memory that learns needs a loop."""
        cut = None if features is None else self._cut(normalizer, variables)
        if not cut:
            return self.whole.unroll(normalizer, variables, obs, state, ended)
        if not cut.learned:
            return _finish(cut, as_steps(features), state)
        return self.whole.scan(lambda *x: _finish(cut, *x), features, state, ended)

    def _cut(self, normalizer: Any, variables: Tree) -> _Cut | None:
        if self.trainable is None:
            return None
        trace = Trace(self.whole, normalizer, variables, self.obs_shapes)
        learned = trace.downstream(trace.weights[i] for i in self.trainable)
        fixed = trace.downstream(trace.inputs + trace.states) - learned
        learning = [i for i, var in enumerate(trace.states) if var in learned]
        late = [eqn.invars for eqn in trace.jaxpr.eqns if not learned.isdisjoint(eqn.outvars)]
        read = [var for atoms in (*late, trace.outputs) for var in variables_in(atoms)]
        boundary = [var for var in dict.fromkeys(read) if var in fixed]
        cut = _Cut(trace, boundary, learning, [i for i, x in enumerate(trace.states) if x in fixed])
        if cut.frozen or self.costly_front:
            return cut
        frozen = trace.downstream(w for i, w in enumerate(trace.weights) if i not in self.trainable)
        limit = max(_GROWTH * sum(var.aval.size for var in trace.inputs), _SMALL)
        useless = frozen.isdisjoint(boundary) or sum(var.aval.size for var in boundary) > limit
        return None if useless else cut


def _finish(cut: _Cut, features: list[jax.Array], state: Any) -> tuple[Any, Any]:
    trace, leaves = cut.trace, jax.tree.leaves(state)
    values = trace.run(
        cut.boundary + [trace.states[i] for i in cut.learned],
        features + [jnp.expand_dims(leaves[i], 1) for i in cut.learned],
        trace.outputs + [trace.next_states[i] for i in cut.learned],
    )
    size = len(trace.outputs)
    output = jax.tree.unflatten(trace.output_tree, map(squeezed, values[:size]))
    return output, _with_leaves(state, cut.learned, values[size:])


def _with_leaves(state: Any, positions: list[int], values: list[jax.Array]) -> Any:
    leaves, structure = jax.tree.flatten(state)
    for position, value in zip(positions, values, strict=True):
        leaves[position] = squeezed(value)
    return jax.tree.unflatten(structure, leaves)
