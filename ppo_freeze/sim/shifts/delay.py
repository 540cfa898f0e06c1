"""Holding back the controls on their way from an env into its physics.

The env gets each action at once, so its own record of the last action is as on a robot. While it
steps, its physical state carries the controls that are due. Each call of the engine takes one of
those in place of the env's, which it leaves behind for a later step.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from brax import base
from brax.envs.base import Env, State
from flax import struct
from jax.extend.core import Jaxpr, jaxprs_in_params
from mujoco import mjx

from ppo_freeze.errors import UsageError, brief
from ppo_freeze.sim.fused.opaque import intercepted_steps, opaque_engines
from ppo_freeze.sim.wrappers import model_of, physics_field, with_wrappers_info

Physics: TypeAlias = mjx.Data | base.State


class Queue(NamedTuple):
    """The controls of an env step are [physics step, control]."""

    waiting: jax.Array  # those of the last env steps, the oldest first
    idle: jax.Array  # those that an action of zero gives at the episode's start


class Delay:
    """Steps an env with its controls late, by up to so many env `steps` plus so many `seconds`.

    An env that calls no engine is its own physics, so there the action is held back.
    """

    def __init__(self, env: Env, steps: int, seconds: float) -> None:
        with opaque_engines():
            start = jax.eval_shape(env.reset, jax.random.PRNGKey(0))
            self._substeps = _count_substeps(env, start)
        self._counts_steps = "steps" in start.info
        self._longest, self._timestep = steps, None  # in env steps; of the physics, in seconds
        if seconds:
            if not self._substeps:
                raise UsageError("latency needs physics steps, and this env has none. Use delay")
            self._timestep = float(model_of(env, "env_shift").opt.timestep)
            if seconds < self._timestep / 2:
                raise UsageError(
                    f"a latency of {seconds:g} s rounds to none of the env's physics steps, which "
                    f"take {self._timestep:g} s"
                )
            self._longest += math.ceil((seconds / self._timestep + 1) / self._substeps)

    def physics_steps(self, steps: jax.Array, seconds: jax.Array) -> jax.Array:
        """Returns the nearest number of physics steps to so many env steps and seconds."""
        late = steps * max(self._substeps, 1)
        if self._timestep:
            late += jnp.floor(seconds / self._timestep + 0.5).astype(int)
        return late

    def first_queue(self, env: Env, start: State) -> Queue:
        """Returns a queue as if the actions before the episode had been zero."""
        idle = jnp.zeros((1, env.action_size))
        if self._substeps:
            idle = _idle_controls(env, start, self._substeps)
        return Queue(jnp.tile(idle, (self._longest, 1, 1)), idle)

    def step(
        self, env: Env, state: State, action: jax.Array, queue: Queue, late: jax.Array
    ) -> tuple[State, Queue]:
        """Returns the next state and the next queue. The controls are `late` physics steps old."""
        waiting = queue.waiting
        if "steps" in state.info and not self._counts_steps:
            # Brax's wrappers start an episode with the last one's info, and with `steps` at 0.
            waiting = jnp.where(state.info["steps"] == 0, queue.idle, waiting)
        due = self._due(waiting, late)
        if self._substeps:
            state, sent = _step_with(env, state, action, due, jnp.minimum(late, self._substeps))
        else:
            state = env.step(state, jnp.where(late > 0, due[0], action))
            sent = action[None]
        return state, queue._replace(waiting=jnp.concatenate([waiting[1:], sent[None]]))

    def _due(self, waiting: jax.Array, late: jax.Array) -> jax.Array:
        """Returns an env step's worth of controls: those from `late` steps ago, or the last."""
        length = waiting.shape[1]
        back = jnp.maximum(late, length)
        if not self._timestep:  # so they begin with an env step, which is quicker to look up
            return waiting[self._longest - back // length]
        rows = waiting.reshape(self._longest * length, -1)
        return jax.lax.dynamic_slice_in_dim(rows, len(rows) - back, length)


def _count_substeps(env: Env, start: State) -> int:
    """Returns how often a step calls the engine."""
    try:
        count = _exchanges_in(jax.make_jaxpr(lambda x: _idle_controls(env, x, 1))(start).jaxpr)
    except (TypeError, ValueError) as error:
        cause = str(error) if isinstance(error, UsageError) else brief(error)
        raise UsageError(f"delay can't hold back this env's controls: {cause}") from None
    if not count and _physical_states(start):
        raise UsageError(
            "delay can't hold back this env's controls: its step never calls `mjx.step`, or "
            "a Brax pipeline's, by that name"
        )
    return count


def _idle_controls(env: Env, start: State, substeps: int) -> jax.Array:
    """Returns what the env sends for an action of zero, from a step in which nothing moves."""
    state = jax.tree.map(lambda x: x, start)  # a copy, since envs write to `info`
    state = with_wrappers_info(state)
    action = jnp.zeros(env.action_size)
    size = len(getattr(physics_of(start), "ctrl", action))
    return _step_with(env, state, action, jnp.zeros((substeps, size)), None)[1]


def _step_with(
    env: Env, state: State, action: jax.Array, due: jax.Array, late: jax.Array | None
) -> tuple[State, jax.Array]:
    """Returns the next state, and the controls that the env sent.

    The env's controls join the end of `due`, and the engine gets those `late` places earlier.
    If `late` is None, the engine is not called at all.
    """
    state = with_physics(state, lambda physics: _loaded(physics, due, late))
    with intercepted_steps(_late_step):
        state = env.step(state, action)
    sent = getattr(physics_of(state), "due", due)
    return with_physics(state, _unloaded), sent


def _late_step(
    step: Callable[..., Physics], model: mjx.Model, carrier: Any, *args: Any, **keywords: Any
) -> Physics:
    """Stands in for an engine's step. MJX finds its controls in the data, and Brax in `args`."""
    if not hasattr(carrier, "due"):
        raise UsageError("the data that it steps is not the state's `data` or `pipeline_state`")
    physics = _unloaded(carrier)
    sent = physics.ctrl if isinstance(physics, mjx.Data) else args[0]
    line = _exchange(sent, carrier.due)
    due = line[1:]
    if carrier.late is None:
        return _loaded(physics, due, None)
    controls = line[len(due) - carrier.late]
    if isinstance(physics, mjx.Data):
        stepped = step(model, physics.replace(ctrl=controls), *args, **keywords)
        stepped = stepped.replace(ctrl=sent)  # an env may add its next action to this
    else:
        stepped = step(model, physics, controls, *args[1:], **keywords)
    return _loaded(stepped, due, carrier.late)


@jax.jit
def _exchange(sent: jax.Array, due: jax.Array) -> jax.Array:
    """Returns `due` with `sent` put last. It marks a physics step in a jaxpr."""
    return jnp.concatenate([due, sent[None]])


def _exchanges_in(jaxpr: Jaxpr) -> int:
    total = 0
    for eqn in jaxpr.eqns:
        if eqn.params.get("name") == "_exchange":
            total += 1
            continue
        inside = sum(_exchanges_in(inner) for inner in jaxprs_in_params(eqn.params))
        if inside and eqn.primitive.name in ("while", "cond"):
            raise UsageError(f"it steps the physics in a `{eqn.primitive.name}`. Use a `scan`")
        total += inside * eqn.params.get("length", 1)
    return total


def _is_physics(node: Any) -> bool:
    return isinstance(node, Physics)


def _physical_states(tree: Any) -> list[Physics]:
    return [node for node in jax.tree.leaves(tree, is_leaf=_is_physics) if _is_physics(node)]


def physics_of(state: State) -> Physics | None:
    """Returns the physical state inside an env's state, if it has one."""
    found = _physical_states(getattr(state, physics_field(state), None))
    if len(found) > 1:
        raise UsageError(
            f"its `{physics_field(state)}` holds {len(found)} physical states, not one"
        )
    return found[0] if found else None


def with_physics(state: State, change: Callable[[Any], Physics]) -> State:
    """Returns the env's state with its physical state changed, if it has one."""
    physics = physics_of(state)
    name = physics_field(state)
    if physics is None:
        return state
    changed = jax.tree.map(
        lambda node: change(node) if node is physics else node,
        getattr(state, name),
        is_leaf=_is_physics,
    )
    return state.replace(**{name: changed})


def _loaded(physics: Physics, due: jax.Array, late: jax.Array | None) -> Physics:
    """Returns the same physical state, which also carries `due` and `late` through any loop."""
    if hasattr(physics, "due"):
        raise UsageError("the env has a delay already")
    kind: type = type(physics)
    return _carrier(kind)(**_fields(physics, kind), due=due, late=late)


def _unloaded(physics: Any) -> Physics:
    kind = getattr(physics, "plain", type(physics))
    return kind(**_fields(physics, kind))


def _fields(physics: Physics, kind: type) -> dict[str, Any]:
    return {field.name: getattr(physics, field.name) for field in dataclasses.fields(kind)}


@functools.cache
def _carrier(kind: type) -> type:
    """Returns a subclass with two more arrays. MJX makes a pytree of any subclass of its own."""
    members = {"__annotations__": {"due": jax.Array, "late": jax.Array}, "plain": kind}
    carrier = type(f"Delayed{kind.__name__}", (kind,), members)
    return carrier if issubclass(kind, mjx.Data) else struct.dataclass(carrier)
