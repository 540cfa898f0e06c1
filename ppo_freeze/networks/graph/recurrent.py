"""The recurrent operators, unrolled over a sequence of fixed length into plain products."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ppo_freeze.networks.graph.moves import integers

MAX_STEPS = 1000  # each is traced and compiled

Memory = tuple[Any, ...]  # the hidden state, and for an LSTM the cell state
# From the input's projection, the memory, the recurrent kernel and its bias, to the next memory.
Cell = Callable[[Any, Memory, Any, Any], Memory]


def as_kernel(weights: Any) -> Any:
    """Returns ONNX's [directions, gates, inputs] as [inputs, all gates], as flax has it."""
    return weights.reshape(-1, weights.shape[-1]).T if weights.ndim == 3 else weights


def _lstm_cell(projected: Any, memory: Memory, kernel: Any, bias: Any) -> Memory:
    hidden, cell = memory
    admit, emit, keep, candidate = jnp.split(projected + hidden @ kernel + bias, 4, axis=-1)
    cell = jax.nn.sigmoid(keep) * cell + jax.nn.sigmoid(admit) * jnp.tanh(candidate)
    return jax.nn.sigmoid(emit) * jnp.tanh(cell), cell


def _gru_cell(linear_before_reset: int) -> Cell:
    def cell(projected: Any, memory: Memory, kernel: Any, bias: Any) -> Memory:
        (hidden,), cut = memory, 2 * len(kernel)
        gates = jax.nn.sigmoid(projected[:, :cut] + hidden @ kernel[:, :cut] + bias[:cut])
        keep, reset = jnp.split(gates, 2, axis=-1)
        if linear_before_reset:
            recalled = reset * (hidden @ kernel[:, cut:] + bias[cut:])
        else:
            recalled = (reset * hidden) @ kernel[:, cut:] + bias[cut:]
        return ((1 - keep) * jnp.tanh(projected[:, cut:] + recalled) + keep * hidden,)

    return cell


def _unrolled(
    cell: Cell,
    usual_activations: list[str],
    x: Any,
    weights: tuple[Any, Any, Any],
    lengths: Any,
    start: Memory,
    hidden_size: int = 0,
    direction: str = "forward",
    layout: int = 0,
    activations: Sequence[str] = (),
    **others: Any,
) -> tuple[Any, ...]:
    """Returns the hidden state of every step, and then each part of the last step's memory."""
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    if activations and list(activations) != usual_activations * len(backwards):
        raise ValueError(f"its activations are {', '.join(activations)}, not the usual ones")
    for name in (name for name, value in others.items() if value):
        raise ValueError(f"it has {name}, which is not supported")
    if layout:
        x, start = x.swapaxes(0, 1), tuple(s if s is None else s.swapaxes(0, 1) for s in start)
    if len(x) > MAX_STEPS or set(integers(lengths)) - {len(x)}:
        raise ValueError(f"its sequences must be whole, and of at most {MAX_STEPS} steps")

    kernels, recurrent = (jnp.split(as_kernel(w), len(backwards), axis=1) for w in weights[:2])
    shape = len(backwards), 2, kernels[0].shape[1]
    biases = jnp.zeros(shape, x.dtype) if weights[2] is None else weights[2].reshape(shape)
    zeros = jnp.zeros((x.shape[1], len(recurrent[0])), x.dtype)
    sequences, ends = [], []
    for i, backward in enumerate(backwards):
        projected, hidden = x @ kernels[i] + biases[i, 0], {}
        memory = tuple(zeros if part is None else part[i] for part in start)
        for step in sorted(range(len(x)), reverse=backward):
            memory = cell(projected[step], memory, recurrent[i], biases[i, 1])
            hidden[step] = memory[0]
        sequences.append(jnp.stack([hidden[step] for step in range(len(x))]))
        ends.append(memory)
    sequence = jnp.stack(sequences, axis=1)
    last = [jnp.stack(parts, axis=layout) for parts in zip(*ends, strict=True)]
    return sequence.transpose(2, 0, 1, 3) if layout else sequence, *last


def _lstm(
    x: Any,
    kernel: Any,
    recurrent_kernel: Any,
    bias: Any = None,
    lengths: Any = None,
    hidden: Any = None,
    cell: Any = None,
    peepholes: Any = None,
    **settings: Any,
) -> tuple[Any, ...]:
    weights, activations = (kernel, recurrent_kernel, bias), ["Sigmoid", "Tanh", "Tanh"]
    settings["peepholes"] = peepholes is not None
    return _unrolled(_lstm_cell, activations, x, weights, lengths, (hidden, cell), **settings)


def _gru(
    x: Any,
    kernel: Any,
    recurrent_kernel: Any,
    bias: Any = None,
    lengths: Any = None,
    hidden: Any = None,
    linear_before_reset: int = 0,
    **settings: Any,
) -> tuple[Any, ...]:
    cell, weights = _gru_cell(linear_before_reset), (kernel, recurrent_kernel, bias)
    return _unrolled(cell, ["Sigmoid", "Tanh"], x, weights, lengths, (hidden,), **settings)


OPERATORS: dict[str, Callable[..., Any]] = {"LSTM": _lstm, "GRU": _gru}
