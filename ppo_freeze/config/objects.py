"""The options that are objects in Python and text on a command line or in a config file."""

import ast
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import optax

from ppo_freeze.config import kinds
from ppo_freeze.config.rate import AtLearningRate
from ppo_freeze.config.train import OPTIONS
from ppo_freeze.errors import UsageError, brief, unknown
from ppo_freeze.imports import load_object


def python_values(typed: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `typed` that are keywords of `train`, as it takes them."""
    return {name: typed_value(OPTIONS[name], x) for name, x in typed.items() if name in OPTIONS}


def typed_value(field: dataclasses.Field[Any], value: Any) -> Any:
    """The object that `value` names, if the option takes one. Otherwise `value` itself."""
    kind = field.metadata["kind"]
    if not isinstance(value, str) or value == "none":
        return value
    if kind is kinds.optimizer:
        return _optimizer(value)
    return load_object(value, field.name) if kind is kinds.function else value


def _optimizer(spec: str) -> Any:
    """`adamw`, `adamw(3e-4, weight_decay=0.01)`, or `file.py:name`, with or without arguments.

    A `learning_rate` parameter that is left out gets the run's.
    """
    file, dot_py, call_text = spec.rpartition(".py:")  # a folder's name may hold a bracket
    name, bracket, rest = call_text.partition("(")
    name = (file + dot_py + name).strip()
    make = load_object(name, "optimizer") if ":" in name else _from_optax(name)
    if not callable(make):
        return make
    args, keywords = _arguments(bracket + rest or "()", spec)

    def call(**more: Any) -> Any:
        try:
            return make(*args, **keywords, **more)
        except (TypeError, ValueError) as error:
            raise UsageError(f"`optimizer`: cannot make {spec}: {brief(error)}") from error

    unfilled = list(inspect.signature(make).parameters)[len(args) :]
    if "learning_rate" in unfilled and "learning_rate" not in keywords:
        return AtLearningRate(lambda rate: call(learning_rate=rate))
    return call()


def _from_optax(name: str) -> Callable[..., Any]:
    known = _optax_optimizers()
    if name.lower() not in known:
        message = unknown("optax optimizer", name, known)
        raise UsageError(f"`optimizer`: {message}\n  Your own is file.py:function")
    return known[name.lower()]


@functools.cache
def _optax_optimizers() -> dict[str, Callable[..., Any]]:
    functions = inspect.getmembers(optax, inspect.isfunction)
    return {name: f for name, f in functions if f.__module__ == optax.adam.__module__}


def _arguments(text: str, spec: str) -> tuple[list[Any], dict[str, Any]]:
    """Literals only, so that nothing typed is run."""
    try:
        call: Any = ast.parse(f"f{text}", mode="eval").body
        keywords = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
        return [ast.literal_eval(each) for each in call.args], keywords
    except (SyntaxError, ValueError, AttributeError):
        raise UsageError(
            f"`optimizer`: expected plain values, as in adamw(weight_decay=0.01), got {spec!r}"
        ) from None
