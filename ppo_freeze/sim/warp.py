"""Moved to `sim.xla`."""

from ppo_freeze.sim.xla import warp_hint

__all__ = ["warp_hint"]
