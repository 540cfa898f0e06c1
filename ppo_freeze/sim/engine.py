"""What an engine is: one way to take the steps of a batch of envs.

The engines are in `fused/engine.py`, `c_mujoco/engine.py` and `xla.py`, and `physics.py` chooses.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Protocol

from brax.envs.base import Env

from ppo_freeze.sim.batched import Batched
from ppo_freeze.sim.dynamics import Dynamics
from ppo_freeze.sim.wrappers import copied


class UnsupportedError(Exception):
    """An engine can't take this env's steps. The message says why.

    Attributes:
        xla_suffices: whether XLA is so fast on this env that no other engine is worth a try.
    """

    def __init__(self, reason: str, xla_suffices: bool = False) -> None:
        super().__init__(reason)
        self.xla_suffices = xla_suffices


@dataclasses.dataclass(frozen=True)
class Envs:
    """The envs that an engine is asked to step: `size` copies of `env`."""

    env: Env  # the caller's own, which is never changed
    size: int
    batch: Callable[[Env], Batched]  # makes a batch of a copy of `env`, which may be changed

    @functools.cached_property
    def plain(self) -> Batched:
        """A batch of the env as it is."""
        return self.batch(copied(self.env))


class Engine(Protocol):
    name: str  # as a run records it
    title: str  # as a sentence names it

    def dynamics(self, envs: Envs) -> Dynamics:
        """Returns the envs' `reset` and `step` on this engine, or raises `UnsupportedError`."""

    def note(self, reason: str) -> str:
        """Returns the line that a run prints of its physics, given why this engine was chosen."""
