"""Refusing or warning of options that could do nothing in this run."""

from collections.abc import Iterator
from typing import Any

import jax

from ppo_freeze.config.run import Config
from ppo_freeze.config.train import OPTIONS
from ppo_freeze.errors import UsageError, warn
from ppo_freeze.networks.observations import (
    Observation,
    ObservationSpec,
    by_key,
    has_keys,
    is_pixels,
    zero_batch,
)
from ppo_freeze.networks.policy import Network, Policy
from ppo_freeze.networks.precision import WIDE, at_precision
from ppo_freeze.networks.residual import has_residual
from ppo_freeze.sim.episodes import Episodes
from ppo_freeze.sim.shifts.applied import AppliedShifts
from ppo_freeze.training.networks import Initialization
from ppo_freeze.training.schedule import RunSchedule


def check_options(config: Config, initial: Initialization, obs_spec: ObservationSpec) -> None:
    """Refuses or warns of options that don't suit these networks and observations."""
    if config.objective.residual_scale is not None and not has_residual(initial.params.policy):
        raise UsageError("`residual_scale`: the policy has no residual")
    if config.envs.augment_pixels and not any(map(is_pixels, by_key(obs_spec))):
        raise UsageError("`augment_pixels`: the env has no observation named pixels/...")
    distributional = initial.description.options.get("use_distributional_critic")
    if (
        distributional not in (None, config.objective.use_distributional_critic)
        and initial.description.kind != "custom"
    ):
        raise UsageError("`use_distributional_critic` must be the same for train and its networks")
    if config.sizes.num_seeds > 1 and config.envs.wrap_env_fn and config.envs.randomization_fn:
        raise UsageError(
            "`num_seeds`: under `wrap_env_fn`, seeds can't have randomized models of their own. "
            "Leave out the wrapper: `randomization_fn` works without it"
        )
    if config.objective.pretrained_kl_cost:
        _check_pretrained_kl(initial, obs_spec)
    for name in ("change_cost", "hold_cost", "roughness_cost"):
        if getattr(config.objective, name):
            _check_loaded(name, initial)
    if config.networks.matmul_precision == "bfloat16":
        _check_bfloat16(initial, obs_spec)
    if not has_keys(obs_spec):
        _check_obs_keys(initial)
    _check_steps(config)
    for name, reason in _idle_options(config):
        if config.values()[name] != OPTIONS[name].default:
            warn(f"`{name}` has no effect: {reason}")


def check_episodes(config: Config, episodes: Episodes, shift: AppliedShifts) -> None:
    """Refuses or warns of options that the env can't follow."""
    why = "the env's own wrappers batch it, or it needs its model's fields as plain numbers"
    if shift.varies and not episodes.env.shift.entries:
        raise UsageError(f"`env_shift`: a schedule can't be followed, since {why}")
    if config.envs.unshifted_share and not (shift.entries and episodes.env.shift.entries):
        warn(f"`unshifted_share` has no effect: {why if shift.entries else 'there is no shift'}")
    has_unshifted = config.envs.unshifted_share and shift.entries
    asked = config.settings.named
    if "hold_cost" in asked and config.objective.hold_cost and not has_unshifted:
        warn("`hold_cost` has no effect: no envs are unshifted")
    holds = has_unshifted and config.objective.hold_cost
    if "roughness_cost" in asked and config.objective.roughness_cost and not holds:
        warn("`roughness_cost` has no effect: it needs unshifted envs, and `hold_cost`")
    if config.objective.reward_share is not None and not episodes.success:
        raise UsageError("`reward_share`: the env has no metric named success to train for")
    if config.objective.bootstrap_on_timeout and not episodes.reports_time_out:
        warn(
            "`bootstrap_on_timeout` has no effect: the env sets no info['time_out']. "
            "Episodes that reach `episode_length` are bootstrapped anyway."
        )


def _check_obs_keys(initial: Initialization) -> None:
    """Refuses a key in an env whose observation is one array."""
    for name in ("policy_obs_key", "value_obs_key"):
        key = initial.description.options.get(name)
        if key and key not in ("state", *initial.loaded_obs_keys):
            raise UsageError(
                f"`{name}` is {key!r}, but the env's observation is one array, with no keys"
            )


def _check_loaded(option: str, initial: Initialization) -> None:
    loaded = any(name.startswith("policy/") for name in initial.origins)
    if not (loaded or initial.description.base_spec.get("function")):
        raise UsageError(f"`{option}`: no policy is loaded, so there is none to stay near")


def _check_pretrained_kl(initial: Initialization, obs_spec: ObservationSpec) -> None:
    _check_loaded("pretrained_kl_cost", initial)
    policy = Policy.of(initial.networks)
    obs = zero_batch(obs_spec, 1)
    logits, _ = policy.first_step(initial.normalizer.statistics, initial.params.policy, obs)
    if not hasattr(policy.distribution.create_dist(logits), "kl_divergence"):
        raise UsageError("`pretrained_kl_cost`: the policy's distribution has no kl_divergence")


def _check_bfloat16(initial: Initialization, obs_spec: ObservationSpec) -> None:
    networks = at_precision(initial.networks, "bfloat16")
    statistics, params = initial.normalizer.statistics, initial.params

    def both(obs: Observation) -> Any:
        logits = Policy.of(networks).first_step(statistics, params.policy, obs)
        return logits, Network(networks.value_network).first_step(statistics, params.value, obs)

    if "bf16[" not in str(jax.make_jaxpr(both)(zero_batch(obs_spec, 1))):
        raise UsageError(
            f"`matmul_precision`: bfloat16 is for flax's Dense and Conv layers of {WIDE} or more "
            "features, and the networks have none"
        )


def _check_steps(config: Config) -> None:
    """Warns of steps that the run doesn't reach. It may be extended later, so none is refused."""
    schedule = RunSchedule(config)
    last_start = schedule.last_step - schedule.steps_per_iteration
    if last_start < 0:
        return
    ends = f"the run ends at step {schedule.last_step:,}"
    for name, step in (config.networks.unfreeze or {}).items():
        if step > last_start:
            warn(f"`unfreeze`: {name} stays frozen, since {ends}")
    if schedule.restarts < schedule.restarts_asked:
        warn(
            f"`num_resets_per_eval`: envs restart {schedule.restarts} times in this run, not "
            f"{schedule.restarts_asked}, which would leave no time for whole episodes"
        )
    if schedule.warmup_steps > last_start:
        warn(f"`critic_warmup_iterations`: only the critic learns, since {ends}")
    if config.pruning.sparsity and config.pruning.pruning_steps[1] > schedule.last_step:
        warn(f"`pruning_steps`: `sparsity` is not reached, since {ends}")


def _idle_options(config: Config) -> Iterator[tuple[str, str]]:
    """Yields each option that would have no effect if it were set, and why."""
    if not config.pruning.sparsity:
        yield "pruning_steps", "`sparsity` is 0"
    if not config.networks.lora:
        yield "lora_rank", "`lora` names no module"
    if config.teaching.teacher is None:
        yield "distill_noise_std", "there is no `teacher`"
    if config.updates_per_iteration == 1:
        yield "max_kl", "an iteration has only one update"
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
