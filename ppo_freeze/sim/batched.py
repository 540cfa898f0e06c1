"""An env as two functions of a batch, `reset` and `step`: through our `vmap` or the user's."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from ppo_freeze.errors import UsageError, brief
from ppo_freeze.params.tree import merge
from ppo_freeze.sim.reach import check_reach
from ppo_freeze.sim.shift import shift_of
from ppo_freeze.sim.wrappers import model_of, with_model

Models = list[Any]  # the fields of the model that differ by env, each [env, ...]


class Vectorized:
    """One env under `vmap`. With a `randomization_fn`, each key gets a model of its own."""

    def __init__(self, env: Any, randomization_fn: Callable[..., Any] | None, keys: Any) -> None:
        self.env = env
        self.models: Models = []
        if randomization_fn:
            self._shared, varying = _randomize(env, randomization_fn, keys)
            self.models, self._varying = jax.tree.flatten(varying)

    def reset(self, models: Models, keys: jax.Array) -> Any:
        with _full_precision():
            return jax.vmap(lambda model, key: self._on(model).reset(key))(models, keys)

    def step(self, models: Models, state: Any, action: jax.Array) -> Any:
        with _full_precision():
            return jax.vmap(lambda model, *args: self._on(model).step(*args))(models, state, action)

    def check_reach(self, saved: bool) -> None:
        """Refuses an env that reads none of the fields that differ by env."""
        part = jax.tree.unflatten(self._varying, [field[0] for field in self.models])
        check_reach(self.env, part, self._shared, "randomization_fn", saved)

    def _on(self, model: Models) -> Any:
        if not self.models:
            return self.env
        return with_model(self.env, merge(jax.tree.unflatten(self._varying, model), self._shared))


class Wrapped:
    """An env that the user's wrappers have batched. They repeat actions and restart episodes."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.models: Models = []

    def reset(self, models: Models, keys: jax.Array) -> Any:
        with _full_precision():
            return self.env.reset(keys)

    def step(self, models: Models, state: Any, action: jax.Array) -> Any:
        state = jax.tree.map(lambda x: x, state)  # a copy, since wrappers write to `info`
        with _full_precision():
            return self.env.step(state, action)


def _full_precision() -> contextlib.AbstractContextManager[Any]:
    """Multiplies in float32.

    A GPU's default is TF32, whose three digits are too few for physics.
    """
    on_cpu = jax.default_backend() == "cpu"
    return contextlib.nullcontext() if on_cpu else jax.default_matmul_precision("highest")


def draw(model: Any, *, env: Any, randomization_fn: Callable[..., Any], rng: Any) -> Any:
    """Returns `(models, in_axes)`, drawn around the unshifted model and then shifted."""
    shift = shift_of(env)
    result = randomization_fn(shift.undo(model), rng=rng)
    with _expecting_models():
        models, in_axes = result
        if shift.changes:
            models = jax.vmap(shift.apply, (in_axes,), in_axes)(models)
    return models, in_axes


@contextlib.contextmanager
def _expecting_models() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"`randomization_fn`: expected it to return (model, in_axes): {brief(error)}"
        ) from error


def _randomize(env: Any, randomization_fn: Callable[..., Any], keys: Any) -> tuple[Any, Any]:
    """Returns the randomized model, and the same with None for each field that all envs share."""

    def by_env(axis: int | None, field: Any) -> Any:
        return (
            None
            if axis is None
            else jax.tree.map(lambda x: np.moveaxis(np.asarray(x), axis, 0), field)
        )

    model = model_of(env, "randomization_fn")
    models, in_axes = draw(model, env=env, randomization_fn=randomization_fn, rng=keys)
    with _expecting_models():
        varying = jax.tree.map(by_env, in_axes, models, is_leaf=lambda axis: axis is None)
    sizes = {len(field) for field in jax.tree.leaves(varying)}
    if sizes != {len(keys)}:
        found = f"has {sorted(sizes)} values" if sizes else "marks no field in in_axes"
        raise UsageError(f"`randomization_fn`: given {len(keys)} keys, its result {found}")
    return models, varying
