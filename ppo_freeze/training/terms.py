"""A run's loss terms, from its options: checking them, and making their first states."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from ppo_freeze.config import kinds
from ppo_freeze.config.options import checked
from ppo_freeze.config.run import Config
from ppo_freeze.errors import UsageError, UsageTypeError, brief
from ppo_freeze.networks.observations import Statistics, zero_batch
from ppo_freeze.params.tree import PPONetworkParams, Tree
from ppo_freeze.ppo.iteration import annotate
from ppo_freeze.ppo.loss import Coefficients, Loss
from ppo_freeze.ppo.restraint import restraints
from ppo_freeze.ppo.state import Plan, TrainState
from ppo_freeze.ppo.terms import LossTerm, Minibatch, pretrained_kl, rollout_networks
from ppo_freeze.rollout.collect import Batch

_SEGMENTS = 7  # unlike any usual width, so that a misplaced axis shows
# A term logs NAME, NAME_loss and NAME_cost, which must not be among training's own metrics.
_TAKEN = re.compile(
    r"policy|v|entropy|total|pretrained_kl|.*_(loss|cost)|policy_dist_.*|kl_mean|clip_fraction"
    r"|(first_)?ratio_error|grad_norm|skipped|sps|walltime|updates_taken|lost_fraction|sparsity"
    r"|broken_episodes|residual_size|base_action_size|max_normalized_observation|sum_reward|length"
    r"|teacher(_noise)?"
)


def make_terms(config: Config, built_in: Mapping[str, LossTerm]) -> dict[str, LossTerm]:
    """Returns each term by name: `pretrained_kl`, the other `built_in` ones, and the user's."""
    options = config.objective
    terms = {}
    if options.pretrained_kl_cost:
        terms["pretrained_kl"] = pretrained_kl(options.pretrained_kl_cost)
    terms.update(restraints(options.change_cost, options.hold_cost, options.roughness_cost))
    terms.update(built_in)
    for name, given in (options.loss_terms or {}).items():
        is_taken = _TAKEN.fullmatch(name) or name in Coefficients._fields or name in terms
        if is_taken or not name.isidentifier():
            raise UsageError(
                f"`loss_terms`: {name!r} can't name a term. Use letters, digits and underscores, "
                "with no `_loss` or `_cost` at the end, and no name that training logs already"
            )
        term = given if isinstance(given, LossTerm) else LossTerm(given)
        if not callable(term.loss):
            raise UsageTypeError(
                f"`loss_terms`: expected a function or a LossTerm for {name}, got "
                f"{kinds.shown(term.loss)}"
            )
        weight = checked("loss_terms", kinds.scheduled(kinds.real()), term.weight)
        first_step = checked("loss_terms", kinds.integer(0), term.ppo_starts_at)
        terms[name] = dataclasses.replace(term, weight=weight, ppo_starts_at=first_step)
    return terms


def first_states(
    terms: dict[str, LossTerm], statistics: Statistics, params: PPONetworkParams
) -> dict[str, Tree]:
    """Returns the state that each term begins with, which is None if it has no `init`."""
    return {k: term.init(statistics, params) if term.init else None for k, term in terms.items()}


def check_terms(config: Config, plan: Plan, state: TrainState) -> None:
    """Traces each of the user's terms on a blank batch, so that a mistake in one is named."""
    for name in sorted(config.objective.loss_terms or ()):
        try:
            _trace(name, plan, state)
        except (TypeError, ValueError, LookupError, AttributeError) as error:
            cause = error if isinstance(error, UsageError) else f"fails: {brief(error)}"
            raise UsageError(f"`loss_terms`: {name} {cause}") from error


def _trace(name: str, plan: Plan, state: TrainState) -> None:
    term = plan.terms[name]

    def loss(batch: Minibatch) -> jax.Array:
        result = jnp.asarray(term.loss(batch))
        steps = len(batch.values)
        if result.ndim and len(result) != steps:
            raise UsageError(
                f"gives an array of shape {result.shape} for {steps} steps. Return a row for each "
                "step, or one number"
            )
        return result

    only = dataclasses.replace(plan, terms={name: dataclasses.replace(term, loss=loss)})

    def total(state: TrainState) -> Any:
        batch = annotate(state, _blank_batch(state, only), state.key, only)
        ones = Coefficients._make(1.0 for _ in Coefficients._fields)
        ones = ones._replace(term_weights={name: 1.0})
        params, statistics = state.learner.params, state.normalizer.statistics
        function = Loss(plan.collect.agent, plan.loss, only.terms)
        return function(params, statistics, batch, ones, state.terms, state.key)

    jax.eval_shape(total, state)
    if term.update:
        old = jax.eval_shape(lambda x: x, state.terms[name])
        then = _forms(old)
        now = _forms(jax.eval_shape(term.update, old, state.learner.params))
        if then != now:
            raise UsageError(f"has the state {then}, but its `update` returns {now}")


def _forms(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", tree)


def _blank_batch(state: TrainState, plan: Plan) -> Batch:
    """Returns a batch with the shapes that collecting gives, without tracing the env."""

    def over_time(tree: Tree) -> Tree:
        return jax.tree.map(lambda x: jnp.stack([x] * plan.collect.unroll_length, axis=1), tree)

    agent = dataclasses.replace(plan.collect.agent, terms=rollout_networks(plan.terms))
    statistics, params = state.normalizer.statistics, state.learner.params
    memory = agent.initial_memory((_SEGMENTS,))
    obs = zero_batch(plan.collect.episodes.obs_shapes, _SEGMENTS)
    inputs = agent.inputs(statistics, params, obs, memory)[0]
    logits = agent.logits(statistics, params, inputs, memory.policy)[0]
    action = agent.policy.distribution.sample_no_postprocessing(logits, state.key)
    zeros = over_time(jnp.zeros(_SEGMENTS))
    flags = over_time(jnp.ones(_SEGMENTS, bool))
    return Batch(
        inputs=over_time(inputs),
        logits=over_time(logits),
        raw_action=over_time(action),
        log_prob=zeros,
        value=zeros,
        reward=zeros,
        ended=flags,
        final_value=zeros,
        time_out=flags,
        valid=flags,
        memory=memory,
        last=inputs,
        finite=flags[:, 0],
        notes={},
    )
