"""rsl_rl's actor, made again from its tensors as a torch module that can be exported."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from ppo_freeze.importers.pytorch.convert import Carried
from ppo_freeze.importers.pytorch.rsl_rl_layouts import Network, Tensors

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


class Actor(torch.nn.Module):
    """A module from `(obs, *state)` to `(actions, *state)`, named as Isaac Lab exports it."""

    def __init__(self, network: Network, activation: str, last_activation: str) -> None:
        super().__init__()
        self.network = network
        self.activation, self.last_activation = (
            ACTIVATIONS[activation],
            ACTIVATIONS[last_activation],
        )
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
            sequence, after = self.memory(x.unsqueeze(0), state if len(state) > 1 else state[0])
            x, state = sequence.squeeze(0), after if len(state) > 1 else (after,)
        *hidden, head = self.network.layers
        for layer in hidden:
            x = self.activation(functional.linear(x, *layer))
        return self.last_activation(functional.linear(x, *head)), *state


def _memory(tensors: Tensors) -> Any:
    """Returns the LSTM or the GRU that has these weights. They differ in their number of gates."""
    gates, size = tensors["weight_hh_l0"].shape
    kind = torch.nn.LSTM if gates == 4 * size else torch.nn.GRU
    layers = sum(key.startswith("weight_hh") for key in tensors)
    memory = kind(tensors["weight_ih_l0"].shape[1], size, layers, device="meta")
    memory.load_state_dict(tensors, assign=True)
    return memory
