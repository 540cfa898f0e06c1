"""Loss terms that make a policy pay for acting otherwise than the one that its run started with.

A change of action costs its length, not its square. That drives a needless change to zero, and
leaves a large one affordable where the reward asks for it.
"""

from typing import Any

import jax
import jax.numpy as jnp

from ppo_freeze.networks.policy import Logits
from ppo_freeze.networks.residual import units_of
from ppo_freeze.ppo.terms import LossTerm, Minibatch

_CHANGE = "change"  # the term whose notes, the first policy's actions, all three read
_SLACK = 2.0  # on the mean square that is free, since a shifted robot may need rougher actions
_SMOOTHING = 1e-3  # under a root, whose gradient at zero is infinite


def restraints(change_cost: Any, hold_cost: Any, roughness_cost: Any) -> dict[str, LossTerm]:
    """Returns the terms by name, or none if no cost is set. Each cost may be a schedule."""
    if not (change_cost or hold_cost or roughness_cost):
        return {}
    change = LossTerm(
        _change,
        change_cost,
        init=lambda normalizer, params: (normalizer, params.policy),
        annotate=_first_actions,
    )
    return {
        _CHANGE: change,
        "hold": LossTerm(_change_where_held, hold_cost),
        "roughness": LossTerm(_excess_roughness, roughness_cost),
    }


def _first_actions(batch: Minibatch) -> jax.Array:
    """Returns the first policy's actions.

    What is frozen now has been so from the start, so the rollout's features serve.
    """
    normalizer, variables = batch.state
    steps = batch._segments
    obs, features = steps.inputs.obs, steps.inputs.policy
    logits, _ = batch._agent.actor.unroll(
        normalizer, variables, obs, features, steps.memory.policy, steps.ended
    )
    return _in_units(batch, logits)


def _in_units(batch: Minibatch, logits: Logits) -> jax.Array:
    """Returns the deterministic actions, each entry in its own unit."""
    actions, units = batch.distribution.mode(logits), units_of(batch.distribution)
    return actions if units.are_plain else actions / units.size.astype(actions.dtype)


def _actions(batch: Minibatch) -> tuple[jax.Array, jax.Array]:
    """Returns the policy's actions and the first one's, as [segment, time, action]."""
    first = batch._segments.notes[_CHANGE]
    return _in_units(batch, batch.logits).reshape(first.shape), first


def _change(batch: Minibatch) -> jax.Array:
    now, first = _actions(batch)
    squares = jnp.sum((now - first) ** 2, axis=-1).ravel()
    return jnp.sqrt(squares + _SMOOTHING) - _SMOOTHING**0.5


def _change_where_held(batch: Minibatch) -> jax.Array:
    held = batch._segments.held
    return jnp.zeros(()) if held is None else jnp.where(held.ravel(), _change(batch), 0)


def _excess_roughness(batch: Minibatch) -> jax.Array:
    """Returns by what share each segment is rougher than the first policy is in the held envs.

    A robot that shakes falls too soon for reward to say what helped. This gradient is direct.
    """
    steps = batch._segments
    if steps.held is None:
        return jnp.zeros(())
    goes_on = steps.valid[:, 1:] & ~steps.ended[:, :-1]

    def roughness(actions: jax.Array) -> jax.Array:
        squares = jnp.sum(jnp.diff(actions, axis=1) ** 2, axis=-1)
        return jnp.sum(squares, axis=1, where=goes_on) / jnp.maximum(goes_on.sum(axis=1), 1)

    now, first = map(roughness, _actions(batch))
    held = steps.held[:, 0]
    usual = jnp.nan_to_num(jnp.nanmedian(jnp.where(held, first, jnp.nan)))  # most are not pushed
    excess = jax.nn.relu(now - _SLACK * usual) / (usual + _SMOOTHING)
    return jnp.repeat(jnp.where(held | ~held.any(), 0, excess), steps.valid.shape[1])
