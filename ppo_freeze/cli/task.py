"""The flags that choose an env, and those that choose a saved policy."""

import ast
import dataclasses
from typing import Any

from ppo_freeze.config import kinds, references
from ppo_freeze.config.options import Options, option, same_as
from ppo_freeze.config.train import OPTIONS
from ppo_freeze.imports import quietly
from ppo_freeze.sim import BACKENDS


def _literal(value: Any) -> Any:
    """Returns a number or a boolean where the text spells one, and otherwise the text."""
    if not isinstance(value, str):
        return value
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(value, value))
    except (ValueError, SyntaxError):
        return value


def _arguments(value: Any) -> dict[str, Any]:
    return kinds.table(_literal if isinstance(value, str) else kinds.python_object)(value)


@dataclasses.dataclass(frozen=True)
class Task(Options):
    """The env"""

    env: str | None = option(
        None, references.env, "a name from Brax or Playground, robot.toml or file.py:Class"
    )
    backend: str | None = option(
        None, kinds.choice(*BACKENDS), f"Brax's physics: {', '.join(BACKENDS)}"
    )
    env_shift: str | None = option(
        None,
        kinds.text_list,
        "changed physics: strength:hip_1+ankle_1=0.2,mass=2,friction=0.5,delay=1",
    )
    env_args: dict[str, Any] | None = option(None, _arguments, "NAME=VALUE,... for its constructor")

    def make(self, saved: bool = False) -> Any:
        """Makes the env. What a new run would be refused, a `saved` one is only warned of."""
        with quietly():
            from ppo_freeze.sim.load import make_env

        return make_env(self.env or "", self.backend, self.env_shift, self.env_args or {}, saved)


@dataclasses.dataclass(frozen=True)
class Saved(Options):
    """The policy"""

    run: str = option(
        "",
        kinds.text,
        "a run folder, a checkpoint, a file from ONNX or Brax, or a bundled name",
    )
    best: bool = option(False, kinds.switch, "take the run's best checkpoint, not its latest")
    assume: dict[str, Any] | None = same_as(OPTIONS["assume"])

    def read(self) -> Any:
        with quietly():
            from ppo_freeze.store.policy import read_policy

        return read_policy(self.run, "run", best=self.best, assume=self.assume)
