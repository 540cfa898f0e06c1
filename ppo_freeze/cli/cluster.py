"""Joining the other processes of a run on several hosts."""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Iterator

from ppo_freeze.config import kinds
from ppo_freeze.config.options import Options, option
from ppo_freeze.console import as_written
from ppo_freeze.errors import RunError, UsageError, brief

_HEARTBEAT_SECONDS = 15  # JAX's own 100 would leave the survivors of a crash hanging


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
    """Nothing is contacted unless a flag asks for it."""
    if not (cluster.distributed or cluster.coordinator):
        yield
        return
    import jax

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
    try:
        yield
    except (UsageError, RunError, jax.errors.JaxRuntimeError) as error:
        # An ordinary exit would wait for the other processes, which may be gone or waiting too.
        ours = isinstance(error, UsageError | RunError)
        cause = as_written(str(error)) if ours else f"another process may have died: {brief(error)}"
        print(f"error: {cause}", file=sys.stderr, flush=True)
        sys.stdout.flush()
        os._exit(2 if isinstance(error, UsageError) else 1)


def _on_loopback(cluster: Cluster) -> bool:
    """Then the coordinator has no reason to listen on every interface."""
    return (cluster.coordinator or "").startswith("127.0.0.1:")
