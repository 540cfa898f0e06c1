"""An MJX env whose calls of `mjx.step` and `mjx.forward` are taken by C MuJoCo, on all cores.

The env's own code stays with XLA. `tracing` finds the calls in its jaxpr and makes each one of
`calls`, which keeps only the `fields` that are read. At run time a call goes to a `simulator`,
on the C form of the env's model, which `model` and `simple_bodies` make. `loops` finds substeps
that one call can take together.
"""

from ppo_freeze.sim.c_mujoco.errors import UnsupportedError
from ppo_freeze.sim.c_mujoco.tracing import on_mujoco

__all__ = ["UnsupportedError", "on_mujoco"]
