"""Changing an env's physics from a line of text, such as `strength:hip_1+ankle_1=0.2,delay=2`.

A number, or a schedule's last value, is applied to the env's model at once. A range and a delay
are wrappers. `with_bounds` gives any of them other values, which may be traced.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from brax.envs.base import Wrapper

from ppo_freeze.config import kinds
from ppo_freeze.errors import UsageError, brief
from ppo_freeze.sim.copying import reached
from ppo_freeze.sim.reach import refuse
from ppo_freeze.sim.shifts.changes import Change, change_of
from ppo_freeze.sim.shifts.value import Amount, doubt, read_amount
from ppo_freeze.sim.wrappers import copied, core_of, model_of, with_model

_DRAW = 0x5817  # folded into an episode's key, so that the env's own start is as without a range


class Entry(NamedTuple):
    amount: Amount
    change: Change | None  # None if a wrapper applies it
    bounds: Any  # the array that its wrapper reads


class Shift(NamedTuple):
    """What was done to an env, kept so that it can be done again to another model."""

    entries: tuple[Entry, ...] = ()
    fields: tuple[tuple[Any, Any], ...] = ()  # each that changed: as it is now, and as it was

    @property
    def varies(self) -> bool:
        """Whether it follows the run's steps."""
        return any(entry.amount.steps for entry in self.entries)

    def bounds(self, step: float = math.inf) -> np.ndarray:
        """Returns each entry's lowest and highest amount at a step of the run, or at its end."""
        return np.array([x.amount.bounds(step) for x in self.entries], np.float32).reshape(-1, 2)

    def neutral(self) -> np.ndarray:
        """Returns the bounds at which nothing is shifted."""
        return np.array([[x.amount.neutral] * 2 for x in self.entries], np.float32).reshape(-1, 2)

    def apply(self, model: Any, bounds: Any = None) -> Any:
        bounds = self.bounds() if bounds is None else bounds
        for index, entry in enumerate(self.entries):
            model = entry.change(model, bounds[index, 0]) if entry.change else model
        return model

    def undo(self, model: Any) -> Any:
        before = {id(now): was for now, was in self.fields}
        return jax.tree.map(lambda x: before.get(id(x), x), model) if before else model

    def part_of(self, model: Any) -> Any:
        """Returns the model with None for each field that the shift left alone."""
        changed = {id(now) for now, _ in self.fields}
        return jax.tree.map(lambda x: x if id(x) in changed else None, model)


def shift_of(env: Any) -> Shift:
    return next((x for x in reached(env) if isinstance(x, Shift)), Shift())


def can_be_undone(env: Any) -> bool:
    """Returns whether the env is shifted, and nobody has changed those fields since."""
    shift = shift_of(env)
    kept = jax.tree.leaves(shift.part_of(model_of(env, "env_shift"))) if shift.fields else []
    return bool(shift.entries) and len(kept) >= len(shift.fields)


def with_bounds(env: Any, bounds: Any, model: Any = None) -> Any:
    """Returns a copy of a shifted env at other bounds, on top of an unshifted `model` if given."""
    shift = shift_of(env)
    if shift.fields and model is None:
        model = shift.undo(model_of(env, "env_shift"))
    env = env if model is None else with_model(env, shift.apply(model, bounds))
    return copied(env, *((entry.bounds, bounds[i]) for i, entry in enumerate(shift.entries)))


def shifted(env: Any, shift: str, saved: bool = False) -> Any:
    """Returns a copy of the env with each `KIND[:TARGET+TARGET]=VALUE` of `shift` applied.

    If it is that of a `saved` run, an entry that was surely not meant is only warned of.
    """
    entries = kinds.listed(kinds.text)(shift)
    for cause in filter(None, map(doubt, entries or [shift])):
        refuse(f"`env_shift`: {cause}", saved)
    for entry in entries:
        try:
            env = _apply(env, read_amount(entry))
        except UsageError as error:
            raise UsageError(f"`env_shift`: {str(error).removeprefix('`env_shift`: ')}") from None
    return env


def _apply(env: Any, amount: Amount) -> Any:
    earlier, bounds = shift_of(env), np.array(amount.bounds(math.inf), np.float32)
    fields, change = earlier.fields, None
    draw = f"shift_draw_{len(earlier.entries)}" if amount.is_range else None
    if amount.kind == "delay":
        if not any(amount.values):
            return env
        env = ActionDelay(env, int(max(amount.values)), bounds, draw)
    else:
        model = model_of(env, "env_shift")
        try:
            change = change_of(core_of(env), amount.kind, amount.targets)
            new = change(model, np.float32(amount.neutral) if draw else bounds[0])
        except AttributeError as error:
            raise UsageError(
                f"the env's model has no {amount.kind} to change: {brief(error)}"
            ) from None
        pairs = zip(jax.tree.leaves(new), jax.tree.leaves(earlier.undo(model)), strict=True)
        fields = tuple((now, was) for now, was in pairs if now is not was)
        env = with_model(env, new)
        if draw:
            env, change = DrawnModel(env, change, bounds, draw), None
    # The outermost record is the one that `shift_of` finds.
    vars(env)["_env_shift"] = Shift((*earlier.entries, Entry(amount, change, bounds)), fields)
    return env


def _uniform(rng: jax.Array, name: str) -> jax.Array:
    return jax.random.uniform(jax.random.fold_in(rng, _DRAW + int(name.rpartition("_")[2])))


class DrawnModel(Wrapper):
    """Each episode's model is changed by an amount between `bounds`. `info[draw]` says where."""

    def __init__(self, env: Any, change: Change, bounds: Any, draw: str) -> None:
        super().__init__(env)
        self._change, self._bounds, self._draw = change, bounds, draw

    def reset(self, rng: jax.Array) -> Any:
        share = _uniform(rng, self._draw)
        state = self._at(share).reset(rng)
        return state.replace(info={**state.info, self._draw: share})

    def step(self, state: Any, action: jax.Array) -> Any:
        share = state.info[self._draw]
        state = self._at(share).step(state, action)
        return state.replace(info={**state.info, self._draw: share})

    def _at(self, share: jax.Array) -> Any:
        amount = self._bounds[0] + share * (self._bounds[1] - self._bounds[0])
        return with_model(self.env, self._change(model_of(self.env, "env_shift"), amount))


class ActionDelay(Wrapper):
    """Each action takes effect some env steps late. Until the first arrives, actions are zero.

    The delay is at most `steps`. It is the first of `bounds`, or with `draw` is drawn within them.
    """

    def __init__(self, env: Any, steps: int, bounds: Any, draw: str | None) -> None:
        super().__init__(env)
        self._longest, self._bounds, self._draw = steps, bounds, draw
        self._queue = f"{getattr(env, '_queue', '')}delayed_actions"  # distinct, if stacked

    def reset(self, rng: jax.Array) -> Any:
        state = self.env.reset(rng)
        own = {self._queue: jnp.zeros((self._longest, self.action_size))}
        own |= {self._draw: _uniform(rng, self._draw)} if self._draw else {}
        return state.replace(info=state.info | own)

    def step(self, state: Any, action: jax.Array) -> Any:
        queue = jnp.concatenate([state.info[self._queue], action[None]])
        own = {self._draw: state.info[self._draw]} if self._draw else {}
        (low, high), share = self._bounds, own.get(self._draw or "", 0)
        delay = jnp.minimum(low + share * (high - low + 1), high).astype(int)
        state = self.env.step(state, queue[self._longest - delay])
        return state.replace(info={**state.info, **own, self._queue: queue[1:]})
