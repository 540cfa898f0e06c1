"""A robot's file, which is our TOML or a deploy stack's config, and the files that it names."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tomli_w

from ppo_freeze.config.inputs import File, Inputs, code_inputs, model_files, read_files
from ppo_freeze.config.toml_file import read_toml
from ppo_freeze.config.yaml_file import read_yaml
from ppo_freeze.errors import UsageError
from ppo_freeze.imports import anchored_spec, located
from ppo_freeze.sim.legged.deploy import rl_gym, rl_lab, rl_sar
from ppo_freeze.sim.legged.description import Description, describe, overridden

_STACKS = {"rl_sar": rl_sar, "unitree_rl_gym": rl_gym, "unitree_rl_lab": rl_lab}
# A config says nothing of rewards. Gains this stiff are a heavy robot's, whose torques are large.
_STIFF, _HEAVY_TORQUE = 100, -1e-5


@dataclasses.dataclass(frozen=True)
class RobotFile:
    """A robot's description, and where it came from.

    Attributes:
        table: what the description was made of, with absolute paths for the model and the policy.
        sources: the file itself, and any that was read with it.
    """

    description: Description
    table: dict[str, Any]
    sources: list[Path]

    @property
    def model(self) -> Path:
        if not self.description.robot.model:
            raise UsageError("it names no model. Give the MJCF file with `env_args` model=PATH")
        return Path(self.description.robot.model)

    @property
    def functions(self) -> dict[str, str]:
        """The user's functions, from their names in the file to those that hold from anywhere."""
        return {x: anchored_spec(x, self.sources[0].parent) for x in self.description.functions}

    def inputs(self) -> Inputs:
        """Returns the files that a run keeps track of. Code has no copy, so none is ever run."""
        code = code_inputs({"env": self.functions}).get("env", [])
        own = read_files(self.sources) + [File(x.path, x.sha256) for x in code]
        return {"env": own, "model": read_files(model_files(self.model))}

    def as_toml(self) -> str:
        """Returns a TOML file that describes the same robot, with a line for each term."""
        top = {key: x for key, x in self.table.items() if not isinstance(x, Mapping)}
        lines = [_line(key, x) for key, x in top.items() if x is not None]
        for name, section in self.table.items():
            if name not in top:
                lines += ["", f"[{name}]"]
                lines += [_line(key, x) for key, x in section.items() if x is not None]
        return "\n".join(lines)


def read_robot(file: str, overrides: Mapping[str, Any]) -> RobotFile:
    """Reads a TOML file or a deploy config. `overrides` replace its keys. It runs no code."""
    path = Path(os.path.abspath(located(file)))
    is_toml = path.suffix.lower() == ".toml"
    table = read_toml(path, "env") if is_toml else read_yaml(path, "env")
    overrides = {key: x for key, x in overrides.items() if key != "backend"}
    with naming(file):
        table, others = (table, []) if is_toml else _translated(path, table)
        table = overridden(table, overrides)
        named = describe(table, {}).robot
        for key, text in {"model": named.model, "policy": named.policy}.items():
            if text:
                folder = Path() if key in overrides else path.parent
                table[key] = os.path.abspath(folder / os.path.expanduser(text))
        return RobotFile(describe(table, {}), table, [path, *others])


@contextlib.contextmanager
def naming(file: str) -> Iterator[None]:
    """Puts the file's name in front of a complaint about what it says."""
    try:
        yield
    except UsageError as error:
        cause = str(error).removeprefix("`env`: ")
        raise UsageError(f"`env`: {Path(file).name}: {cause}") from None


def _translated(path: Path, config: dict[str, Any]) -> tuple[dict[str, Any], list[Path]]:
    """Returns a deploy config as the table of a TOML file, and the other files that were read."""
    for stack in _STACKS.values():
        if stack.is_its(config):
            table = stack.translate(path, config)
            if max(table["joints"]["kp"], default=0) >= _STIFF:
                table["rewards"] = {"torque": _HEAVY_TORQUE}
            return table, [rl_sar.base_of(path, config)] if stack is rl_sar else []
    raise UsageError(
        f"it is not a deploy config of {', '.join(_STACKS)}. Those have the keys num_of_dofs, "
        "policy_path and joint_ids_map in turn. Describe any other robot in a TOML file"
    )


def _line(key: str, value: Any) -> str:
    if key == "terms" and isinstance(value, list):
        return "\n".join(["terms = [", *(f"    {_inline(term)}," for term in value), "]"])
    return f"{key} = {_inline(value)}"


def _inline(value: Any) -> str:
    """Returns a value as TOML on one line. tomli_w gives each number of a list a line."""
    if isinstance(value, Mapping):
        pairs = [
            f"{tomli_w.dumps({k: 0}).rpartition(' =')[0]} = {_inline(x)}" for k, x in value.items()
        ]
        return f"{{ {', '.join(pairs)} }}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_inline, value))}]"
    return tomli_w.dumps({"x": value}).removeprefix("x = ").rstrip("\n")
