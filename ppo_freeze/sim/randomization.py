"""Drawing a model for each env with the caller's `randomization_fn`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from brax.envs.base import Env
from jax.api_util import flatten_axes
from mujoco import mjx

from ppo_freeze.errors import UsageError, brief
from ppo_freeze.sim.shifts.applied import shift_of
from ppo_freeze.sim.shifts.derived import (
    INERTIAL,
    Deriver,
    inertial_fields,
    reads_derived,
    with_derived,
)
from ppo_freeze.sim.wrappers import backend_of, model_of, mujoco_model_of


class Drawn(NamedTuple):
    """What a `randomization_fn` returns."""

    models: Any
    in_axes: Any  # the same tree, with the axis of envs for each field that has one, or else None


def draw(
    model: Any, *, env: Env, randomization_fn: Callable[..., Any], rng: Any, shift: bool = True
) -> Drawn:
    """Returns models that are drawn around the unshifted one, and then shifted if `shift`."""
    applied = shift_of(env)
    nominal = applied.undo(model)
    result = randomization_fn(nominal, rng=rng)
    with _expecting_models():
        drawn = _with_constants(Drawn(*result), nominal, env)
        return _changed(drawn, applied.apply) if shift and applied.fields else drawn


def fields_by_env(
    env: Env, randomization_fn: Callable[..., Any], keys: jax.Array, shift: bool
) -> tuple[Any, Any]:
    """Returns the randomized model, and the same with None for each field that all envs share."""

    def by_env(axis: int | None, field: Any) -> Any:
        if axis is None:
            return None
        return jax.tree.map(lambda x: np.moveaxis(np.asarray(x), axis, 0), field)

    model = model_of(env, "randomization_fn")
    models, in_axes = draw(model, env=env, randomization_fn=randomization_fn, rng=keys, shift=shift)
    with _expecting_models():
        varying = jax.tree.map(by_env, in_axes, models, is_leaf=lambda axis: axis is None)
    sizes = {len(field) for field in jax.tree.leaves(varying)}
    if sizes != {len(keys)}:
        found = f"has {sorted(sizes)} values" if sizes else "marks no field in in_axes"
        raise UsageError(f"`randomization_fn`: given {len(keys)} keys, its result {found}")
    return models, varying


@contextlib.contextmanager
def _expecting_models() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"`randomization_fn`: expected it to return (model, in_axes): {brief(error)}"
        ) from error


def _with_constants(drawn: Drawn, nominal: Any, env: Env) -> Drawn:
    """Derives the constants of drawn masses again, but for any that the function has set."""
    compiled = mujoco_model_of(env)
    backend = backend_of(env)
    if compiled is None or not isinstance(nominal, mjx.Model) or not reads_derived(backend):
        return drawn

    def is_set(name: str) -> bool:
        return getattr(drawn.models, name) is not getattr(nominal, name)

    if not any(map(is_set, INERTIAL)):
        return drawn
    derive = Deriver(compiled)

    def change(model: mjx.Model) -> mjx.Model:
        constants = derive(inertial_fields(model))
        return with_derived(model, {k: x for k, x in constants.items() if not is_set(k)})

    return _changed(drawn, change)


def _changed(drawn: Drawn, change: Callable[[Any], Any]) -> Drawn:
    """Changes each env's model. A shared field stays shared if it comes out the same for all."""
    fields, tree = jax.tree.flatten(drawn.models)
    axes = flatten_axes("in_axes", tree, drawn.in_axes)
    if all(axis is None for axis in axes):
        return Drawn(change(drawn.models), drawn.in_axes)

    def new_fields(fields: list[Any]) -> dict[int, jax.Array]:
        results = jax.tree.leaves(change(jax.tree.unflatten(tree, fields)))
        return {index: x for index, x in enumerate(results) if x is not fields[index]}

    for index, rows in jax.vmap(new_fields, (axes,))(fields).items():
        shared = axes[index] is None and bool((rows == rows[:1]).all())
        fields[index], axes[index] = (rows[0], None) if shared else (rows, 0)
    return Drawn(jax.tree.unflatten(tree, fields), jax.tree.unflatten(tree, axes))
