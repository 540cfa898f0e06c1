"""The flags that choose an env, and those that choose a saved policy."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from ppo_freeze.config import kinds, references
from ppo_freeze.config.arguments import arguments
from ppo_freeze.config.inputs import env_inputs
from ppo_freeze.config.options import Options, option, same_as
from ppo_freeze.config.train import OPTIONS
from ppo_freeze.imports import quietly
from ppo_freeze.sim import BACKENDS
from ppo_freeze.store.inputs import RobotFiles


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
    env_args: dict[str, Any] | None = option(
        None,
        arguments,
        "NAME=VALUE,... for its constructor, such as a=1,b=[2,3]; laid over a run's",
    )

    def make(self, saved: bool = False, files: RobotFiles | None = None) -> Any:
        """Makes the env, and a robot from its `files` as a run had them, if those are given.

        What a new run would be refused, a `saved` one is only warned of.
        """
        with quietly():
            from ppo_freeze.sim.load import make_env

        name, args = self.env or "", self.env_args or {}
        if not files:
            return make_env(name, self.backend, self.env_shift, args, saved)
        with files.restored(args) as (copy, copy_args):
            env = make_env(copy, self.backend, self.env_shift, copy_args, saved)
            env.inputs = env_inputs(copy, copy_args) | files.inputs
        env.made_from |= {"env": name, "env_args": references.anchored_arguments(name, args)}
        return env


def is_same_env(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> bool:
    """Returns whether the later options name no other env. Its file may have moved."""
    if not (earlier.get("env") and later.get("env")):
        return True
    return os.path.basename(earlier["env"]) == os.path.basename(later["env"])


def laid_over(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """Returns both sets of options. The later win, and among one env's arguments, name by name."""
    values = {**earlier, **later}
    if earlier.get("env_args") and later.get("env_args") and is_same_env(earlier, later):
        values["env_args"] = earlier["env_args"] | later["env_args"]
    return values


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
