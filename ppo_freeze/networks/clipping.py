"""Moved."""

from ppo_freeze.networks.normalizer import DEVIATIONS

__all__ = ["DEVIATIONS"]
