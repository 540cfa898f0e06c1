"""Moved to `sim.fused.engine`."""

import sys

from ppo_freeze.sim.fused import engine

sys.modules[__name__] = engine
