"""Moved."""

from ppo_freeze.networks.base import taking_first

__all__ = ["taking_first"]
