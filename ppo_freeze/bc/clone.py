"""Fitting a base policy to demonstrations, with early stopping."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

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
from ppo_freeze.networks.chunks import queue_for
from ppo_freeze.networks.description import Description
from ppo_freeze.networks.mlp import as_base
from ppo_freeze.networks.modules import BasePolicy, BaseSpec, Spec, activation_name, spec_of
from ppo_freeze.networks.precision import multiplying_at
from ppo_freeze.networks.residual import make_base_networks
from ppo_freeze.networks.units import Units
from ppo_freeze.optim.step import GradientStep, Metrics, StepState
from ppo_freeze.params.tree import CONSTANTS, Tree, movement
from ppo_freeze.store.policy import SavedPolicy, read_policy
from ppo_freeze.store.weights import Weights


class Epoch(NamedTuple):
    """How good the weights were after an epoch, as `summary.json` says it."""

    loss: float
    epoch: int
    gradient_steps: int


class _Data(NamedTuple):
    observations: jax.Array
    actions: jax.Array
    weights: jax.Array | None
    following: jax.Array | None  # for chunks: the row of each step's next one, or -1


class Cloner:
    """Fits a base to demonstrations. Making one reads and checks everything; `fit` then trains."""

    def __init__(self, options: Cloning) -> None:
        self._options = options
        self.best: Epoch | None = None  # the epoch that `variables` are from
        demos = read_demos(
            options.demos or "", options.obs_key, options.sample_weights, options.mask
        )
        self._account = _account(demos)
        self._demos, self._following = _without_weightless(demos)
        del demos  # it may be a second copy of the data
        self._training, self._validation = _split(self._demos, options)
        self._batch_size = min(options.batch_size, len(self._training))
        self._execute_steps = options.execute_steps
        if options.init_from:
            saved = read_policy(options.init_from, "init_from").executing(options.execute_steps)
            self.spec, self.variables = _saved_base(self._demos, saved)
            self._execute_steps = saved.description.options.get("execute_steps")
        else:
            self.spec, self.variables = _new_base(self._demos, self._training, options)
        queue_for(self.spec.chunk, self._execute_steps, self.spec.action_size)  # it may refuse
        longest = np.bincount(self._demos.episodes[self._training]).max()
        if self.spec.chunk > longest:
            raise UsageError(f"`chunk`: no episode has {self.spec.chunk} steps, at most {longest}")
        self._units = Units.of_spec(vars(self.spec))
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

    def fit(self, console: Console, log: Callable[[dict[str, float]], None]) -> None:
        """Trains, with the best epoch so far in `variables` whenever `log` is called."""
        options = self._options
        console.say(self._account)
        if self._demos.note:
            console.note(self._demos.note)
        console.say(
            f"cloning {len(self._training):,} steps, with {len(self._validation):,} held out; "
            f"frozen: {', '.join(self._step.frozen) or 'nothing'}"
        )
        weights = _scaled(self._demos.weights, self._training, self._validation)
        following = self._following if self.spec.chunk > 1 else None
        arrays = self._demos.observations, self._demos.actions, weights, following
        data = _Data(*jax.device_put(arrays))
        one_epoch = jax.jit(self._epoch)
        mean_loss = jax.jit(self._mean_loss)
        validates = len(self._validation) > 0
        variables = self._first
        state = self._step.init(variables)
        order, lowest = np.random.default_rng(options.seed), np.inf
        variance = float(np.mean(self._demos.actions.var(axis=0) / self._units.size**2))
        with Progress(console, options.epochs) as progress:
            for epoch in range(1, options.epochs + 1):
                rows = self._minibatches(order)
                variables, state, metrics = one_epoch(variables, state, data, rows)
                row = {name: float(value) for name, value in metrics.items()}
                if row["skipped"] > 0.5:
                    raise RunError("most updates were NaN or infinite; try a lower `learning_rate`")
                if validates:
                    row["validation_loss"] = float(mean_loss(variables, data, self._validation))
                loss = row.get("validation_loss", row["loss"])
                lowest = min(lowest, loss)
                if not validates or _is_as_good(loss, lowest, variance):
                    self.variables, self.best = variables, Epoch(loss, epoch, int(state.steps))
                log({"epoch": epoch, **row})
                progress.update(epoch, f"epoch {epoch}  loss {loss:.3g}")
                best_epoch = self.best.epoch if self.best else 0
                if epoch - best_epoch >= options.patience:
                    break
        if not self.best:
            raise RunError("the validation loss was never finite; look for outliers in `demos`")
        kind = "validation" if validates else "training"
        if weights is not None:
            kind = f"weighted {kind}"
        units = "" if self._units.are_plain else ", with half of each action's range as its unit"
        console.say(
            f"kept epoch {self.best.epoch} of {epoch}: "
            f"{kind} mean squared error {self.best.loss:.3g}{units}"
        )

    def summary(self) -> dict[str, Any]:
        """Returns what `summary.json` says of the best epoch."""
        assert self.best
        return self.best._asdict() | {
            "sample_weights": self._demos.weights_name,
            "frozen": self._step.frozen,
            "moved": movement(self._first, self.variables),
        }

    def policy(self, task: dict[str, Any] | None = None) -> SavedPolicy:
        """Returns the base as a policy for PPO: with noise to explore by, and no critic."""
        sizes = self._demos.obs_shape, self.spec.action_size
        networks = make_base_networks(
            *sizes,
            spec=dataclasses.asdict(self.spec),
            weights=self.variables,
            execute_steps=self._execute_steps,
        )
        variables = networks.policy_network.init(jax.random.PRNGKey(0))
        unused = running_statistics.init_state(jnp.zeros(sizes[0]))
        description = Description("base", networks.options, *sizes, normalize_observations=False)
        return SavedPolicy(Weights(unused, variables, None), description, task or {})

    def _minibatches(self, order: np.random.Generator) -> np.ndarray:
        """Returns the training rows in a new order, as [minibatch, row], without the remainder."""
        rows = order.permutation(self._training)
        whole = len(rows) - len(rows) % self._batch_size
        return rows[:whole].reshape(-1, self._batch_size)

    def _loss(self, variables: Tree, data: _Data, rows: jax.Array) -> jax.Array:
        with multiplying_at("auto"):
            predicted = jnp.asarray(BasePolicy(self.spec).apply(variables, data.observations[rows]))
        steps = [rows]
        for _ in range(1, self.spec.chunk):
            assert data.following is not None
            steps.append(jnp.where(steps[-1] < 0, -1, data.following[steps[-1]]))
        planned = jnp.stack(steps, axis=-1)  # -1 where the episode has ended
        wanted = data.actions[planned]
        errors = ((predicted.reshape(wanted.shape) - wanted) / self._units.size.astype("f")) ** 2
        if data.weights is not None:
            errors = data.weights[rows][..., None, None] * errors
        return jnp.mean(jnp.where(planned[..., None] < 0, 0, errors))

    def _mean_loss(self, variables: Tree, data: _Data, rows: jax.Array) -> jax.Array:
        return jax.lax.map(
            lambda row: self._loss(variables, data, row), rows, batch_size=4096
        ).mean()

    def _epoch(
        self, variables: Tree, state: StepState, data: _Data, rows: jax.Array
    ) -> tuple[Tree, StepState, Metrics]:
        def on_rows(
            carry: tuple[Tree, StepState], rows: jax.Array
        ) -> tuple[tuple[Tree, StepState], Metrics]:
            variables, state, metrics = self._step(self._loss, *carry, data, rows)
            return (variables, state), metrics

        carry, metrics = jax.lax.scan(on_rows, (variables, state), rows)
        return *carry, jax.tree.map(jnp.mean, metrics)


def _is_as_good(loss: float, lowest: float, variance: float) -> bool:
    """Returns whether an epoch is to replace the one that had the lowest validation loss.

    That loss levels off long before a clone acts its best, and its lowest point is then chance. So
    it may be a quarter higher, but less where the actions are mostly noise, which is learnt late.
    """
    explained = 1 - lowest / variance if lowest < variance else 0
    return bool(np.isfinite(loss)) and loss <= lowest * (1 + explained / 4)


def _account(demos: Demos) -> str:
    """Returns how the file was understood, so that a missed or mistaken column shows at once."""
    keys = "" if demos.obs_keys == ("state",) else f" ({', '.join(demos.obs_keys)})"
    parts = "" if len(demos.action_keys) == 1 else f" ({', '.join(demos.action_keys)})"
    account = (
        f"read {len(demos.actions):,} steps; episodes: {demos.episodes.max() + 1:,}; "
        f"observations: {demos.observations.shape[1]}{keys}; "
        f"actions: {demos.actions.shape[1]}{parts}, "
        f"from {demos.actions.min():.3g} to {demos.actions.max():.3g}"
    )
    if demos.weights is None:
        return account
    account += (
        f"\nsteps are weighted by {demos.weights_name!r}, from {demos.weights.min():.3g} "
        f"to {demos.weights.max():.3g}"
    )
    if zeros := np.count_nonzero(demos.weights == 0):
        account += f"; {zeros:,} of weight 0 are left out"
    return account


def _without_weightless(demos: Demos) -> tuple[Demos, np.ndarray]:
    """Drops the steps of weight 0, which must not reach the statistics, bounds or split either.

    It also returns the row of each step's next one, or -1 if that was dropped or there is none.
    """
    order = np.argsort(demos.episodes, kind="stable")
    following = np.full(len(order), -1, np.int32)
    following[order[:-1]] = np.where(np.diff(demos.episodes[order]) == 0, order[1:], -1)
    if demos.weights is None or demos.weights.all():
        return demos, following
    kept = demos.weights > 0
    new_rows = np.append(np.where(kept, np.cumsum(kept) - 1, -1), -1).astype(np.int32)
    demos = demos._replace(
        observations=demos.observations[kept],
        actions=demos.actions[kept],
        episodes=np.unique(demos.episodes[kept], return_inverse=True)[1],
        weights=demos.weights[kept],
        held_out=None if demos.held_out is None else demos.held_out[kept],
    )
    return demos, new_rows[following[kept]]


def _scaled(weights: np.ndarray | None, *parts: np.ndarray) -> np.ndarray | None:
    """Returns weights that average 1 in each part, so that a plain mean is the weighted mean.

    Dividing by each minibatch's own sum would bias the gradient towards light steps.
    """
    if weights is None:
        return None
    scaled = np.zeros(len(weights), np.float32)
    for rows in filter(len, parts):
        relative = weights[rows] / weights[rows].max()
        scaled[rows] = relative / relative.mean()
    return scaled


def _split(demos: Demos, options: Cloning) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows to train on, and those to validate on.

    Whole episodes are held out, since neighbouring steps are nearly copies of each other.
    """
    episodes = demos.episodes
    fraction = 0.1 if options.validation_fraction is None else options.validation_fraction
    total = episodes.max() + 1
    if demos.held_out is not None:
        if options.validation_fraction is not None:
            raise UsageError(
                "`validation_fraction`: the file's mask has a split of its own. To make another, "
                "give `mask` none"
            )
        held = demos.held_out
        if held.all():
            raise UsageError("`demos`: every step that its mask trains on has the weight 0")
    elif total == 1:  # no marks: the end is as far from the rest as can be had
        held = np.arange(len(episodes)) >= len(episodes) - int(fraction * len(episodes))
    else:
        least = 1 if fraction else 0
        count = min(max(round(fraction * total), least), total - 1)
        held = np.isin(episodes, np.random.default_rng(options.seed).permutation(total)[:count])
    return np.flatnonzero(~held), np.flatnonzero(held)


