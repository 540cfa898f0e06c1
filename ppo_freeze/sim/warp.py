"""Envs whose physics is MuJoCo Warp."""

from typing import Any

import jax
from jax.custom_batching import sequential_vmap
from mujoco import mjx

from ppo_freeze.sim.copying import reached
from ppo_freeze.sim.wrappers import core_of


def is_on_warp(env: Any) -> bool:
    models = (x for x in reached(core_of(env)) if isinstance(x, mjx.Model))
    return any(model.impl == mjx.Impl.WARP for model in models)


def warp_hint(env: Any) -> str:
    """Returns how to choose Warp, for one of Playground's envs on a GPU, or else nothing."""
    if jax.default_backend() != "gpu" or "mujoco_playground" not in type(core_of(env)).__module__:
        return ""
    return ". For Playground's default, Warp: pip install '.[warp]', and `env_args` impl=warp"


def seed_by_seed(closed: Any) -> Any:
    """Returns the same closed jaxpr, which under a `vmap` over seeds runs for one seed at a time.

    All of a batch's envs share Warp's contact buffers, which can't take an axis of seeds.
    """
    run = sequential_vmap(lambda *args: jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *args))
    return jax.make_jaxpr(run)(*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in closed.in_avals))
