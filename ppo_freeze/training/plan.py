"""Settling what stays the same through a run: what trains, what is held, and how."""

import math
from typing import NamedTuple

import jax
import optax

from ppo_freeze.config.optimizers import AtLearningRate
from ppo_freeze.config.run import Config
from ppo_freeze.config.settings import Origin
from ppo_freeze.config.train import OPTIONS
from ppo_freeze.errors import UsageError, warn
from ppo_freeze.networks.frozen import moves_action, normalized_inputs
from ppo_freeze.networks.normalizer import count_of
from ppo_freeze.networks.observations import Key, ObservationSpec
from ppo_freeze.networks.policy import Policy
from ppo_freeze.networks.precision import at_precision
from ppo_freeze.optim.fit import states_in
from ppo_freeze.optim.pruning import is_kernel
from ppo_freeze.optim.schedules import peak
from ppo_freeze.optim.stages import Stage, make_stages
from ppo_freeze.optim.step import GradientStep
from ppo_freeze.params.select import covering_paths
from ppo_freeze.params.tree import leaves_of_network, weights_of
from ppo_freeze.ppo.loss import LossOptions
from ppo_freeze.ppo.state import AXIS, AdaptiveRate, NormalizerOptions, Plan, UpdateOptions
from ppo_freeze.ppo.terms import LossTerm, rollout_networks
from ppo_freeze.rollout.agent import make_agent
from ppo_freeze.rollout.collect import Collector
from ppo_freeze.sim.episodes import Episodes
from ppo_freeze.training import resume
from ppo_freeze.training.networks import Initialization, check_adapters
from ppo_freeze.training.schedule import Unshifted


class Training(NamedTuple):
    """What learns and what stays, from the stage that is in force onward."""

    stages: list[Stage]
    reference_rate: float
    held: frozenset[Key]
    pruned: frozenset[str]


def what_trains(
    config: Config,
    initial: Initialization,
    obs_spec: ObservationSpec,
    checkpoint: resume.Checkpoint | None,
) -> Training:
    """Settles this before any physics is built. A resumed run must fit its checkpoint."""
    rate = reference_rate(config)
    if checkpoint and callable(config.optimization.learning_rate):
        rate = checkpoint.state.record["reference_rate"]  # a function's peak depends on the budget
    stages = stages_of(config, initial, rate)
    held = held_keys(config, initial, stages[0].step, obs_spec)
    pruned = pruned_kernels(config, initial, stages)
    if checkpoint:
        stages = stages[resume.stage_of(checkpoint, stages) :]
        resume.check_fit(
            checkpoint, initial.description, stages[0].step.frozen, config.sizes.num_envs
        )
        if config.normalization.hold_normalizer is None:
            held = frozenset(checkpoint.state.record["held"])
    else:
        _check_action_can_change(initial, stages[-1].step, obs_spec)
    return Training(stages, rate, held, pruned)


def reference_rate(config: Config) -> float:
    """Returns the highest rate. The optimizer is made at that, and its updates are scaled down."""
    options = config.optimization
    if options.adaptive and not options.learning_rate and not config.output.resume:
        raise UsageError("`learning_rate`: ADAPTIVE_KL multiplies the rate, so it can't start at 0")
    highest = peak(options.learning_rate, config.sizes.num_timesteps)
    return highest or max((options.module_learning_rates or {}).values(), default=0) or 1.0


