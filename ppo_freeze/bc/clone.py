"""Fitting a base policy to demonstrations, with early stopping."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from brax.training.acme import running_statistics

from ppo_freeze.bc.demos import Demos, read_demos
from ppo_freeze.config.commands import Cloning
from ppo_freeze.config.optimizers import AtLearningRate
from ppo_freeze.console import Console, Progress
from ppo_freeze.errors import RunError, UsageError, warn
from ppo_freeze.networks.built_in import activation_name
from ppo_freeze.networks.description import Description
from ppo_freeze.networks.mlp import as_base
from ppo_freeze.networks.modules import CONSTANTS, BasePolicy, BaseSpec, Spec, spec_of
from ppo_freeze.networks.precision import multiplying_at
from ppo_freeze.networks.residual import make_base_networks
from ppo_freeze.optim.step import GradientStep
from ppo_freeze.params.tree import Tree, movement
from ppo_freeze.store.policy import SavedPolicy, read_policy
from ppo_freeze.store.weights import Weights


class Cloner:
    """Making one reads and checks everything; `fit` then trains."""

    def __init__(self, options: Cloning) -> None:
        self._options = options
        self.best: dict[str, Any] = {}  # the loss, epoch and gradient steps of `variables`
        demos = read_demos(options.demos or "", options.obs_key, options.sample_weights)
        self._account, self._demos = _account(demos), _without_weightless(demos)
        del demos  # it may be a second copy of the data
        self._training, self._validation = _split(self._demos.episodes, options)
        self._batch_size = min(options.batch_size, len(self._training))
        self.spec, self.variables = _starting_point(self._demos, self._training, options)
        self._first = self.variables
        optimizer = options.optimizer
        if optimizer is None:
            optimizer = AtLearningRate(optax.adam)
        if isinstance(optimizer, AtLearningRate):
            steps = options.epochs * (len(self._training) // self._batch_size)
            optimizer = optimizer.make(optax.cosine_decay_schedule(options.learning_rate, steps))
        self._step = GradientStep(
            optimizer, self.variables, freeze=options.freeze, max_grad_norm=options.max_grad_norm
        )
        if self._step.frozen and not options.init_from:
            paths = ", ".join(self._step.frozen)
            warn(f"{paths}: frozen without `init_from`, so the initial weights stay")

    def fit(self, console: Console, log: Callable[[dict[str, Any]], None]) -> None:
        """Trains, with the best epoch so far in `variables` whenever `log` is called."""
        options, first = self._options, self._first
        console.say(self._account)
        console.say(
            f"cloning {len(self._training):,} steps, with {len(self._validation):,} held out; "
            f"frozen: {', '.join(self._step.frozen) or 'nothing'}"
        )
        weights = _scaled(self._demos.weights, self._training, self._validation)
        data = jax.device_put((self._demos.observations, self._demos.actions, weights))
        one_epoch, judge = jax.jit(self._epoch), jax.jit(self._mean_loss)
        variables, state = first, self._step.init(first)
        order = np.random.default_rng(options.seed)
        with Progress(console, options.epochs) as progress:
            for epoch in range(1, options.epochs + 1):
                rows = order.permutation(self._training)
                rows = rows[: len(rows) - len(rows) % self._batch_size].reshape(
                    -1, self._batch_size
                )
                variables, state, metrics = one_epoch(variables, state, data, rows)
                row = {name: float(value) for name, value in metrics.items()}
                if row["skipped"] > 0.5:
                    raise RunError("most updates were NaN or infinite; try a lower `learning_rate`")
                if len(self._validation):
                    row["validation_loss"] = float(judge(variables, data, self._validation))
                loss = row.get("validation_loss", row["loss"])
                if loss < self.best.get("loss", np.inf) or not len(self._validation):
                    best = {"loss": loss, "epoch": epoch, "gradient_steps": int(state.steps)}
                    self.variables, self.best = variables, best
                log({"epoch": epoch, **row})
                progress.update(epoch, f"epoch {epoch}  loss {loss:.3g}")
                if epoch - self.best.get("epoch", 0) >= options.patience:
                    break
        if not self.best:
            raise RunError("the validation loss was never finite; look for outliers in `demos`")
        kind = "validation" if len(self._validation) else "training"
        kind = kind if weights is None else f"weighted {kind}"
        console.say(
            f"kept epoch {self.best['epoch']} of {epoch}: "
            f"{kind} mean squared error {self.best['loss']:.3g}"
        )

    def summary(self) -> dict[str, Any]:
        """Returns what `summary.json` says of the best epoch."""
        return self.best | {
            "sample_weights": self._demos.weights_name,
            "frozen": self._step.frozen,
            "moved": movement(self._first, self.variables),
        }

    def policy(self, task: dict[str, Any] | None = None) -> SavedPolicy:
        """Returns the base as a policy that PPO can take up: with noise to explore by, and no
        critic.
        """
        sizes = self._demos.obs_shape, self.spec.action_size
        networks = make_base_networks(
            *sizes, spec=dataclasses.asdict(self.spec), weights=self.variables
        )
        variables = networks.policy_network.init(jax.random.PRNGKey(0))
        unused = running_statistics.init_state(jnp.zeros(sizes[0]))
        description = Description("base", networks.options, *sizes, normalize_observations=False)
        return SavedPolicy(Weights(unused, variables, None), description, task or {})

    def _loss(self, variables: Tree, data: Any, rows: jax.Array) -> jax.Array:
        observations, actions, weights = data
        with multiplying_at("auto"):
            errors = (
                BasePolicy(self.spec).apply(variables, observations[rows]) - actions[rows]
            ) ** 2
        return jnp.mean(errors if weights is None else weights[rows][..., None] * errors)

    def _mean_loss(self, variables: Tree, data: Any, rows: jax.Array) -> jax.Array:
        return jax.lax.map(
            lambda row: self._loss(variables, data, row), rows, batch_size=4096
        ).mean()

    def _epoch(self, variables: Tree, state: Any, data: Any, rows: jax.Array) -> tuple[Any, ...]:
        def on_rows(carry: tuple[Any, Any], rows: jax.Array) -> tuple[Any, Any]:
            variables, state, metrics = self._step(self._loss, *carry, data, rows)
            return (variables, state), metrics

        carry, metrics = jax.lax.scan(on_rows, (variables, state), rows)
        return *carry, jax.tree.map(jnp.mean, metrics)


def _account(demos: Demos) -> str:
    """Returns how the file was understood, so that a missed or mistaken column shows at once."""
    keys = "" if demos.obs_keys == ("state",) else f" ({', '.join(demos.obs_keys)})"
    parts = f" ({', '.join(demos.action_keys)})" * (len(demos.action_keys) > 1)
    account = (
        f"read {len(demos.actions):,} steps; episodes: {demos.episodes.max() + 1:,}; "
        f"observations: {demos.observations.shape[1]}{keys}; "
        f"actions: {demos.actions.shape[1]}{parts}, "
        f"from {demos.actions.min():.3g} to {demos.actions.max():.3g}"
    )
    if demos.weights is None:
        return account
    zeros = np.count_nonzero(demos.weights == 0)
    return (
        f"{account}\nsteps are weighted by {demos.weights_name!r}, from {demos.weights.min():.3g} "
        f"to {demos.weights.max():.3g}{f'; {zeros:,} of weight 0 are left out' * bool(zeros)}"
    )


def _without_weightless(demos: Demos) -> Demos:
    """Steps of weight 0 must not reach the statistics, the bounds or the split either."""
    if demos.weights is None or demos.weights.all():
        return demos
    kept = demos.weights > 0
    return demos._replace(
        observations=demos.observations[kept],
        actions=demos.actions[kept],
        episodes=np.unique(demos.episodes[kept], return_inverse=True)[1],
        weights=demos.weights[kept],
    )


def _scaled(weights: np.ndarray | None, *parts: np.ndarray) -> np.ndarray | None:
    """Weights that average 1 in each part, so that a plain mean over it is the weighted mean.

    Dividing by each minibatch's own sum would bias the gradient towards light steps.
    """
    if weights is None:
        return None
    scaled = np.zeros(len(weights), np.float32)
    for rows in filter(len, parts):
        relative = weights[rows] / weights[rows].max()
        scaled[rows] = relative / relative.mean()
    return scaled


def _split(episodes: np.ndarray, options: Cloning) -> tuple[np.ndarray, np.ndarray]:
    """Holds out whole episodes, since neighbouring steps are nearly copies of each other."""
    total, fraction = episodes.max() + 1, options.validation_fraction
    if total == 1:  # no marks: the end is as far from the rest as can be had
        held = np.arange(len(episodes)) >= len(episodes) - int(fraction * len(episodes))
    else:
        count = min(max(round(fraction * total), fraction > 0), total - 1)
        held = np.isin(episodes, np.random.default_rng(options.seed).permutation(total)[:count])
    return np.flatnonzero(~held), np.flatnonzero(held)


def _starting_point(demos: Demos, rows: np.ndarray, options: Cloning) -> tuple[Spec, Tree]:
    sizes = demos.observations.shape[1], demos.actions.shape[1]
    low, high = demos.actions.min(axis=0), demos.actions.max(axis=0)
    if options.init_from:
        saved = read_policy(options.init_from, "init_from")
        fields, variables = as_base(saved.description, *saved.weights[:2], option="init_from")
        spec = spec_of(fields)
        if fields.get("states"):
            raise UsageError("`init_from`: it has a memory, and cloning trains on single steps")
        if sizes != (spec.observation_size, spec.action_size):
            raise UsageError(
                f"`init_from`: it takes {spec.observation_size} observations and gives "
                f"{spec.action_size} actions, but the demonstrations have {sizes[0]} and {sizes[1]}"
            )
        if saved.assumed:
            Console().note(saved.assumption_note())
        if spec.low and spec.high and ((low < spec.low) | (high > spec.high)).any():
            warn(
                f"`init_from`: it keeps its bounds, {min(spec.low):.3g} to {max(spec.high):.3g}, "
                f"and can't reach all these actions, from {low.min():.3g} to {high.max():.3g}"
            )
        return spec, variables
    squash = "tanh" if max(-low.min(), high.max()) <= 1 else "none"
    low, high = (
        ((-1.0,) * sizes[1], (1.0,) * sizes[1])
        if squash == "tanh"
        else (tuple(low.tolist()), tuple(high.tolist()))
    )
    activation = activation_name(options.activation)
    # A policy reads one array, so keys that were joined here must come joined from the env.
    key = demos.obs_keys[0] if len(demos.obs_keys) == 1 else "state"
    spec = BaseSpec(
        *sizes, options.encoder_sizes, activation, squash, low, high, key, clipped_except=()
    )
    variables = dict(
        BasePolicy(spec).init(jax.random.PRNGKey(options.seed), demos.observations[:1])
    )
    seen = demos.observations[rows]
    mean, std = seen.mean(axis=0, dtype=float), seen.std(axis=0, dtype=float)
    # A constant column is left unscaled, or any change in it later would be enormous.
    statistics = {"mean": mean, "std": np.where(std > 1e-6, std, 1)}
    return spec, variables | {CONSTANTS: {"Encoder_0": jax.tree.map(jnp.float32, statistics)}}
