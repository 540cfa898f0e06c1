"""What each episode keeps of its env's shifts: draws, derived constants, late controls, pushes."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from brax.envs.base import Env, State, Wrapper
from jax.typing import ArrayLike
from mujoco import mjx

from ppo_freeze.errors import UsageError
from ppo_freeze.sim.copying import reached
from ppo_freeze.sim.shifts.delay import Delay
from ppo_freeze.sim.shifts.derived import Deriver, inertial_fields, with_derived
from ppo_freeze.sim.shifts.kinds import Targets
from ppo_freeze.sim.shifts.payload import AXES, with_payloads_moved
from ppo_freeze.sim.shifts.push import Pusher
from ppo_freeze.sim.shifts.senses import Senses
from ppo_freeze.sim.shifts.value import Shift
from ppo_freeze.sim.tree_ops import only_if
from ppo_freeze.sim.wrappers import MODEL_ATTRIBUTES, model_of, with_model

_DRAW = 0x5817  # folded into an episode's key, so that the env's own start is as without a range
_DRAWS_A_WRAPPER = 1000
_ROUNDING = 1e-5  # relative
_SENSED = ("noise", "standing", "empty_history")


class Entry(NamedTuple):
    """A shift in one env."""

    shift: Shift
    targets: Targets
    bounds: np.ndarray  # its lowest and highest amount now. A copy of the env may have them traced

    @property
    def needs_episode(self) -> bool:
        """Whether it is drawn for each episode, or acts on the episode as it goes."""
        return bool(self.shift.most) if self.shift.row.signal else self.shift.is_range

    def amount(self, share: ArrayLike) -> jax.Array:
        """Returns the amount at this share of the way between the bounds."""
        low, high = self.bounds
        if self.shift.row.whole:
            return jnp.minimum(low + share * (high - low + 1), high).astype(int)
        return jnp.asarray(low + share * (high - low))

    def changed(self, model: mjx.Model, amount: ArrayLike) -> mjx.Model:
        change = self.shift.row.change
        return change(model, amount, self.targets) if change else model


class ShiftedEnv(Wrapper):
    """Draws each episode's ranges, derives its model's constants, and applies the signals.

    The env inside has the fixed amounts in its model already. The episode's record is in
    `info["shift_N"]`, where N counts the wrappers of this kind that are inside this one.
    """

    def __init__(self, env: Env, entries: Sequence[Entry], derive: Deriver | None) -> None:
        super().__init__(env)
        self.entries = tuple(entries)
        self._derive = derive
        self._depth = sum(isinstance(each, ShiftedEnv) for each in reached(env))
        self._key = f"shift_{self._depth}"
        steps, seconds = int(self._most("delay")), self._most("latency")
        self._delay = Delay(env, steps, seconds) if steps or seconds else None
        self._pusher = Pusher(env) if self._most("push") else None
        self._off_centre = _bodies_with_payload_moved(self.entries)
        self._sensed = [signal for signal in _SENSED if self._most(signal)]
        self._senses = Senses(without_shifts(env), self._sensed) if self._sensed else None

    @property
    def unwrapped(self) -> Env:
        """Itself, since Brax's and Playground's randomizing wrappers step what this returns."""
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        """Hands a new model, as those wrappers set it, to the env that holds the old one."""
        if name in MODEL_ATTRIBUTES:
            setattr(getattr(self.env, "unwrapped", self.env), name, value)
        else:
            super().__setattr__(name, value)

    def reset(self, rng: jax.Array) -> State:
        kept: dict[str, Any] = {"shares": self._draw(rng)}
        model = self._model(kept["shares"])
        if self._derive:
            kept |= {"totals": _totals(model), "derived": self._derive(inertial_fields(model))}
        env = self._on(model, kept)
        state = env.reset(rng)
        if self._delay:
            kept["queue"] = self._delay.first_queue(env, state)
        if self._pusher:
            kept["push"] = self._pusher.first_push(self._own_key(rng, len(self.entries)))
        if self._senses:
            key = self._own_key(rng, len(self.entries) + 1)
            state, kept["sensed"] = self._senses.reset(state, key, self._sensed_amounts(kept))
        return state.replace(info={**state.info, self._key: kept})

    def step(self, state: State, action: jax.Array) -> State:
        if self._key not in state.info:
            raise UsageError(
                f"a wrapper has dropped {self._key!r} from the state's info, where a shift keeps "
                "its draws. Add to the info, and don't replace it"
            )
        info = dict(state.info)
        kept = dict(info.pop(self._key))
        state = state.replace(info=info)  # the env may set it beside a state from its own `reset`
        model = self._model(kept["shares"])
        if self._derive:
            kept |= self._derived_again(model, kept)
        env = self._on(model, kept)
        if self._senses:
            state = self._senses.before_step(state, kept["sensed"])
        if self._pusher:
            speed = self._amount("push", kept["shares"])
            state, kept["push"] = self._pusher.step(state, kept["push"], speed)
        if self._delay:
            steps, seconds = (self._amount(x, kept["shares"]) for x in ("delay", "latency"))
            late = self._delay.physics_steps(steps, seconds)
            state, kept["queue"] = self._delay.step(env, state, action, kept["queue"], late)
        else:
            state = env.step(state, action)
        if self._senses:
            amounts = self._sensed_amounts(kept)
            state, kept["sensed"] = self._senses.after_step(state, kept["sensed"], amounts)
        return state.replace(info={**state.info, self._key: kept})

    def _draw(self, rng: jax.Array) -> dict[int, jax.Array]:
        """Returns where in its range each entry's amount is, by the entry's index."""
        shares = {}
        for index, entry in enumerate(self.entries):
            if entry.shift.is_range:
                shape = entry.targets.chosen.shape if entry.shift.each else ()
                shares[index] = jax.random.uniform(self._own_key(rng, index), shape)
        return shares

    def _own_key(self, rng: jax.Array, index: int) -> jax.Array:
        return jax.random.fold_in(rng, _DRAW + _DRAWS_A_WRAPPER * self._depth + index)

    def _model(self, shares: dict[int, jax.Array]) -> mjx.Model | None:
        """Returns the episode's model, or None if the shifts leave the model alone."""
        if not any(entry.shift.row.change for entry in self.entries):
            return None
        model = model_of(self.env, "env_shift")
        drawn = [
            (self.entries[index], self.entries[index].amount(x)) for index, x in shares.items()
        ]
        for entry, amount in _merged(drawn):
            model = entry.changed(model, amount)
        if not self._off_centre.any():
            return model
        loads = self._by_body("payload", shares)
        offsets = jnp.stack([self._by_body(axis, shares) for axis in AXES], axis=1)
        return with_payloads_moved(model, 1 + np.flatnonzero(self._off_centre), loads, offsets)

    def _by_body(self, kind: str, shares: dict[int, jax.Array]) -> jax.Array:
        """Returns what the entries of a kind add up to, for each body whose payload is moved."""
        total = jnp.zeros(len(self._off_centre))
        for index, entry in enumerate(self.entries):
            if entry.shift.kind == kind:
                total += jnp.where(entry.targets.chosen, entry.amount(shares.get(index, 0)), 0)
        return total[self._off_centre]

    def _derived_again(self, model: mjx.Model, kept: dict[str, Any]) -> dict[str, Any]:
        """Deriving costs more than a fused step, so it waits until a schedule moves a mass."""
        derive = self._derive
        assert derive
        totals = _totals(model)
        moved = jnp.any(jnp.abs(totals - kept["totals"]) > _ROUNDING * totals)
        return only_if(
            moved,
            lambda: {"totals": totals, "derived": derive(inertial_fields(model))},
            {name: kept[name] for name in ("totals", "derived")},
        )

    def _on(self, model: mjx.Model | None, kept: dict[str, Any]) -> Env:
        if model is None:
            return self.env
        if self._derive:
            model = with_derived(model, kept["derived"])
        return with_model(self.env, model)

    def _most(self, signal: str) -> float:
        """Returns the most that the entries of one signal ever add up to."""
        return sum(x.shift.most for x in self.entries if x.shift.row.signal == signal)

    def _amount(self, signal: str, shares: dict[int, jax.Array]) -> jax.Array:
        """Returns what the entries of one signal add up to in this episode."""
        total = jnp.zeros((), int)
        for index, entry in enumerate(self.entries):
            if entry.shift.row.signal == signal:
                total += entry.amount(shares.get(index, 0))
        return total

    def _sensed_amounts(self, kept: dict[str, Any]) -> dict[str, jax.Array]:
        return {signal: self._amount(signal, kept["shares"]) for signal in self._sensed}