def stages_of(config: Config, initial: Initialization, rate: float) -> list[Stage]:
    """Returns a gradient step for each stretch of the run in which the same weights train."""
    options, networks = config.optimization, config.networks
    optimizer = options.optimizer if options.optimizer is not None else AtLearningRate(optax.adam)
    if isinstance(optimizer, AtLearningRate):
        optimizer = optimizer.make(rate)
    rates = options.module_learning_rates or {}
    fallback_rate = rate
    unscaled = []  # a `learning_rate` of 0 must not stop what has a rate of its own
    if not peak(options.learning_rate, config.sizes.num_timesteps):
        unscaled = list(rates)
        if not (rates or options.sets_the_rate):
            unscaled, fallback_rate = ["*"], 0.0

    def make_step(freeze: list[str]) -> GradientStep:
        return GradientStep(
            optimizer,
            initial.params,
            freeze=freeze,
            max_grad_norm=options.max_grad_norm,
            view=options.optimizer_view,
            fallback=optax.adam(fallback_rate),
            rate_factors={k: x / rate for k, x in rates.items()},
            unscaled=unscaled,
            post_update_fn=options.post_update_fn,
            axis_name=AXIS,
        )

    frozen = [*networks.freeze, *sorted(initial.behind_adapters)]
    stages = make_stages(make_step, initial.params, frozen, networks.unfreeze or {})
    check_adapters(initial, stages[-1].step)
    widened = {name for name in initial.widened if name.startswith("policy/")}
    if widened and widened.isdisjoint(stages[-1].step.trainable):
        raise UsageError(
            f"`widen`: only {', '.join(sorted(widened))} reads the new entries, and it is frozen. "
            "Let it train, or give the policy as `base`, whose residual reads them"
        )
    rate_changes = options.adaptive or not isinstance(options.learning_rate, float)
    if rate_changes or rates or networks.unfreeze:
        _check_scalable(stages[-1].step, initial)
    _warn_of_last_stage(config, initial, stages[-1].step)
    return stages


def _check_action_can_change(
    initial: Initialization, step: GradientStep, obs_spec: ObservationSpec
) -> None:
    """Refuses a run in which the policy trains, but only its noise does."""
    leaves = leaves_of_network(initial.params, "policy")
    weights = [leaf for leaf in leaves if leaf.is_weight]
    positions = [i for i, leaf in enumerate(leaves) if leaf.name in step.trainable]
    if len(positions) in (0, len(weights)):
        return
    policy = Policy.of(initial.networks)
    if not moves_action(
        policy, initial.normalizer.statistics, initial.params.policy, obs_spec, positions
    ):
        paths = ", ".join(covering_paths(weights, {leaves[i].name for i in positions}))
        raise UsageError(
            f"`freeze`: of the policy, only {paths} would train, which is its noise, so its "
            "actions could never change.\n  Give the policy as `base`, which puts a residual on "
            "the frozen layers, or adapt them with `lora`, or leave a layer unfrozen"
        )


def _check_scalable(step: GradientStep, initial: Initialization) -> None:
    state = jax.eval_shape(step.init, initial.params)
    if any(sam.cache is not None for sam in states_in(state, ["SAMState"])):
        raise UsageError(
            "`optimizer`: sam can't undo its uphill steps when a changing `learning_rate`, "
            "`module_learning_rates` or `unfreeze` scales them. Pass it opaque_mode=True"
        )


def _warn_of_last_stage(config: Config, initial: Initialization, step: GradientStep) -> None:
    options = config.optimization
    idle_rate = not (options.sets_the_rate or step.uses_fallback or options.module_learning_rates)
    chosen = config.settings.origin("learning_rate") is Origin.CALLER
    if idle_rate and chosen and options.learning_rate != OPTIONS["learning_rate"].default:
        warn("`learning_rate` has no effect: `optimizer` has a rate of its own")
    weights = weights_of(initial.params)
    untrained = {leaf.name for leaf in weights} - step.trainable - initial.origins.keys()
    if untrained and not config.output.resume:
        paths = ", ".join(covering_paths(weights, untrained))
        warn(f"{paths}: frozen, but not loaded from anywhere, so the initial weights stay")
    if not any(leaf.path[0] == "policy" and leaf.name in step.trainable for leaf in weights):
        warn("the whole policy is frozen, so only the critic trains")


def pruned_kernels(config: Config, initial: Initialization, stages: list[Stage]) -> frozenset[str]:
    """Returns the kernels that train when pruning begins. A later one would lose most at once."""
    options = config.pruning
    if not options.sparsity:
        return frozenset()
    step = [stage.step for stage in stages if stage.first_step <= options.pruning_steps[0]][-1]
    kernels = {x.name for x in leaves_of_network(initial.params, "policy") if is_kernel(x)}
    if step.trainable.isdisjoint(kernels):
        raise UsageError("`sparsity`: the policy has no kernel that trains when pruning begins")
    return step.trainable & kernels