def _saved_base(demos: Demos, saved: SavedPolicy) -> tuple[Spec, Tree]:
    """Returns the policy of `init_from`, if it fits the demonstrations."""
    sizes = demos.observations.shape[1], demos.actions.shape[1]
    low, high = demos.actions.min(axis=0), demos.actions.max(axis=0)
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


def _new_base(demos: Demos, rows: np.ndarray, options: Cloning) -> tuple[Spec, Tree]:
    """Returns a base with random weights, and the statistics of the observations in `rows`."""
    sizes = demos.observations.shape[1], demos.actions.shape[1]
    if demos.actions.min() >= -1 and demos.actions.max() <= 1:
        squash = "tanh"
        low, high = (-1.0,) * sizes[1], (1.0,) * sizes[1]
    else:
        squash = "none"
        low = tuple(demos.actions.min(axis=0).tolist())
        high = tuple(demos.actions.max(axis=0).tolist())
    activation = activation_name(options.activation)
    # A policy reads one array, so keys that were joined here must come joined from the env.
    key = demos.obs_keys[0] if len(demos.obs_keys) == 1 else "state"
    spec = BaseSpec(
        *sizes,
        options.encoder_sizes,
        activation,
        squash,
        low,
        high,
        key,
        clipped_except=(),
        chunk=options.chunk,
        **Units.of_actions(demos.actions).fields(),
    )
    variables = dict(
        BasePolicy(spec).init(jax.random.PRNGKey(options.seed), demos.observations[:1])
    )
    seen = demos.observations[rows]
    mean, std = seen.mean(axis=0, dtype=float), seen.std(axis=0, dtype=float)
    # A constant column is left unscaled, or any change in it later would be enormous.
    statistics = {"mean": mean, "std": np.where(std > 1e-6, std, 1)}
    return spec, variables | {CONSTANTS: {"Encoder_0": jax.tree.map(jnp.float32, statistics)}}
