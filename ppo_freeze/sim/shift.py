"""Changing an env's physics from a line of text, such as `strength:hip_1+ankle_1=0.2,delay=2`."""

import functools
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from brax.base import System
from brax.envs.base import Wrapper

from ppo_freeze.config import kinds
from ppo_freeze.errors import UsageError, brief, unknown
from ppo_freeze.sim.copying import attributes
from ppo_freeze.sim.reach import refuse
from ppo_freeze.sim.wrappers import core_of, model_of, mujoco_model_of, with_model

_VALUES = {
    "strength": kinds.real(0, 1e3),
    "mass": kinds.real(0, 1e3, above=True),
    "friction": kinds.real(0, 1e3),
    "delay": kinds.integer(0, 1000),
}
Change = Callable[[Any], Any]  # from a model to a model


class Shift(NamedTuple):
    """What was done to an env's model, kept so that it can be done again to a randomized one."""

    changes: tuple[Change, ...] = ()
    fields: tuple[tuple[Any, Any], ...] = ()  # each that changed: as it is now, and as it was

    def apply(self, model: Any) -> Any:
        return functools.reduce(lambda model, change: change(model), self.changes, model)

    def undo(self, model: Any) -> Any:
        before = {id(now): was for now, was in self.fields}
        return jax.tree.map(lambda x: before.get(id(x), x), model) if before else model

    def part_of(self, model: Any) -> Any:
        """Returns the model with None for each field that the shift left alone."""
        changed = {id(now) for now, _ in self.fields}
        return jax.tree.map(lambda x: x if id(x) in changed else None, model)


def shift_of(env: Any) -> Shift:
    return attributes(core_of(env)).get("_env_shift", Shift())


def shifted(env: Any, shift: str, saved: bool = False) -> Any:
    """Returns a copy of the env with each `KIND[:TARGET+TARGET]=VALUE` of `shift` applied.

    If it is that of a `saved` run, an entry that was surely not meant is only warned of.
    """
    entries = kinds.listed(kinds.text)(shift)
    for doubt in filter(None, map(_doubt, entries or [shift])):
        refuse(f"`env_shift`: {doubt}", saved)
    for entry in entries:
        try:
            env = _apply(env, entry)
        except UsageError as error:
            raise UsageError(f"`env_shift`: {str(error).removeprefix('`env_shift`: ')}") from None
    return env


def _doubt(entry: str) -> str | None:
    """Returns why an entry that can be applied is surely not what was meant, if it isn't."""
    head, _, value = (part.strip() for part in entry.partition("="))
    if value.startswith(("+", "-")) and head != "delay":
        return f"{entry!r} has a sign, but a shift multiplies: 1.5 is half as much again"
    if head.endswith(":"):
        return f"{entry!r} names no target. For all of them, leave out the colon"
    if entry and not entry.strip(", "):
        return f"{entry!r} holds no shift"
    return None


def _apply(env: Any, entry: str) -> Any:
    head, equals, value = entry.partition("=")
    kind, _, targets = (part.strip() for part in head.partition(":"))
    if kind not in _VALUES:
        raise UsageError(unknown("shift", kind, _VALUES))
    if not equals:
        raise UsageError(f"expected KIND=VALUE or KIND:TARGET=VALUE, got {entry!r}")
    if targets and kind in ("friction", "delay"):
        raise UsageError(f"{kind} applies to the whole env and takes no target, got {entry!r}")
    amount = _VALUES[kind](value.strip())
    if kind == "delay":
        return ActionDelay(env, amount) if amount else env
    model, earlier = model_of(env, "env_shift"), shift_of(env)
    try:
        change = _change(core_of(env), kind, targets, amount)
        new = change(model)
    except AttributeError as error:
        raise UsageError(f"the env's model has no {kind} to change: {brief(error)}") from None
    pairs = zip(jax.tree.leaves(new), jax.tree.leaves(earlier.undo(model)), strict=True)
    fields = tuple((now, was) for now, was in pairs if now is not was)
    env = with_model(env, new)
    vars(core_of(env))["_env_shift"] = Shift((*earlier.changes, change), fields)
    return env


