"""What rsl_rl leaves on disk: its checkpoints, in each of their layouts, and `params/agent.yaml`.

Isaac Lab and mjlab write that file. It is the only record of the steps that have no weights.
"""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import yaml

from ppo_freeze.errors import UsageError, refusing
from ppo_freeze.importers.imported import TO_ONNX

Tensors = dict[str, torch.Tensor]

# Up to rsl_rl 3 one dict holds both networks. These are its prefixes, and their later forms.
_ACTOR = {
    r"(actor|student)\.": "mlp.",
    r"(actor|student)_obs_normalizer\.": "obs_normalizer.",
    r"memory_[as]\.": "rnn.",
}
_CRITIC = {
    r"critic\.": "mlp.",
    r"critic_obs_normalizer\.": "obs_normalizer.",
    r"memory_c\.": "rnn.",
}
_TEACHER = r"teacher(_obs_normalizer)?\.|memory_t\."
# The checkpoint's entries that hold a part of one network, and that part's prefix.
# rsl_rl 2 and its forks keep the normalizers beside the networks.
_ACTOR_ENTRIES = {
    "actor_state_dict": "",
    "student_state_dict": "",
    "obs_norm_state_dict": "obs_normalizer.",
    "actor_obs_norm_state_dict": "obs_normalizer.",
}
_CRITIC_ENTRIES = {
    "critic_state_dict": "",
    "critic_obs_norm_state_dict": "obs_normalizer.",
    "privileged_obs_norm_state_dict": "obs_normalizer.",
}
# The entries that only training uses, such as an exploration bonus or a motion prior.
_FOR_TRAINING = (
    r"iter|infos|.*(optimizer|scheduler).*|(rnd|teacher|discriminator|amp|reward|return)(_.*)?"
)
_STATISTICS = "_mean", "_std", "_var", "count"
_STD, _LOG_STD = ("std", "distribution.std_param"), ("log_std", "distribution.log_std_param")
_LEAST_STD = 1e-6  # rsl_rl's own floor

SETTINGS_FILE = "params/agent.yaml"
USUAL_ACTIVATION = "elu"
_MAX_SETTINGS_BYTES = 2**20
_BRAX_NAMES = {"lrelu": "leaky_relu", "crelu": "celu", "identity": "linear", "silu": "swish"}
_PLAIN_CLASSES = {"network_cfg": "MLP", "distribution_cfg": "GaussianDistribution"}

Section = Mapping[str, Any]  # whose scalars are all text


class Network(NamedTuple):
    """An actor or a critic. Each part is empty if the network doesn't have it."""

    normalizer: Tensors  # `_mean`, `_std`, `_var`, and in later versions `count`
    memory: Tensors  # the state dict of an LSTM or a GRU
    layers: list[tuple[torch.Tensor, torch.Tensor]]  # each linear layer's weight and bias
    log_std: torch.Tensor | None
    unknown: list[str]  # the keys that are none of these


def networks_in(checkpoint: Any) -> tuple[Network, Network]:
    """Returns the actor and the critic. A distillation's actor is its student.

    A tensor that we can't place is among the actor's `unknown`, since it may shape the action.
    """
    saved = checkpoint if isinstance(checkpoint, Mapping) else {}
    actor, critic = _Parts(), _Parts()
    for entry, value in saved.items():
        if entry == "model_state_dict":
            for key, tensor in _items(value):
                if _renamed(key, _CRITIC) != key:
                    critic.add(_renamed(key, _CRITIC), tensor, key)
                elif not re.match(_TEACHER, key):
                    actor.add(_renamed(key, _ACTOR), tensor, key)
        elif entry in _ACTOR_ENTRIES | _CRITIC_ENTRIES:
            owner = actor if entry in _ACTOR_ENTRIES else critic
            prefix = (_ACTOR_ENTRIES | _CRITIC_ENTRIES)[entry]
            for key, tensor in _items(value):
                owner.add(prefix + key, tensor, f"{entry}.{key}")
        elif not re.fullmatch(_FOR_TRAINING, str(entry)) and _has_tensors(value):
            owner = critic if str(entry).startswith("critic_") else actor
            owner.unknown.append(str(entry))
    if not any(key.startswith("mlp.") for key in actor.tensors):
        held = ", ".join(map(str, saved)) or f"a {type(checkpoint).__name__}"
        raise UsageError(f"it has no actor as rsl_rl saves one: it holds {held:.120}. {TO_ONNX}")
    return _network(actor), _network(critic)


