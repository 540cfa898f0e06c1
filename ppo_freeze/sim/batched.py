"""An env as two functions of a batch, `reset` and `step`: through our `vmap` or the user's."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from brax.envs.base import Env, State

from ppo_freeze.params.tree import merge
from ppo_freeze.sim.randomization import fields_by_env
from ppo_freeze.sim.reach import check_reach
from ppo_freeze.sim.shifts.applied import AppliedShifts, shift_of, with_bounds
from ppo_freeze.sim.wrappers import with_model

# The fields of the model that differ by env, then the bounds of a shift. Each is [env, ...].
Models = list[Any]


class Vectorized:
    """One env under `vmap`. With a `randomization_fn`, each key gets a model of its own.

    With `live_shift`, the amounts of the env's shift are inputs, so that no program holds them.
    """

    def __init__(
        self,
        env: Env,
        randomization_fn: Callable[..., Any] | None,
        keys: jax.Array,
        live_shift: bool = False,
    ) -> None:
        self.env = env
        self.shift = shift_of(env) if live_shift else AppliedShifts()
        self._fields: Models = []
        if randomization_fn:
            self._shared, varying = fields_by_env(env, randomization_fn, keys, not live_shift)
            self._fields, self._varying = jax.tree.flatten(varying)
        self.models = list(self._fields)
        if live_shift:
            self.models.append(np.tile(self.shift.bounds(), (len(keys), 1, 1)))

    def reset(self, models: Models, keys: jax.Array) -> State:
        with _full_precision():
            return jax.vmap(lambda model, key: self._on(model).reset(key))(models, keys)

    def step(self, models: Models, state: State, action: jax.Array) -> State:
        with _full_precision():
            return jax.vmap(lambda model, *args: self._on(model).step(*args))(models, state, action)

    def check_reach(self) -> None:
        """Refuses an env that reads none of the fields that differ by env."""
        part = jax.tree.unflatten(self._varying, [field[0] for field in self._fields])
        check_reach(self.env, part, self._shared, "randomization_fn")

    def _on(self, row: Models) -> Env:
        fields = row[: len(self._fields)]
        model = None
        if fields:
            model = merge(jax.tree.unflatten(self._varying, fields), self._shared)
        if self.shift.entries:
            return with_bounds(self.env, row[-1], model)
        return with_model(self.env, model) if fields else self.env


class Wrapped:
    """An env that the user's wrappers have batched. They repeat actions and restart episodes."""

    def __init__(self, env: Env) -> None:
        self.env = env
        self.shift = AppliedShifts()
        self.models: Models = []

    def reset(self, models: Models, keys: jax.Array) -> State:
        with _full_precision():
            return self.env.reset(keys)

    def step(self, models: Models, state: State, action: jax.Array) -> State:
        state = jax.tree.map(lambda x: x, state)  # a copy, since wrappers write to `info`
        with _full_precision():
            return self.env.step(state, action)


Batched = Vectorized | Wrapped


def at_bounds(models: Models, bounds: Any) -> Models:
    """Returns `models` with other bounds for their shift: the same for all envs, or for each."""
    return [*models[:-1], np.zeros(models[-1].shape, np.float32) + bounds]


def _full_precision() -> contextlib.AbstractContextManager[Any]:
    """Multiplies in float32.

    A GPU's default is TF32, whose three digits are too few for physics.
    """
    on_cpu = jax.default_backend() == "cpu"
    return contextlib.nullcontext() if on_cpu else jax.default_matmul_precision("highest")
