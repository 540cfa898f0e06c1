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
        """Returns a function of the observations, an array or a dict, with the weights inside.

        With memory, it also takes a list of states, and returns `(action, states)`.
        """
        controller = self.controller

        def act(row: Any, states: Any = None) -> Any:
            given = {
                **controller.as_named(row),
                **dict(zip(controller.states, states or [], strict=True)),
            }
            # Mapped over rows, a module sees only shapes that are numbers.
            action, *after = (x[0] for x in controller.step(jax.tree.map(lambda x: x[None], given)))
            return (action, after) if states else action

        (batch,) = jax.export.symbolic_shape("batch")
        shapes = controller.inputs | controller.states
        given = {k: jax.ShapeDtypeStruct((batch, *x), jnp.float32) for k, x in shapes.items()}
        exporter = jax.export.export(jax.jit(jax.vmap(act)), platforms=PLATFORMS)
        try:
            return bytes(exporter(*self._arguments(given)).serialize())
        except (NotImplementedError, ValueError) as error:
            raise UsageError(f"jax.export cannot serialize this policy: {brief(error)}") from error

    def load(self, data: bytes) -> Callable[[Named], list[Any]]:
        """Returns the function as JAX reads it back, in the form of the controller's `step`."""
        exported = jax.export.deserialize(bytearray(data))
        return lambda given: jax.tree.leaves(exported.call(*self._arguments(given)))

    def tensors(self) -> dict[str, list[tuple[str, list[Any], Any]]]:
        """Returns the name, shape and type of each input and output."""
        controller = self.controller
        inputs, results = controller.inputs | controller.states, controller.program.outputs
        action, *states = (
            (name, ["batch", *x.aval.shape[1:]], x.aval.dtype)
            for name, x in zip(controller.outputs, results, strict=True)
        )
        return {
            "inputs": [(key, ["batch", *shape], "float32") for key, shape in inputs.items()],
            "output": [action],
            "next states": states,
        }

    def _arguments(self, given: Named) -> list[Any]:
        obs = self.controller.as_argument({name: given[name] for name in self.controller.inputs})
        states = [given[name] for name in self.controller.states]
        return [obs, states] if states else [obs]
