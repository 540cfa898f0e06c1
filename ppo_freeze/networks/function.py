"""A user's JAX function as a base policy, such as a hand-written controller."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppo_freeze.errors import UsageError, brief, warn
from ppo_freeze.networks.reading import is_shape, leading_axes


@dataclasses.dataclass(frozen=True)
class FunctionSpec:
    """What a checkpoint keeps of the function: enough to ask for it, and to notice another."""

    function: str  # its name
    action_size: int
    sample: list[float]  # its action for one fixed observation
    obs_key: str = "state"  # what a residual and a critic read by default
    low: None = None  # it has no bounds
    high: None = None


def function_spec(function: Callable[[Any], Any], shapes: Any, action_size: int) -> FunctionSpec:
    """Tries the function on one observation. It must be traceable, and give one action."""

    def ramp(shape: tuple[int, ...]) -> np.ndarray:
        return np.linspace(0.1, 0.9, math.prod(shape), dtype=np.float32).reshape(shape)

    name = getattr(function, "__name__", type(function).__name__)
    try:
        action = jax.jit(lambda obs: jnp.asarray(function(obs), float))(
            jax.tree.map(ramp, shapes, is_leaf=is_shape)
        )
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        raise UsageError(
            f"`base`: JAX can't run {name} on one observation of shape {shapes}: {brief(error)}"
        ) from error
    if action.shape != (action_size,):
        raise UsageError(
            f"`base`: {name} gives an action of shape {action.shape}, but the env takes "
            f"({action_size},)"
        )
    return FunctionSpec(name, action_size, np.nan_to_num(action).tolist())


def for_batches(function: Callable[[Any], Any], shapes: Any) -> Callable[[Any], jax.Array]:
    """Returns the function of one observation as one of observations with any leading axes."""

    def batched(obs: Any) -> jax.Array:
        def mapped(one: Any) -> jax.Array:
            return jnp.asarray(function(one), float)

        for _ in leading_axes(obs, shapes):
            mapped = jax.vmap(mapped)
        return mapped(obs)

    return batched


def compare_functions(then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Warns if the bases of these two specs are functions that give different actions."""
    both = "sample" in then and "sample" in now
    if both and not np.allclose(then["sample"], now["sample"], rtol=1e-3, atol=1e-4):
        warn(
            f"`base`: {now['function']} gives other actions than {then['function']} gave when the "
            "policy was saved"
        )
