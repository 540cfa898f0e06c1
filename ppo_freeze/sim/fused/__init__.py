"""Brax's or MJX's physics step, compiled to one native kernel.

The stages, a file each: `lower` turns the jaxpr of one substep into a scalar `graph`, by
the rules in `control`, `indexing` and `linalg`; `loop` orders it into a loop over substeps; `cpp`
or `cuda` prints that; `build` compiles and caches it; `verify` compares it with XLA; `kernel`
calls it from JAX; `env` puts it into a copy of an env.
"""

from ppo_freeze.sim.fused.env import fuse
from ppo_freeze.sim.fused.graph import FusionError

__all__ = ["FusionError", "fuse"]
