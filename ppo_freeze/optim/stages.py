"""Staged unfreezing: what trains from which step, and an optimizer's state from stage to stage."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import jax
import numpy as np

from ppo_freeze.errors import UsageError, warn
from ppo_freeze.optim.step import GradientStep, StepState
from ppo_freeze.params.select import select
from ppo_freeze.params.tree import Tree, weights_of

_ADAM_B2 = 0.999


class Stage(NamedTuple):
    first_step: int
    step: GradientStep


def make_stages(
    make_step: Callable[[list[str]], GradientStep],
    params: Tree,
    freeze: Iterable[str],
    unfreeze: Mapping[str, int],
) -> list[Stage]:
    """Returns the stages.

    A module in `unfreeze` is frozen until its step, whether or not it is in `freeze`.
    """
    weights = weights_of(params)
    joins: dict[str, float] = dict.fromkeys(select(params, freeze, "freeze"), math.inf)
    selected = {name: select(params, [name], "unfreeze") for name in unfreeze}
    for name in sorted(unfreeze, key=unfreeze.__getitem__, reverse=True):  # the earliest wins
        joins |= dict.fromkeys(selected[name], unfreeze[name])
    stages = []
    for first in sorted({0, *unfreeze.values()}):
        frozen = [leaf.name for leaf in weights if joins.get(leaf.name, 0) > first]
        stages.append(Stage(first, make_step(frozen)))
    for name, leaves in selected.items():
        if leaves.isdisjoint(stages[-1].step.trainable):
            raise UsageError(
                f"`unfreeze`: `optimizer` never moves {name}. Give it a label that trains; "
                "it is frozen until its step all the same"
            )
    return stages


def carried_over(old: StepState, fresh: StepState) -> StepState:
    """Returns `fresh`, with each leaf that `old` has at the same path: moments, and step counts
    too.
    """
    left = {path: x for path, x in jax.tree.leaves_with_path(old) if np.size(x)}

    def leaf(path: jax.tree_util.KeyPath, x: jax.Array) -> jax.Array:
        return left.pop(path) if path in left and np.shape(left[path]) == np.shape(x) else x

    state = jax.tree.map_with_path(leaf, fresh)
    if left:
        warn("`unfreeze`: part of the optimizer's state isn't kept by weight, so it starts afresh")
    return state


def easing(updates: int) -> float:
    """Returns the factor on Adam's updates of a module, so many gradient steps after it was
    unfrozen.

    It joins an optimizer whose step count is already high, so Adam doesn't correct its empty
    second moment, and would step up to six times too far. This is that correction.
    """
    return math.sqrt(1 - _ADAM_B2 ** (updates + 1))
