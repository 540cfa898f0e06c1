"""A batch's `reset` and `step` as jaxprs, on a state that holds only what is ever read.

An MJX state has thousands of numbers, of which a step reads about a hundred. The rest are neither
computed nor kept: their place in the state is None.
"""

import copy
import functools
from collections.abc import Callable, Mapping
from itertools import compress
from typing import Any, Self

import jax
import jax.numpy as jnp
from brax.envs.base import State
from jax.interpreters.partial_eval import dce_jaxpr

from ppo_freeze.errors import UsageError, brief
from ppo_freeze.params.tree import is_key, path_name
from ppo_freeze.sim.batched import Batched, Models, Vectorized
from ppo_freeze.sim.wrappers import physics_field


class Dynamics:
    """Resets and steps `size` envs.

    Attributes:
        state: the shapes of what is kept between steps.
        dropped: the paths of the fields that are not.
        jaxprs: those of `reset` and of `step`.
    """

    def __init__(self, env: Batched, size: int) -> None:
        self.env = env
        self.size = size
        self.action_size = int(env.env.action_size)
        self.models = [jax.ShapeDtypeStruct((size, *x.shape[1:]), x.dtype) for x in env.models]
        self.keys = jax.ShapeDtypeStruct((size, 2), jnp.uint32)
        self.per_env = jax.ShapeDtypeStruct((size,), jnp.result_type(float))
        self.action = jax.ShapeDtypeStruct((size, self.action_size), jnp.result_type(float))
        reset = jax.jit(env.reset)
        step = jax.jit(functools.partial(self._step_with_counters, env))
        # Without weak types, these are mostly the types that are kept, so `step` is traced once.
        start = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype),
            jax.eval_shape(reset, self.models, self.keys),
        )
        self.obs_shapes = observation_shapes(start, size)
        # Envs written for Brax's trainer may read these, which its wrappers add.
        self._counters: set[str] = set()
        if isinstance(env, Vectorized):
            self._counters = {"steps", "truncation"}.difference(start.info)
        later, _ = jax.eval_shape(step, start, self.models, self.action, self.per_env)
        self._whole = whole = _common_types(start, later)

        def whole_step(*args: Any) -> Any:
            state, cut = step(*args)
            return self._in_common_types(state), cut

        resets = jax.make_jaxpr(lambda *args: self._in_common_types(reset(*args)))(
            self.models, self.keys
        )
        steps = jax.make_jaxpr(whole_step)(whole, self.models, self.action, self.per_env)
        self._live = live = _read_later(steps.jaxpr, _always_kept(whole))
        others = [True] * (len(steps.jaxpr.invars) - len(live))
        self.jaxprs = [
            resets.replace(jaxpr=dce_jaxpr(resets.jaxpr, live, True)[0]),
            steps.replace(jaxpr=dce_jaxpr(steps.jaxpr, [*live, True], [*live, *others])[0]),
        ]
        self.state = self._lean(whole)
        paths = [path_name(path) for path, _ in jax.tree.leaves_with_path(whole)]
        self.dropped = frozenset(paths).difference(compress(paths, live))

    def reset(self, models: Models, keys: jax.Array) -> State:
        leaves = _run(self.jaxprs[0], models, keys)
        return jax.tree.unflatten(jax.tree.structure(self.state), leaves)

    def step(
        self, state: State, models: Models, action: jax.Array, steps: jax.Array
    ) -> tuple[State, jax.Array]:
        """Returns the next state, and whether the env's own wrappers cut the episode short."""
        *leaves, cut = _run(self.jaxprs[1], state, models, action.astype(self.action.dtype), steps)
        return jax.tree.unflatten(jax.tree.structure(self.state), leaves), cut

    def changed(self, change: Callable[[Any], Any]) -> Self:
        """Returns a copy, with `change` applied to each jaxpr."""
        changed = copy.copy(self)
        changed.jaxprs = list(map(change, self.jaxprs))
        return changed

    def _step_with_counters(
        self, env: Batched, state: State, models: Models, action: jax.Array, steps: jax.Array
    ) -> tuple[State, jax.Array]:
        """Steps the env, with Brax's `steps` and `truncation` in its info for this step only."""
        counters = {"steps": steps, "truncation": jnp.zeros_like(steps)}
        added = {name: counters[name] for name in self._counters}
        state = env.step(models, state.replace(info={**state.info, **added}), action)
        info = {name: value for name, value in state.info.items() if name not in added}
        return state.replace(info=info), state.info.get("truncation", counters["truncation"]) > 0

    def _in_common_types(self, state: State) -> Any:
        return jax.tree.map(
            lambda x, like: x if is_key(x) else jax.lax.convert_element_type(x, like.dtype),
            state,
            self._whole,
        )

    def _lean(self, state: State) -> Any:
        leaves, tree = jax.tree.flatten(state)
        kept = [x if live else None for x, live in zip(leaves, self._live, strict=True)]
        return jax.tree.unflatten(tree, kept)


