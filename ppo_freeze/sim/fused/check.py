"""Comparing an env on new kernels with the same env on another engine, under random actions."""

from typing import Any

import jax
import numpy as np

from ppo_freeze._compat import quick_compiler_options
from ppo_freeze.params.tree import is_key
from ppo_freeze.sim.dynamics import Dynamics

_STEPS = 24  # long enough to fall and touch the ground
_BETWEEN_COMPARISONS = 4  # steps, since a large robot's are slow on XLA
# Rounding can tip a contact or a joint limit either way, so a few states may differ by more.
_QUANTILE, _TOLERANCE = 0.9, 1e-2


class Compiled:
    """The envs' `reset` and `step`, compiled for a few calls."""

    def __init__(self, dynamics: Dynamics) -> None:
        self.dynamics = dynamics
        step_args = dynamics.state, dynamics.models, dynamics.action, dynamics.per_env
        # Without optimizing, since compiling is nearly all the cost, and in turn to save memory.
        options: dict[str, Any] = quick_compiler_options() | {"xla_backend_optimization_level": 0}
        self.reset = jax.jit(dynamics.reset).lower(dynamics.models, dynamics.keys).compile(options)
        self.step = jax.jit(dynamics.step).lower(*step_args).compile(options)


def difference(ours: Compiled, theirs: Compiled) -> str | None:
    """Returns how ours differs from theirs, or None if they agree. Both step from our state."""
    shapes, size = ours.dynamics, ours.dynamics.size
    random = np.random.default_rng(0)
    models = [x[np.arange(size) % len(x)] for x in shapes.env.models]
    keys = random.integers(2**32, size=shapes.keys.shape, dtype=np.uint32)
    state, their_start = ours.reset(models, keys), theirs.reset(models, keys)
    errors = {"reset": [_largest_errors(state, their_start, size)], "step": []}
    blew_up = np.zeros(size, bool)  # alone. Theirs then steps from a NaN too, and seems to agree
    for number in range(1, _STEPS + 1):
        action = random.uniform(-1, 1, shapes.action.shape).astype(shapes.action.dtype)
        args = models, action, np.full(size, number - 1, shapes.per_env.dtype)
        before = state
        state, _ = ours.step(before, *args)
        is_due = number % _BETWEEN_COMPARISONS == 0
        broke = _has_broken(state, before, size)
        if is_due or broke.any():
            their_state, _ = theirs.step(with_fields(their_start, before), *args)
            blew_up |= broke & ~_has_broken(with_fields(before, their_state), before, size)
            if is_due:
                errors["step"].append(_largest_errors(state, their_state, size))

    if blew_up.any():
        return f"its step alone is not finite, in {blew_up.sum()} of {size} envs"
    for what, rows in errors.items():
        error = np.quantile(rows, _QUANTILE, method="higher")
        if not error <= _TOLERANCE:
            return f"its {what} has a relative error of {error:.2g}"
    return None


def with_fields(state: Any, other: Any) -> Any:
    """Returns the state with each field that `other` has too. Engines don't all keep the same."""
    fields = dict(jax.tree.leaves_with_path(other))
    return jax.tree.map_with_path(lambda path, own: fields.get(path, own), state)


def _has_broken(state: Any, before: Any, size: int) -> np.ndarray:
    """Returns for each env whether a number that was finite no longer is."""
    pairs = zip(jax.tree.leaves(state), jax.tree.leaves(before), strict=True)
    lost = [np.isfinite(_rows(old, size)) & ~np.isfinite(_rows(new, size)) for new, old in pairs]
    return np.hstack(lost).sum(axis=1) > 0


def _largest_errors(ours: Any, theirs: Any, size: int) -> np.ndarray:
    """Returns each env's largest error, over the fields that both states have."""
    leaves = zip(jax.tree.leaves(ours), jax.tree.leaves(with_fields(ours, theirs)), strict=True)
    return np.max([_error(a, b, size) for a, b in leaves], axis=0)


def _error(ours: Any, theirs: Any, size: int) -> np.ndarray:
    """Returns the largest difference in each env, relative to its largest value (or to 1)."""
    ours, theirs = _rows(ours, size), _rows(theirs, size)
    with np.errstate(invalid="ignore"):
        error = np.abs(ours - theirs).max(1, initial=0) / np.abs(theirs).max(1, initial=1)
    both_blew_up = ~np.isfinite(ours).all(1) & ~np.isfinite(theirs).all(1)
    return np.where(both_blew_up, 0, np.where(np.isnan(error), np.inf, error))


def _rows(x: Any, size: int) -> np.ndarray:
    """Returns a field of the state as one row of floats for each env."""
    x = np.asarray(jax.random.key_data(x) if is_key(x) else x, float)
    return x.reshape(size, -1) if x.shape[:1] == (size,) else np.tile(x.ravel(), (size, 1))
