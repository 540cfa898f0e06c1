"""Comparing a new kernel with XLA's step before anything trains on it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppo_freeze.sim.fused.graph import FusionError
from ppo_freeze.sim.fused.physics import Physics

_ENVS, _STEPS = 8, 24  # long enough to fall and touch the ground
# Rounding can tip a contact or a joint limit either way, so a few states may differ by more.
_QUANTILE, _TOLERANCE = 0.9, 1e-2


def verify(kernel: Callable[..., Any], physics: Physics) -> None:
    """Raises `FusionError` unless both take the same step from states that random actions visit."""
    step = jax.jit(jax.vmap(kernel))
    state, fields = _starts(physics)
    action_shape = physics.args[len(state)].shape
    actions = np.random.default_rng(0).uniform(-1, 1, (_STEPS, _ENVS, *action_shape))
    visited, results = [], []
    for action in actions.astype(np.float32):
        visited.append([*state, action, *fields])
        state = step(*visited[-1])
        results.append(state)

    args, ours = (list(map(np.concatenate, zip(*rows, strict=True))) for rows in (visited, results))
    theirs = _run_once(jax.vmap(physics.step), *args)
    errors = np.max([_error(a, np.asarray(b)) for a, b in zip(ours, theirs, strict=True)], axis=0)
    sound = np.isfinite(np.concatenate([a.reshape(len(a), -1) for a in args[: len(state)]], 1))
    error = np.quantile(errors[sound.all(axis=1)], _QUANTILE, method="higher")
    if not error <= _TOLERANCE:
        raise FusionError(f"the kernel's step differs from XLA's (relative error {error:.2g})")


def _starts(physics: Physics) -> tuple[list[Any], list[np.ndarray]]:
    """Start states, and models in which each varying field really varies."""
    rng, sys = np.random.default_rng(0), physics.sys
    leaves = jax.tree.leaves(sys)

    def vary(x: np.ndarray) -> np.ndarray:
        spread = 0.05 if x.dtype.kind == "f" else 0
        return (x * rng.uniform(1 - spread, 1 + spread, (_ENVS, *x.shape))).astype(x.dtype)

    fields = [vary(np.asarray(jnp.asarray(leaves[position]))) for position in physics.varying]
    offsets = rng.uniform(-0.01, 0.01, (_ENVS, sys.nq))

    def start(offsets: jax.Array, fields: list[jax.Array]) -> Any:
        blank = jax.tree.unflatten(physics.state_tree, map(jnp.zeros_like, physics.state_args))
        return physics.engine.start(physics.model(fields), blank, offsets)

    return jax.tree.leaves(_run_once(jax.vmap(start), offsets, fields)), fields


def _run_once(function: Callable[..., Any], *args: Any) -> Any:
    """Compiling is nearly all the cost of a single call, so don't optimize."""
    with jax.default_matmul_precision("highest"):  # or a GPU would use TF32
        return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})(*args)


def _error(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """The largest difference in each env, relative to that env's largest value (or to 1)."""
    ours, theirs = (np.asarray(x, float).reshape(len(x), -1) for x in (ours, theirs))
    with np.errstate(invalid="ignore"):
        error = np.abs(ours - theirs).max(1, initial=0) / np.abs(theirs).max(1, initial=1)
    both_blew_up = ~np.isfinite(ours).all(1) & ~np.isfinite(theirs).all(1)
    return np.where(both_blew_up, 0, np.nan_to_num(error, nan=np.inf))
