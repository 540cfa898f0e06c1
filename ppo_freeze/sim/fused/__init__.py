"""Brax's physics step, compiled to one native kernel.

The stages, a file each: `lower` turns the jaxpr of one substep into a scalar `graph`; `loop`
orders it into a loop over substeps; `cpp` or `cuda` prints that; `build` compiles and caches it;
`kernel` calls it from JAX; `env` puts it into a copy of an env.
"""

from ppo_freeze.sim.fused.env import fuse
from ppo_freeze.sim.fused.graph import FusionError

__all__ = ["FusionError", "fuse"]
