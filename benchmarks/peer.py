"""Brax's own PPO trainer, made to run on current JAX, as the peer of the benchmarks."""

import os
import platform
from pathlib import Path
from typing import Any

import jax
import numpy as np
import platformdirs
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ppo_freeze.imports import quietly

with quietly():
    from brax.training.agents.ppo import train as ppo


def brax_train(*args: Any, **options: Any) -> Any:
    """It calls `jax.device_put_replicated`, which jax 0.10 removed."""
    jax.device_put_replicated = _replicated  # type: ignore[attr-defined]
    return ppo.train(*args, **options)


def wrapper_for(env: str) -> dict[str, Any]:
    """Returns the keyword that Brax's trainer needs if the env is Playground's, or else none."""
    from ppo_freeze.sim.source import EnvSource

    if not EnvSource(env).suite:
        return {}
    from mujoco_playground._src.wrapper import wrap_for_brax_training

    return {"wrap_env_fn": wrap_for_brax_training}


def use_cache() -> None:
    """For scripts that time nothing: seeds after the first then compile nothing."""
    cache = platformdirs.user_cache_path("ppo_freeze") / "jax"
    jax.config.update("jax_compilation_cache_dir", str(cache))


def machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.partition(": ")[2] for line in lines if "model name" in line), "")
    device = jax.devices()[0].device_kind
    return f"{name or platform.machine()}, {os.cpu_count()} cores; {device}; jax {jax.__version__}"


def _replicated(tree: Any, devices: list[Any]) -> Any:
    sharding = NamedSharding(Mesh(np.array(devices), ("copies",)), PartitionSpec("copies"))
    return jax.tree.map(lambda x: jax.device_put(np.stack([x] * len(devices)), sharding), tree)


if __name__ == "__main__":
    print(machine())
