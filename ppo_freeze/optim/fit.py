"""Finding the view of the weights that a user's optimizer was written for, and what it freezes."""

import functools
import json
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ppo_freeze.config.kinds import shown
from ppo_freeze.errors import UsageError, UsageTypeError, brief
from ppo_freeze.params.select import covering_paths, outline
from ppo_freeze.params.tree import PPONetworkParams, Tree, by_module, leaves_of, weights_of
from ppo_freeze.params.views import View, views_of

# What `update` is offered beside the weights, in the order that is tried.
_EXTRAS = ("value",), (), ("value", "grad_fn"), ("grad_fn",)
_LINE_SEARCH = "a line search evaluates the loss itself. For L-BFGS, pass linesearch=None"
_UNFIT = {  # by the name of the state's type
    "ScaleByBacktrackingLinesearchState": _LINE_SEARCH,
    "ScaleByZoomLinesearchState": _LINE_SEARCH,
    "LookaheadState": "lookahead needs a fast and a slow copy of the weights",
    "HutchinsonState": "sophia needs the loss's second derivatives",
    "DifferentiallyPrivateAggregateState": "dpsgd needs a gradient for each example",
}


class Fit(NamedTuple):
    """An optimizer, and how to call it."""

    optimizer: Any
    view: View
    extras: tuple[str, ...]

    def update(
        self, gradients: Tree, state: Any, weights: Tree, loss: Any, grad_fn: Callable[..., Tree]
    ) -> tuple[Tree, Any]:
        """Calls the optimizer's `update`, with those extra arguments that it takes."""
        offered = {"value": loss, "grad_fn": grad_fn}
        return self.optimizer.update(
            gradients, state, weights, **{name: offered[name] for name in self.extras}
        )


def as_optimizer(optimizer: Any) -> optax.GradientTransformation:
    """Returns the optimizer, if it is one. Anything else is an error."""
    methods = [getattr(optimizer, name, None) for name in ("init", "update")]
    if all(map(callable, methods)) and not isinstance(optimizer, type):
        return optimizer
    if callable(optimizer):
        name = getattr(optimizer, "__name__", "adam")
        raise UsageTypeError(
            f"`optimizer`: got the function {name}, not an optimizer. Call it: {name}(3e-4)"
        )
    raise UsageTypeError(
        "`optimizer`: expected an optax.GradientTransformation such as optax.adam(3e-4), "
        f"got {shown(optimizer)}"
    )


def fit(
    optimizer: Any, params: Tree, trainable: frozenset[str], view_name: str | None
) -> tuple[Fit, frozenset[str]]:
    """Returns the first way to call the optimizer that can be traced, and the leaves it moves."""
    leaves = _only(params, trainable)
    views = [view for view in views_of(params) if view_name in (None, view.name)]
    if not views:
        raise UsageError(f"`optimizer_view`: these weights have no view {view_name!r}")
    fitting: dict[str, Fit] = {}
    failures = []
    for view in views:
        if view.name not in fitting:
            try:
                fitting[view.name] = _fit_view(optimizer, view, params, leaves)
            except UsageError:
                raise
            except Exception as error:  # a user's code, on a tree that it may not expect
                failures.append(error)
                continue
        if not failures:
            break
    if not fitting:
        raise _misfit(failures, params) from None
    # Static labels fit one view. A label function that rejects the first may accept several,
    # and was written for one on which it tells the modules apart.
    fits = [(each, _still_leaves(each, params, leaves)) for each in fitting.values()]
    chosen, still = next((each for each in fits if 0 < len(each[1]) < len(trainable)), fits[0])
    if still and still != trainable:  # from now on it doesn't see those leaves either
        chosen = _fit_view(optimizer, chosen.view, params, _only(params, trainable - still))
    return chosen, trainable - still


def states_in(state: Any, type_names: Collection[str]) -> list[Any]:
    """Returns the parts of an optimizer's state whose types have these names."""

    def wanted(node: Any) -> bool:
        return type(node).__name__ in type_names

    return list(filter(wanted, jax.tree.leaves(state, is_leaf=wanted)))


def _only(params: Tree, names: Collection[str]) -> list[Any]:
    return [leaf.value if leaf.name in names else None for leaf in leaves_of(params)]


def _fit_view(optimizer: Any, view: View, params: Tree, leaves: list[Any]) -> Fit:
    """Shows frozen leaves as None, or as empty arrays if the optimizer can't take None."""
    try:
        return _fit_extras(optimizer, view, leaves)
    except Exception:  # flax's `path_aware_map` hands None to the user's function
        return _fit_extras(optimizer, view.with_blanks(params), leaves)


def _fit_extras(optimizer: Any, view: View, leaves: list[Any]) -> Fit:
    """Finds the extra arguments by trial, since a wrapper's signature hides what it needs."""
    tree = view.show(leaves)
    state = jax.eval_shape(optimizer.init, tree)
    for part in states_in(state, _UNFIT):
        raise UsageError(f"`optimizer`: it can't be used here, since {_UNFIT[type(part).__name__]}")

    def one_update(candidate: Fit, tree: Tree, state: Any) -> Tree:
        updates, _ = candidate.update(tree, state, tree, jnp.zeros(()), lambda *_: tree)
        return jax.tree.map(jnp.add, tree, updates)

    failures = []
    for extras in _EXTRAS:
        candidate = Fit(optimizer, view, extras)
        try:
            jax.eval_shape(functools.partial(one_update, candidate), tree, state)
        except (TypeError, ValueError) as error:
            failures.append(error)
        else:
            return candidate
    raise next((x for x in failures if "unexpected keyword" not in str(x)), failures[0])


def _still_leaves(fitted: Fit, params: Tree, leaves: list[Any]) -> frozenset[str]:
    """Traces `update` with constants evaluated at once: an untraced result depends on no input."""
    optimizer, view, _ = fitted
    names = [leaf.name for leaf in leaves_of(params)]
    still, raw = set(), set()

    def inspect(gradients: Tree, state: Any, weights: Tree, loss: jax.Array) -> None:
        with jax.ensure_compile_time_eval(), jax.disable_jit():
            updates, _ = fitted.update(gradients, state, weights, loss, lambda *_: gradients)
        nothing = [None] * len(names)
        pairs = view.put_back(updates, nothing), view.put_back(gradients, nothing)
        for name, leaf, update, gradient in zip(names, leaves, *pairs, strict=True):
            if leaf is None or gradient is None:
                continue
            if update is gradient:
                raw.add(name)
            elif not isinstance(update, jax.core.Tracer):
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
