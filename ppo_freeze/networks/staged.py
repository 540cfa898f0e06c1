"""Moved."""

from ppo_freeze.networks.frozen import SplitNetwork as StagedNetwork

__all__ = ["StagedNetwork"]
