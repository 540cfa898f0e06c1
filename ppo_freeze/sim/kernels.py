"""A batch's dynamics on native kernels. New ones are first run beside the env on XLA."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ppo_freeze.sim.batched import Vectorized, Wrapped
from ppo_freeze.sim.dynamics import Dynamics
from ppo_freeze.sim.fused import link
from ppo_freeze.sim.fused.verify import check_agreement, compiled_quickly

_ENVS, _STEPS = 16, 24  # of random actions: long enough to fall and touch the ground
_BETWEEN_COMPARISONS = 4  # steps


def on_kernels(
    fused: Vectorized | Wrapped, make_plain: Callable[[], Vectorized | Wrapped], size: int
) -> Dynamics:
    """Returns the dynamics of `fused`.

    Raises `FusionError` unless they are those of the plain env.
    """
    dynamics = Dynamics(fused, size)

    def prepare_check() -> _Check:
        resizable = isinstance(fused, Vectorized)  # a user's wrappers may be made for one size
        return _Check(Dynamics(fused, _ENVS) if resizable else dynamics, make_plain())

    return dynamics.changed(link(dynamics.jaxprs, prepare_check))


class _Check:
    """Making one compiles the plain env. Calling it compares the fused env with that."""

    def __init__(self, fused: Dynamics, plain: Vectorized | Wrapped) -> None:
        self._fused = fused
        reset, step = (functools.partial(each, plain) for each in (fused.reset_as, fused.step_as))
        self._reset = compiled_quickly(reset, fused.models, fused.keys)
        self._step = compiled_quickly(step, fused.state, fused.models, fused.action, fused.per_env)

    def __call__(self, with_kernels: Callable[[Any], Any]) -> None:
        ours, random = self._fused.changed(with_kernels), np.random.default_rng(0)
        models = [x[np.arange(ours.size) % len(x)] for x in ours.env.models]
        keys = random.integers(2**32, size=ours.keys.shape, dtype=np.uint32)
        state = compiled_quickly(ours.reset, models, keys)(models, keys)
        check_agreement("reset", [(state, self._reset(models, keys))], ours.size)

        step, pairs = compiled_quickly(ours.step, state, models, ours.action, ours.per_env), []
        for number in range(1, _STEPS + 1):
            action = random.uniform(-1, 1, ours.action.shape).astype(ours.action.dtype)
            args = state, models, action, np.full(ours.size, number - 1, ours.per_env.dtype)
            state, _ = step(*args)
            if number % _BETWEEN_COMPARISONS == 0:
                pairs.append((state, self._step(*args)[0]))
        check_agreement("step", pairs, ours.size)
