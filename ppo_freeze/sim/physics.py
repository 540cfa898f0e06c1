"""Choosing what takes an env's steps: a native kernel, C MuJoCo, XLA or Warp."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from ppo_freeze.console import as_written
from ppo_freeze.errors import UsageError
from ppo_freeze.sim.batched import Vectorized, Wrapped
from ppo_freeze.sim.c_mujoco import UnsupportedError, on_mujoco
from ppo_freeze.sim.dynamics import Dynamics
from ppo_freeze.sim.fused import FusionError
from ppo_freeze.sim.fused.estimate import SmallModelError
from ppo_freeze.sim.fusing import fuse, is_on_mjx
from ppo_freeze.sim.kernels import on_kernels
from ppo_freeze.sim.warp import is_on_warp, seed_by_seed, warp_hint

_RESUMED = "as in the run that is resumed"
_UNTRIED = "on a GPU the kernel is untried, and needs `physics` fused"


class Physics(NamedTuple):
    dynamics: Dynamics
    engine: str  # fused, mujoco, xla or warp
    note: str  # the same in words, and why if it isn't the fastest


@dataclasses.dataclass(frozen=True)
class Choice:
    """The ways to step `size` copies of an env."""

    env: Any
    batched: Callable[[Any], Vectorized | Wrapped]  # makes a batch of a changed copy of the env
    plain: Callable[[], Vectorized | Wrapped]  # returns a batch of the env as it is
    size: int

    def make(self, asked: str, was: str | None) -> Physics:
        """Returns the physics that was `asked` for, or refuses it.

        Under auto, a resumed run stays on the engine that it `was` on, or else goes on with XLA.
        """
        wanted = was if asked == "auto" else asked
        reason = _RESUMED if asked == "auto" else "as asked"
        if asked in ("auto", "xla") and is_on_warp(self.env):
            dynamics = Dynamics(self.plain(), self.size).changed(seed_by_seed)
            return Physics(dynamics, "warp", "MuJoCo's own warp physics")
        if wanted is None:
            return self._fastest()
        if asked == "auto" and wanted == "fused" and jax.default_backend() != "cpu":
            return self._xla(f"so slower: {_UNTRIED}")
        try:
            if wanted == "fused":
                return self._fused(fuse(self.env))
            if wanted == "mujoco":
                return self._mujoco(reason)
        except (FusionError, UnsupportedError) as error:
            if asked != "auto":
                raise UsageError(f"`physics` is {asked}, but {error}") from None
            reason = f"so slower: {error}"
        return self._xla(reason)

    def _fastest(self) -> Physics:
        """Decides from the model, without timing, so that a command always gives the same run."""
        on_cpu = jax.default_backend() == "cpu"
        try:
            fused = fuse(self.env, worthwhile=True)
            if not on_cpu:
                raise FusionError(_UNTRIED)
            return self._fused(fused)
        except FusionError as error:
            cause, small = str(error), isinstance(error, SmallModelError)
        if on_cpu and not small and is_on_mjx(self.env):
            try:
                return self._mujoco(f"not fused: {cause}")
            except UnsupportedError as error:
                cause += f". Nor can C MuJoCo step it: {error}"
        return self._xla(f"so slower: {cause}{warp_hint(self.env)}")

    def _fused(self, fused: Any) -> Physics:
        dynamics = on_kernels(self.batched(fused), self.plain, self.size)
        return Physics(dynamics, "fused", "fused into one native kernel")

    def _mujoco(self, reason: str) -> Physics:
        if is_on_warp(self.env):
            raise UnsupportedError("the env runs on Warp. Make it with impl=jax")
        dynamics = on_mujoco(self.plain(), self.size)
        return Physics(dynamics, "mujoco", as_written(f"C MuJoCo on all cores, {reason}"))

    def _xla(self, reason: str) -> Physics:
        note = as_written(f"through XLA, not fused, {reason}")
        return Physics(Dynamics(self.plain(), self.size), "xla", note)
