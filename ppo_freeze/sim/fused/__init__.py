"""An env's `reset` and `step`, with Brax's or MJX's physics inside, compiled to native kernels.

`sim/fusing.py` traces the env, with the `engines` left opaque. Then `partition` chooses
the `regions` that become kernels; `lower` turns one into a scalar `graph`, by the rules in
`control`, `indexing`, `integers` and `linalg`, and so into a `program`; `cpp` or `cuda` prints
that; `build` compiles it; `link` puts it into the env's jaxpr, once `verify` has compared that with
XLA. `digest` names each in the `cache`, and `estimate` says beforehand whether to try.
"""

from ppo_freeze.sim.fused.cache import announcing
from ppo_freeze.sim.fused.engines import opaque_engines
from ppo_freeze.sim.fused.graph import FusionError
from ppo_freeze.sim.fused.link import link

__all__ = ["FusionError", "announcing", "link", "opaque_engines"]
