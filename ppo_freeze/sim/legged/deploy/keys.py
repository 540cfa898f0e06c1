"""Taking a config's keys one by one, so that any that no reader took is refused by its name."""

from collections.abc import Mapping
from typing import Any

from ppo_freeze.config import kinds
from ppo_freeze.config.kinds import Kind
from ppo_freeze.errors import UsageError, suggestion
from ppo_freeze.sim.legged.description import any_number

Table = dict[str, Any]
index = kinds.integer(0, 10_000)
_NEEDED = object()


def exactly(count: int, item: Kind = any_number) -> Kind:
    """Returns a reader of a list of so many items."""

    def convert(value: Any) -> list[Any]:
        items = list(kinds.listed(item)(value))
        if len(items) != count:
            raise UsageError(f"expected a list of {count}, got {len(items)}")
        return items

    return convert


class Keys:
    """One mapping of a config. `prefix` is its place in the file, for messages."""

    def __init__(self, mapping: Any, prefix: str = "") -> None:
        if not isinstance(mapping, Mapping):
            raise UsageError(f"{prefix.rstrip('.')}: expected keys, got {kinds.shown(mapping)}")
        self.left = {str(key): value for key, value in mapping.items()}
        self._prefix = prefix

    def take(self, key: str, kind: Kind = any_number, default: Any = _NEEDED) -> Any:
        """Returns the key's value, checked. A key whose value is null is as one that is absent."""
        value = self.left.pop(key, None)
        if value is None:
            if default is _NEEDED:
                raise self.refusal(key, f"it is missing.{suggestion(key, self.left)}")
            return default
        try:
            return kind(value)
        except UsageError as error:
            raise self.refusal(key, str(error)) from None

    def section(self, key: str, default: Any = _NEEDED) -> "Keys":
        return Keys(self.take(key, kinds.python_object, default), f"{self._prefix}{key}.")

    def ignore(self, *keys: str) -> None:
        """Takes keys that don't change what the policy sees or does."""
        for key in keys:
            self.left.pop(key, None)

    def refusal(self, key: str, cause: str) -> UsageError:
        return UsageError(f"{self._prefix}{key}: {cause}")

    def finish(self) -> None:
        """Refuses the keys that are left, since the deploy code may act on them."""
        if self.left:
            listed = ", ".join(self._prefix + key for key in self.left)
            raise UsageError(
                f"{listed:.500}: not supported, and it may change what the robot does. If it "
                "doesn't, take it out of a copy of the file"
            )
