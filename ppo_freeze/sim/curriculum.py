"""The keys of an env's `info` that outlast an episode: its own, and the run's step count."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from brax.envs.base import State

from ppo_freeze.errors import UsageError, unknown

TRAINING_STEPS = "training_steps"
_PLAYGROUND = "AutoResetWrapper_preserve_info"  # its marker for what a restart must leave alone


def persistent_keys(state: State, asked: Collection[str]) -> list[str]:
    """Returns the keys of the state's `info` that a restart leaves as they are."""
    for key in sorted(asked):
        if key not in state.info:
            cause = unknown("key", key, state.info)
            raise UsageError(f"`persistent_info`: in the env's info, {cause}")
    wanted = {*asked, _PLAYGROUND} - {TRAINING_STEPS}
    return sorted(state.info.keys() & wanted)


def with_info(state: State, source: State, keys: Collection[str]) -> State:
    """Returns `state`, with those of `keys` that it has taken from the `info` of `source`."""
    taken = {key: source.info[key] for key in keys if key in state.info}
    return state.replace(info={**state.info, **taken}) if taken else state


def as_words(steps: int) -> Any:
    """Returns a step count as two 32-bit words, since a device may have no wider integer."""
    return tuple(jnp.uint32.dtype.type(x) for x in divmod(steps, 2**32))


def with_training_steps(state: State, words: Any) -> State:
    """Returns the state at this step count, if it keeps one. An integer stops at its largest."""
    high, low = words

    def filled(x: jax.Array) -> jax.Array:
        if jnp.issubdtype(x.dtype, jnp.floating) or x.dtype.itemsize == 8:
            return jnp.full_like(x, high.astype(x.dtype) * 2.0**32 + low.astype(x.dtype))
        most = jnp.uint32(jnp.iinfo(x.dtype).max)
        return jnp.full_like(x, jnp.where(high > 0, most, jnp.minimum(low, most)))

    if TRAINING_STEPS not in state.info:
        return state
    steps = jax.tree.map(filled, state.info[TRAINING_STEPS])
    return state.replace(info={**state.info, TRAINING_STEPS: steps})
