"""A whole run, from its options to its result."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import jax

from ppo_freeze.config.train import Config, Output
from ppo_freeze.console import Console
from ppo_freeze.hardware import warn_of_unused_gpu
from ppo_freeze.sim.load import check_env
from ppo_freeze.sim.simulation import Simulation
from ppo_freeze.store.run_folder import RunFolder, check_unused
from ppo_freeze.training import display, seeds
from ppo_freeze.training.recorder import Journal
from ppo_freeze.training.resume import latest_checkpoint
from ppo_freeze.training.runner import Loop
from ppo_freeze.training.setup import Trainer, simulation_of
from ppo_freeze.training.start import Source, read_sources, whole_policy

Result = tuple[Callable[..., Any], Any, dict[str, float]]
FactoryFor = Callable[[list[Source]], Callable[..., Any] | None]
_NOT_SAVED = {"out", "resume", "verbose", "progress_fn", "policy_params_fn"}


def run(
    env: Any,
    values: Mapping[str, Any],
    typed: Mapping[str, Any],
    factory_for: FactoryFor | None = None,
) -> Result:
    """Trains with the options in `values`.

    `typed` is for the saved config: the env, and the text that any object was made from.
    `factory_for` gives the `network_factory`, where that depends on the weights that are loaded.
    """
    config = Config.of(values)
    check_env(env, "environment")
    if config.evaluation.eval_env is not None:
        check_env(config.evaluation.eval_env, "eval_env")
    seeds.check_resumed(config)
    warn_of_unused_gpu()
    output, count = config.output, config.sizes.num_seeds
    console = Console(output.verbose and jax.process_index() == 0)
    simulation = simulation_of(config, console)
    with contextlib.ExitStack() as stack:
        parent = _claim(output, stack) if count > 1 else None
        journals = [
            _prepare(env, {**values, **own}, {**typed, **own}, factory_for, simulation, stack)
            for own in seeds.own_options(config)
        ]
        lead = journals[0].trainer
        lead.devices.agree(0)  # every host has read the folder before it changes
        if parent:
            if not output.resume:
                stack.enter_context(parent)
            whole = ("seed", "num_seeds", "save_checkpoint_path")
            parent.write_config({**journals[0].settings, **{k: config.values()[k] for k in whole}})
        for journal in journals:
            journal.open(stack)
        facts = lead.facts | ({"run folder": str(output.folder)} if output.folder else {})
        display.show_start(console, lead.start, lead.plan, lead.timetable, facts)
        if config.sizes.num_timesteps or output.folder:
            # A kill between two seeds' saves leaves some behind.
            for step in sorted({journal.saved_step for journal in journals})[1:]:
                behind = [journal for journal in journals if journal.saved_step < step]
                Loop(behind, console, output.folder).catch_up(step)
            Loop(journals, console, output.folder).run()
            _finish(journals, parent, console)
    params = seeds.params_of([journal.trainer for journal in journals])
    return lead.make_policy, params, seeds.merged([each.reported for each in journals], count)


def configured(values: Mapping[str, Any], sources: list[Source]) -> Config:
    """By default, observations are normalized as for a policy that `init_from` loads whole."""
    whole = whole_policy([source for source in sources if source.option == "init_from"])
    if not whole:
        return Config.of(values)
    cloned = whole.description.kind == "base" and whole.weights.value is None
    # A clone has statistics of its own, so there the normalizer only serves the new critic.
    normalized = cloned or whole.description.normalize_observations
    return Config.of({"normalize_observations": normalized, **values})


def _claim(output: Output, stack: contextlib.ExitStack) -> RunFolder | None:
    """Locks a folder that is resumed. A new one is only checked, so that an error leaves none."""
    if not output.folder or jax.process_index() > 0:
        return None
    folder = RunFolder(output.folder, new=not output.resume, keep=output.keep_checkpoints)
    if output.resume:
        return stack.enter_context(folder)
    check_unused(folder.path, can_resume=True)
    return folder


def _prepare(
    env: Any,
    values: Mapping[str, Any],
    typed: Mapping[str, Any],
    factory_for: FactoryFor | None,
    simulation: Simulation,
    stack: contextlib.ExitStack,
) -> Journal:
    """One seed, checked and ready. Nothing is written yet."""
    config = Config.of(values)
    output = config.output
    folder = _claim(output, stack)
    checkpoint = latest_checkpoint(output.folder) if output.folder and output.resume else None
    if checkpoint:
        sources = [Source("resume", "the checkpoint", checkpoint.policy.weights, checkpoint.policy)]
    else:
        sources = read_sources(config.networks)
    if factory_for:
        values = {**values, "network_factory": factory_for(sources)}
    if checkpoint:
        config = Config.of(values, checkpoint.history.env_steps)
    else:
        config = configured(values, sources)
    trainer = Trainer(env, config, sources, checkpoint, simulation)
    return Journal(trainer, folder, _settings(config, typed), bool(checkpoint))


def _settings(config: Config, typed: Mapping[str, Any]) -> dict[str, Any]:
    """What a seed's saved config holds, with what was typed first."""
    settings = {**typed, **config.values(), **typed}
    settings |= {"pruning_steps": config.pruning.pruning_steps, "num_seeds": 1}
    unset = {name for name in ("restore_params", "eval_env") if settings[name] is None}
    return {name: x for name, x in settings.items() if name not in _NOT_SAVED | unset}


def _finish(journals: list[Journal], parent: RunFolder | None, console: Console) -> None:
    summaries = {each.trainer.config.sizes.seed: each.finish() for each in journals}
    if len(summaries) == 1:
        display.show_summary(console, *summaries.values())
    else:
        display.show_seeds(console, summaries)
    if parent:
        parent.write_summary(seeds.summary_of(summaries))
    for folder in filter(None, [parent, *(journal.folder for journal in journals)]):
        from ppo_freeze.report.curve import write_curve  # slow, so not before the first update

        write_curve(folder.path)
