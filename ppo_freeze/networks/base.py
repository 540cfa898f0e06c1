"""Fitting a base policy to an env's observations.

A base is an MLP, an imported graph or a user's JAX function. With `widen`, the observation may have
more entries than the base takes.
"""

import contextlib
import contextvars
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from brax.training.agents.ppo.networks import PPONetworks

from ppo_freeze.errors import UsageError, brief, warn
from ppo_freeze.networks.modules import FunctionSpec, Spec, spec_of
from ppo_freeze.networks.observations import (
    Key,
    Observation,
    ObservationShapes,
    Reader,
    Statistics,
    has_keys,
    is_shape,
    leading_axes,
    narrowed,
)
from ppo_freeze.networks.policy import Apply, with_applies
from ppo_freeze.onnx.spec import GraphSpec
from ppo_freeze.params.tree import Tree

BaseFunction = Callable[[Any], Any]  # from one raw observation to an action

HINT = "If the observation has only gained entries at its end, or a history, set `widen`"

# From an observation's key and a policy's smaller size to the entries that this policy knows, in
# rising order. The key is None for one array. A result of None means the first entries.
Columns = Callable[[Key, int], Sequence[int] | None]

_asked: contextvars.ContextVar[Columns | None] = contextvars.ContextVar("widen", default=None)


class FittedBase(NamedTuple):
    """A base, and how it gets its input in one env."""

    spec: Spec | FunctionSpec
    read: Callable[[Observation], jax.Array]  # gives `Actor` its raw input
    input_size: int


def fit_base(
    given: Mapping[str, Any] | BaseFunction,
    shapes: ObservationShapes,
    action_size: int,
    widen: bool,
) -> FittedBase:
    """Fits a base, given by its spec's fields or as a function, or refuses one that doesn't fit."""
    if callable(given):
        spec = _function_spec(given, shapes, action_size)
        return FittedBase(spec, _for_batches(given, shapes), spec.chunk * action_size)
    base = spec_of(given)
    key, *others = _keys_read(base)
    narrow = None if others else narrowed(shapes, key, base.observation_size)
    try:
        base = _fitted(base, narrow if widen and narrow else shapes, action_size)
    except UsageError as error:
        hint = f".\n  {HINT}" if narrow and action_size == base.action_size else ""
        raise UsageError(f"`base`: {error}{hint}") from None
    keys = _keys_read(base)

    def read(obs: Observation) -> jax.Array:
        own = keys if has_keys(obs) else keys[:1]
        return jnp.concatenate([Reader(shapes, key)(obs) for key in own], axis=-1)

    if widen and narrow and keys == [key]:
        return FittedBase(base, read, Reader(shapes, key).size)
    return FittedBase(base, read, base.observation_size)


def _keys_read(base: Spec) -> list[str]:
    return getattr(base, "obs_keys", None) or [base.obs_key]


def _fitted(base: Spec, shapes: ObservationShapes, action_size: int) -> Spec:
    if isinstance(base, GraphSpec):
        return base.fitted(shapes, action_size)
    size = Reader(shapes, base.obs_key).size
    if (size, action_size) != (base.observation_size, base.action_size):
        raise UsageError(
            f"it takes {base.observation_size} observations and gives {base.action_size} "
            f"actions, but the env has {size} and {action_size}"
        )
    return base


def _function_spec(
    function: BaseFunction, shapes: ObservationShapes, action_size: int
) -> FunctionSpec:
    """Tries the function on one observation. It must be traceable, and give actions."""

    def ramp(shape: tuple[int, ...]) -> np.ndarray:
        return np.linspace(0.1, 0.9, math.prod(shape), dtype=np.float32).reshape(shape)

    name = getattr(function, "__name__", type(function).__name__)
    obs = jax.tree.map(ramp, shapes, is_leaf=is_shape)
    try:
        action = jax.jit(lambda obs: jnp.asarray(function(obs), float))(obs)
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        raise UsageError(
            f"`base`: JAX can't run {name} on one observation of shape {shapes}: {brief(error)}"
        ) from error
    if action.ndim > 2 or action.shape[-1:] != (action_size,) or not action.size:
        raise UsageError(
            f"`base`: {name} gives an action of shape {action.shape}, but the env takes "
            f"({action_size},). A chunk is (steps, {action_size})"
        )
    sample = np.nan_to_num(action).ravel().tolist()
    return FunctionSpec(name, action_size, sample, chunk=action.size // action_size)


def _for_batches(function: BaseFunction, shapes: ObservationShapes) -> BaseFunction:
    """Returns the function of one observation as one of observations with any leading axes."""

    def batched(obs: Observation) -> jax.Array:
        def mapped(one: Observation) -> jax.Array:
            return jnp.asarray(function(one), float).ravel()

        for _ in leading_axes(obs, shapes):
            mapped = jax.vmap(mapped)
        return mapped(obs)

    return batched


def compare_functions(then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Warns if the bases of these two specs are functions that give different actions."""
    both = "sample" in then and "sample" in now
    if both and not _are_close(then["sample"], now["sample"]):
        warn(
            f"`base`: {now['function']} gives other actions than {then['function']} gave when the "
            "policy was saved"
        )


def _are_close(one: Sequence[float], other: Sequence[float]) -> bool:
    return len(one) == len(other) and np.allclose(one, other, rtol=1e-3, atol=1e-4)


@contextlib.contextmanager
def widening(columns: Columns | None) -> Iterator[None]:
    """Tells any base that is made meanwhile of `widen`, however deep in a user's factory."""
    token = _asked.set(columns)
    try:
        yield
    finally:
        _asked.reset(token)


def asked_columns() -> Columns | None:
    """Returns what `widening` was given, or None outside it."""
    return _asked.get()


def taking_first(networks: PPONetworks, key: str, columns: Sequence[int]) -> PPONetworks:
    """Returns the networks, made to take the `columns` of `key` first and its others after them."""

    def apply(
        inner: Apply, statistics: Statistics, variables: Tree, obs: Tree, *state: Tree
    ) -> Tree:
        others = np.delete(np.arange(obs[key].shape[-1]), columns)
        in_order = obs[key][..., np.argsort([*columns, *others])]
        return inner(statistics, variables, {**obs, key: in_order}, *state)

    return with_applies(networks, apply)
