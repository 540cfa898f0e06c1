"""Settling what stays the same through a run: what trains, what is held, and how."""

from collections.abc import Iterator, Mapping
from typing import Any

import optax

from ppo_freeze.errors import UsageError, warn
from ppo_freeze.networks.dataflow import normalized_inputs
from ppo_freeze.networks.residual import has_residual
from ppo_freeze.optim.rate import AtLearningRate
from ppo_freeze.optim.schedules import peak
from ppo_freeze.optim.step import GradientStep
from ppo_freeze.params.select import covering_paths
from ppo_freeze.params.tree import leaves_of, weights_of
from ppo_freeze.ppo import normalizer
from ppo_freeze.ppo.config import OPTIONS, Config
from ppo_freeze.ppo.iteration import AXIS, Plan
from ppo_freeze.ppo.loss import Loss
from ppo_freeze.ppo.start import Start
from ppo_freeze.rollout.agent import make_agent
from ppo_freeze.rollout.collect import Collector
from ppo_freeze.sim.episodes import Episodes


def reference_rate(config: Config) -> float:
    """The optimizer is made once, at the highest rate, and its updates are scaled from there."""
    return peak(config.optimization.learning_rate, config.sizes.num_timesteps) or 1.0


def make_step(config: Config, start: Start, rate: float) -> GradientStep:
    options = config.optimization
    optimizer = options.optimizer if options.optimizer is not None else AtLearningRate(optax.adam)
    step = GradientStep(
        optimizer.make(rate) if isinstance(optimizer, AtLearningRate) else optimizer,
        start.params,
        freeze=config.networks.freeze,
        max_grad_norm=options.max_grad_norm,
        view=options.optimizer_view,
        fallback=optax.adam(rate),
        rate_factors={name: x / rate for name, x in (options.module_learning_rates or {}).items()},
        axis_name=AXIS,
    )
    idle_rate = not (options.sets_the_rate or step.uses_fallback or options.module_learning_rates)
    if idle_rate and options.learning_rate != OPTIONS["learning_rate"].default:
        warn("`learning_rate` has no effect: `optimizer` has a rate of its own")
    weights = weights_of(start.params)
    untrained = {leaf.name for leaf in weights} - step.trainable - start.origins.keys()
    if untrained and not config.output.resume:
        paths = ", ".join(covering_paths(weights, untrained))
        warn(f"{paths}: frozen, but not loaded from anywhere, so the initial weights stay")
    if not any(leaf.path[0] == "policy" and leaf.name in step.trainable for leaf in weights):
        warn("the whole policy is frozen, so only the critic trains")
    return step


def held_keys(
    config: Config, start: Start, step: GradientStep, obs_shapes: Any
) -> frozenset[normalizer.Key]:
    """The keys of the normalizer that stand in front of weights which are frozen, or may be."""
    options, every = config.normalization, frozenset(normalizer.keys_of(start.normalizer))
    if not options.normalize_observations:
        return every
    if options.hold_normalizer is not None:
        return every if options.hold_normalizer else frozenset()
    # The proof that an update is zero can't see through every optimizer.
    opaque = config.optimization.own_optimizer
    held: set[normalizer.Key] = set()
    for root in ("policy", "value"):
        leaves = [leaf for leaf in leaves_of(start.params) if leaf.path[0] == root]
        positions = [
            position
            for position, leaf in enumerate(leaves)
            if leaf.is_weight
            and (
                leaf.name not in step.trainable
                or (opaque and root == "policy" and leaf.name in start.origins)
            )
        ]
        if positions:
            apply, variables = (
                getattr(start.networks, f"{root}_network").apply,
                getattr(start.params, root),
            )
            held |= normalized_inputs(apply, start.normalizer, variables, obs_shapes, positions)
    return frozenset(held)


def make_plan(
    config: Config,
    start: Start,
    step: GradientStep,
    episodes: Episodes,
    rate: float,
    held: frozenset[normalizer.Key],
) -> Plan:
    if config.objective.bootstrap_on_timeout and not episodes.reports_time_out:
        warn(
            "`bootstrap_on_timeout` has no effect: the env sets no info['time_out']. "
            "Episodes that reach `episode_length` are bootstrapped anyway."
        )
    trainable = None if config.envs.augment_pixels else step.trainable
    agent = make_agent(start.networks, episodes.obs_shapes, start.params, trainable)
    sizes = config.sizes
    unrolls = sizes.batch_size * sizes.num_minibatches // sizes.num_envs
    collect = Collector(episodes, agent, sizes.unroll_length, unrolls)
    return Plan(config, collect, Loss(agent, config.objective, AXIS), step, rate, held)


def check_options(config: Config, start: Start, obs_shapes: Any) -> None:
    """Refuses or warns of options that could do nothing for this env and these networks."""
    if config.objective.residual_scale is not None and not has_residual(start.params.policy):
        raise UsageError("`residual_scale`: the policy has no residual")
    keys = obs_shapes if isinstance(obs_shapes, Mapping) else ()
    if config.envs.augment_pixels and not any(key.startswith("pixels/") for key in keys):
        raise UsageError("`augment_pixels`: the env has no observation named pixels/...")
    distributional = start.description.options.get("use_distributional_critic")
    if (
        distributional not in (None, config.objective.use_distributional_critic)
        and start.description.kind != "custom"
    ):
        raise UsageError("`use_distributional_critic` must be the same for train and its networks")
    for name, reason in _idle_options(config):
        if config.values()[name] != OPTIONS[name].default:
            warn(f"`{name}` has no effect: {reason}")


def _idle_options(config: Config) -> Iterator[tuple[str, str]]:
    yield "use_pmap_on_reset", "resets always run in the same program as training"
    if not config.envs.wrap_env:
        for name in ("randomization_fn", "wrap_env_fn"):
            yield name, "`wrap_env` is false"
    if not config.normalization.normalize_observations:
        for name in vars(config.normalization):
            yield name, "`normalize_observations` is false"
    if not config.optimization.adaptive:
        for name in (
            "desired_kl",
            "learning_rate_schedule_min_lr",
            "learning_rate_schedule_max_lr",
        ):
            yield name, "`learning_rate_schedule` is not ADAPTIVE_KL"
    if not config.evaluation.log_training_metrics:
        yield "training_metrics_steps", "`log_training_metrics` is false"
    if not (config.evaluation.run_evals and config.evaluation.num_evals):
        yield "eval_env", "nothing is evaluated"
    if not config.output.folder:
        for name in ("checkpoint_seconds", "keep_checkpoints"):
            yield name, "there is no `out`"