class _Parts:
    """A network's tensors, under the keys that they have from rsl_rl 4 on."""

    def __init__(self) -> None:
        self.tensors: Tensors = {}
        self.unknown: list[str] = []

    def add(self, key: str, value: Any, saved_as: str) -> None:
        """Takes a tensor. Anything else is unknown, and so is a second value for one key."""
        if not isinstance(value, torch.Tensor):
            self.unknown.append(saved_as)
            return
        tensor = value.detach().float() if value.is_floating_point() else value
        if key in self.tensors and not self.tensors[key].equal(tensor):
            self.unknown.append(f"a second {key} in {saved_as}")
        self.tensors[key] = tensor


def _items(state_dict: Any) -> list[tuple[str, Any]]:
    return [(str(key), x) for key, x in (state_dict or {}).items()]


def _has_tensors(value: Any) -> bool:
    pending = [value]
    seen = set()
    while pending:
        each = pending.pop()
        if isinstance(each, torch.Tensor):
            return True
        if isinstance(each, Mapping | list | tuple) and id(each) not in seen:
            seen.add(id(each))  # a pickle may hold one list many times, or inside itself
            pending.extend(each.values() if isinstance(each, Mapping) else each)
    return False


def _renamed(key: str, prefixes: Mapping[str, str]) -> str:
    for old, new in prefixes.items():
        key = re.sub(f"^{old}", new, key)
    return key


def _network(parts: _Parts) -> Network:
    left = dict(parts.tensors)

    def take(prefix: str, keys: Iterable[str]) -> Tensors:
        return {key.removeprefix(prefix): left.pop(key) for key in keys if key in left}

    layers: list[tuple[torch.Tensor, torch.Tensor]] = []
    while True:  # an activation lies between each two layers, so they have the even numbers
        weight, bias = (f"mlp.{2 * len(layers)}.{name}" for name in ("weight", "bias"))
        if not (weight in left and bias in left and left[weight].ndim == 2):
            break
        layers.append((left.pop(weight), left.pop(bias)))
    noises = [left.pop(key).abs().clamp(min=_LEAST_STD).log() for key in _STD if key in left]
    noises += [left.pop(key) for key in _LOG_STD if key in left]
    normalizer = {}
    if {"obs_normalizer._mean", "obs_normalizer._std"} <= left.keys():
        normalizer = take("obs_normalizer.", [f"obs_normalizer.{key}" for key in _STATISTICS])
    memory = take("rnn.rnn.", [key for key in left if key.startswith("rnn.rnn.")])
    return Network(normalizer, memory, layers, next(iter(noises), None), [*parts.unknown, *left])


class Settings(NamedTuple):
    """What is recorded of an actor or a critic. Each field is None or empty if it is not."""

    activation: str | None = None
    last_activation: str | None = None
    hidden_sizes: list[int] | None = None  # -1 stands for the size of the input
    obs_keys: list[str] | None = None
    foreign_class: str | None = None  # one that it is made of, and that we can't make again


def settings_beside(checkpoint: Path) -> tuple[Settings, Settings]:
    """Returns the actor's and the critic's settings. A distillation's actor is its student."""
    paths = [folder / SETTINGS_FILE for folder in (checkpoint.parent, checkpoint.resolve().parent)]
    path = next(filter(Path.is_file, paths), None)
    if path is None:
        return Settings(), Settings()
    if path.stat().st_size > _MAX_SETTINGS_BYTES:
        raise UsageError(
            f"the {SETTINGS_FILE} beside it is past the limit of {_MAX_SETTINGS_BYTES >> 20} MiB"
        )
    with refusing(f"the {SETTINGS_FILE} beside it can't be read"):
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
        raise UsageError(f"in the {SETTINGS_FILE} beside it, {name} is no name. {TO_ONNX}")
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
