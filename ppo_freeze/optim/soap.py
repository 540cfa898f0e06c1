"""SOAP (Vyas et al., 2024): Adam, in the eigenvectors of each weight matrix's gradients.

A robot's observations are strongly correlated, and Adam, which scales each weight by itself, is
slow along the directions that this flattens. The recipes of some repairs use it.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.custom_batching import sequential_vmap

_WIDEST = 1024  # a longer side of a matrix is left to Adam, since its eigenvectors cost too much


class _Side(NamedTuple):
    """What is known of the gradients along one axis of a matrix."""

    covariance: jax.Array
    basis: jax.Array  # its eigenvectors as columns, at the last refresh


class SoapState(NamedTuple):
    """The state of one array of weights. The moments are in the bases of its `sides`."""

    steps: jax.Array  # its own, since a module may be unfrozen late
    mean: jax.Array
    square: jax.Array
    sides: dict[int, _Side]  # by axis; none for a vector


def soap(
    learning_rate: optax.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.99,
    eps: float = 1e-8,
    refresh_every: int = 32,
    one_sided: bool = False,
) -> optax.GradientTransformation:
    """Returns the optimizer. It finds new eigenvectors every `refresh_every` steps.

    If `one_sided`, it turns only the first axis of a matrix, which in flax is a layer's input.
    """
    if refresh_every < 1:
        raise ValueError(f"`refresh_every` is {refresh_every}, but must be at least 1")

    def first_state(weights: jax.Array) -> SoapState:
        sides = {}
        for axis, size in enumerate(weights.shape[: 1 if one_sided else 2]):
            if weights.ndim == 2 and 1 < size <= _WIDEST:
                sides[axis] = _Side(jnp.zeros((size, size)), jnp.eye(size))
        mean, square = jnp.zeros(weights.shape), jnp.zeros(weights.shape)
        return SoapState(jnp.zeros((), int), mean, square, sides)

    def next_state(gradient: jax.Array, state: SoapState) -> SoapState:
        sides = {}
        for axis, side in state.sides.items():
            rows = jnp.moveaxis(gradient, axis, 0)
            sides[axis] = side._replace(covariance=b2 * side.covariance + (1 - b2) * rows @ rows.T)
        state = state._replace(steps=state.steps + 1, sides=sides)
        if sides:
            state = _refreshed_if(state.steps % refresh_every == 0, state)
        turned = _turned(gradient, {axis: side.basis for axis, side in state.sides.items()})
        return state._replace(
            mean=b1 * state.mean + (1 - b1) * turned,
            square=b2 * state.square + (1 - b2) * turned**2,
        )

    def direction(gradient: jax.Array, state: SoapState) -> jax.Array:
        mean = state.mean / (1 - b1**state.steps)
        square = state.square / (1 - b2**state.steps)
        back = {axis: side.basis.T for axis, side in state.sides.items()}
        return _turned(mean / (jnp.sqrt(square) + eps), back).astype(gradient.dtype)

    @jax.jit  # or each shape of zeros is compiled apart
    def init(params: Any) -> Any:
        return jax.tree.map(first_state, params)

    def update(gradients: Any, states: Any, params: Any = None) -> tuple[Any, Any]:
        states = jax.tree.map(next_state, gradients, states)
        return jax.tree.map(direction, gradients, states), states

    scaled = optax.GradientTransformation(init, update)
    return optax.chain(scaled, optax.scale_by_learning_rate(learning_rate))


def _turned(matrix: jax.Array, bases: dict[int, jax.Array]) -> jax.Array:
    """Returns the matrix with its rows and columns in these bases, which are by axis."""
    for axis, basis in bases.items():
        matrix = basis.T @ matrix if axis == 0 else matrix @ basis
    return matrix


@sequential_vmap
def _eigenvectors(covariance: jax.Array) -> jax.Array:
    """Takes one seed at a time. A batch waits on XLA's own threads, which two at once use up."""
    return jnp.linalg.eigh(covariance).eigenvectors


def _refreshed_if(due: jax.Array, state: SoapState) -> SoapState:
    """Returns the state in new bases, if that is `due`.

    It is a loop of one pass or none, since under a `vmap` over seeds a `cond` runs both branches.
    """

    def refresh(carry: tuple[jax.Array, SoapState]) -> tuple[jax.Array, SoapState]:
        _, old = carry
        sides, turns = {}, {}
        for axis, side in old.sides.items():
            sides[axis] = side._replace(basis=_eigenvectors(side.covariance))
            turns[axis] = side.basis.T @ sides[axis].basis
        mean = _turned(old.mean, turns)
        square = _turned(old.square, {axis: turn**2 for axis, turn in turns.items()})
        return jnp.array(False), SoapState(old.steps, mean, square, sides)

    return jax.lax.while_loop(lambda carry: carry[0], refresh, (due, state))[1]
