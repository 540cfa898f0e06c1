"""`where` and `cond` for trees of arrays that have a leading axis of envs."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap


def where(condition: jax.Array, yes: Any, no: Any) -> Any:
    """Selects between trees by env.

    A leaf that all envs share comes from `yes` if any env says so.
    """

    def choose(a: jax.Array, b: jax.Array) -> jax.Array:
        if a.shape[: condition.ndim] != condition.shape:
            return jnp.where(condition.any(), a, b)
        return jnp.where(jnp.expand_dims(condition, range(condition.ndim, a.ndim)), a, b)

    return jax.tree.map(choose, yes, no)


def only_if(needed: jax.Array, make: Callable[[], Any], otherwise: Any) -> Any:
    """Branches as `cond` does, but even under a `vmap`, where `cond` would run both sides."""
    return jax.lax.cond(
        _in_any_row(needed), lambda: where(needed, make(), otherwise), lambda: otherwise
    )


@custom_vmap
def _in_any_row(flag: jax.Array) -> jax.Array:
    return flag


_in_any_row.def_vmap(lambda size, batched, flags: (_in_any_row(flags.any()), False))