def held_keys(
    config: Config, initial: Initialization, step: GradientStep, obs_spec: ObservationSpec
) -> frozenset[Key]:
    """Returns the normalizer's keys that stand in front of weights which are or may be frozen."""
    options = config.normalization
    statistics = initial.normalizer.statistics
    every = frozenset(initial.normalizer.obs_keys)
    if not options.normalize_observations:
        return every
    if options.hold_normalizer is not None:
        return every if options.hold_normalizer else frozenset()
    # The proof that an update is zero can't see through every optimizer.
    opaque = config.optimization.own_optimizer
    held: set[Key] = set()
    for root in ("policy", "value"):
        positions = []
        for position, leaf in enumerate(leaves_of_network(initial.params, root)):
            may_be_frozen = opaque and root == "policy" and leaf.name in initial.origins
            if leaf.is_weight and (leaf.name not in step.trainable or may_be_frozen):
                positions.append(position)
        if positions:
            network = initial.network(root)
            variables = getattr(initial.params, root)
            held |= normalized_inputs(network, statistics, variables, obs_spec, positions)
    if held and config.networks.unfreeze and count_of(statistics) == 0:
        warn(
            "`unfreeze`: the normalizer is fresh, and held in front of frozen weights, so "
            "observations stay raw for the whole run. With `hold_normalizer` false, it learns"
        )
    return frozenset(held - initial.normalizer.widened_keys)


def make_plans(
    config: Config,
    initial: Initialization,
    training: Training,
    episodes: Episodes,
    terms: dict[str, LossTerm],
    unshifted: Unshifted,
) -> dict[int, Plan]:
    """Returns the plan of each stage, by the step at which it begins."""
    sizes, options = config.sizes, config.optimization
    objective = vars(config.objective)
    networks = at_precision(initial.networks, config.networks.matmul_precision)
    # Built-in networks treat each row on its own, which saves the time of a trial.
    trial = initial.normalizer.statistics if initial.description.kind == "custom" else None
    function_base = "function" in initial.description.base_spec
    unrolls = sizes.batch_size * sizes.num_minibatches // sizes.num_envs
    adaptive = AdaptiveRate(
        desired_kl=options.desired_kl,
        lowest=options.learning_rate_schedule_min_lr,
        highest=options.learning_rate_schedule_max_lr,
    )
    update = UpdateOptions(
        num_epochs=sizes.num_updates_per_batch,
        num_minibatches=sizes.num_minibatches,
        max_kl=options.max_kl,
        adaptive_rate=adaptive if options.adaptive else None,
        reference_rate=training.reference_rate,
        has_warm_up=options.critic_warmup_iterations > 0,
        augment_pixels=config.envs.augment_pixels,
    )
    limit = config.normalization.normalize_until_count
    normalization = NormalizerOptions(
        enabled=config.normalization.normalize_observations,
        held=training.held,
        until_count=math.inf if limit is None else float(limit),
    )

    holds = config.objective.hold_cost and unshifted.count

    def plan_of(step: GradientStep) -> Plan:
        trainable = None if update.augment_pixels else step.trainable
        agent = make_agent(
            networks,
            episodes.obs_shapes,
            initial.params,
            trainable,
            trial,
            function_base,
            rollout_networks(terms),
        )
        return Plan(
            collect=Collector(
                episodes, agent, sizes.unroll_length, unrolls, config.objective.reward_share
            ),
            loss=LossOptions(**{name: objective[name] for name in LossOptions._fields}),
            terms=terms,
            gradient_step=step,
            update=update,
            normalizer=normalization,
            pruned=training.pruned,
            held_envs=tuple(unshifted.envs().tolist()) if holds else (),
        )

    return {stage.first_step: plan_of(stage.step) for stage in training.stages}
