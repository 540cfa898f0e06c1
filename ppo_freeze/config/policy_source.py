"""Where a policy comes from, whichever way the caller has named it."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ppo_freeze.config import kinds
from ppo_freeze.errors import UsageTypeError
from ppo_freeze.imports import load_object, names_code


@dataclasses.dataclass(frozen=True)
class PolicySource:
    """A path, a bundled name, a function, or a policy that is open already.

    A run that `finetune` returns, and a policy that `load_policy` does, has one as its `source`.

    Attributes:
        name: the path, the bundled name or `file.py:function`. Of an object, what messages call it.
        modules: the modules to take, from the policy's names to the network's. None takes all.
        opened: the `SavedPolicy`, if it has been read.
        function: the function from observations to actions, if it was given as an object.
        objects: the options that go with the policy, but that no file could hold, such as the
            `network_factory` of its run.
    """

    name: str
    modules: Mapping[str, str] | None = None
    opened: object = None
    function: Callable[..., Any] | None = None
    objects: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, value: Any) -> "PolicySource":
        """Returns the source of a path, a name, a run or a loaded policy."""
        source = getattr(value, "source", value)
        if isinstance(source, PolicySource):
            return source
        if not isinstance(value, str | os.PathLike):
            raise UsageTypeError(
                f"expected a path, a run or what load_policy returns, got {kinds.shown(value)}"
            )
        return cls(kinds.text(value))

    @classmethod
    def with_modules(cls, text: str) -> "PolicySource":
        """Returns what `PATH[:Module,Old=New]` names. A path that exists may hold a colon."""
        path, colon, names = text.rpartition(":")
        if not colon or Path(text).expanduser().exists():
            return cls(text)
        kinds.check_entries(f"...:{names}")
        modules = {}
        for entry in kinds.listed(kinds.text)(names):
            old, _, new = entry.partition("=")
            modules[old.strip()] = new.strip() or old.strip()
        return cls(path, modules or None)

    @property
    def is_function(self) -> bool:
        return self.function is not None or (self.opened is None and names_code(self.name))

    def load_function(self, option: str) -> Callable[..., Any]:
        """Returns the function, which may import the user's file. `option` is for messages."""
        return self.function or load_object(self.name, option)

    def __str__(self) -> str:
        return self.name
