"""What a run prints: before it starts, as it goes, and after it ends."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ppo_freeze.config.policy_source import PolicySource
from ppo_freeze.config.run import Config
from ppo_freeze.console import Console, amount
from ppo_freeze.networks import normalizer
from ppo_freeze.networks.clipping import DEVIATIONS
from ppo_freeze.networks.residual import BASE_HAS_TRAINED, BASE_MODULES, residual_in_words
from ppo_freeze.optim.pruning import is_kernel
from ppo_freeze.optim.schedules import peak
from ppo_freeze.params.select import covering_paths
from ppo_freeze.params.tree import Leaf, by_module, count, weights_of
from ppo_freeze.ppo.state import Plan
from ppo_freeze.training.monitor import Monitor
from ppo_freeze.training.resume import History
from ppo_freeze.training.schedule import RunSchedule
from ppo_freeze.training.setup import Setup
from ppo_freeze.training.start import Start


def show_start(console: Console, setup: Setup, folder: Path | None) -> None:
    config, start, plan = setup.config, setup.start, setup.first_plan

    def state(leaves: list[Leaf]) -> str:
        training = count(leaf for leaf in leaves if leaf.name in plan.gradient_step.trainable)
        return {0: "frozen", count(leaves): "trained"}.get(training, f"{training:,} trained")

    def origin(leaves: list[Leaf]) -> str:
        names: dict[str, list[str]] = {}
        for leaf in leaves:
            source = start.origins.get(leaf.name)
            names.setdefault(f"loaded from {source}" if source else "fresh", []).append(leaf.name)
        if len(names) == 1:
            return next(iter(names))
        return "; ".join(f"{k}: {', '.join(covering_paths(leaves, x))}" for k, x in names.items())

    modules = by_module(weights_of(start.params))
    rows = [(name, f"{count(x):,}", state(x), origin(x)) for name, x in modules.items()]
    console.table(("module", "parameters", "state", "weights"), rows)
    facts = {
        "normalizer": _normalizer(config, start, plan),
        "optimizer": _optimizer(config, plan),
        **_fine_tuning(setup),
        **setup.facts,
        **({"run folder": str(folder)} if folder else {}),
        "budget": _budget(config, setup.schedule),
    }
    console.facts(facts)
    for note in start.notes:
        console.note(f" {note}")
    console.say()


def status(history: History, last_step: int, monitors: Sequence[Monitor], num_seeds: int) -> str:
    """Returns the line beside the progress bar."""
    returns = [x for monitor in monitors if (x := monitor.latest_return) is not None]
    parts = [f"{history.env_steps:>{len(f'{last_step:,}')},} steps"]
    kind = max(monitor.latest_kind for monitor in monitors)
    parts += [f"return {spread(returns):>6} ({kind})"] if returns else []
    unshifted = [x for monitor in monitors if (x := monitor.unshifted_score) is not None]
    parts += [f"unshifted {spread(unshifted)}"] if unshifted else []
    if history.seconds:
        each = " a seed" * (num_seeds > 1)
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
            "return": f"{_returns([summary])} (deterministic)",
            **_unshifted([summary]),
            **facts,
        }
    console.facts(facts | _residual(summary) | _losses([summary]))


def _show_several(console: Console, summaries: Mapping[int, Mapping[str, Any]]) -> None:
    each, facts = list(summaries.values()), {}
    for seed, summary in summaries.items():
        if summary["final_return"] is not None:
            facts[f"seed {seed}"] = _returns([summary])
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
    found = {
        word: [each[key] for each in summaries if each[key] is not None]
        for word, key in (("before", f"initial_{name}"), ("after", f"final_{name}"))
    }
    return ", ".join(f"{spread(values)} {word}" for word, values in found.items() if values)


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
    broken, skipped = (sum(x[k] for x in summaries) for k in ("broken_episodes", "skipped_updates"))
    text = f"{broken:,} episodes left out, {skipped:,} updates skipped"
    return {"not finite": text} if broken or skipped else {}


def _normalizer(config: Config, start: Start, plan: Plan) -> str:
    options = config.normalization
    own = "; the base keeps its own statistics" if start.description.kind == "base" else ""
    if not options.normalize_observations:
        return f"off{own}"
    held = (
        "held, as asked"
        if options.hold_normalizer
        else "held, since frozen weights are or may be behind it"
    )

    clipped_except = start.description.clipped_except

    def describe(key: normalizer.Key) -> str:
        source = start.normalizer_origins.get(key)
        name = "" if key is None else f"{key}: "
        state = held if key in plan.normalizer.held else "updating"
        if key in normalizer.partly_held(start.observation_counts) - plan.normalizer.held:
            state = "updating" if options.hold_normalizer is False else "only new entries updating"
        if key in normalizer.by_key(clipped_except) and clipped_except is not None:
            state += f", clipped at {DEVIATIONS:g} deviations"
        return f"{name}{f'from {source}' if source else 'fresh'}, {state}"

    return "; ".join(map(describe, sorted(normalizer.keys_of(start.normalizer), key=str))) + own


def _fine_tuning(setup: Setup) -> dict[str, str]:
    config, start, plan = setup.config, setup.start, setup.first_plan
    facts = {}
    if words := residual_in_words(start.params.policy):
        facts["residual"] = words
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
        kernels = [leaf for leaf in weights_of(start.params) if is_kernel(leaf)]
        paths = ", ".join(covering_paths(kernels, plan.pruned))
        steps = "from step {:,} to {:,}".format(*config.pruning.pruning_steps)
        facts["pruning"] = f"the kernels of {paths} to {config.pruning.sparsity:.1%} zeros, {steps}"
    return facts


def _optimizer(config: Config, plan: Plan) -> str:
    options = config.optimization
    limit = "" if isinstance(options.learning_rate, float) else "up to "
    rate = f"learning rate {limit}{peak(options.learning_rate, config.sizes.num_timesteps):g}"
    if not options.own_optimizer:
        return f"{'Adam' if options.optimizer is None else 'yours'}, {rate}"
    if not plan.gradient_step.uses_fallback:
        return "yours, at its own rate"
    return f"yours, at its own rate; for what its labels leave out, Adam, {rate}"
