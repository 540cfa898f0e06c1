"""Moved to `_compat`."""

from ppo_freeze._compat import keep_models_local

__all__ = ["keep_models_local"]
