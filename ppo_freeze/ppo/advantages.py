"""Generalized advantage estimation."""

import jax
import jax.numpy as jnp


def gae(
    rewards: jax.Array,
    values: jax.Array,
    last_value: jax.Array,
    ended: jax.Array,
    final_values: jax.Array,
    valid: jax.Array,
    discounting: jax.Array,
    gae_lambda: jax.Array,
) -> jax.Array:
    """Returns each step's advantage. All are [segment, time], but `last_value` is [segment].

    Where an episode `ended`, what follows is worth `final_values`: zero after a failure, and the
    last state's value at a time limit. A step that isn't `valid` has no advantage to pass back.
    """
    next_values = jnp.concatenate([values[:, 1:], last_value[:, None]], axis=1)
    deltas = rewards + discounting * jnp.where(ended, final_values, next_values) - values
    decays = jnp.where(ended | ~valid, 0, discounting * gae_lambda)

    def back(later: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        delta, decay = step
        advantage = delta + decay * later
        return advantage, advantage

    steps = jnp.where(valid, deltas, 0).T, decays.T
    return jax.lax.scan(back, jnp.zeros_like(steps[0][0]), steps, reverse=True)[1].T
