"""Loading a saved policy into a network whose observations have more entries, at their end."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ppo_freeze.errors import UsageError
from ppo_freeze.networks.normalizer import Key, by_key
from ppo_freeze.networks.policy import Network
from ppo_freeze.params.load import Fit, load_into
from ppo_freeze.params.tree import PPONetworkParams, leaves_of

Growth = Mapping[Key, tuple[int, int]]  # the old and the new size of each key that has grown
_TRIAL_ROWS = 4


def growth_of(then: Any, now: Any) -> tuple[int, int] | None:
    """Returns both sizes, if the shapes are those of a flat array that has grown."""
    flat = all(isinstance(shape, tuple) and len(shape) == 1 for shape in (then, now))
    return (then[0], now[0]) if flat and then < now else None


def zero_rows(
    networks: Any,
    statistics: Any,
    params: PPONetworkParams,
    saved: PPONetworkParams,
    modules: Mapping[str, str] | None,
    shapes: Any,
    growth: Growth,
) -> Fit:
    """Returns what gives each saved weight zeros for the new entries.

    A layer reads the observation first or last among its inputs. Each is tried, and the right one
    is that under which the new entries change nothing.
    """
    blank = jax.tree.unflatten(
        jax.tree.structure(params),
        [np.zeros_like(x.value) if x.is_weight else x.value for x in leaves_of(params)],
    )
    first: dict[str, bool] = {}
    for root in ("policy", "value"):
        network = Network(getattr(networks, f"{root}_network"))
        for first[root] in (True, False):
            loaded = load_into(blank, saved, modules, _padding(growth, first)).tree
            if _ignores(network, statistics, getattr(loaded, root), shapes, growth):
                break
        else:
            remedy = ". With `restore_value_fn` false, it starts fresh" * (root == "value")
            raise UsageError(
                f"`widen` can't make the {root} network ignore the new entries at first, since "
                f"they don't go straight into a dense layer{remedy}"
            )
    return _padding(growth, first)


def _padding(growth: Growth, first: Mapping[str, bool]) -> Fit:
    def pad(value: np.ndarray, target: Any) -> np.ndarray:
        if np.ndim(value) != np.ndim(target.value):
            return value
        gains = np.subtract(np.shape(target.value), np.shape(value))
        olds = [old for old, new in growth.values() if new - old == gains.sum()]
        if np.count_nonzero(gains) != 1 or not olds:
            return value
        axis = int(gains.argmax())
        size = value.shape[axis]
        at = max((x for x in olds if x <= size), default=size)
        at = at if first.get(target.path[0], True) else size
        # A scale, such as a clone's deviation, must not become zero.
        return np.insert(value, [at] * gains[axis], 0 if target.is_weight else 1, axis)

    return pad


def _ignores(
    network: Network, statistics: Any, variables: Any, shapes: Any, growth: Growth
) -> bool:
    random = np.random.default_rng(0)
    obs = jax.tree.map(
        lambda x: random.uniform(0, 1, (_TRIAL_ROWS, *x.shape)).astype(x.dtype), shapes
    )
    other = jax.tree.map(np.array, obs)
    for key, (old, _) in growth.items():
        by_key(other)[key][:, old:] += 1
    step = jax.jit(network.first_step)
    outputs = (jax.tree.leaves(step(statistics, variables, x)) for x in (obs, other))
    return all(np.array_equal(a, b, equal_nan=True) for a, b in zip(*outputs, strict=True))


def wider_statistics(saved: list[Any], size: int, hold: bool) -> list[np.ndarray]:
    """Returns a mean, deviation, sum of squares and count, with fresh entries up to `size`."""
    mean, std, sums, count = saved
    counts = np.full(len(mean), np.inf if hold else count, np.float32)
    pairs = zip((mean, std, sums, counts), (0, 1, 0, 0), strict=True)
    return [np.pad(x, (0, size - len(x)), constant_values=blank) for x, blank in pairs]
