"""Copies of an env with something changed inside its wrappers. The caller's is never touched."""

import inspect
import numbers
from typing import Any

import mujoco
from mujoco import mjx

from ppo_freeze.errors import UsageError
from ppo_freeze.sim.copying import Copier, attributes, reached

MODEL_ATTRIBUTES = ("sys", "_mjx_model")  # Brax's, Playground's


def core_of(env: Any) -> Any:
    """Returns the env beneath all wrappers, under whatever name they hold it."""
    core = env
    for inner in _envs(env):
        ours, theirs = _own_model(core)[1], _model(inner)
        if ours is None or ours is theirs or inner is attributes(core).get("env"):
            core = inner if theirs is not None or _model(core) is None else core
    return core


def backend_of(env: Any) -> str:
    """Returns which of Brax's backends the env runs on. One that names none is on MJX."""
    return getattr(core_of(env), "backend", "mjx")


def kept_arguments(env: Any) -> dict[str, Any]:
    """Returns what the env holds under the names of its constructor's parameters."""
    parameters = inspect.signature(type(env).__init__).parameters
    kept = {}
    for attribute, value in getattr(env, "__dict__", {}).items():
        if attribute.lstrip("_") in parameters:
            kept[attribute.lstrip("_")] = value
    return kept


def with_wrappers_info(state: Any) -> Any:
    """Returns the state with the keys that Brax's wrappers add, which its envs may read."""
    return state.replace(info={"steps": 0.0, "truncation": 0.0, **state.info})


def physics_field(state: Any) -> str:
    """Returns the name of the state's field for the physics: Playground's, or Brax's."""
    return "data" if hasattr(state, "data") else "pipeline_state"


def copied(env: Any, *swaps: tuple[Any, Any]) -> Any:
    """Returns a copy of the env and its wrappers, with each `(old, new)` replaced throughout."""
    return Copier(env, _envs(env), swaps)(env)


def model_of(env: Any, option: str) -> Any:
    """Returns the env's physical model. `option` needs it, and is named if there isn't one."""
    core = core_of(env)
    model = _model(core)
    if model is None:
        raise UsageError(
            f"`{option}`: {type(core).__name__} has no model to change: expected a Brax env "
            "with `.sys`, or one that holds an `mjx.Model`"
        )
    within = set(map(id, _envs(core)))
    beside = [_model(x) for x in _envs(env) if within.isdisjoint(map(id, _envs(x)))]
    if any(other is not None and other is not model for other in beside):
        raise UsageError(f"`{option}`: {type(env).__name__} holds several envs' models, not one")
    return model


def mujoco_model_of(env: Any) -> mujoco.MjModel | None:
    """Returns MuJoCo's own form of the env's model, which has the names and can be drawn."""
    core = core_of(env)
    named = [getattr(owner, "mj_model", None) for owner in (core, _model(core))]
    return next((x for x in (*named, *reached(core)) if isinstance(x, mujoco.MjModel)), None)


def with_model(env: Any, model: Any) -> Any:
    """Returns a copy of the env, wrappers and all, on another model."""
    core, envs = core_of(env), _envs(env)
    old = _model(core)
    # An equal number elsewhere may be the same object by chance.
    copy = Copier(env, envs, [] if isinstance(old, numbers.Number) else [(old, model)])
    for each in envs:
        name, own = _own_model(each)
        if own is old and not isinstance(inspect.getattr_static(each, name), property):
            # As in Brax, a second name for the model, such as `nominal`, stays as it was.
            kept = {key: old for key, x in attributes(each).items() if x is old}
            for key, value in (kept | {name: model}).items():
                object.__setattr__(copy(each), key, value)
    return copy(env)


def _envs(env: Any) -> list[Any]:
    """Returns the env and all the envs that it holds, the nearest first."""
    inner = (x for x in reached(env)[1:] if hasattr(type(x), "step"))
    return [env, *(x for x in inner if hasattr(x, "reset") and hasattr(x, "action_size"))]


def _own_model(env: Any) -> tuple[str, Any]:
    """Returns the attribute that holds the env's model, and the model or None."""
    names = [name for name in MODEL_ATTRIBUTES if _holds(env, name)]
    names += [name for name, x in attributes(env).items() if isinstance(x, mjx.Model)]
    return (names[0], getattr(env, names[0])) if names else ("", None)


def _holds(env: Any, name: str) -> bool:
    """Returns whether it has the attribute itself, and not from an env that it wraps."""
    return inspect.getattr_static(env, name, None) is not None


def _model(core: Any) -> Any:
    own = _own_model(core)[1]
    held = (x for x in reached(core) if isinstance(x, mjx.Model))  # Brax's are, too
    return next(held, None) if own is None else own