def _change(core: Any, kind: str, targets: str, amount: float) -> Change:
    if kind == "friction":
        return functools.partial(_scale_friction, factor=amount)
    mj_model = mujoco_model_of(core)
    if mj_model is None:
        raise UsageError(f"{type(core).__name__} holds no `mujoco.MjModel` to take names from")
    if kind == "strength":
        factors = _factors("actuator", _actuator_names(mj_model), targets, amount)
        return functools.partial(_scale_strength, factors=factors)
    bodies = [mj_model.body(i).name or str(i - 1) for i in range(1, mj_model.nbody)]
    factors = _factors("body", bodies, targets, amount)
    return functools.partial(_scale_mass, factors=factors, backend=getattr(core, "backend", "mjx"))


def _actuator_names(mj_model: Any) -> list[str]:
    """Returns the actuators' names. One that has none goes by its joint's."""
    actuators = [mj_model.actuator(i) for i in range(mj_model.nu)]
    return [
        each.name or (mj_model.joint(each.trnid[0]).name if each.trntype <= 1 else "") or str(i)
        for i, each in enumerate(actuators)
    ]


def _factors(what: str, names: Sequence[str], targets: str, amount: float) -> np.ndarray:
    """Returns `amount` for each name that a target matches, by glob or by index, and 1 for the
    rest.
    """
    factors = np.ones(len(names), np.float32)
    for target in map(str.strip, (targets or "*").split("+")):
        chosen = [
            i for i, name in enumerate(names) if fnmatchcase(name, target) or target == str(i)
        ]
        if not chosen:
            raise UsageError(unknown(what, target, names))
        factors[chosen] = amount
    return factors


def _scaled(model: Any, factors: Any, *paths: str) -> Any:
    """Returns the model with each field at `paths` multiplied along its first axis."""
    changes = {}
    for path in paths:
        field = model
        for name in path.split("."):
            field = getattr(field, name)
        changes[path] = (field.T * factors).T
    return model.tree_replace(changes)


def _scale_strength(model: Any, factors: np.ndarray) -> Any:
    # Not the gear: a position servo's target would move with it.
    model = _scaled(model, factors, "actuator_gainprm", "actuator_biasprm", "actuator_forcerange")
    if isinstance(model, System):
        model = _scaled(model, factors, "actuator.gain", "actuator.bias_q", "actuator.bias_qd")
        # An infinite range times zero would be NaN, and with no gain the range doesn't matter.
        model = _scaled(model, np.where(factors > 0, factors, 1), "actuator.force_range")
    return model


def _scale_mass(model: Any, factors: np.ndarray, backend: str) -> Any:
    model = _scaled(model, np.r_[np.float32(1), factors], "body_mass", "body_inertia")
    if not isinstance(model, System):
        return model
    if backend in ("positional", "spring"):
        # These raise masses to a power, which for the ant is 0. Apply it, then switch it off.
        inertia = model.link.inertia
        diagonal = jax.vmap(jnp.diagonal)(inertia.i) ** (1 - model.spring_inertia_scale)
        model = model.tree_replace(
            {
                "link.inertia.mass": inertia.mass ** (1 - model.spring_mass_scale),
                "link.inertia.i": jax.vmap(jnp.diag)(diagonal),
                "spring_mass_scale": jnp.zeros(()),
                "spring_inertia_scale": jnp.zeros(()),
            }
        )
    return _scaled(model, factors, "link.inertia.mass", "link.inertia.i")


def _scale_friction(model: Any, factor: float) -> Any:
    return _scaled(model, factor, "geom_friction", "pair_friction")


class ActionDelay(Wrapper):
    """Each action takes effect some env steps late. Until the first arrives, actions are zero."""

    def __init__(self, env: Any, steps: int) -> None:
        super().__init__(env)
        self._delay = steps
        self._queue = f"{getattr(env, '_queue', '')}delayed_actions"  # distinct, if stacked

    def reset(self, rng: jax.Array) -> Any:
        state = self.env.reset(rng)
        queue = jnp.zeros((self._delay, self.action_size))
        return state.replace(info={**state.info, self._queue: queue})

    def step(self, state: Any, action: jax.Array) -> Any:
        queue = jnp.concatenate([state.info[self._queue], action[None]])
        state = self.env.step(state, queue[0])
        return state.replace(info={**state.info, self._queue: queue[1:]})
