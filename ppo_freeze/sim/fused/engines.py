"""What a kernel needs of each physics engine: one substep, and a state to try it from."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import jax.numpy as jnp
from mujoco import mjx

_mjx_step = mjx.step  # the original, since `mjx.step` is replaced while a fused env is traced


class Engine(NamedTuple):
    name: str
    step: Callable[[Any, Any, Any], Any]  # (model, state, action)
    start: Callable[[Any, Any, Any], Any]  # (model, a state of zeros, offsets of the positions)


def of_brax(pipeline: ModuleType) -> Engine:
    def start(sys: Any, blank: Any, offsets: Any) -> Any:
        return pipeline.init(sys, sys.init_q + offsets, jnp.zeros(sys.qd_size()))

    return Engine(pipeline.__name__, pipeline.step, start)


def _start_mjx(model: Any, blank: Any, offsets: Any) -> Any:
    """A step works out all the other fields from these."""
    return blank.replace(
        qpos=model.qpos0 + offsets,
        mocap_quat=blank.mocap_quat.at[:, 0].set(1),
        eq_active=jnp.asarray(model.eq_active0, blank.eq_active.dtype),
    )


MJX = Engine("mjx", lambda model, data, ctrl: _mjx_step(model, data.replace(ctrl=ctrl)), _start_mjx)
