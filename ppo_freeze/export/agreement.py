"""Comparing an exported policy with the one that it was made from."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from ppo_freeze.errors import RunError
from ppo_freeze.export.controller import Controller
from ppo_freeze.onnx.graph import NamedArrays
from ppo_freeze.onnx.operators.basic import Array
from ppo_freeze.params.tree import CONSTANTS
from ppo_freeze.store.policy import SavedPolicy

BATCH_SIZES = 1, 64
STEPS = 50  # of a policy with memory, in which each of the two carries its own state on
_WIDEST = 3  # times the spread in training, so that squashing and clipping come into play

Step = Callable[[NamedArrays], Sequence[Array]]  # as `Controller.step`


def largest_difference(
    exported: Step,
    controller: Controller,
    saved: SavedPolicy,
    tolerance: float,
) -> float:
    """Returns how far the two's actions are apart. `tolerance` grows with actions beyond 1."""
    generator = np.random.default_rng(0)
    batches = []
    for size in BATCH_SIZES:
        shapes = {name: (size, *shape) for name, shape in controller.inputs.items()}
        obs = []
        for _ in range(STEPS if controller.states else 1):
            obs.append({k: draw(saved, k, shape, generator) for k, shape in shapes.items()})
        batches.append((size, obs, _actions(jax.jit(controller.step), controller, obs)))
    # Over all batches, since a lone action may be near zero while its rounding error is not.
    scale = np.abs(np.concatenate([expected for *_, expected in batches])).max(axis=0)
    if not np.isfinite(scale).all():
        raise RunError("the policy's own actions are not finite, so nothing was written")
    largest = 0.0
    for size, obs, expected in batches:
        difference = np.abs(_actions(exported, controller, obs) - expected)
        if not (difference <= tolerance * np.maximum(scale, 1)).all():
            raise RunError(
                f"the exported actions differ from the policy's by {difference.max():.1e} for a "
                f"batch of {size}, so nothing was written. `tolerance` is {tolerance:g}"
            )
        largest = max(largest, float(difference.max()))
    return largest


def _actions(step: Step, controller: Controller, obs: list[dict[str, np.ndarray]]) -> np.ndarray:
    """Returns the actions for a sequence of batches, one batch after the other."""
    size = len(next(iter(obs[0].values())))
    actions = []
    states: Sequence[Array] = [
        np.zeros((size, *shape), np.float32) for shape in controller.states.values()
    ]
    for now in obs:
        action, *states = step(now | dict(zip(controller.states, states, strict=True)))
        actions.append(np.asarray(action, np.float64).reshape(size, -1))
    return np.concatenate(actions)


def draw(
    saved: SavedPolicy, name: str, shape: tuple[int, ...], generator: np.random.Generator
) -> np.ndarray:
    """Returns a batch of raw observations for the input `name`, spread as they were in training."""
    if name.startswith("pixels/"):
        return generator.random(shape, np.float32)
    mean, std = _statistics(saved, name)
    spread = np.linspace(1, _WIDEST, shape[0]).reshape(-1, *[1] * (len(shape) - 1))
    return (mean + std * spread * generator.standard_normal(shape)).astype(np.float32)


def _statistics(saved: SavedPolicy, name: str) -> tuple[Any, Any]:
    """Returns the normalizer's mean and deviation, or if it has seen nothing, the base's own."""
    mean, std = saved.weights.normalizer.mean, saved.weights.normalizer.std
    keyed = isinstance(mean, Mapping)
    if keyed:
        mean = flatten_dict(mean, sep="/").get(name, 0)
        std = flatten_dict(std, sep="/").get(name, 1)
    unused = np.all(mean == 0) and np.all(std == 1)
    base = saved.description.base_spec
    if unused and base and "function" not in base and (not keyed or name == base["obs_key"]):
        if graph := saved.description.graph:
            is_flat = np.shape(mean) == (graph.observation_size,)
            found = graph.input_statistics(saved.weights.policy) if is_flat else None
            return found or (0, 1)
        own = saved.weights.policy[CONSTANTS]["Encoder_0"]
        return own["mean"], own["std"]
    return mean, std
