"""The options of cloning. This file imports nothing slow, because `--help` reads it."""

import dataclasses
from typing import Any

from ppo_freeze.config import kinds, references
from ppo_freeze.config.kinds import integer, real, text
from ppo_freeze.config.options import Options, option
from ppo_freeze.errors import UsageError


@dataclasses.dataclass(frozen=True)
class Cloning(Options):
    """Cloning"""

    demos: str | None = option(None, text, "an npz, HDF5 or CSV file, or a folder of episodes")
    out: str | None = option(None, text, "a new folder for the clone")
    obs_key: str = option(
        "state", kinds.text_list, "which of several observations it reads; a,b joins two"
    )
    sample_weights: str = option(
        "auto", text, "the array or column that weights the steps, or none; auto finds `weights`"
    )
    encoder_sizes: tuple[int, ...] = option(
        (128, 128), kinds.listed(integer(1, 2**16)), "the layers of Encoder_0"
    )
    activation: str = option("swish", text, "swish, relu, tanh, elu, ...")
    init_from: str | None = option(None, text, "a base or an MLP to start from, with its shape")
    freeze: tuple[str, ...] = option((), kinds.listed(text), "modules that don't train, by name")
    optimizer: Any = option(
        None, references.optimizer, "an optax name or file.py:function; else Adam"
    )
    learning_rate: float = option(3e-3, real(above=True), "at first; it decays along a cosine")
    max_grad_norm: float | None = option(None, real(above=True), "clip the gradient to this norm")
    batch_size: int = option(256, integer(), "steps in a minibatch")
    epochs: int = option(50, integer(1, 1e6), "passes over the data, at most")
    validation_fraction: float = option(0.1, real(0, 0.9), "of the episodes; 0 turns it off")
    patience: int = option(10, integer(), "stop after this many epochs without a better validation")
    seed: int = option(0, integer(0, 2**32 - 1), "decides the split, the start and the order")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("demos", "out"):
            if not getattr(self, name):
                raise UsageError(f"`{name}` is needed, as in: bc --demos demos.npz --out runs/base")