def observation_shapes(start: State, size: int) -> Any:
    """Returns one env's observation shapes, from the state that `size` envs start in."""
    if jnp.shape(start.reward) != (size,):
        raise UsageError(
            f"the env's reward has shape {jnp.shape(start.reward)} for {size} envs. Pass an "
            "unbatched env, or a batched one with `wrap_env` set to false"
        )
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), start.obs)


def pose_of(state: State) -> dict[str, Any]:
    """Returns the fields of MuJoCo's data that it takes to draw a state.

    Brax keeps its physics in `pipeline_state` and calls the joints `q`; Playground in `data`.
    """
    data = getattr(state, physics_field(state), None)
    fields = {name: getattr(data, name, None) for name in ("mocap_pos", "mocap_quat", "time")}
    fields["qpos"] = getattr(data, "qpos", getattr(data, "q", None))
    return {name: x for name, x in fields.items() if x is not None}


def _run(closed: Any, *args: Any) -> list[jax.Array]:
    return jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *jax.tree.leaves(args))


def _always_kept(state: State) -> list[bool]:
    """Returns for each leaf whether the trainer or a video reads it."""
    pose = [x for x in pose_of(state).values() if getattr(x, "size", 0)]
    read = state.obs, state.reward, state.done, state.metrics, state.info.get("time_out"), pose
    kept = set(map(id, jax.tree.leaves(read)))
    return [id(leaf) in kept for leaf in jax.tree.leaves(state)]


def _read_later(step: Any, live: list[bool]) -> list[bool]:
    """Returns `live`, and each leaf of the state that a later step computes any of them from."""
    _, read = dce_jaxpr(step, [*live, True])
    more = [a or b for a, b in zip(live, read, strict=False)]
    return live if more == live else _read_later(step, more)


def _common_types(start: State, later: State) -> Any:
    """Shapes and types that hold a state both after `reset` and after `step`."""
    for part in ("metrics", "info"):
        before, after = getattr(start, part), getattr(later, part)
        if isinstance(before, Mapping) and before.keys() != after.keys():
            keys = ", ".join(sorted(before.keys() ^ after.keys()))
            raise UsageError(
                f"the env's reset and step must give the same {part} keys, and differ in {keys}"
            )

    def common(path: Any, a: Any, b: Any) -> jax.ShapeDtypeStruct:
        if a.shape != b.shape:
            name = jax.tree_util.keystr(path)
            raise ValueError(f"state{name} has shape {a.shape[1:]}, then {b.shape[1:]}")
        dtype = a.dtype if is_key(a) else jnp.result_type(a.dtype, b.dtype)
        return jax.ShapeDtypeStruct(a.shape, dtype)

    try:
        return jax.tree.map_with_path(common, start, later)
    except ValueError as error:
        raise UsageError(
            f"the env's reset and step must give states alike: {brief(error)}"
        ) from None
