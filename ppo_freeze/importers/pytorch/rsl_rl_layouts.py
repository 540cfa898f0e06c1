"""Finding the actor and the critic in each layout that rsl_rl's checkpoints have had."""

import re
from collections.abc import Mapping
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
# rsl_rl 2 keeps its normalizers beside that dict.
_ACTOR_NORMALIZER = ("obs_norm_state_dict",)
_CRITIC_NORMALIZER = "critic_obs_norm_state_dict", "privileged_obs_norm_state_dict"
_STD, _LOG_STD = ("std", "distribution.std_param"), ("log_std", "distribution.log_std_param")
_LEAST_STD = 1e-6  # rsl_rl's own floor


class Network(NamedTuple):
    """An actor or a critic. Each part is empty if the network doesn't have it."""

    normalizer: Tensors  # `_mean`, `_std`, and in later versions `count`
    memory: Tensors  # the state dict of an LSTM or a GRU
    layers: list[tuple[torch.Tensor, torch.Tensor]]  # each linear layer's weight and bias
    log_std: torch.Tensor | None
    unknown: list[str]  # the keys that are none of these


def networks_in(checkpoint: Any) -> tuple[Network, Network]:
    """Returns the actor and the critic. A distillation's actor is its student."""
    saved = checkpoint if isinstance(checkpoint, Mapping) else {}
    actor = _tensors(saved, "actor_state_dict", "student_state_dict")
    critic = _tensors(saved, "critic_state_dict")
    for key, tensor in _tensors(saved, "model_state_dict").items():
        if _renamed(key, _CRITIC) != key:
            critic[_renamed(key, _CRITIC)] = tensor
        elif not re.match(_TEACHER, key):
            actor[_renamed(key, _ACTOR)] = tensor
    for tensors, names in ((actor, _ACTOR_NORMALIZER), (critic, _CRITIC_NORMALIZER)):
        tensors |= {f"obs_normalizer.{key}": x for key, x in _tensors(saved, *names).items()}
    if not any(key.startswith("mlp.") for key in actor):
        held = ", ".join(map(str, saved)) or f"a {type(checkpoint).__name__}"
        raise UsageError(f"it has no actor as rsl_rl saves one: it holds {held:.120}. {TO_ONNX}")
    return _network(actor), _network(critic)


def _tensors(saved: Mapping[Any, Any], *names: str) -> Tensors:
    """Returns the tensors in the first of the dicts `names` that was saved."""
    dicts = [saved[name] for name in names if isinstance(saved.get(name), Mapping)]
    return {
        str(key): x.detach().float() if x.is_floating_point() else x
        for key, x in (dicts[0].items() if dicts else ())
        if isinstance(x, torch.Tensor)
    }


def _renamed(key: str, prefixes: Mapping[str, str]) -> str:
    for old, new in prefixes.items():
        key = re.sub(f"^{old}", new, key)
    return key


def _network(tensors: Tensors) -> Network:
    left = dict(tensors)

    def take(prefix: str) -> Tensors:
        return {
            key.removeprefix(prefix): left.pop(key) for key in tensors if key.startswith(prefix)
        }

    layers: list[tuple[torch.Tensor, torch.Tensor]] = []
    while True:  # an activation lies between each two layers, so they have the even numbers
        weight, bias = (f"mlp.{2 * len(layers)}.{name}" for name in ("weight", "bias"))
        if not (weight in left and bias in left and left[weight].ndim == 2):
            break
        layers.append((left.pop(weight), left.pop(bias)))
    noises = [left.pop(key).abs().clamp(min=_LEAST_STD).log() for key in _STD if key in left]
    noises += [left.pop(key) for key in _LOG_STD if key in left]
    normalizer, memory = take("obs_normalizer."), take("rnn.rnn.")
    return Network(normalizer, memory, layers, next(iter(noises), None), list(left))
