"""What `finetune` and `clone_policy` return."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from ppo_freeze.api.command import Result
from ppo_freeze.config.policy_source import PolicySource
from ppo_freeze.console import Console, amount
from ppo_freeze.errors import UsageError
from ppo_freeze.networks.policy import BoundPolicy
from ppo_freeze.policies import load_policy
from ppo_freeze.store.run_folder import CURVE


@dataclasses.dataclass(frozen=True, repr=False)
class Run(Result):
    """A finished run. Any function takes it where it would take the run's folder.

    Attributes:
        path: its folder, or None if it was given `out=None`.
        summary: its summary.json, as a dict.
        seeds: in a run of several seeds, the run of each.
    """

    path: Path | None
    summary: dict[str, Any]
    _folder: PolicySource | None  # these two are None if there are several seeds
    _last: PolicySource | None
    seeds: Mapping[int, "Run"] = dataclasses.field(default_factory=dict)

    @property
    def source(self) -> PolicySource:
        """How other functions take the run up."""
        return self._folder or self._refuse_several()

    @functools.cached_property
    def policy(self) -> BoundPolicy:
        """The policy that it ended with, as `load_policy` gives it."""
        return load_policy(self._last or self._refuse_several())

    def _refuse_several(self) -> NoReturn:
        first = next(iter(self.seeds))
        raise UsageError(f"the run has {len(self.seeds)} seeds. Choose one: seeds[{first}]")

    def __fspath__(self) -> str:
        if not self.path:
            raise UsageError("the run has no folder, since its `out` was None")
        return str(self.path)

    def show(self, console: Console) -> None:
        facts = {"run folder": str(self.path or "none")}
        for name in ("initial_success", "final_success"):
            if self.summary.get(name) is not None:
                facts[name.replace("_", " ")] = f"{self.summary[name]:.1%}"
        for name in ("initial_return", "final_return", "loss"):
            if self.summary.get(name) is not None:
                facts[name.replace("_", " ")] = amount(self.summary[name])
        if check := self.summary.get("check"):
            facts["verdict"] = (
                f"{check['verdict']}. {check.get('reason', 'That is the worst seed.')}"
            )
        console.facts(facts)

    @property
    def pictures(self) -> list[Path]:
        return [self.path / CURVE] if self.path else []
