"""Adapters for envs that were written for older versions of the libraries."""

import sys
from typing import Any

import jax.numpy as jnp


def accept_old_keywords() -> None:
    """Lets Playground's envs call `jnp.clip` with `a_min` and `a_max`, which JAX has removed.

    Only Playground's own modules are changed. Without this, LeapCubeReorient can't take a step.
    """
    for name, module in list(sys.modules.items()):
        if name.startswith("mujoco_playground.") and vars(module).get("jp") is jnp:
            vars(module)["jp"] = _OlderNumpy()


class _OlderNumpy:
    def __getattr__(self, name: str) -> Any:
        return getattr(jnp, name)

    def clip(self, *args: Any, **bounds: Any) -> Any:
        return jnp.clip(*args, **{name.removeprefix("a_"): x for name, x in bounds.items()})
