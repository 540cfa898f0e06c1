"""One guarded gradient step, for any loss."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ppo_freeze.config import kinds
from ppo_freeze.errors import UsageError, brief
from ppo_freeze.optim.fit import as_optimizer, fit, states_in
from ppo_freeze.params.select import covering_paths, outline, select
from ppo_freeze.params.tree import Tree, by_module, keep, leaves_of, merge, weights_of

Metrics = dict[str, jax.Array]

# The states of the optimizers that correct a second moment, `nu`, by one shared step count.
_ADAM_STATES = [
    f"ScaleBy{name}State" for name in ("Adam", "Amsgrad", "Belief", "Ademamix", "RmsWithCount")
]


class StepState(NamedTuple):
    """What a `GradientStep` carries from one step to the next."""

    opt_state: optax.OptState  # of the optimizer, exactly as its `init` made it
    fallback_state: optax.OptState
    steps: jax.Array  # taken, skipped ones included
    skipped: jax.Array


class GradientStep:
    """Updates the trainable part of a tree of weights, and provably nothing else.

        >>> params = {"Encoder_0": jnp.ones(2), "Head_0": jnp.ones(2)}
        >>> step = GradientStep(optax.sgd(0.5), params, freeze=["Encoder_0"])
        >>> loss = lambda p, x: p["Encoder_0"] @ p["Head_0"] * x
        >>> params, state, metrics = step(loss, params, step.init(params), 1.0)
        >>> params["Encoder_0"].tolist(), params["Head_0"].tolist()
        ([1.0, 1.0], [0.5, 0.5])

    Frozen leaves get no gradient, no optimizer state and no share of the clipping norm; the
    optimizer sees None in their place. Flax collections other than `params` never train. A step
    whose loss, gradient or result isn't finite changes nothing and is counted. Make the object
    outside `jax.jit`; `init` and calls work inside it. Those two and `frozen` are its interface.

    Args:
        optimizer: any optax transformation. Leaves that it provably never moves are frozen.
        params: the weights, for their structure: flax variables or any other pytree.
        freeze: names of modules, each matching whole path components anywhere in the tree.
        max_grad_norm: the norm that the trainable weights' gradient is clipped to.
        view: which view of the weights a label function gets, if not the tree as it is.
        fallback: the optimizer for leaves that `optimizer`'s labels don't cover.
        rate_factors: by module name, a factor on the optimizer's updates.
        unscaled: names of modules whose updates ignore the `scale` of `apply`.
        post_update_fn: `(params, opt_state) -> params`, on the tree that the optimizer sees.
        axis_name: the mapped axis that gradients are averaged over.

    Attributes:
        frozen: the paths of what is frozen, by name or by the optimizer.
    """

    def __init__(
        self,
        optimizer: optax.GradientTransformation,
        params: Tree,
        *,
        freeze: Iterable[str] | str = (),
        max_grad_norm: float | None = None,
        view: str | None = None,
        fallback: optax.GradientTransformation | None = None,
        rate_factors: Mapping[str, float] | None = None,
        unscaled: Iterable[str] = (),
        post_update_fn: Callable[[Tree, optax.OptState], Tree] | None = None,
        axis_name: str | None = None,
    ) -> None:
        self._optimizer, self._fallback = as_optimizer(optimizer), fallback
        self._max_grad_norm = (
            None if max_grad_norm is None else kinds.real(above=True)(max_grad_norm)
        )
        self._post_update_fn, self._axis_name = post_update_fn, axis_name

        weights = weights_of(params)
        named = select(params, kinds.listed(kinds.text)(freeze), "freeze")
        trainable = frozenset(leaf.name for leaf in weights) - named
        if trainable:
            self._fit, trainable = fit(self._optimizer, params, trainable, view)
        if not trainable:
            raise UsageError(
                f"`freeze`: everything is frozen, so nothing would train\n{outline(params)}"
            )
        self.trainable, self.view = trainable, self._fit.view
        self.frozen = covering_paths(weights, {leaf.name for leaf in weights} - trainable)

        self._leaves = [leaf._replace(value=None) for leaf in leaves_of(params)]
        self._covered = {self._leaves[i].name for i in jax.tree.leaves(self.view.positions)}
        self.uses_fallback = not trainable <= self._covered
        if self.uses_fallback and fallback is None:
            missed = ", ".join(covering_paths(weights, trainable - self._covered))
            raise UsageError(f"`optimizer`: its labels leave out {missed}")
        self._factors = {
            name: factor
            for module, factor in (rate_factors or {}).items()
            for name in select(params, [module], "module_learning_rates")
        }
        self._unscaled = select(params, unscaled, "unscaled")

    def init(self, params: Tree) -> StepState:
        """Returns the state before the first step."""
        shown, rest = self._split(self._flat(keep(params, self.trainable)))
        fallback_state = self._fallback.init(rest) if self._fallback and rest else ()
        zero = jnp.zeros((), jnp.uint32)
        return StepState(self._optimizer.init(shown), fallback_state, zero, zero.copy())

    def __call__(
        self, loss_fn: Callable[..., Any], params: Tree, state: StepState, *args: Any
    ) -> tuple[Tree, StepState, Metrics]:
        """Takes one step down `loss_fn(params, *args)`, which returns a loss or `(loss, metrics)`.

        The metrics gain `loss`, `skipped`, `grad_norm` (before clipping), and for each module
        that trains `grad_norm/<module>` and `weight_norm/<module>`.
        """
        loss, gradients, metrics = self.gradients(loss_fn, params, *args)
        params, state, more = self.apply(
            loss,
            gradients,
            params,
            state,
            gradients_at=lambda x: self.gradients(loss_fn, x, *args)[1],
        )
        return params, state, {**metrics, "loss": loss, **more}

    def gradients(
        self, loss_fn: Callable[..., Any], params: Tree, *args: Any
    ) -> tuple[jax.Array, Tree, Metrics]:
        """Returns the loss, the trainable weights' gradient, and metrics: a step's first half."""

        def objective(trainable: Tree) -> tuple[jax.Array, Metrics]:
            result = loss_fn(merge(trainable, params), *args)
            return result if isinstance(result, tuple) else (result, {})

        differentiated = jax.value_and_grad(objective, has_aux=True)
        (loss, metrics), gradients = differentiated(keep(params, self.trainable))
        if self._axis_name:
            loss, gradients = jax.lax.pmean((loss, gradients), self._axis_name)
        return loss, gradients, metrics

    def apply(
        self,
        loss: jax.Array,
        gradients: Tree,
        params: Tree,
        state: StepState,
        scale: Any = 1.0,
        module_scales: Mapping[str, Any] | None = None,
        easings: Mapping[str, Any] | None = None,
        gradients_at: Callable[[Tree], Tree] | None = None,
    ) -> tuple[Tree, StepState, Metrics]:
        """Clips, updates by `scale` times what the optimizer says, and guards: the second half.

        `module_scales` are further factors by module name, which may be traced. At 0 a module
        stays as it is, while the optimizer still sees its gradient. `easings` are like them, but a
        leaf takes only its largest, and only if Adam trains it. `gradients_at` gives the gradient
        at other weights, which SAM asks for.
        """
        old = keep(params, self.trainable)
        weights = self._flat(old)
        grads, grad_norms, norm = self._clipped(gradients)

        def as_tree(flat: list[Any]) -> Tree:
            leaves = [x for x, weight in zip(flat, weights, strict=True) if weight is not None]
            return jax.tree.unflatten(jax.tree.structure(old), leaves)

        def grad_fn(shown: Tree, _: Any = None) -> Tree:
            assert gradients_at, "this optimizer needs `gradients_at`"
            elsewhere = merge(as_tree(self.view.put_back(shown, weights)), params)
            return self.view.show(self._clipped(gradients_at(elsewhere))[0])

        by_leaf: dict[str, Any] = {}
        for module, easing in (easings or {}).items():
            eased = select(params, [module], "unfreeze") & self._under_adam(state)
            by_leaf |= {x: jnp.maximum(easing, by_leaf.get(x, 0)) for x in sorted(eased)}
        for module, factor in (module_scales or {}).items():
            # Sorted, or each process would trace another program, and none find the cached one.
            for name in sorted(select(params, [module], "module_scales")):
                by_leaf[name] = factor * by_leaf.get(name, 1)
        moved, new_state = self._update(loss, grads, grad_fn, weights, state, scale, by_leaf)

        weight_norms = self._norms(moved)
        finite = jnp.isfinite(loss + norm + sum(weight_norms.values()))
        new, new_state = jax.tree.map(
            lambda a, b: jnp.where(finite, a, b), (as_tree(moved), new_state), (old, state)
        )
        new_state = new_state._replace(steps=state.steps + 1, skipped=state.skipped + ~finite)
        metrics = {"grad_norm": norm, "skipped": 1.0 - finite}
        metrics |= {f"grad_norm/{module}": value for module, value in grad_norms.items()}
        metrics |= {f"weight_norm/{module}": value for module, value in weight_norms.items()}
        return merge(new, params), new_state, metrics

    def _clipped(self, gradients: Tree) -> tuple[list[Any], Metrics, jax.Array]:
        """Returns the flat, clipped gradient, and its earlier norm by module and as a whole."""
        grads = self._flat(gradients)
        norms = self._norms(grads)
        norm = jnp.linalg.norm(jnp.stack(list(norms.values())))
        if self._max_grad_norm is not None:
            shrink = self._max_grad_norm / jnp.maximum(norm, self._max_grad_norm)
            grads = jax.tree.map(lambda g: (g * shrink).astype(g.dtype), grads)
        return grads, norms, norm

    def _under_adam(self, state: StepState) -> set[str]:
        """Returns the leaves that have a second moment in one of Adam's family of optimizers."""
        trees = self._split([leaf.name for leaf in self._leaves])
        names = set()
        for tree, own in zip(trees, (state.opt_state, state.fallback_state), strict=True):
            moments = dict(
                x
                for adam in states_in(own, _ADAM_STATES)
                for x in jax.tree.leaves_with_path(adam.nu)
            )
            names |= {
                name
                for path, name in jax.tree.leaves_with_path(tree)
                if {path, ()} & moments.keys()
            }
        return names

    def _update(
        self,
        loss: jax.Array,
        grads: list[Any],
        grad_fn: Callable[..., Tree],
        weights: list[Any],
        state: StepState,
        scale: Any,
        module_scales: Mapping[str, Any],
    ) -> tuple[list[Any], StepState]:
        (shown_grads, rest_grads), (shown, rest) = self._split(grads), self._split(weights)
        shown, opt_state = self._fit.update(shown_grads, state.opt_state, shown, loss, grad_fn)
        state = state._replace(opt_state=opt_state)
        if self._fallback and rest:
            rest, fallback_state = self._fallback.update(rest_grads, state.fallback_state, rest)
            state = state._replace(fallback_state=fallback_state)
        updates = self.view.put_back(shown, [rest.get(leaf.name) for leaf in self._leaves])
        factors = [
            (1.0 if x.name in self._unscaled else scale)
            * (self._factors.get(x.name, 1.0) * module_scales.get(x.name, 1.0))
            for x in self._leaves
        ]
        moved: list[Any] = [
            None if weight is None else (weight + factor * update).astype(weight.dtype)
            for weight, factor, update in zip(weights, factors, updates, strict=True)
        ]
        if self._post_update_fn:
            moved = self._hooked(self._post_update_fn(self.view.show(moved), opt_state), moved)
        return [
            old if old is None else jnp.where(module_scales.get(leaf.name, 1) == 0, old, new)
            for leaf, old, new in zip(self._leaves, weights, moved, strict=True)
        ], state

    def _hooked(self, result: Tree, weights: list[Any]) -> list[Any]:
        """Returns the weights as `post_update_fn` has returned them.

        It can't reach the frozen ones.
        """
        try:
            pairs = zip(weights, self.view.put_back(result, weights), strict=True)
            return [x if x is None else new.reshape(x.shape).astype(x.dtype) for x, new in pairs]
        except (AttributeError, TypeError, ValueError) as error:
            raise UsageError(
                f"`post_update_fn`: expected it to return weights like those given: {brief(error)}"
            ) from error

    def _flat(self, part: Tree) -> list[Any]:
        """Returns an entry for every leaf of the whole tree: None where it doesn't train."""
        values = iter(jax.tree.leaves(part))
        return [next(values) if leaf.name in self.trainable else None for leaf in self._leaves]

    def _split(self, flat: list[Any]) -> tuple[Tree, dict[str, Any]]:
        """Returns what the optimizer sees, and by name the trainable leaves that it doesn't."""
        rest = self.trainable - self._covered
        pairs = zip(self._leaves, flat, strict=True)
        return self.view.show(flat), {leaf.name: x for leaf, x in pairs if leaf.name in rest}

    def _norms(self, flat: list[Any]) -> Metrics:
        pairs = zip(self._leaves, flat, strict=True)
        modules = by_module(leaf._replace(value=x) for leaf, x in pairs if x is not None)
        return {
            module: optax.tree.norm([leaf.value.astype(jnp.float32) for leaf in leaves])
            for module, leaves in modules.items()
        }
