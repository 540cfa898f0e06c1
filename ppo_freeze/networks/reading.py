"""Moved."""

from ppo_freeze.networks.observations import entries

__all__ = ["entries"]
