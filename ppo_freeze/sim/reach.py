"""Finding out, before training, whether a change to an env's model reaches the env."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from brax.envs.base import Env
from jax.interpreters.partial_eval import dce_jaxpr
from mujoco import mjx

from ppo_freeze.errors import UsageError
from ppo_freeze.params.tree import merge
from ppo_freeze.sim.fused import opaque_engines
from ppo_freeze.sim.wrappers import core_of, with_model, with_wrappers_info


def check_reach(env: Env, part: Any, model: Any, option: str) -> None:
    """Refuses `option` if the env reads none of the fields of `model` that `part` has."""

    def reset(part: Any) -> Any:
        return with_model(env, merge(part, model)).reset(jax.random.PRNGKey(0))

    def handed_on(part: Any) -> Any:
        # Any physics env reads its model to make a start, so only what it keeps in `info` counts.
        return reset(part).info if isinstance(model, mjx.Model) else reset(part)

    def step(part: Any, state: Any) -> Any:
        state = with_wrappers_info(state)
        return with_model(env, merge(part, model)).step(state, jnp.zeros(env.action_size))

    try:
        with opaque_engines():
            if _reads(step, part, jax.eval_shape(reset, part)) or _reads(handed_on, part):
                return
    except Exception:  # it needs a field's value, is batched, or has a fault that will show later
        return
    raise UsageError(
        f"`{option}` has no effect: the step of {type(core_of(env)).__name__} reads none of the "
        "fields that it changes.\n  Read them from the env's model in each step, not from a "
        "global, or from a value that was taken when the env was made"
    )


def _reads(function: Callable[..., Any], part: Any, *args: Any) -> bool:
    jaxpr = jax.make_jaxpr(function)(part, *args).jaxpr
    _, used = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return any(used[: len(jax.tree.leaves(part))])
