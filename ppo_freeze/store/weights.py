"""Brax's `(normalizer, policy, value)`, out of each layout that it has been saved in."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from brax.training.acme.running_statistics import RunningStatisticsState
from brax.training.types import UInt64

from ppo_freeze.config.kinds import shown
from ppo_freeze.errors import UsageError


class Weights(NamedTuple):
    normalizer: RunningStatisticsState
    policy: Any
    value: Any  # None for a cloned policy


def as_weights(saved: Any) -> Weights:
    """Takes `(normalizer, policy[, value])`, or the older `(normalizer, {policy, value})`."""
    if not isinstance(saved, Sequence) or isinstance(saved, str) or len(saved) not in (2, 3):
        raise UsageError(f"expected (normalizer, policy, value), got {shown(saved)}")
    statistics, policy, value = (*saved, None)[:3]
    if _fields(policy).keys() == {"policy", "value"}:
        policy, value = _fields(policy)["policy"], _fields(policy)["value"]
    return Weights(_normalizer(_fields(statistics)), policy, value)


def _normalizer(fields: Mapping[str, Any]) -> RunningStatisticsState:
    missing = {"mean", "std", "count", "summed_variance"} - fields.keys()
    if missing:
        raise UsageError(f"its first part is no normalizer: it lacks {', '.join(sorted(missing))}")
    count = _fields(fields["count"])  # older versions of Brax kept a plain number
    hi, lo = (count["hi"], count["lo"]) if count else divmod(int(fields["count"]), 2**32)
    names = "mean", "std", "summed_variance"
    return RunningStatisticsState(
        **{name: jax.tree.map(np.asarray, fields[name]) for name in names},
        count=UInt64(hi=int(hi), lo=int(lo)),
        std_eps=float(fields.get("std_eps", 0)),
    )


def _fields(container: Any) -> Mapping[str, Any]:
    """Returns a dataclass's fields, which Orbax gives back as a dict and a pickle as itself."""
    if isinstance(container, Mapping):
        return container
    return vars(container) if hasattr(container, "__dataclass_fields__") else {}
