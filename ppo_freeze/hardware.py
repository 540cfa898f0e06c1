"""What depends on the machine's accelerator: a card that JAX doesn't use, and the precision."""

import os
import re
import subprocess

import jax

from ppo_freeze.errors import warn

# The oldest driver and compute capability that each of our extras runs on.
_EXTRAS = {"cuda": (580, 7.5), "cuda12": (525, 5.2)}
_QUERY = "nvidia-smi --query-gpu=name,driver_version,compute_cap --format=csv,noheader"


def warn_of_unused_gpu() -> None:
    """Warns if there is an NVIDIA card, and JAX computes on the CPU without being told to."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    told = jax.config.values["jax_platforms"] or jax.config.values["jax_platform_name"]
    if jax.default_backend() != "cpu" or hidden or told or not (card := _first_card()):
        return
    name, driver, capability = card
    fitting = [k for k, least in _EXTRAS.items() if driver >= least[0] and capability >= least[1]]
    remedy = (
        f"To use it, on Linux or WSL: pip install '.[{fitting[0]}]'"
        if fitting
        else "JAX needs driver {} and compute capability {}, or later".format(*_EXTRAS["cuda12"])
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
