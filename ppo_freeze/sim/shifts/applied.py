"""Applying shifts to an env.

A fixed amount, or a schedule's last, goes into the env's model at once, and `with_bounds` makes a
copy at other amounts, which may be traced. What an episode must keep is left to `ShiftedEnv`.
"""

import dataclasses
import math
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from brax.envs.base import Env
from jax.typing import ArrayLike
from mujoco import mjx

from ppo_freeze.errors import UsageError, brief, unknown
from ppo_freeze.sim.copying import reached
from ppo_freeze.sim.shifts.derived import Deriver, inertial_fields, reads_derived, with_derived
from ppo_freeze.sim.shifts.episode import Entry, ShiftedEnv
from ppo_freeze.sim.shifts.kinds import Targets
from ppo_freeze.sim.shifts.value import Shift, read_shifts
from ppo_freeze.sim.wrappers import (
    backend_of,
    copied,
    core_of,
    model_of,
    mujoco_model_of,
    with_model,
)


class AppliedShifts(NamedTuple):
    """What was done to an env, kept so that it can be done again to another model."""

    entries: tuple[Entry, ...] = ()
    fields: tuple[tuple[jax.Array, jax.Array], ...] = ()  # each that changed: now, and before

    @property
    def varies(self) -> bool:
        """Whether any follows the run's steps."""
        return any(entry.shift.steps for entry in self.entries)

    def bounds(self, step: float = math.inf) -> np.ndarray:
        """Returns each entry's lowest and highest amount at a step of the run, or at its end."""
        rows = [entry.shift.bounds(step) for entry in self.entries]
        return np.array(rows, np.float32).reshape(-1, 2)

    def neutral(self) -> np.ndarray:
        """Returns the bounds of the unshifted envs."""
        rows = [entry.shift.unshifted_bounds() for entry in self.entries]
        return np.array(rows, np.float32).reshape(-1, 2)

    def apply(self, model: mjx.Model, bounds: np.ndarray | jax.Array | None = None) -> mjx.Model:
        """Returns an unshifted model with the amounts that all episodes share."""
        bounds = self.bounds() if bounds is None else bounds
        for index, entry in enumerate(self.entries):
            if not entry.shift.is_range:
                model = entry.changed(model, bounds[index, 0])
        return model

    def undo(self, model: mjx.Model) -> mjx.Model:
        before = {id(now): was for now, was in self.fields}
        return jax.tree.map(lambda x: before.get(id(x), x), model) if before else model

    def part_of(self, model: mjx.Model) -> mjx.Model:
        """Returns the model with None for each field that the shifts left alone."""
        changed = {id(now) for now, _ in self.fields}
        return jax.tree.map(lambda x: x if id(x) in changed else None, model)


def shift_of(env: Env) -> AppliedShifts:
    """Returns the shifts that were asked for. The outermost record has those of any inside it."""
    return next((x for x in reached(env) if isinstance(x, AppliedShifts)), AppliedShifts())


def can_be_undone(env: Env) -> bool:
    """Returns whether the env is shifted, and nobody has changed those fields since."""
    applied = shift_of(env)
    if not applied.fields:
        return bool(applied.entries)
    kept = jax.tree.leaves(applied.part_of(model_of(env, "env_shift")))
    return len(kept) >= len(applied.fields)


def with_bounds(env: Env, bounds: ArrayLike, model: mjx.Model | None = None) -> Env:
    """Returns a copy of a shifted env at other bounds, on top of an unshifted `model` if given."""
    applied = shift_of(env)
    rows = jnp.asarray(bounds)
    if applied.fields and model is None:
        model = applied.undo(model_of(env, "env_shift"))
    if model is not None:
        env = with_model(env, applied.apply(model, rows))
    swaps = [(entry.bounds, rows[index]) for index, entry in enumerate(applied.entries)]
    return copied(env, *swaps)


def shifted(env: Env, shifts: str | Sequence[Shift]) -> Env:
    """Returns a copy of the env under the shifts, which may be a list in text."""
    if isinstance(shifts, str):
        shifts = read_shifts(shifts)
    if not shifts:
        return env
    try:
        in_force: list[Shift] = []
        for shift in shifts:
            if shift.row.sets:
                in_force = without(env, in_force, shift)
            in_force.append(shift)
        return _with_entries(env, [_entry(env, shift) for shift in in_force])
    except UsageError as error:
        raise UsageError(f"`env_shift`: {str(error).removeprefix('`env_shift`: ')}") from None


