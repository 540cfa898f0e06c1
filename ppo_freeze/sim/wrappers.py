"""Looking inside an env's wrappers, and copying it with a change. The original is never touched."""

import inspect
import numbers
from typing import Any

import mujoco
from brax.envs.base import Env, State
from mujoco import mjx

from ppo_freeze.errors import UsageError
from ppo_freeze.sim.copying import Copier, attributes, reached

MODEL_ATTRIBUTES = ("sys", "_mjx_model")  # Brax's, Playground's


def core_of(env: Env) -> Env:
    """Returns the env beneath all wrappers, under whatever name they hold it."""
    core = env
    for inner in _envs(env):
        ours, theirs = _own_model(core)[1], _model(inner)
        is_wrapped = ours is None or ours is theirs or inner is attributes(core).get("env")
        if is_wrapped and (theirs is not None or _model(core) is None):
            core = inner
    return core


def backend_of(env: Env) -> str:
    """Returns which of Brax's backends the env runs on. One that names none is on MJX."""
    return getattr(core_of(env), "backend", "mjx")


def is_on_mjx(env: Env) -> bool:
    """Returns whether the env's physics is MJX in JAX, and not Warp or one of Brax's own."""
    core = core_of(env)
    models = held_models(core)
    if not models or backend_of(core) in ("positional", "spring", "generalized"):
        return False
    return models[0].impl == mjx.Impl.JAX


def is_on_warp(env: Env) -> bool:
    return any(model.impl == mjx.Impl.WARP for model in held_models(core_of(env)))


def held_models(env: Env) -> list[mjx.Model]:
    """Returns each model that the env holds, the nearest first. Brax's are MJX's too."""
    return [x for x in reached(env) if isinstance(x, mjx.Model)]


def kept_arguments(env: Env) -> dict[str, Any]:
    """Returns what the env holds under the names of its constructor's parameters."""
    parameters = inspect.signature(type(env).__init__).parameters
    kept = {}
    for attribute, value in getattr(env, "__dict__", {}).items():
        if attribute.lstrip("_") in parameters:
            kept[attribute.lstrip("_")] = value
    return kept


def with_wrappers_info(state: State) -> State:
    """Returns the state with the keys that Brax's wrappers add, which its envs may read."""
    return state.replace(info={"steps": 0.0, "truncation": 0.0, **state.info})


def physics_field(state: State) -> str:
    """Returns the name of the state's field for the physics: Playground's, or Brax's."""
    return "data" if hasattr(state, "data") else "pipeline_state"


def copied(env: Env, *swaps: tuple[Any, Any]) -> Env:
    """Returns a copy of the env and its wrappers, with each `(old, new)` replaced throughout."""
    return Copier(env, _envs(env), swaps)(env)


def model_of(env: Env, option: str) -> Any:
    """Returns the env's physical model. `option` needs it, and is named if there isn't one."""
    core = core_of(env)
    model = _model(core)
    if model is None:
        raise UsageError(
            f"`{option}`: {type(core).__name__} has no model to change: expected a Brax env "
            "with `.sys`, or one that holds an `mjx.Model`"
        )
    within = set(map(id, _envs(core)))
    for other in _envs(env):
        is_beside = within.isdisjoint(map(id, _envs(other)))
        if is_beside and _model(other) is not None and _model(other) is not model:
            raise UsageError(
                f"`{option}`: {type(env).__name__} holds several envs' models, not one"
            )
    return model


def mujoco_model_of(env: Env) -> mujoco.MjModel | None:
    """Returns MuJoCo's own form of the env's model, which has the names and can be drawn."""
    core = core_of(env)
    named = [getattr(owner, "mj_model", None) for owner in (core, _model(core))]
    for each in (*named, *reached(core)):
        if isinstance(each, mujoco.MjModel):
            return each
    return None


def with_model(env: Env, model: Any) -> Env:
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


def _envs(env: Env) -> list[Env]:
    """Returns the env and all the envs that it holds, the nearest first."""
    inner = (x for x in reached(env)[1:] if hasattr(type(x), "step"))
    return [env, *(x for x in inner if hasattr(x, "reset") and hasattr(x, "action_size"))]


def _own_model(env: Env) -> tuple[str, Any]:
    """Returns the attribute that holds the env's model, and the model or None."""
    names = [name for name in MODEL_ATTRIBUTES if _holds(env, name)]
    names += [name for name, x in attributes(env).items() if isinstance(x, mjx.Model)]
    return (names[0], getattr(env, names[0])) if names else ("", None)


def _holds(env: Env, name: str) -> bool:
    """Returns whether it has the attribute itself, and not from an env that it wraps."""
    return inspect.getattr_static(env, name, None) is not None


def _model(core: Env) -> Any:
    own = _own_model(core)[1]
    if own is not None:
        return own
    return next(iter(held_models(core)), None)
