"""A controller as `jax.export` serializes it, which takes any module but needs JAX to run."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ppo_freeze.errors import UsageError, brief
from ppo_freeze.export.controller import Controller, Named

PLATFORMS = "cpu", "cuda", "rocm", "tpu"
LABEL = f"jax.export, for {', '.join(PLATFORMS)}"


def serialize(controller: Controller) -> bytes:
    """A function of one argument, an array or a dict, with the weights inside."""

    def act(row: Any) -> jax.Array:
        # Mapped over rows, a module sees only shapes that are numbers.
        return controller.act(jax.tree.map(lambda x: x[None], controller.as_named(row)))[0]

    (batch,) = jax.export.symbolic_shape("batch")
    obs = {k: jax.ShapeDtypeStruct((batch, *x), jnp.float32) for k, x in controller.inputs.items()}
    exporter = jax.export.export(jax.jit(jax.vmap(act)), platforms=PLATFORMS)
    try:
        return bytes(exporter(controller.as_argument(obs)).serialize())
    except (NotImplementedError, ValueError) as error:
        raise UsageError(f"jax.export cannot serialize this policy: {brief(error)}") from error


def load(data: bytes, controller: Controller) -> Callable[[Named], Any]:
    """The function as JAX reads it back."""
    exported = jax.export.deserialize(bytearray(data))
    return lambda obs: exported.call(controller.as_argument(obs))
