"""Loading a saved policy into a network whose observations have more entries."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np

from ppo_freeze.errors import UsageError
from ppo_freeze.networks.base import Columns
from ppo_freeze.networks.normalizer import KeyStatistics
from ppo_freeze.networks.observations import Key, ObservationSpec, Statistics, by_key
from ppo_freeze.networks.policy import Network
from ppo_freeze.params.load import Fit, load_into
from ppo_freeze.params.tree import Leaf, PPONetworkParams, Tree, leaves_of
from ppo_freeze.sim.legged.observation import Observer
from ppo_freeze.training.networks import Initialization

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


def has_grown(then: Tree, now: Tree) -> bool:
    """Returns whether the shapes are those of a flat array that has grown."""
    flat = all(isinstance(shape, tuple) and len(shape) == 1 for shape in (then, now))
    return flat and then < now


def zero_rows(
    initial: Initialization,
    saved: PPONetworkParams,
    modules: Mapping[str, str] | None,
    obs_spec: ObservationSpec,
    growth: Growth,
) -> Fit:
    """Returns what gives each saved weight zeros for the new entries.

    A layer reads the observation first or last among its inputs. Each is tried, and the right one
    is that under which the new entries change nothing.
    """
    zeros = [np.zeros_like(x.value) if x.is_weight else x.value for x in leaves_of(initial.params)]
    blank = jax.tree.unflatten(jax.tree.structure(initial.params), zeros)
    statistics = initial.normalizer.statistics
    first: dict[str, bool] = {}
    for root in ("policy", "value"):
        for comes_first in (True, False):
            first[root] = comes_first
            loaded = load_into(blank, saved, modules, _padding(growth, first)).tree
            if _ignores(initial.network(root), statistics, getattr(loaded, root), obs_spec, growth):
                break
        else:
            remedy = ". With `restore_value_fn` false, it starts fresh" if root == "value" else ""
            raise UsageError(
                f"`widen` can't make the {root} network ignore the new entries at first, since "
                f"they don't go straight into a dense layer{remedy}"
            )
    return _padding(growth, first)


def _padding(growth: Growth, first: Mapping[str, bool]) -> Fit:
    """Returns what pads a weight, given for each network whether its observation comes `first`."""

    def pad(value: np.ndarray, target: Leaf) -> np.ndarray:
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
    network: Network,
    statistics: Statistics,
    variables: Tree,
    obs_spec: ObservationSpec,
    growth: Growth,
) -> bool:
    """Returns whether the network gives the same output whatever the new entries are."""
    random = np.random.default_rng(0)
    obs = jax.tree.map(
        lambda x: random.uniform(0, 1, (_TRIAL_ROWS, *x.shape)).astype(x.dtype), obs_spec
    )
    other = jax.tree.map(np.array, obs)
    for key, grown in growth.items():
        by_key(other)[key][:, grown.new] += 1
    step = jax.jit(network.first_step)
    before = step(statistics, variables, obs)
    after = step(statistics, variables, other)
    same = jax.tree.map(functools.partial(np.array_equal, equal_nan=True), before, after)
    return jax.tree.all(same)


def wider_statistics(saved: KeyStatistics, grown: Grown, hold: bool) -> KeyStatistics:
    """Returns one array's statistics with fresh ones for its new entries."""
    counts = np.full(len(saved.mean), np.inf if hold else saved.counts, np.float32)
    return KeyStatistics(
        mean=grown.padded(np.asarray(saved.mean), 0),
        std=grown.padded(np.asarray(saved.std), 1),
        summed_variance=grown.padded(np.asarray(saved.summed_variance), 0),
        counts=grown.padded(counts, 0),
    )
