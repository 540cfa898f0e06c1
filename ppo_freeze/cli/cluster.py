"""Joining the other processes of a run on several hosts."""

import contextlib
import dataclasses
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import NoReturn

from ppo_freeze.cli.compilations import drop_unshared_cache
from ppo_freeze.config import kinds
from ppo_freeze.config.options import Options, option
from ppo_freeze.console import as_written
from ppo_freeze.errors import RunError, UsageError, brief

_HEARTBEAT_SECONDS = 15  # JAX's own 100 would leave the survivors of a crash hanging
_SECONDS_TO_STOP = 60
_VISIBLE_DEVICES = ("jax_cuda_visible_devices", "jax_rocm_visible_devices")


@dataclasses.dataclass(frozen=True)
class Cluster(Options):
    """Several hosts: start the same command on each"""

    distributed: bool = option(False, kinds.switch, "find the other processes through SLURM or MPI")
    coordinator: str | None = option(None, kinds.text, "or name them: HOST:PORT of process 0")
    num_processes: int | None = option(
        None, kinds.integer(), "with `coordinator`: how many there are"
    )
    process_id: int | None = option(None, kinds.integer(0), "with `coordinator`: this one, from 0")

    def __post_init__(self) -> None:
        super().__post_init__()
        named = [self.coordinator, self.num_processes, self.process_id]
        if not self.distributed and 0 < named.count(None) < len(named):
            raise UsageError("`coordinator`, `num_processes` and `process_id` go together")
        if self.num_processes and (self.process_id or 0) >= self.num_processes:
            raise UsageError(
                f"`process_id`: expected 0 to {self.num_processes - 1}, got {self.process_id}"
            )
        if self.coordinator and not self.coordinator.rpartition(":")[2].isdecimal():
            raise UsageError(f"`coordinator`: expected HOST:PORT, got {self.coordinator!r}")


@contextlib.contextmanager
def joined(cluster: Cluster) -> Iterator[None]:
    """Runs its body as one process of the cluster. Nothing is contacted unless a flag asks for it.

    An error ends the process at once. An ordinary exit would wait five minutes for the others,
    which may be gone, or be waiting for this one.
    """
    if not (cluster.distributed or cluster.coordinator):
        yield
        return
    import jax

    _join(cluster)
    try:
        drop_unshared_cache()
        yield
    except (UsageError, RunError) as error:
        print(f"error: {as_written(str(error))}", file=sys.stderr)
        _exit(2 if isinstance(error, UsageError) else 1)
    except jax.errors.JaxRuntimeError as error:
        print(f"error: another process may have died: {brief(error)}", file=sys.stderr)
        _exit(1)
    except Exception:
        traceback.print_exc()
        _exit(1)
    except (KeyboardInterrupt, SystemExit) as stop:
        # The hosts may be stopping together, and process 0 still saving.
        status = stop.code if isinstance(stop, SystemExit) else 130
        timer = threading.Timer(_SECONDS_TO_STOP, _exit, [status if isinstance(status, int) else 1])
        timer.daemon = True
        timer.start()
        raise


def _join(cluster: Cluster) -> None:
    import jax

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
    except ValueError as error:
        raise UsageError(f"`distributed`: no cluster was found: {brief(error)}") from error
    if _one_process_a_host() and not os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        for name, value in visible.items():  # JAX has given this process only the first GPU
            jax.config.update(name, value)


def _one_process_a_host() -> bool:
    """Returns whether Open MPI or SLURM has started this process alone on its host."""
    if beside := os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE"):
        return beside == "1"
    hosts = os.environ.get("SLURM_STEP_NUM_NODES")
    return hosts is not None and hosts == os.environ.get("SLURM_NTASKS")


def _exit(status: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)


def _on_loopback(cluster: Cluster) -> bool:
    """Returns whether the coordinator is local, and so needn't listen on every interface."""
    return (cluster.coordinator or "").startswith("127.0.0.1:")
