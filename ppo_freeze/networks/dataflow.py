"""What depends on what inside a network, read from its jaxpr, so that it works for any module."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from ppo_freeze.networks.policy import Network, Policy, RecurrentNetwork
from ppo_freeze.params.tree import Tree, leaves_of

_TRIAL_ROWS = 8
_ROUNDING = 0.02  # of the largest output, which allows for bfloat16


class Trace:
    """The jaxpr of a network's step on a batch of one, with its variables sorted by role."""

    def __init__(self, network: Network, normalizer: Any, variables: Tree, obs_shapes: Any) -> None:
        obs = jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, *x.shape), x.dtype), obs_shapes)
        args = normalizer, variables, obs, network.initial_state((1,))
        closed, (output, _) = jax.make_jaxpr(network.step, return_shape=True)(*args)
        self.jaxpr, self.output_tree = closed.jaxpr, jax.tree.structure(output)
        self.normalizer, *rest = jax.tree.unflatten(jax.tree.structure(args), self.jaxpr.invars)
        self.weights, self.inputs, self.states = map(jax.tree.leaves, rest)
        results, size = list(self.jaxpr.outvars), len(jax.tree.leaves(output))
        self.outputs, self.next_states = results[:size], results[size:]
        self._shared = [*self.jaxpr.constvars, *jax.tree.leaves(self.normalizer), *self.weights]
        self._values = [*closed.consts, *jax.tree.leaves((normalizer, variables))]

    def downstream(self, sources: Iterable[Any]) -> set[Any]:
        """Returns `sources` and all that is computed from them, in this step or a later one."""
        reached = set(sources)
        for eqn in self.jaxpr.eqns:
            if not reached.isdisjoint(variables_in(eqn.invars)):
                reached.update(eqn.outvars)
        pairs = zip(self.states, self.next_states, strict=True)
        later = {state for state, last in pairs if not reached.isdisjoint(variables_in([last]))}
        return reached if later <= reached else self.downstream(reached | later)

    def run(self, given: list[Any], values: list[jax.Array], wanted: list[Any]) -> list[jax.Array]:
        """Computes the `wanted` variables, for a batch of `values` of the `given` ones."""
        needed, equations = set(variables_in(wanted)) - set(given), []
        for eqn in reversed(self.jaxpr.eqns):
            if not needed.isdisjoint(eqn.outvars):
                equations.append(eqn)
                needed |= set(variables_in(eqn.invars)) - set(given)
        part = self.jaxpr.replace(
            constvars=[], invars=[*self._shared, *given], outvars=wanted, eqns=equations[::-1]
        )
        return jax.vmap(lambda row: jax.core.eval_jaxpr(part, [], *self._values, *row))(values)


def variables_in(atoms: Iterable[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def normalized_inputs(
    network: Network, normalizer: Any, variables: Tree, obs_shapes: Any, positions: Collection[int]
) -> set[str | None]:
    """Returns the keys of the normalizer that stand in front of the weights at `positions`.

    The key is None where observations are one array.
    """
    trace = Trace(network, normalizer, variables, obs_shapes)
    weights = trace.downstream(trace.weights[i] for i in positions)
    weights -= trace.downstream(trace.inputs + trace.states)
    operands = [variables_in(eqn.invars) for eqn in trace.jaxpr.eqns]
    meets_weights = {var for group in operands if not weights.isdisjoint(group) for var in group}
    means, stds = trace.normalizer.mean, trace.normalizer.std
    if not isinstance(means, Mapping):
        means, stds = {None: means}, {None: stds}
    return {
        key
        for key in means
        if trace.downstream(jax.tree.leaves([means[key], stds[key]])) & meets_weights
    }


def moves_action(
    policy: Policy, normalizer: Any, variables: Tree, obs_shapes: Any, positions: Collection[int]
) -> bool:
    """Returns whether the deterministic action depends on any of the weights at `positions`."""
    acting = RecurrentNetwork(policy.network.init, policy.act, policy.initial_state)
    trace = Trace(Network(acting), normalizer, variables, obs_shapes)
    reached = trace.downstream(trace.weights[i] for i in positions)
    return not reached.isdisjoint(variables_in(trace.outputs))


def rows_interact(network: Network, normalizer: Any, variables: Tree, obs_shapes: Any) -> bool:
    """Returns whether a network gives a batch other outputs than it gives each row alone.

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
        together = network.first_step(normalizer, variables, obs)
        rows = jax.tree.map(lambda x: x[:, None], obs)
        alone = jax.vmap(lambda row: network.first_step(normalizer, variables, row))(rows)
        return jnp.array(jax.tree.leaves(jax.tree.map(_close, together, alone))).all()

    leaves = [nonzero(x.value) if x.is_weight else x.value for x in leaves_of(variables)]
    variables = jax.tree.unflatten(jax.tree.structure(variables), leaves)
    obs = jax.tree.map(draw, obs_shapes)
    return not (agree(variables, obs) and agree(variables, jax.tree.map(spoil, obs)))


def _close(together: jax.Array, alone: jax.Array) -> jax.Array:
    tolerance = _ROUNDING * jnp.nanmax(jnp.abs(together), initial=0)
    return jnp.allclose(together, squeezed(alone), atol=tolerance, equal_nan=True)


def squeezed(x: jax.Array) -> jax.Array:
    """Drops the batch of one. An output that had none, such as a noise level, keeps its shape."""
    return x[:, 0] if x.shape[1:2] == (1,) else x
