"""Finding the actor and the critic in each layout that rsl_rl's checkpoints have had."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from ppo_freeze.errors import UsageError
from ppo_freeze.importers.sniffing import TO_ONNX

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
    pending, seen = [value], set()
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
