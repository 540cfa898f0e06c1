"""Loading a saved policy into a network whose observations have more entries."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from ppo_freeze.errors import UsageError
from ppo_freeze.networks.normalizer import Key, by_key
from ppo_freeze.networks.policy import Network
from ppo_freeze.networks.wider import Columns
from ppo_freeze.params.load import Fit, load_into
from ppo_freeze.params.tree import PPONetworkParams, leaves_of
from ppo_freeze.sim.legged.observation import Observer

_TRIAL_ROWS = 4


class Grown(NamedTuple):
    """A flat array that has more entries than it had."""

    old: np.ndarray  # where the old entries now are, in rising order
    size: int

    @property
    def new(self) -> np.ndarray:
        return np.delete(np.arange(self.size), self.old)

    def padded(self, value: np.ndarray, blank: float, offset: int = 0, axis: int = 0) -> np.ndarray:
        """Returns an array whose old entries begin at `offset`, with `blank` for each new one."""
        return np.insert(value, offset + np.searchsorted(self.old, self.new), blank, axis)


Growth = Mapping[Key, Grown]


def columns_in(observer: Observer | None) -> Columns:
    """Returns what finds a narrower policy's entries: the first, unless they are a history's."""

    def columns(key: Key, size: int) -> list[int] | None:
        if observer is None or observer.length == 1 or key != "state":
            return None
        return observer.columns_of(size)

    return columns


def has_grown(then: Any, now: Any) -> bool:
    """Returns whether the shapes are those of a flat array that has grown."""
    flat = all(isinstance(shape, tuple) and len(shape) == 1 for shape in (then, now))
    return flat and then < now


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
        alike = [grown for grown in growth.values() if len(grown.new) == gains.sum()]
        if np.count_nonzero(gains) != 1 or not alike:
            return value
        axis = int(gains.argmax())
        size = value.shape[axis]
        blank = 0 if target.is_weight else 1  # a scale, such as a deviation, must not become zero
        fitting = [grown for grown in alike if len(grown.old) <= size]
        if not fitting:  # the layer reads only the entries of an earlier widening
            return np.insert(value, [size] * gains[axis], blank, axis)
        grown = max(fitting, key=lambda grown: len(grown.old))
        offset = 0 if first.get(target.path[0], True) else size - len(grown.old)
        return grown.padded(value, blank, offset, axis)

    return pad


def _ignores(
    network: Network, statistics: Any, variables: Any, shapes: Any, growth: Growth
) -> bool:
    random = np.random.default_rng(0)
    obs = jax.tree.map(
        lambda x: random.uniform(0, 1, (_TRIAL_ROWS, *x.shape)).astype(x.dtype), shapes
    )
    other = jax.tree.map(np.array, obs)
    for key, grown in growth.items():
        by_key(other)[key][:, grown.new] += 1
    step = jax.jit(network.first_step)
    outputs = (jax.tree.leaves(step(statistics, variables, x)) for x in (obs, other))
    return all(np.array_equal(a, b, equal_nan=True) for a, b in zip(*outputs, strict=True))


def wider_statistics(saved: list[Any], grown: Grown, hold: bool) -> list[np.ndarray]:
    """Returns a mean, deviation, sum of squares and count, in which the new entries are fresh."""
    mean, std, sums, count = saved
    counts = np.full(len(mean), np.inf if hold else count, np.float32)
    pairs = zip((mean, std, sums, counts), (0, 1, 0, 0), strict=True)
    return [grown.padded(np.asarray(x), blank) for x, blank in pairs]
