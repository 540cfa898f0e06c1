"""A controller as `jax.export` serializes it, which takes any module but needs JAX to run."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ppo_freeze.errors import UsageError, brief
from ppo_freeze.export.controller import Controller, Named

PLATFORMS = "cpu", "cuda", "rocm", "tpu"


@dataclasses.dataclass(frozen=True)
class JaxExport:
    controller: Controller
    label = f"jax.export, for {', '.join(PLATFORMS)}"

    def serialize(self) -> bytes:
        """A function of one argument, an array or a dict, with the weights inside."""
        controller = self.controller

        def act(row: Any) -> jax.Array:
            # Mapped over rows, a module sees only shapes that are numbers.
            return controller.act(jax.tree.map(lambda x: x[None], controller.as_named(row)))[0]

        (batch,) = jax.export.symbolic_shape("batch")
        obs = {
            k: jax.ShapeDtypeStruct((batch, *x), jnp.float32) for k, x in controller.inputs.items()
        }
        exporter = jax.export.export(jax.jit(jax.vmap(act)), platforms=PLATFORMS)
        try:
            return bytes(exporter(controller.as_argument(obs)).serialize())
        except (NotImplementedError, ValueError) as error:
            raise UsageError(f"jax.export cannot serialize this policy: {brief(error)}") from error

    def load(self, data: bytes) -> Callable[[Named], Any]:
        """The function as JAX reads it back."""
        exported = jax.export.deserialize(bytearray(data))
        return lambda obs: exported.call(self.controller.as_argument(obs))

    def tensors(self) -> dict[str, list[tuple[str, list[Any], Any]]]:
        """Returns the name, shape and type of each input and output."""
        inputs, action = self.controller.inputs, self.controller.program.output.aval
        return {
            "inputs": [(key, ["batch", *shape], "float32") for key, shape in inputs.items()],
            "output": [(self.controller.output, ["batch", *action.shape[1:]], action.dtype)],
        }
