"""Moved to `sim.episodes`."""

from ppo_freeze.sim.episodes import ADDED, STATES, Packed, dropped_names, pack, unpack, unstarted

__all__ = ["ADDED", "STATES", "Packed", "dropped_names", "pack", "unpack", "unstarted"]
