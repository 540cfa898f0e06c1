"""What depends on what inside a network, read from its jaxpr, so that it works for any module."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from ppo_freeze.params.tree import Tree, leaves_of

Apply = Callable[[Any, Tree, Any], Any]  # (normalizer, variables, observations)

# Storing features costs memory in the rollout: allow this many times the observations' size,
# or for small observations this many numbers.
_GROWTH, _SMALL = 2, 1024
_TRIAL_ROWS = 8
_ROUNDING = 0.02  # of the largest output, which allows for bfloat16


class _Trace:
    """The jaxpr of `apply` on a batch of one."""

    def __init__(self, apply: Apply, normalizer: Any, variables: Tree, obs_shapes: Any) -> None:
        obs = jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, *x.shape), x.dtype), obs_shapes)
        args = normalizer, variables, obs
        closed, outputs = jax.make_jaxpr(apply, return_shape=True)(*args)
        self.jaxpr, self.output_tree = closed.jaxpr, jax.tree.structure(outputs)
        self.normalizer, self.variables, self.obs = jax.tree.unflatten(
            jax.tree.structure(args), self.jaxpr.invars
        )
        self.weights, self.inputs = jax.tree.leaves(self.variables), jax.tree.leaves(self.obs)
        self._shared = [*self.jaxpr.constvars, *jax.tree.leaves(self.normalizer), *self.weights]
        self._values = [*closed.consts, *jax.tree.leaves((normalizer, variables))]

    def downstream(self, sources: Iterable[Any]) -> set[Any]:
        """`sources`, and each variable computed from any of them."""
        reached = set(sources)
        for eqn in self.jaxpr.eqns:
            if not reached.isdisjoint(_variables(eqn.invars)):
                reached.update(eqn.outvars)
        return reached

    def run(self, given: list[Any], values: list[jax.Array], wanted: list[Any]) -> list[jax.Array]:
        """Computes the `wanted` variables, for a batch of `values` of the `given` ones."""
        needed, equations = set(_variables(wanted)) - set(given), []
        for eqn in reversed(self.jaxpr.eqns):
            if not needed.isdisjoint(eqn.outvars):
                equations.append(eqn)
                needed |= set(_variables(eqn.invars)) - set(given)
        part = self.jaxpr.replace(
            constvars=[], invars=[*self._shared, *given], outvars=wanted, eqns=equations[::-1]
        )
        return jax.vmap(lambda row: jax.core.eval_jaxpr(part, [], *self._values, *row))(values)


def _variables(atoms: Iterable[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def normalized_inputs(
    apply: Apply, normalizer: Any, variables: Tree, obs_shapes: Any, positions: Collection[int]
) -> set[str | None]:
    """The keys of the normalizer that stand in front of the weights at `positions`.

    The key is None where observations are one array.
    """
    trace = _Trace(apply, normalizer, variables, obs_shapes)
    weights = trace.downstream(trace.weights[i] for i in positions) - trace.downstream(trace.inputs)
    operands = [_variables(eqn.invars) for eqn in trace.jaxpr.eqns]
    meets_weights = {var for group in operands if not weights.isdisjoint(group) for var in group}
    means, stds = trace.normalizer.mean, trace.normalizer.std
    if not isinstance(means, Mapping):
        means, stds = {None: means}, {None: stds}
    return {
        key
        for key in means
        if trace.downstream(jax.tree.leaves([means[key], stds[key]])) & meets_weights
    }


def rows_interact(apply: Apply, normalizer: Any, variables: Tree, obs_shapes: Any) -> bool:
    """Returns whether `apply` gives a batch other outputs than it gives each row alone.

    It is tried on random observations, and again with a row of NaN, which shows the faintest
    mixing. Weights that are zero are made random, since they hide what lies before them.
    """
    random = np.random.default_rng(0)

    def nonzero(x: Any) -> Any:
        return np.where(x == 0, random.normal(0, 0.1, np.shape(x)), x).astype(jnp.result_type(x))

    def draw(x: Any) -> np.ndarray:
        return random.uniform(0, 2, (_TRIAL_ROWS, *x.shape)).astype(x.dtype)

    def spoil(x: np.ndarray) -> np.ndarray:
        return np.insert(x[1:], _TRIAL_ROWS // 2, np.nan if x.dtype.kind == "f" else 0, axis=0)

    @jax.jit
    def agree(variables: Tree, obs: Any) -> jax.Array:
        together = apply(normalizer, variables, obs)
        rows = jax.tree.map(lambda x: x[:, None], obs)
        alone = jax.vmap(lambda row: apply(normalizer, variables, row))(rows)
        return jnp.array(jax.tree.leaves(jax.tree.map(_close, together, alone))).all()

    leaves = [nonzero(x.value) if x.is_weight else x.value for x in leaves_of(variables)]
    variables = jax.tree.unflatten(jax.tree.structure(variables), leaves)
    obs = jax.tree.map(draw, obs_shapes)
    return not (agree(variables, obs) and agree(variables, jax.tree.map(spoil, obs)))


def _close(together: jax.Array, alone: jax.Array) -> jax.Array:
    tolerance = _ROUNDING * jnp.nanmax(jnp.abs(together), initial=0)
    return jnp.allclose(together, _squeezed(alone), atol=tolerance, equal_nan=True)


def _squeezed(x: jax.Array) -> jax.Array:
    """Drops the batch of one. An output that had none, such as a noise level, keeps its shape."""
    return x[:, 0] if x.shape[1:2] == (1,) else x


@dataclasses.dataclass(frozen=True)
class StagedNetwork:
    """A network cut in two: what no trainable weight touches, and the rest.

    The first stage runs once a step, in the rollout; each update starts from its `features`.
    Where that would save nothing or store too much, the features are None and `finish` does all.
    Both take a batch with one leading axis, and run it row by row: rows must not interact.
    """

    apply: Apply
    obs_shapes: Any
    trainable: frozenset[int] | None  # positions among the variables' leaves; None: don't cut

    def features(self, normalizer: Any, variables: Tree, obs: Any) -> list[jax.Array] | None:
        if self.trainable is None:
            return None
        trace = _Trace(self.apply, normalizer, variables, self.obs_shapes)
        boundary = self._boundary(trace)
        frozen = trace.downstream(w for i, w in enumerate(trace.weights) if i not in self.trainable)
        limit = max(_GROWTH * sum(var.aval.size for var in trace.inputs), _SMALL)
        if frozen.isdisjoint(boundary) or sum(var.aval.size for var in boundary) > limit:
            return None
        rows = [jnp.expand_dims(x, 1) for x in jax.tree.leaves(obs)]
        return trace.run(trace.inputs, rows, boundary)

    def finish(self, normalizer: Any, variables: Tree, obs: Any, features: Any) -> Any:
        if features is None:
            return self.apply(normalizer, variables, obs)
        trace = _Trace(self.apply, normalizer, variables, self.obs_shapes)
        outputs = trace.run(self._boundary(trace), features, list(trace.jaxpr.outvars))
        return jax.tree.unflatten(trace.output_tree, map(_squeezed, outputs))

    def _boundary(self, trace: _Trace) -> list[Any]:
        """What the second stage reads of the first."""
        learned = trace.downstream(trace.weights[i] for i in self.trainable or ())
        fixed = trace.downstream(trace.inputs) - learned
        late = [eqn.invars for eqn in trace.jaxpr.eqns if not learned.isdisjoint(eqn.outvars)]
        read = [var for atoms in (*late, trace.jaxpr.outvars) for var in _variables(atoms)]
        return [var for var in dict.fromkeys(read) if var in fixed]
