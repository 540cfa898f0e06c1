"""What `params/agent.yaml`, beside a checkpoint of rsl_rl, says of its networks.

Isaac Lab and mjlab write it. It is the only record of the steps that have no weights.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ppo_freeze.errors import UsageError
from ppo_freeze.importers.onnx.file import refusing
from ppo_freeze.importers.sniffing import TO_ONNX

FILE = "params/agent.yaml"
USUAL_ACTIVATION = "elu"
_MAX_BYTES = 2**20
_BRAX_NAMES = {"lrelu": "leaky_relu", "crelu": "celu", "identity": "linear", "silu": "swish"}
_PLAIN_CLASSES = {"network_cfg": "MLP", "distribution_cfg": "GaussianDistribution"}

Section = Mapping[str, Any]  # whose scalars are all text


class Settings(NamedTuple):
    """What is recorded of an actor or a critic. Each field is None or empty if it is not."""

    activation: str | None = None
    last_activation: str | None = None
    hidden_sizes: list[int] | None = None  # -1 stands for the size of the input
    obs_keys: list[str] | None = None
    foreign_class: str | None = None  # one that it is made of, and that we can't make again


def settings_beside(checkpoint: Path) -> tuple[Settings, Settings]:
    """Returns the actor's and the critic's settings. A distillation's actor is its student."""
    paths = [folder / FILE for folder in (checkpoint.parent, checkpoint.resolve().parent)]
    path = next(filter(Path.is_file, paths), None)
    if path is None:
        return Settings(), Settings()
    if path.stat().st_size > _MAX_BYTES:
        raise UsageError(f"the {FILE} beside it is past the limit of {_MAX_BYTES >> 20} MiB")
    with refusing(f"the {FILE} beside it can't be read"):
        # This loader builds only text, lists and dicts, whatever a tag asks for.
        agent = yaml.load(path.read_bytes(), yaml.BaseLoader)
        return _settings(agent, "student", "actor"), _settings(agent, "critic")


def _settings(agent: Section, *roles: str) -> Settings:
    """Reads a role's own section, or else `policy`, which up to rsl_rl 3 was for both networks."""
    model = _section(agent, *roles, "policy")
    mlp = _section(model, "network_cfg") or model
    default = None if mlp is model else USUAL_ACTIVATION
    sizes = _listed(mlp, "hidden_dims", *(f"{role}_hidden_dims" for role in roles))
    groups = roles if roles == ("critic",) else (*roles, "policy")
    # A section for both networks doesn't say whose `last_activation` it is. A value has no bound.
    shared = roles == ("critic",) and not _section(agent, "critic")
    return Settings(
        activation=_activation(mlp, "activation") or default,
        last_activation=None if shared else _activation(mlp, "last_activation"),
        hidden_sizes=None if sizes is None else [int(size) for size in sizes],
        obs_keys=_listed(_section(agent, "obs_groups"), *groups),
        foreign_class=_foreign_class(model),
    )


def _section(parent: Section, *names: str) -> Section:
    """Returns the first of these sections that has entries. Isaac Lab dumps unset ones as `{}`."""
    for name in names:
        if isinstance(parent.get(name), dict) and parent[name]:
            return parent[name]
    return {}


def _listed(section: Section, *names: str) -> list[str] | None:
    for name in names:
        value = section.get(name)
        if isinstance(value, list) and value and all(isinstance(x, str) for x in value):
            return value
    return None


def _text(section: Section, name: str) -> str | None:
    value = section.get(name)
    if not value or value in ("null", "~", "None"):
        return None
    if not isinstance(value, str):
        raise UsageError(f"in the {FILE} beside it, {name} is no name. {TO_ONNX}")
    return value


def _activation(section: Section, name: str) -> str | None:
    value = _text(section, name)
    return value and _BRAX_NAMES.get(value.lower(), value.lower())


def _foreign_class(model: Section) -> str | None:
    for part, plain in _PLAIN_CLASSES.items():
        name = _text(_section(model, part), "class_name")
        if name and re.split("[.:]", name)[-1] != plain:
            return name
    return None
