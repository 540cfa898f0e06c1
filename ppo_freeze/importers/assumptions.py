"""Moved."""

from ppo_freeze.importers.imported import assumptions as assumptions
