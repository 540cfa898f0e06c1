"""An env's `reset` and `step`, with Brax's or MJX's physics inside, compiled to native kernels.

`engine` traces the env, with its calls of the physics left `opaque`. Beside it and `check`, the
modules are the compiler, which knows jaxprs and no envs. `partition` chooses the regions that
become kernels; `lower` turns one into a scalar `graph`, by the rules in `control`, `indexing`,
`integers` and `linalg`, and so into a `program`; `cpp` or `cuda` prints that; `build` compiles it;
and `link` puts it into the env's jaxpr, once `check` has compared that with another engine.
`digest` names each kernel in the `cache`, and `estimate` says beforehand whether to try.
"""

from ppo_freeze.sim.fused.cache import announcing
from ppo_freeze.sim.fused.graph import FusionError
from ppo_freeze.sim.fused.opaque import opaque_engines

__all__ = ["FusionError", "announcing", "opaque_engines"]
