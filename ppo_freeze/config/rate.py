"""An optimizer that waits for its learning rate. This file imports nothing slow."""

from collections.abc import Callable
from typing import Any, NamedTuple


class AtLearningRate(NamedTuple):
    """An optimizer that is made once the run's `learning_rate` is known."""

    make: Callable[[Any], Any]
