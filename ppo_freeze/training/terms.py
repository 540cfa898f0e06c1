"""A run's loss terms, from its options: checking them, and making their first states."""

import dataclasses
import re
from typing import Any

import jax
import jax.numpy as jnp

from ppo_freeze.config import kinds
from ppo_freeze.config.options import checked
from ppo_freeze.config.run import Config
from ppo_freeze.errors import UsageError, UsageTypeError, brief
from ppo_freeze.optim.schedules import value_at
from ppo_freeze.params.tree import PPONetworkParams
from ppo_freeze.ppo.iteration import annotate
from ppo_freeze.ppo.loss import Coefficients, Loss
from ppo_freeze.ppo.state import Plan, TrainState
from ppo_freeze.ppo.terms import LossTerm, imitation, noise_level, pretrained_kl
from ppo_freeze.rollout.collect import Batch

PRETRAINED_KL, TEACHER, TEACHER_NOISE = _BUILT_IN = "pretrained_kl", "teacher", "teacher_noise"
_SEGMENTS = 7  # unlike any usual width, so that a misplaced axis shows
# A term logs NAME, NAME_loss and NAME_cost, which must not be among training's own metrics.
_TAKEN = re.compile(
    r"policy|v|entropy|total|pretrained_kl|.*_(loss|cost)|policy_dist_.*|kl_mean|clip_fraction"
    r"|(first_)?ratio_error|grad_norm|skipped|sps|walltime|updates_taken|lost_fraction|sparsity"
    r"|broken_episodes|residual_size|base_action_size|max_normalized_observation|sum_reward|length"
    r"|teacher(_noise)?"
)


def terms_of(config: Config) -> dict[str, LossTerm]:
    """Returns each term by name, with its weight as a number or a schedule."""
    options, cost = config.objective, config.objective.pretrained_kl_cost
    terms = {PRETRAINED_KL: pretrained_kl(cost)} if cost else {}
    terms |= _teachers_terms(config)
    for name, given in (options.loss_terms or {}).items():
        if not name.isidentifier() or _TAKEN.fullmatch(name) or name in Coefficients._fields:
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
        terms[name] = dataclasses.replace(term, weight=weight)
    return terms


def _teachers_terms(config: Config) -> dict[str, LossTerm]:
    """Returns terms that have the weight 1 for the first `distill_steps`."""
    options = config.teaching
    if options.teacher is None:
        return {}

    def until_ppo(then: Any) -> Any:
        return lambda step: 1.0 if step < options.distill_steps else value_at(then or 0.0, step)

    terms = {TEACHER: imitation(until_ppo(options.teacher_cost), options.distill_noise_std)}
    if options.distill_steps:
        terms[TEACHER_NOISE] = noise_level(until_ppo(0.0), options.distill_noise_std)
    return terms


def first_states(
    terms: dict[str, LossTerm], normalizer: Any, params: PPONetworkParams
) -> dict[str, Any]:
    return {k: term.init(normalizer, params) if term.init else None for k, term in terms.items()}


def check_terms(plan: Plan, state: TrainState) -> None:
    """Traces each of the user's terms on a blank batch, so that a mistake in one is named."""
    for name in sorted(plan.terms.keys() - set(_BUILT_IN)):
        try:
            _trace(name, plan, state)
        except (TypeError, ValueError, LookupError, AttributeError) as error:
            cause = error if isinstance(error, UsageError) else f"fails: {brief(error)}"
            raise UsageError(f"`loss_terms`: {name} {cause}") from error


def _trace(name: str, plan: Plan, state: TrainState) -> None:
    term, params = plan.terms[name], state.learner.params

    def loss(batch: Any) -> jax.Array:
        result, steps = jnp.asarray(term.loss(batch)), len(batch.values)
        if result.ndim and len(result) != steps:
            raise UsageError(
                f"gives an array of shape {result.shape} for {steps} steps. Return a row for each "
                "step, or one number"
            )
        return result

    only = dataclasses.replace(plan, terms={name: dataclasses.replace(term, loss=loss)})

    def total(state: TrainState) -> Any:
        batch = annotate(state, _blank_batch(state, only), state.key, only)
        ones = Coefficients._make(1.0 for _ in Coefficients._fields)._replace(
            term_weights={name: 1.0}
        )
        function = Loss(plan.collect.agent, plan.loss, only.terms)
        return function(state.learner.params, state.normalizer, batch, ones, state.terms, state.key)

    jax.eval_shape(total, state)
    if term.update:
        old = jax.eval_shape(lambda x: x, state.terms[name])
        then, now = (
            jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", x)
            for x in (old, jax.eval_shape(term.update, old, params))
        )
        if then != now:
            raise UsageError(f"has the state {then}, but its `update` returns {now}")


def _blank_batch(state: TrainState, plan: Plan) -> Batch:
    """Returns a batch with the shapes that collecting gives, without tracing the env."""
    agent, weights = plan.collect.agent, (state.normalizer, state.learner.params)
    shapes, memory = plan.collect.episodes.obs_shapes, agent.initial_memory((_SEGMENTS,))
    obs = jax.tree.map(lambda x: jnp.zeros((_SEGMENTS, *x.shape), x.dtype), shapes)
    last = agent.inputs(*weights, obs, memory)[0]
    logits = agent.logits(*weights, last, memory.policy)[0]
    action = agent.policy.distribution.sample_no_postprocessing(logits, state.key)
    inputs, logits, action, number, flag = jax.tree.map(
        lambda x: jnp.stack([x] * plan.collect.unroll_length, axis=1),
        (last, logits, action, jnp.zeros(_SEGMENTS), jnp.ones(_SEGMENTS, bool)),
    )
    blank = dict.fromkeys(("log_prob", "value", "reward", "final_value"), number)
    blank |= dict.fromkeys(("ended", "time_out", "valid"), flag)
    return Batch(
        inputs, logits, action, **blank, memory=memory, last=last, finite=flag[:, 0], notes={}
    )
