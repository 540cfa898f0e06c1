"""Copies of an env with something changed inside its wrappers. The caller's is never touched."""

import types
from collections.abc import Callable
from typing import Any

from ppo_freeze.errors import UsageError

_MODEL_ATTRIBUTES = ("sys", "_mjx_model")  # Brax's, Playground's


def core_of(env: Any) -> Any:
    """The env beneath all wrappers."""
    inner = _inner(env)
    return env if inner is None else core_of(inner)


def with_core(env: Any, change: Callable[[Any], Any] = lambda core: core) -> Any:
    """A copy of the env and of each wrapper, with `change` applied to the copy of the core."""
    inner, copy = _inner(env), object.__new__(type(env))
    vars(copy).update(vars(env))
    if inner is None:
        copy = change(copy)
    else:
        copy.env = with_core(inner, change)
    for name, value in vars(copy).items():
        if isinstance(value, types.MethodType) and value.__self__ is env:
            setattr(copy, name, types.MethodType(value.__func__, copy))
    return copy


def model_of(env: Any, option: str) -> Any:
    """The env's physical model. `option` needs it, and is named if there is none."""
    core = core_of(env)
    if not _attribute(core):
        raise UsageError(
            f"`{option}`: {type(core).__name__} has no model to change: expected a Brax env "
            "with `.sys`, or a Playground env with `._mjx_model`"
        )
    return getattr(core, _attribute(core))


def with_model(env: Any, model: Any) -> Any:
    """A copy of the env, wrappers and all, on another model."""

    def change(core: Any) -> Any:
        setattr(core, _attribute(core), model)
        return core

    return with_core(env, change)


def _inner(env: Any) -> Any:
    inner = vars(env).get("env")
    return inner if hasattr(inner, "step") else None


def _attribute(core: Any) -> str:
    return next((name for name in _MODEL_ATTRIBUTES if hasattr(core, name)), "")
