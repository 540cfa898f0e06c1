"""What other tools' files don't record, and the `assume` option that supplies it."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from ppo_freeze.config import kinds
from ppo_freeze.errors import UsageError, unknown, warn
from ppo_freeze.networks.description import Description, activation_name
from ppo_freeze.store.weights import Weights


def _shape(value: Any) -> tuple[int, ...]:
    """Returns the shape of one observation, from a number, `6x45` or a list."""
    sizes = value if isinstance(value, list | tuple) else str(value).split("x")
    return tuple(map(kinds.integer(high=2**24), sizes))


# How each assumption is read.
KINDS: dict[str, kinds.Kind] = {
    "activation": activation_name,
    "last_activation": lambda x: "linear" if str(x).lower() == "none" else activation_name(x),
    "normalize_observations": kinds.switch,
    "tanh_squash": kinds.switch,
    "mean_clip_scale": lambda x: None if str(x).lower() == "none" else kinds.real(above=True)(x),
    "policy_obs_key": kinds.text,
    "value_obs_key": kinds.text,
    "output": kinds.text,
    "critic": kinds.switch,
    "state": kinds.text,
    "observation_size": _shape,
}


class Imported(NamedTuple):
    """What each reader returns."""

    weights: Weights
    description: Description
    assumed: dict[str, Any]


def assumptions(assume: Any) -> dict[str, Any]:
    """Returns the `assume` option, checked."""
    try:
        given = kinds.table(kinds.python_object)(assume or {})
        for name in given.keys() - KINDS.keys():
            raise UsageError(unknown("assumption", name, KINDS))
        return {name: KINDS[name](value) for name, value in given.items()}
    except UsageError as error:
        raise UsageError(f"`assume`: {str(error).removeprefix('`activation`: ')}") from None


def warn_of_idle(assume: Collection[str], used: Collection[str], path: Path) -> None:
    """Warns of unused assumptions.

    It is no error, since one `assume` serves all of a run's files.
    """
    for name in sorted(set(assume) - set(used)):
        warn(f"`assume`: {name} has no effect on {path}, which takes {', '.join(used) or 'none'}")
