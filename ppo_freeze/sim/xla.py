"""The engines that run an env's own step as JAX traces it: XLA, and MuJoCo Warp within XLA."""

import jax
from brax.envs.base import Env
from jax.custom_batching import sequential_vmap
from jax.extend.core import ClosedJaxpr

from ppo_freeze.sim.dynamics import Dynamics
from ppo_freeze.sim.engine import Envs
from ppo_freeze.sim.wrappers import core_of


class Xla:
    """Steps any env, as Brax's trainer does."""

    name = "xla"
    title = "XLA"

    def dynamics(self, envs: Envs) -> Dynamics:
        return Dynamics(envs.plain, envs.size)

    def note(self, reason: str) -> str:
        return f"through XLA, not fused, {reason}"


class Warp:
    """Steps an env that was made on MuJoCo Warp."""

    name = "warp"
    title = "Warp"

    def dynamics(self, envs: Envs) -> Dynamics:
        return Dynamics(envs.plain, envs.size).changed(_seed_by_seed)

    def note(self, reason: str) -> str:
        return "MuJoCo's own warp physics"


def warp_hint(env: Env) -> str:
    """Returns how to choose Warp, for one of Playground's envs on a GPU, or else nothing."""
    if jax.default_backend() != "gpu" or "mujoco_playground" not in type(core_of(env)).__module__:
        return ""
    return ". For Playground's default, Warp: pip install '.[warp]', and `env_args` impl=warp"


def _seed_by_seed(closed: ClosedJaxpr) -> ClosedJaxpr:
    """Returns the same jaxpr, which under a `vmap` over seeds runs for one seed at a time.

    All of a batch's envs share Warp's contact buffers, which can't take an axis of seeds.
    """
    run = sequential_vmap(lambda *args: jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *args))
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in closed.in_avals]
    return jax.make_jaxpr(run)(*shapes)
