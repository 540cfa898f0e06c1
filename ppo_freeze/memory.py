"""Refusing work that can't fit in a device's memory, before any of it is allocated."""

from typing import Any

import jax
import psutil

from ppo_freeze.errors import UsageError

_COPIES = 4  # of a weight: itself, its gradient and Adam's two moments


def device_memory() -> int:
    """Returns the bytes that one device has. A CPU has the machine's."""
    statistics = jax.local_devices()[0].memory_stats() or {}
    return statistics.get("bytes_limit") or psutil.virtual_memory().total


def bytes_of(shapes: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(shapes))


def check_fits(needed: float, remedy: str) -> None:
    if needed > device_memory():
        raise UsageError(
            f"this run needs at least {needed / 2**30:,.1f} GiB on a device that has "
            f"{device_memory() / 2**30:,.1f}: {remedy}"
        )


def check_weights_fit(shapes: Any) -> None:
    check_fits(_COPIES * bytes_of(shapes), "make the networks' layers smaller")


def check_program_fits(program: jax.stages.Compiled) -> None:
    if sizes := program.memory_analysis():
        needed = sizes.argument_size_in_bytes + sizes.temp_size_in_bytes
        check_fits(needed, "make the networks' layers smaller, or lower `batch_size` or `num_envs`")
