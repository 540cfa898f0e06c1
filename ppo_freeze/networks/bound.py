"""Moved."""

from ppo_freeze.networks.policy import BoundPolicy

__all__ = ["BoundPolicy"]
