"""Keeping MJX's arrays on this process's own devices, in a run on several hosts."""

from typing import Any

import jax
from mujoco import mjx
from mujoco.mjx._src import io

_resolve = io._resolve_impl_and_device


def keep_models_local() -> None:
    """Makes MJX put models and data on a device of this process from now on.

    By default it takes `jax.devices()[0]`, which only process 0 can read. Brax calls it with no
    device, both in making an env and in each step, so the default itself has to change.
    """
    if jax.process_count() > 1:
        io._resolve_impl_and_device = _resolve_locally


def _resolve_locally(impl: Any, device: Any = None) -> tuple[Any, Any]:
    impl, chosen = _resolve(impl, device)
    if device is not None:
        return impl, device
    # No device means JAX's default, a local one, and leaves each process's trace the same.
    return impl, None if impl == mjx.Impl.JAX else jax.local_devices(backend=chosen.platform)[0]
