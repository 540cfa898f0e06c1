"""What depends on the machine: a card that JAX doesn't use, the precision, and what fits."""

import os
import re
import subprocess
from typing import Any

import jax
import psutil

from ppo_freeze.errors import UsageError, warn

# The oldest driver and compute capability that each of our extras runs on.
_EXTRAS = {"cuda": (580, 7.5), "cuda12": (525, 5.2)}
_QUERY = "nvidia-smi --query-gpu=name,driver_version,compute_cap --format=csv,noheader"
_COPIES = 4  # of a weight: itself, its gradient and Adam's two moments


def warn_of_unused_gpu() -> None:
    """Warns if there is an NVIDIA card, and JAX computes on the CPU without being told to."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    told = jax.config.values["jax_platforms"] or jax.config.values["jax_platform_name"]
    if jax.default_backend() != "cpu" or hidden or told or not (card := _first_card()):
        return
    name, driver, capability = card
    fitting = [k for k, least in _EXTRAS.items() if driver >= least[0] and capability >= least[1]]
    if fitting:
        remedy = f"To use it, on Linux or WSL: pip install '.[{fitting[0]}]'"
    else:
        remedy = "JAX needs driver {} and compute capability {}, or later".format(
            *_EXTRAS["cuda12"]
        )
    warn(
        f"JAX is on the CPU, though there is a GPU: {name}, driver {driver}, compute capability "
        f"{capability}.\n  {remedy}. To stay on the CPU, set JAX_PLATFORMS=cpu"
    )


def resolved_precision(precision: str) -> str:
    """Returns float32 for `auto` on an accelerator, unless JAX's own setting has been changed.

    JAX would multiply in TF32 there, which Playground warns can make training unstable.
    """
    unset = precision == "auto" and not jax.config.values["jax_default_matmul_precision"]
    return "float32" if unset and jax.default_backend() != "cpu" else precision


def _first_card() -> tuple[str, int, float] | None:
    """Returns its name, the driver's major version and its compute capability."""
    try:
        text = subprocess.run(_QUERY.split(), capture_output=True, text=True, timeout=5).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    found = re.match(r"(.+), (\d+)[\d.]*, (\d+\.\d+)", text)
    return (found[1], int(found[2]), float(found[3])) if found else None


def device_memory() -> int:
    """Returns the bytes that one device has. A CPU has the machine's."""
    statistics = jax.local_devices()[0].memory_stats() or {}
    return statistics.get("bytes_limit") or psutil.virtual_memory().total


def bytes_of(shapes: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(shapes))


def check_fits(needed: float, remedy: str) -> None:
    """Refuses work that needs more bytes than a device has, before any of it is allocated."""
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
