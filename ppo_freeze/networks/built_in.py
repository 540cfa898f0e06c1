"""Moved."""

from ppo_freeze.networks.modules import activation_name

__all__ = ["activation_name"]
