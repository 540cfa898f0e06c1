"""Joining the other processes of a run on several hosts."""

import os

import jax

from ppo_freeze.config.commands import Cluster
from ppo_freeze.errors import UsageError, brief

_HEARTBEAT_SECONDS = 15  # JAX's own 100 would leave the survivors of a crash hanging
_VISIBLE_DEVICES = ("jax_cuda_visible_devices", "jax_rocm_visible_devices")


def join(cluster: Cluster) -> bool:
    """Returns whether there is a cluster. Nothing is contacted unless an option asks for it."""
    if not (cluster.distributed or cluster.coordinator):
        return False
    if jax.distributed.is_initialized():
        return True
    # That service would swallow SIGTERM for the life of the process.
    jax.config.update("jax_enable_preemption_service", False)
    visible = {name: jax.config.values[name] for name in _VISIBLE_DEVICES}
    try:
        jax.distributed.initialize(
            cluster.coordinator,
            cluster.num_processes,
            cluster.process_id,
            cluster_detection_method=None if cluster.distributed else "deactivate",
            heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
            coordinator_bind_address=cluster.coordinator if _on_loopback(cluster) else None,
        )
    except RuntimeError as error:
        if "before" not in str(error):
            raise
        raise UsageError(
            "`distributed`: JAX has computed in this process already, so it is too late to join. "
            "Give the env by name, or call jax.distributed.initialize() first"
        ) from error
    except ValueError as error:
        raise UsageError(f"`distributed`: no cluster was found: {brief(error)}") from error
    if _one_process_a_host() and not os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        for name, value in visible.items():  # JAX has given this process only the first GPU
            jax.config.update(name, value)
    return True


def _one_process_a_host() -> bool:
    """Returns whether Open MPI or SLURM has started this process alone on its host."""
    if beside := os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE"):
        return beside == "1"
    hosts = os.environ.get("SLURM_STEP_NUM_NODES")
    return hosts is not None and hosts == os.environ.get("SLURM_NTASKS")


def _on_loopback(cluster: Cluster) -> bool:
    """Returns whether the coordinator is local, and so needn't listen on every interface."""
    return (cluster.coordinator or "").startswith("127.0.0.1:")
