"""Moved to `sim.tree_ops`."""

from ppo_freeze.sim.tree_ops import where

__all__ = ["where"]