def _merged(drawn: Sequence[tuple[Entry, jax.Array]]) -> list[tuple[Entry, jax.Array]]:
    """Returns the entries and their amounts, with one for all those of a kind that sets a value.

    A range for each joint then changes the model once, and not once a joint.
    """
    merged: dict[str | int, tuple[Entry, jax.Array]] = {}
    for index, (entry, amount) in enumerate(drawn):
        row, targets = entry.shift.row, entry.targets
        key = entry.shift.kind if row.sets else index
        if key in merged:
            earlier, amounts = merged[key]
            amounts = jnp.where(earlier.targets.chosen, amounts, row.neutral)
            amount = jnp.where(targets.chosen & (amount != row.neutral), amount, amounts)
            targets = dataclasses.replace(targets, chosen=targets.chosen | earlier.targets.chosen)
        merged[key] = entry._replace(targets=targets), amount
    return list(merged.values())


def _bodies_with_payload_moved(entries: Sequence[Entry]) -> np.ndarray:
    """Returns for each body whether an entry moves its payload."""
    moving = [entry for entry in entries if entry.shift.kind in AXES]
    loaded = np.any([x.targets.chosen for x in entries if x.shift.kind == "payload"], axis=0)
    for shift, targets, _ in moving:
        if (targets.chosen & ~loaded).any():
            bare = targets.listed(targets.chosen & ~loaded)
            raise UsageError(f"{shift.kind} has no payload to move. Add payload:{bare}=KG")
    return np.any([entry.targets.chosen for entry in moving], axis=0)


def without_shifts(env: Env) -> Env:
    """Returns the first env beneath the outermost wrappers of this kind."""
    while isinstance(env, ShiftedEnv):
        env = env.env
    return env


def _totals(model: mjx.Model) -> jax.Array:
    """Returns a few numbers that show whether the model's inertia has changed."""
    fields = inertial_fields(model)
    fields["body_ipos"] = model.body_ipos + 1  # or a left and a right body's moves could cancel
    return jnp.stack([jnp.abs(field).sum() for field in fields.values()])
