"""A checkpoint of rsl_rl as a base policy, with its action noise and its critic."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from ppo_freeze.errors import UsageError, refusing, unknown, warn
from ppo_freeze.importers.imported import TO_ONNX, Imported, from_graph, reading
from ppo_freeze.importers.pytorch.convert import Carried, as_graph, check_against_torch, inference
from ppo_freeze.importers.pytorch.rsl_rl_files import (
    SETTINGS_FILE,
    USUAL_ACTIVATION,
    Network,
    Settings,
    Tensors,
    networks_in,
    settings_beside,
)
from ppo_freeze.importers.pytorch.safe_loading import load_checkpoint
from ppo_freeze.onnx.spec import GraphSpec
from ppo_freeze.params.tree import Tree

STD_OFFSET = 0.01  # what rsl_rl's normalizer adds to the deviation before it divides

# Those that rsl_rl offers, under Brax's names.
ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "elu": functional.elu,
    "selu": functional.selu,
    "celu": functional.celu,
    "relu": functional.relu,
    "leaky_relu": functional.leaky_relu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "softplus": functional.softplus,
    "gelu": functional.gelu,
    "swish": functional.silu,
    "mish": functional.mish,
    "linear": lambda x: x,
}


def read(path: Path, assume: Mapping[str, Any]) -> Imported:
    """Returns the actor as a graph with `Noise_0`, and the critic as Brax's value MLP."""
    takes = ("activation", "last_activation", "critic", "policy_obs_key")
    with reading(path, assume, takes), refusing("its tensors don't fit together"):
        actor, critic = networks_in(load_checkpoint(path))
        recorded, of_critic = settings_beside(path)
        _check_plain(actor, recorded)
        activation, last_activation = _activations(recorded, assume, path)
        spec, variables = _graph_of(actor, activation, last_activation)
        spec = dataclasses.replace(spec, trained_keys=recorded.obs_keys)
        assumed = {} if activation == recorded.activation else {"activation": activation}
        imported = from_graph(spec, variables, assume, assumed)
        if not assume.get("critic", True):
            return imported
        if of_critic.activation == recorded.activation or not of_critic.activation:
            of_critic = of_critic._replace(activation=activation)
        flaw = _flaw_of(critic, of_critic)
        if not flaw:
            return _with_critic(imported, critic, of_critic, "critic" in assume)
    if critic.layers or critic.unknown:
        warn(f"the critic of {path} {flaw}, so it is left out")
    return imported


def _check_plain(actor: Network, recorded: Settings) -> None:
    """Raises unless the actor has only rsl_rl's plain parts, and the settings are its own."""
    if foreign := ", ".join(actor.unknown) or recorded.foreign_class:
        raise UsageError(
            f"its actor has {foreign:.120}, which rsl_rl's plain networks lack. {TO_ONNX}"
        )
    sizes = [len(bias) for _, bias in actor.layers[:-1]]
    inputs = actor.layers[0][0].shape[1]
    theirs = [inputs if size == -1 else size for size in recorded.hidden_sizes or sizes]
    if theirs != sizes:
        raise UsageError(
            f"its actor has the hidden layers {sizes}, but the {SETTINGS_FILE} beside it has "
            f"{theirs!s:.120}, so it is another run's. Move one of them away"
        )


def _activations(recorded: Settings, assume: Mapping[str, Any], path: Path) -> list[str]:
    """Returns the actor's hidden and last activations: as assumed, as recorded, or the usual."""
    names = []
    for setting, usual in (("activation", USUAL_ACTIVATION), ("last_activation", "linear")):
        theirs = getattr(recorded, setting)
        name = assume.get(setting, theirs or usual)
        if name not in ACTIVATIONS:
            source = "`assume`" if setting in assume else f"in the {SETTINGS_FILE} beside it"
            raise UsageError(f"{source}: {unknown('activation', name[:80], ACTIVATIONS)}")
        if theirs and name != theirs:
            warn(
                f"`assume`: {path} gets {setting}={name}, "
                f"though its {SETTINGS_FILE} says {theirs:.80}"
            )
        names.append(name)
    return names


def _graph_of(network: Network, activation: str, last_activation: str) -> tuple[GraphSpec, Tree]:
    if network.log_std is None:  # the last layer gives more than the actions then
        raise UsageError(f"it has no std, so its actor is no plain Gaussian one. {TO_ONNX}")
    actor = _Actor(network, activation, last_activation).eval()
    state = [each.initial for each in actor.carried]
    with inference():
        size = actor(actor.example, *state)[0].numel()
    log_std = np.broadcast_to(network.log_std.numpy().ravel(), size).copy()
    if not np.isfinite(log_std).all():
        raise UsageError("its std holds NaNs or infinities")
    spec, variables = as_graph(actor, actor.example, actor.carried)

    def act(obs: torch.Tensor) -> torch.Tensor:
        action, *state[:] = actor(obs, *state)
        return action

    check_against_torch(spec, variables, act, actor.example)
    return spec, variables | {"params": variables["params"] | {"Noise_0": {"log_std": log_std}}}


