"""Reading the entries of a shift. An amount is a number, a range or a schedule."""

from typing import Any, NamedTuple

import numpy as np

from ppo_freeze.config import kinds
from ppo_freeze.errors import UsageError, unknown

_KINDS = {  # what an amount may be, and the one that changes nothing
    "strength": (kinds.real(0, 1e3), 1),
    "mass": (kinds.real(0, 1e3, above=True), 1),
    "payload": (kinds.real(0, 1e6), 0),
    "friction": (kinds.real(0, 1e3), 1),
    "delay": (kinds.integer(0, 1000), 0),
}


class Amount(NamedTuple):
    """One `KIND:TARGETS=VALUE`. With `steps` it is a schedule, and with two values a range."""

    kind: str
    targets: str
    values: tuple[float, ...]
    steps: tuple[int, ...] = ()

    @property
    def name(self) -> str:
        return ":".join(filter(None, [self.kind, self.targets]))

    @property
    def neutral(self) -> float:
        return _KINDS[self.kind][1]

    @property
    def is_range(self) -> bool:
        return len(self.values) == 2 and not self.steps

    def bounds(self, step: float) -> tuple[float, float]:
        """Returns the lowest and the highest value for an episode at this step of the run."""
        if not self.steps:
            return min(self.values), max(self.values)
        value = float(np.interp(step, self.steps, self.values))
        return (round(value),) * 2 if self.kind == "delay" else (value, value)


def read_amount(entry: str) -> Amount:
    """Returns an entry whose value is like `0.2`, `0.2..1` or `1@0..0.2@1M`."""
    head, equals, value = entry.partition("=")
    kind, _, targets = (part.strip() for part in head.partition(":"))
    if kind not in _KINDS:
        raise UsageError(unknown("shift", kind, _KINDS))
    if not equals:
        raise UsageError(f"expected KIND=VALUE or KIND:TARGET=VALUE, got {entry!r}")
    if targets and kind in ("friction", "delay"):
        raise UsageError(f"{kind} applies to the whole env and takes no target, got {entry!r}")
    if kind == "payload" and not targets:
        raise UsageError(f"{entry!r} names no body to carry it, as in payload:torso=5")
    number, parts = _KINDS[kind][0], [part.strip() for part in value.split("..")]
    if "@" in value:
        points: Any = kinds.scheduled(number)(",".join(x or "?" for x in parts))
        return Amount(kind, targets, tuple(x for _, x in points), tuple(at for at, _ in points))
    if len(parts) > 2 or not all(parts) or "..." in value:
        raise UsageError(f"expected a number, LOW..HIGH or VALUE@STEP..VALUE@STEP, got {entry!r}")
    return Amount(kind, targets, tuple(map(number, parts)))


def doubt(entry: str) -> str | None:
    """Returns why an entry that can be applied is surely not what was meant, if it isn't."""
    head, _, value = (part.strip() for part in entry.partition("="))
    if value.startswith(("+", "-")) and not head.startswith(("delay", "payload")):
        hint = ". payload:BODY=KG adds mass" * head.startswith("mass")
        return f"{entry!r} has a sign, but a shift multiplies: 1.5 is half as much again{hint}"
    if head.endswith(":"):
        return f"{entry!r} names no target. For all of them, leave out the colon"
    if entry and not entry.strip(", "):
        return f"{entry!r} holds no shift"
    return None
