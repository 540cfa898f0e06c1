"""Finding the view of the weights that a user's optimizer was written for, and what it freezes."""

import json
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ppo_freeze.errors import UsageError, UsageTypeError, brief
from ppo_freeze.kinds import shown
from ppo_freeze.params.select import covering_paths, outline
from ppo_freeze.params.tree import PPONetworkParams, Tree, by_module, leaves_of, weights_of
from ppo_freeze.params.views import View, views_of


class Fit(NamedTuple):
    view: View
    still: frozenset[str]  # the leaves whose update is provably zero


def as_optimizer(optimizer: Any) -> optax.GradientTransformationExtraArgs:
    """The optimizer, able to ignore arguments it doesn't need. Anything else is an error."""
    methods = [getattr(optimizer, name, None) for name in ("init", "update")]
    if all(map(callable, methods)) and not isinstance(optimizer, type):
        return optax.with_extra_args_support(optimizer)
    if callable(optimizer):
        name = getattr(optimizer, "__name__", "adam")
        raise UsageTypeError(
            f"`optimizer`: got the function {name}, not an optimizer. Call it: {name}(3e-4)"
        )
    raise UsageTypeError(
        "`optimizer`: expected an optax.GradientTransformation such as optax.adam(3e-4), "
        f"got {shown(optimizer)}"
    )


def fit(optimizer: Any, params: Tree, trainable: Collection[str], view_name: str | None) -> Fit:
    """The first view on which `init` and `update` can be traced."""
    leaves = [leaf.value if leaf.name in trainable else None for leaf in leaves_of(params)]
    views = [view for view in views_of(params) if view_name in (None, view.name)]
    if not views:
        raise UsageError(f"`optimizer_view`: these weights have no view {view_name!r}")
    fitting: dict[str, View] = {}
    failures = []
    for view in views:
        if view.name not in fitting:
            try:
                jax.eval_shape(lambda tree: _one_update(optimizer, tree), view.show(leaves))
            except Exception as error:  # a user's code, on a tree that it may not expect
                failures.append(error)
                continue
            fitting[view.name] = view
        if not failures:
            break
    if not fitting:
        raise _misfit(failures, params) from None
    # Static labels fit one view. A label function that rejects the first may accept several,
    # and was written for one on which it tells the modules apart.
    fits = [Fit(view, _still_leaves(optimizer, view, params, leaves)) for view in fitting.values()]
    return next((each for each in fits if 0 < len(each.still) < len(trainable)), fits[0])


def _one_update(optimizer: Any, tree: Tree) -> Tree:
    updates, _ = optimizer.update(tree, optimizer.init(tree), tree, value=jnp.zeros(()))
    return jax.tree.map(jnp.add, tree, updates)


def _still_leaves(optimizer: Any, view: View, params: Tree, leaves: list[Any]) -> frozenset[str]:
    """Traces `update` with constants evaluated at once: an untraced result depends on no input."""
    names = [leaf.name for leaf in leaves_of(params)]
    still, raw = set(), set()

    def inspect(gradients: Tree, state: Any, weights: Tree, loss: jax.Array) -> None:
        with jax.ensure_compile_time_eval(), jax.disable_jit():
            updates, _ = optimizer.update(gradients, state, weights, value=loss)
        nothing = [None] * len(names)
        pairs = view.put_back(updates, nothing), view.put_back(gradients, nothing)
        for name, update, gradient in zip(names, *pairs, strict=True):
            if gradient is not None and update is gradient:
                raw.add(name)
            elif gradient is not None and not isinstance(update, jax.core.Tracer):
                still.update([] if np.asarray(update).any() else [name])

    tree = view.show(leaves)
    jax.eval_shape(inspect, tree, jax.eval_shape(optimizer.init, tree), tree, 0.0)
    if raw:
        raise UsageError(
            f"`optimizer`: it returns the raw gradient as the update of "
            f"{', '.join(covering_paths(weights_of(params), raw))}, which would climb the loss. "
            "optax.masked does that to the leaves outside its mask: to keep them still, name them "
            "in `freeze` or label them for optax.set_to_zero()."
        )
    return frozenset(still)


def _misfit(failures: list[Exception], params: Tree) -> UsageError:
    # JAX reports trees that don't match as ValueError. Anything else is the optimizer's own.
    own = [error for error in failures if not isinstance(error, ValueError)]
    if own:
        return UsageError(f"`optimizer`: its init or update fails: {brief(own[-1])}")
    if not any(word in str(failures[0]) for word in ("Expected", "ismatch", "tree")):
        return UsageError(f"`optimizer`: its init or update fails: {brief(failures[0])}")
    network = params.policy if isinstance(params, PPONetworkParams) else params
    labels = dict.fromkeys(by_module(weights_of(network)), "train")
    return UsageError(
        "`optimizer`: its labels or mask fit no view of the weights. The modules are\n"
        f"{outline(params)}\nThis label tree fits; put in your own labels:\n  {json.dumps(labels)}"
    )
