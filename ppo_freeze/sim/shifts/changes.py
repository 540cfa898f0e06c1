"""What each kind of shift does to a model of Brax's or of MJX. An amount may be traced."""

from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from brax.base import System

from ppo_freeze.errors import UsageError, unknown
from ppo_freeze.sim.wrappers import mujoco_model_of

Change = Callable[[Any, Any], Any]  # from a model and an amount to a model


def change_of(core: Any, kind: str, targets: str) -> Change:
    """Returns the change to the model of the env `core`, for the `targets` that it names."""
    if kind == "friction":
        return lambda model, x: _scaled(model, x, "geom_friction", "pair_friction")
    mj_model = mujoco_model_of(core)
    if mj_model is None:
        raise UsageError(f"{type(core).__name__} holds no `mujoco.MjModel` to take names from")
    if kind == "strength":
        motors = _chosen("actuator", _actuator_names(mj_model), targets)
        return lambda model, x: _scale_strength(model, jnp.where(motors, x, 1))
    names = [mj_model.body(i).name or str(i - 1) for i in range(1, mj_model.nbody)]
    bodies, backend = _chosen("body", names, targets), getattr(core, "backend", "mjx")
    if kind == "mass":
        return lambda model, x: _scale_mass(_literal(model, backend), jnp.where(bodies, x, 1))
    return lambda model, x: _add_mass(_literal(model, backend), jnp.where(bodies, x, 0))


def _actuator_names(mj_model: Any) -> list[str]:
    """Returns the actuators' names. One that has none goes by its joint's."""
    actuators = [mj_model.actuator(i) for i in range(mj_model.nu)]
    return [
        each.name or (mj_model.joint(each.trnid[0]).name if each.trntype <= 1 else "") or str(i)
        for i, each in enumerate(actuators)
    ]


def _chosen(what: str, names: Sequence[str], targets: str) -> np.ndarray:
    """Returns for each name whether a target matches it, by glob or by index."""
    chosen = np.zeros(len(names), bool)
    for target in map(str.strip, (targets or "*").split("+")):
        matches = [fnmatchcase(name, target) or target == str(i) for i, name in enumerate(names)]
        if not any(matches):
            raise UsageError(unknown(what, target, names))
        chosen |= matches
    return chosen


def _scaled(model: Any, factors: Any, *paths: str) -> Any:
    """Returns the model with each field at `paths` multiplied along its first axis."""
    changes = {}
    for path in paths:
        field = model
        for name in path.split("."):
            field = getattr(field, name)
        changes[path] = (field.T * factors).T
    return model.tree_replace(changes)


def _scale_strength(model: Any, factors: jax.Array) -> Any:
    # Not the gear: a position servo's target would move with it.
    model = _scaled(model, factors, "actuator_gainprm", "actuator_biasprm", "actuator_forcerange")
    if isinstance(model, System):
        model = _scaled(model, factors, "actuator.gain", "actuator.bias_q", "actuator.bias_qd")
        # An infinite range times zero would be NaN, and with no gain the range doesn't matter.
        model = _scaled(model, jnp.where(factors > 0, factors, 1), "actuator.force_range")
    return model


def _scale_mass(model: Any, factors: jax.Array) -> Any:
    model = _scaled(model, jnp.pad(factors, (1, 0), constant_values=1), "body_mass", "body_inertia")
    if isinstance(model, System):
        model = _scaled(model, factors, "link.inertia.mass", "link.inertia.i")
    return model


def _add_mass(model: Any, kilograms: jax.Array) -> Any:
    """Returns the model with a point mass at each body's centre of mass."""
    changes = {"body_mass": model.body_mass + jnp.pad(kilograms, (1, 0))}
    if isinstance(model, System):
        changes["link.inertia.mass"] = model.link.inertia.mass + kilograms
    return model.tree_replace(changes)


def _literal(model: Any, backend: str) -> Any:
    """Returns the same physics, in which masses and inertias count as they stand.

    Two of Brax's backends raise them to a power, which for the ant is 0.
    """
    if not isinstance(model, System) or backend not in ("positional", "spring"):
        return model
    inertia = model.link.inertia
    with jax.ensure_compile_time_eval():  # so that what is not randomized stays a constant
        diagonal = jnp.diagonal(inertia.i, axis1=1, axis2=2) ** (1 - model.spring_inertia_scale)
        return model.tree_replace(
            {
                "link.inertia.mass": inertia.mass ** (1 - model.spring_mass_scale),
                "link.inertia.i": diagonal[:, None] * np.eye(3, dtype=np.float32),
                "spring_mass_scale": jnp.zeros(()),
                "spring_inertia_scale": jnp.zeros(()),
            }
        )