def randomized(env: Env, ranges: Sequence[Shift]) -> Env:
    """Returns the env with ranges that are part of it: the unshifted env draws from them too."""
    entries = [_entry(env, shift) for shift in ranges]
    return ShiftedEnv(env, entries, _deriver(entries)) if entries else env


def targets_of(env: Env, shift: Shift) -> Targets:
    """Returns the parts of the env's model that the shift names."""
    core = core_of(env)
    compiled = mujoco_model_of(core)
    backend = backend_of(core)
    part = shift.row.part
    if part is None:
        return Targets(compiled, backend, [""], np.ones(1, bool))
    if compiled is None:
        raise UsageError(f"{type(core).__name__} holds no `mujoco.MjModel` to take names from")
    names = part.names(compiled)
    chosen = _matching(part.noun, names, shift.targets)
    return Targets(compiled, backend, names, chosen, getattr(core, "added_armature", 0.0))


def _matching(noun: str, names: list[str], patterns: str) -> np.ndarray:
    """Returns for each name whether one of `A+B` matches it, by glob or by index."""
    chosen = np.zeros(len(names), bool)
    for pattern in (patterns or "*").split("+"):
        pattern = pattern.strip()
        matches = [
            pattern in (name, str(index)) or fnmatchcase(name, pattern)
            for index, name in enumerate(names)
        ]
        if not any(matches):
            raise UsageError(unknown(noun, pattern, names))
        chosen |= matches
    return chosen


def without(env: Env, shifts: Sequence[Shift], other: Shift) -> list[Shift]:
    """Returns the shifts, less what they do of the same kind to the targets of `other`."""
    taken = targets_of(env, other).chosen
    rest = []
    for shift in shifts:
        if shift.kind == other.kind:
            targets = targets_of(env, shift)
            left = targets.chosen & ~taken
            if not left.any():
                continue
            if (targets.chosen & taken).any():
                shift = dataclasses.replace(shift, targets=targets.listed(left))
        rest.append(shift)
    return rest


def _entry(env: Env, shift: Shift) -> Entry:
    if shift.row.change:
        model_of(env, "env_shift")  # refuses an env that has none
    targets = targets_of(env, shift)
    if shift.row.check:
        shift.row.check(targets)
    return Entry(shift, targets, np.array(shift.bounds(math.inf), np.float32))


def _deriver(entries: Sequence[Entry]) -> Deriver | None:
    for entry in entries:
        if entry.shift.row.moves_inertia and reads_derived(entry.targets.backend):
            return Deriver(entry.targets.compiled)
    return None


def _with_entries(env: Env, entries: list[Entry]) -> Env:
    for entry in entries:
        if entry.shift.row.prepare:
            env = entry.shift.row.prepare(env, entry.targets)
    earlier = shift_of(env)
    derive = _deriver(entries)
    fields = earlier.fields
    if any(entry.shift.row.change for entry in entries):
        model = new = model_of(env, "env_shift")
        for entry in entries:
            # A range changes nothing yet, but marks its fields as those that the env must read.
            amount = entry.shift.row.neutral if entry.shift.is_range else entry.bounds[0]
            try:
                new = entry.changed(new, np.float32(amount))
            except AttributeError as error:
                raise UsageError(
                    f"the env's model has no {entry.shift.kind} to change: {brief(error)}"
                ) from None
        if derive:
            new = with_derived(new, derive(inertial_fields(new)))
        pairs = zip(jax.tree.leaves(new), jax.tree.leaves(earlier.undo(model)), strict=True)
        fields = tuple((now, was) for now, was in pairs if now is not was)
        env = with_model(env, new)
    if isinstance(env, ShiftedEnv) and "_env_shift" in vars(env):  # one queue serves all delays
        together = [*env.entries, *entries]
        env = ShiftedEnv(env.env, together, _deriver(together))
    elif derive or any(entry.needs_episode for entry in entries):
        env = ShiftedEnv(env, entries, derive)
    else:
        env = copied(env)
    vars(env)["_env_shift"] = AppliedShifts((*earlier.entries, *entries), fields)
    return env