def _flaw_of(critic: Network, settings: Settings) -> str:
    """Returns why the critic is not Brax's value MLP, or nothing if it is."""
    if critic.memory:
        return "is recurrent"
    if critic.unknown or not critic.layers or settings.foreign_class:
        return "is no plain MLP"
    if settings.activation not in ACTIVATIONS or settings.last_activation not in (None, "linear"):
        return "has other activations than a plain MLP"
    widths = [critic.layers[0][0].shape[1], *(len(bias) for _, bias in critic.layers)]
    shapes = [weight.shape for weight, _ in critic.layers]
    statistics = [critic.normalizer[key] for key in ("_mean", "_std") if critic.normalizer]
    if widths[-1] != 1 or shapes != list(zip(widths[1:], widths, strict=False)):
        return "is no plain MLP with one output"
    if any(x.numel() != widths[0] for x in statistics):
        return "doesn't fit its normalizer"
    tensors = [*statistics, *(x for layer in critic.layers for x in layer)]
    if not all(x.isfinite().all() for x in tensors):
        return "holds NaNs or infinities"
    return ""


def _with_critic(imported: Imported, critic: Network, settings: Settings, asked: bool) -> Imported:
    layers = {
        f"hidden_{i}": {"kernel": weight.numpy().T.copy(), "bias": bias.numpy()}
        for i, (weight, bias) in enumerate(critic.layers)
    }
    size = critic.layers[0][0].shape[1]
    spec = {
        "sizes": [len(bias) for _, bias in critic.layers[:-1]],
        "activation": settings.activation,
        "mean": [0.0] * size,
        "std": [1.0] * size,
    }
    if saved := critic.normalizer:
        spec["mean"] = saved["_mean"].ravel().tolist()
        spec["std"] = (saved["_std"].ravel() + STD_OFFSET).tolist()
    options = imported.description.options | {"imported_critic": spec}
    return Imported(
        imported.weights._replace(value={"params": layers}),
        dataclasses.replace(imported.description, options=options),
        imported.assumed | ({} if asked else {"critic": True}),
    )


class _Actor(torch.nn.Module):
    """rsl_rl's actor, made again from its tensors so that it can be exported.

    It goes from `(obs, *state)` to `(actions, *state)`, with the names that Isaac Lab exports.
    """

    def __init__(self, network: Network, activation: str, last_activation: str) -> None:
        super().__init__()
        self.network = network
        self.activation = ACTIVATIONS[activation]
        self.last_activation = ACTIVATIONS[last_activation]
        self.memory = _memory(network.memory) if network.memory else None
        self.example = torch.zeros(1, network.layers[0][0].shape[1])
        self.carried: list[Carried] = []
        if self.memory:
            self.example = torch.zeros(1, self.memory.input_size)
            zeros = torch.zeros(self.memory.num_layers, 1, self.memory.hidden_size)
            parts = "hc" if isinstance(self.memory, torch.nn.LSTM) else "h"
            self.carried = [Carried(f"{part}_in", f"{part}_out", zeros) for part in parts]

    def forward(self, x: torch.Tensor, *state: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if statistics := self.network.normalizer:
            x = (x - statistics["_mean"]) / (statistics["_std"] + STD_OFFSET)
        if self.memory:
            is_lstm = len(state) > 1  # a GRU takes and gives its one state bare
            sequence, after = self.memory(x.unsqueeze(0), state if is_lstm else state[0])
            x = sequence.squeeze(0)
            state = after if is_lstm else (after,)
        *hidden, head = self.network.layers
        for layer in hidden:
            x = self.activation(functional.linear(x, *layer))
        return self.last_activation(functional.linear(x, *head)), *state


def _memory(tensors: Tensors) -> torch.nn.RNNBase:
    """Returns the LSTM or the GRU that has these weights. They differ in their number of gates."""
    gates, size = tensors["weight_hh_l0"].shape
    kind = torch.nn.LSTM if gates == 4 * size else torch.nn.GRU
    layers = sum(key.startswith("weight_hh") for key in tensors)
    memory = kind(tensors["weight_ih_l0"].shape[1], size, layers, device="meta")
    memory.load_state_dict(tensors, assign=True)
    return memory
