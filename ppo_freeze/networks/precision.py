"""The precision that networks multiply at. Their weights and their outputs stay float32."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from brax.training.agents.ppo.networks import PPONetworks
from flax import linen as nn

from ppo_freeze.hardware import resolved_precision
from ppo_freeze.networks.policy import Apply, with_applies

# Narrower layers cost little, and among them are the last ones, whose digits matter most.
WIDE = 64


def at_precision(networks: PPONetworks, precision: str) -> PPONetworks:
    """Returns the same networks, multiplying as `matmul_precision` asks."""
    if resolved_precision(precision) == "auto":
        return networks

    def apply(inner: Apply, *args: Any) -> Any:
        with multiplying_at(precision):
            return inner(*args)

    return with_applies(networks, apply)


def name_of(precision: str) -> str:
    """Returns what `auto` comes to on these devices."""
    precision = resolved_precision(precision)
    if precision != "auto":
        return precision
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return "float32"
    chosen = jax.config.values["jax_default_matmul_precision"]
    return chosen or f"JAX's default for {device.device_kind}"


def multiplying_at(precision: str) -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which networks are traced at this `matmul_precision`."""
    precision = resolved_precision(precision)
    if precision == "auto":
        return contextlib.nullcontext()
    if precision == "bfloat16":  # XLA ignores JAX's own setting for it on a CPU
        return nn.intercept_methods(_wide_layers_in_bfloat16)
    return jax.default_matmul_precision("highest")


def _wide_layers_in_bfloat16(
    call: Callable[..., Any],
    args: tuple[Any, ...],
    keywords: dict[str, Any],
    context: nn.module.InterceptorContext,
) -> Any:
    layer = context.module
    multiplies = isinstance(layer, nn.Dense | nn.Conv) and context.method_name == "__call__"
    if not multiplies or layer.features < WIDE or layer.dtype is not None:
        return call(*args, **keywords)
    object.__setattr__(layer, "dtype", jnp.bfloat16)  # modules are frozen dataclasses
    try:
        return call(*args, **keywords).astype(float)
    finally:
        object.__setattr__(layer, "dtype", None)
