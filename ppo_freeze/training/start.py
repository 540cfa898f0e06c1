"""Moved."""

from ppo_freeze.training.loading import WeightSource as Source
from ppo_freeze.training.loading import read_sources, whole_policy
from ppo_freeze.training.setup import initialize as begin

__all__ = ["Source", "begin", "read_sources", "whole_policy"]
