"""Moved to `sim.fused.engine`."""

from ppo_freeze.sim.fused.engine import compiled_quickly

__all__ = ["compiled_quickly"]
