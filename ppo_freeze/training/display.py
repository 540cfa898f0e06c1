"""What a run prints: before it starts, as it goes, and after it ends."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ppo_freeze.config.policy_source import PolicySource
from ppo_freeze.config.run import Config
from ppo_freeze.console import Console, amount, with_interval
from ppo_freeze.networks.chunks import chunks_in_words
from ppo_freeze.networks.normalizer import DEVIATIONS
from ppo_freeze.networks.observations import Key, by_key
from ppo_freeze.networks.residual import BASE_HAS_TRAINED, residual_in_words
from ppo_freeze.optim.pruning import is_kernel
from ppo_freeze.optim.schedules import peak
from ppo_freeze.params.select import covering_paths
from ppo_freeze.params.tree import BASE_MODULES, Leaf, by_module, count, weights_of
from ppo_freeze.ppo.state import Plan
from ppo_freeze.training.monitor import Monitor
from ppo_freeze.training.networks import Initialization
from ppo_freeze.training.resume import History
from ppo_freeze.training.schedule import RunSchedule
from ppo_freeze.training.setup import Setup


def show_start(console: Console, setup: Setup, folder: Path | None) -> None:
    """Prints the table of modules, and the facts of the run."""
    config, initial, plan = setup.config, setup.initial, setup.first_plan

    def state(leaves: list[Leaf]) -> str:
        training = count(leaf for leaf in leaves if leaf.name in plan.gradient_step.trainable)
        if training == count(leaves):
            return "trained"
        return f"{training:,} trained" if training else "frozen"

    def origin(leaves: list[Leaf]) -> str:
        names: dict[str, list[str]] = {}
        for leaf in leaves:
            source = initial.origins.get(leaf.name)
            names.setdefault(f"loaded from {source}" if source else "fresh", []).append(leaf.name)
        if len(names) == 1:
            return next(iter(names))
        return "; ".join(f"{k}: {', '.join(covering_paths(leaves, x))}" for k, x in names.items())

    modules = by_module(weights_of(initial.params))
    rows = [(name, f"{count(x):,}", state(x), origin(x)) for name, x in modules.items()]
    console.table(("module", "parameters", "state", "weights"), rows)
    facts = {
        "normalizer": _normalizer(config, initial, plan),
        "optimizer": _optimizer(config, plan),
        **_fine_tuning(setup),
        **setup.facts,
    }
    if folder:
        facts["run folder"] = str(folder)
    facts["budget"] = _budget(config, setup.schedule)
    console.facts(facts)
    for note in initial.notes:
        console.note(f" {note}")
    console.say()


def status(history: History, last_step: int, monitors: Sequence[Monitor], num_seeds: int) -> str:
    """Returns the line beside the progress bar."""
    width = len(f"{last_step:,}")
    parts = [f"{history.env_steps:>{width},} steps"]
    successes = [x.latest_success for x in monitors if x.latest_success is not None]
    if successes:
        parts.append(f"success {np.mean(successes):>4.0%}")
    returns = [x.latest_return for x in monitors if x.latest_return is not None]
    if returns:
        kind = max(monitor.latest_kind for monitor in monitors)
        parts.append(f"return {spread(returns):>6} ({kind})")
    unshifted = [x.unshifted_score for x in monitors if x.unshifted_score is not None]
    if unshifted:
        parts.append(f"unshifted {spread(unshifted)}")
    if history.seconds:
        each = " a seed" if num_seeds > 1 else ""
        parts.append(f"{history.env_steps / history.seconds:,.0f} steps/s{each}")
    return "  ".join(parts)


def show_summaries(console: Console, summaries: Mapping[int, Mapping[str, Any]]) -> None:
    if len(summaries) == 1:
        _show_one(console, *summaries.values())
    else:
        _show_several(console, summaries)


def _show_one(console: Console, summary: Mapping[str, Any]) -> None:
    rows = [
        (name, f"{distance:.3g}", "" if distance else "unchanged")
        for name, distance in summary["moved"].items()
    ]
    console.table(("module", "moved by", ""), rows)
    facts = {"steps": f"{summary['env_steps']:,}, at {summary['steps_per_second']:,.0f} a second"}
    if summary["final_return"] is not None:
        facts = {
            **_success(summary),
            "return": f"{_returns([summary])} (deterministic)",
            **_unshifted([summary]),
            **facts,
        }
    console.facts(facts | _residual(summary) | _losses([summary]))


def _show_several(console: Console, summaries: Mapping[int, Mapping[str, Any]]) -> None:
    each = list(summaries.values())
    facts = {}
    for seed, summary in summaries.items():
        if summary["final_return"] is not None:
            facts[f"seed {seed}"] = _returns([summary])
        if success := _success(summary):
            facts[f"seed {seed}"] = f"success {success['success']}"
    if facts:
        facts["return"] = f"{_returns(each)} (deterministic; mean ± standard deviation)"
        facts |= _unshifted(each)
    rate = np.mean([summary["steps_per_second"] for summary in each])
    facts["steps"] = f"{each[0]['env_steps']:,} a seed, at {rate:,.0f} a second"
    console.say()
    console.facts(facts | _residual(each[0]) | _losses(each))


def spread(values: Sequence[float]) -> str:
    """Returns one value, or the mean and the standard deviation of several."""
    deviation = f" ± {amount(float(np.std(values, ddof=1)))}" if len(values) > 1 else ""
    return f"{amount(float(np.mean(values)))}{deviation}"


def _budget(config: Config, schedule: RunSchedule) -> str:
    sizes, last, size = config.sizes, schedule.last_step, schedule.steps_per_iteration
    rounded = f" ({sizes.num_timesteps:,} rounded up)" if sizes.num_timesteps < last else ""
    seeds = f"; for each of the seeds {sizes.seed} to {sizes.seed + sizes.num_seeds - 1}"
    return (
        f"{last:,} env steps{rounded}: {schedule.iterations:,} iterations of {size:,} to run; "
        f"{last // size * config.updates_per_iteration:,} gradient steps in all"
        f"{seeds if sizes.num_seeds > 1 else ''}"
    )


def _returns(summaries: Sequence[Mapping[str, Any]], name: str = "return") -> str:
    parts = []
    for word, key in (("before", f"initial_{name}"), ("after", f"final_{name}")):
        values = [each[key] for each in summaries if each[key] is not None]
        if values:
            parts.append(f"{spread(values)} {word}")
    return ", ".join(parts)


def _success(summary: Mapping[str, Any]) -> dict[str, str]:
    parts = []
    for word, key in (("before", "initial_success"), ("after", "final_success")):
        if summary.get(key) is not None:
            parts.append(f"{with_interval(summary[key], summary[f'{key}_interval'])} {word}")
    return {"success": f"{', '.join(parts)}, with 95% intervals"} if parts else {}


def _unshifted(summaries: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    returns = _returns(summaries, "unshifted_return")
    return {"unshifted": returns} if returns else {}


def _residual(summary: Mapping[str, Any]) -> dict[str, str]:
    bound = summary.get("residual_bound")
    if bound is None:
        return {}
    words = f"within {bound:g} of the base in each action, on any input"
    if any(summary["moved"].get(f"policy/{name}") for name in BASE_MODULES):
        words += BASE_HAS_TRAINED
    return {"residual": words}


def _losses(summaries: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    broken = sum(summary["broken_episodes"] for summary in summaries)
    skipped = sum(summary["skipped_updates"] for summary in summaries)
    text = f"{broken:,} episodes left out, {skipped:,} updates skipped"
    return {"not finite": text} if broken or skipped else {}


def _normalizer(config: Config, initial: Initialization, plan: Plan) -> str:
    options = config.normalization
    own = "; the base keeps its own statistics" if initial.description.kind == "base" else ""
    if not options.normalize_observations:
        return f"off{own}"
    held = "held, since frozen weights are or may be behind it"
    if options.hold_normalizer:
        held = "held, as asked"
    clipped_except = initial.description.clipped_except

    def describe(key: Key) -> str:
        source = initial.normalizer_origins.get(key)
        name = "" if key is None else f"{key}: "
        state = held if key in plan.normalizer.held else "updating"
        if key in initial.normalizer.widened_keys - plan.normalizer.held:
            state = "updating" if options.hold_normalizer is False else "only new entries updating"
        if key in by_key(clipped_except) and clipped_except is not None:
            state += f", clipped at {DEVIATIONS:g} deviations"
        origin = f"from {source}" if source else "fresh"
        return f"{name}{origin}, {state}"

    return "; ".join(map(describe, sorted(initial.normalizer.obs_keys, key=str))) + own


def _fine_tuning(setup: Setup) -> dict[str, str]:
    config, initial, plan = setup.config, setup.initial, setup.first_plan
    facts = {}
    if words := residual_in_words(initial.params.policy):
        facts["residual"] = words
    if words := chunks_in_words(initial.description.options):
        facts["chunks"] = words
    if (share := config.objective.reward_share) is not None:
        facts["objective"] = f"success; the env's reward counts at most {share:g} of that"
    if iterations := config.optimization.critic_warmup_iterations:
        facts["warm-up"] = f"only the critic learns in the first {iterations:,} iterations"
    if unfreeze := config.networks.unfreeze:
        facts["unfreezing"] = ", ".join(f"{name} at step {x:,}" for name, x in unfreeze.items())
    if modules := config.networks.lora:
        facts["adapters"] = f"of rank {config.networks.lora_rank}, on {', '.join(modules)}"
    if (teacher := config.teaching.teacher) is not None:
        name = teacher.name if isinstance(teacher, PolicySource) else "yours"
        facts["teacher"] = f"{name}; PPO begins at step {config.teaching.distill_steps:,}"
    if unshifted := setup.schedule.unshifted.count * setup.devices.count:
        facts["unshifted"] = f"{unshifted:,} of {config.sizes.num_envs:,} envs"
    if config.objective.loss_terms:
        facts["loss terms"] = ", ".join(config.objective.loss_terms)
    if plan.pruned:
        kernels = [leaf for leaf in weights_of(initial.params) if is_kernel(leaf)]
        paths = ", ".join(covering_paths(kernels, plan.pruned))
        steps = "from step {:,} to {:,}".format(*config.pruning.pruning_steps)
        facts["pruning"] = f"the kernels of {paths} to {config.pruning.sparsity:.1%} zeros, {steps}"
    return facts


def _optimizer(config: Config, plan: Plan) -> str:
    options = config.optimization
    limit = "" if isinstance(options.learning_rate, float) else "up to "
    rate = f"learning rate {limit}{peak(options.learning_rate, config.sizes.num_timesteps):g}"
    if not options.own_optimizer:
        named = config.settings.get("optimizer") or "Adam"
        return f"{named if isinstance(named, str) else 'yours'}, {rate}"
    if not plan.gradient_step.uses_fallback:
        return "yours, at its own rate"
    return f"yours, at its own rate; for what its labels leave out, Adam, {rate}"
