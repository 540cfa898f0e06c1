"""Comparing an env on new kernels with the same env on XLA, before anything trains on it."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ppo_freeze.sim.fused.arrays import is_key
from ppo_freeze.sim.fused.graph import FusionError

# Rounding can tip a contact or a joint limit either way, so a few states may differ by more.
_QUANTILE, _TOLERANCE = 0.9, 1e-2


def compiled_quickly(function: Callable[..., Any], *args: Any) -> Callable[..., Any]:
    """Compiles without optimizing, since compiling is nearly all the cost of a few calls."""
    options: dict[str, Any] = {"xla_backend_optimization_level": 0}
    if jax.__version_info__ < (0, 11):  # its older emitters take half the time
        options["xla_cpu_use_fusion_emitters"] = False
    return jax.jit(function).lower(*args).compile(options)


def check_agreement(what: str, pairs: list[tuple[Any, Any]], size: int) -> None:
    """Raises `FusionError` unless, in nearly all `size` envs of each pair, ours is as theirs."""
    errors = []
    for pair in pairs:
        leaves = zip(*map(jax.tree.leaves, pair), strict=True)
        errors.append(np.max([_error(a, b, size) for a, b in leaves], axis=0))
    error = np.quantile(errors, _QUANTILE, method="higher")
    if not error <= _TOLERANCE:
        raise FusionError(f"the kernel's {what} differs from XLA's (relative error {error:.2g})")


def _error(ours: Any, theirs: Any, size: int) -> np.ndarray:
    """Returns the largest difference in each env, relative to its largest value (or to 1)."""

    def rows(x: Any) -> np.ndarray:
        x = np.asarray(jax.random.key_data(x) if is_key(x) else x, float)
        return x.reshape(size, -1) if x.shape[:1] == (size,) else np.tile(x.ravel(), (size, 1))

    ours, theirs = rows(ours), rows(theirs)
    with np.errstate(invalid="ignore"):
        error = np.abs(ours - theirs).max(1, initial=0) / np.abs(theirs).max(1, initial=1)
    both_blew_up = ~np.isfinite(ours).all(1) & ~np.isfinite(theirs).all(1)
    return np.where(both_blew_up, 0, np.nan_to_num(error, nan=np.inf))
