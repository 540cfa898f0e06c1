"""The bounds that a graph keeps its actions within."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppo_freeze.networks.graph import program
from ppo_freeze.onnx.spec import GraphSpec
from ppo_freeze.params.tree import Tree

# Operators whose results are extreme where their operands are. Others may give anything.
_IN_ALL_OPERANDS = {"Add", "Sum", "Min", "Max", "Concat"}
_IN_EITHER_OPERAND = {"Mul", "Sub"}
_IN_THE_FIRST = {
    *("Tanh", "Sigmoid", "HardSigmoid", "Softsign", "Clip", "Relu", "Atan", "Erf", "Neg", "Div"),
    *("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand"),
    *("Slice", "Split", "Gather", "Dropout"),
}
# A finite stand-in for no bound, which survives a product with zero, and what counts as near it.
_FAR, _UNBOUNDED = 1e30, 1e15
_LARGEST = float(np.finfo(np.float32).max)


def bounds_of(spec: GraphSpec, variables: Tree) -> dict[str, Any]:
    """Returns `low` and `high` for each action, or nothing if no action has a bound."""
    ends = jax.jit(lambda variables: _range_of_action(spec, variables))(variables)
    low, high = (np.asarray(end, float).ravel() for end in ends)
    has_low, has_high = np.abs(low) < _UNBOUNDED, np.abs(high) < _UNBOUNDED
    if not (has_low | has_high).any():
        return {}
    return {
        "low": np.where(has_low, low, -_LARGEST).tolist(),
        "high": np.where(has_high, high, _LARGEST).tolist(),
    }


def _range_of_action(spec: GraphSpec, variables: Tree) -> tuple[Any, Any]:
    """Carries an interval for each element through the graph."""
    values = program.run(spec.nodes, spec.given(variables, jnp.zeros(spec.observation_size)))
    fixed = {name: values[name] for name in (*spec.literals, *spec.leaves)}
    lows, highs = dict(fixed), dict(fixed)
    for name in values.keys() - fixed.keys():
        highs[name] = jnp.full(values[name].shape, _FAR, "float32")
        lows[name] = -highs[name]
    for node in spec.nodes:
        op, varying = node["op"], [i for i, x in enumerate(node["inputs"]) if x and x not in fixed]
        floats = values[node["outputs"][0]].dtype == jnp.float32
        if floats and (
            op in _IN_ALL_OPERANDS
            or (op in _IN_EITHER_OPERAND and len(varying) == 1)
            or (op in _IN_THE_FIRST and varying == [0])
        ):
            one, other = program.results_of(node, lows), program.results_of(node, highs)
            lows |= {name: jnp.minimum(one[name], other[name]) for name in one}
            highs |= {name: jnp.maximum(one[name], other[name]) for name in one}
    return lows[spec.output["name"]], highs[spec.output["name"]]
