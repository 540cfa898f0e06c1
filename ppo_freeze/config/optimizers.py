"""An optimizer from its name, as a flag or a config file gives it."""

import ast
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from ppo_freeze.errors import UsageError, brief, unknown
from ppo_freeze.imports import load_object


class AtLearningRate(NamedTuple):
    """An optimizer that is made once the run's `learning_rate` is known."""

    make: Callable[[Any], Any]


def load_optimizer(spec: str, option: str) -> Any:
    """Returns what `adamw`, `adamw(3e-4, b1=0.8)` or `file.py:name`, with any arguments, names.

    A `learning_rate` parameter that is left out gets the run's.
    """
    file, dot_py, call_text = spec.rpartition(".py:")  # a folder's name may hold a bracket
    name, bracket, rest = call_text.partition("(")
    name = (file + dot_py + name).strip()
    make = load_object(name, option) if ":" in name else _from_optax(name)
    if not callable(make):
        return make
    args, keywords = _arguments(bracket + rest or "()", spec)

    def call(**more: Any) -> Any:
        try:
            return make(*args, **keywords, **more)
        except (TypeError, ValueError) as error:
            raise UsageError(f"`optimizer`: cannot make {spec}: {brief(error)}") from error

    try:
        unfilled = list(inspect.signature(make).parameters)[len(args) :]
    except ValueError:  # one of Python's own types
        raise UsageError(f"`optimizer`: {name} makes no optimizer") from None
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
    import optax  # slow, and `--help` imports this file

    functions = inspect.getmembers(optax, inspect.isfunction)
    known = {name: f for name, f in functions if f.__module__ == optax.adam.__module__}
    return known | {"soap": load_object("ppo_freeze.optim.soap:soap", "optimizer")}


def _arguments(text: str, spec: str) -> tuple[list[Any], dict[str, Any]]:
    """Returns the arguments of a call. They must be literals, so that nothing typed is run."""
    try:
        call: Any = ast.parse(f"f{text}", mode="eval").body
        keywords = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
        return [ast.literal_eval(each) for each in call.args], keywords
    except (SyntaxError, ValueError, AttributeError):
        raise UsageError(
            f"`optimizer`: expected plain values, as in adamw(weight_decay=0.01), got {spec!r}"
        ) from None
