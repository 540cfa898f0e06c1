"""A whole run, from its config to its result."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
from brax.envs.base import Env

from ppo_freeze.config.run import Config
from ppo_freeze.config.train import Output
from ppo_freeze.console import Console
from ppo_freeze.hardware import warn_of_unused_gpu
from ppo_freeze.networks.description import Factory
from ppo_freeze.ppo.iteration import iterate_seeds
from ppo_freeze.sim.simulation import Simulation
from ppo_freeze.sim.source import check_env
from ppo_freeze.store.inputs import check_code
from ppo_freeze.store.policy import SavedPolicy
from ppo_freeze.store.run_folder import RunFolder, check_unused, discard_unstarted
from ppo_freeze.training import display, seeds
from ppo_freeze.training.guard import FailingBaseError, check_base
from ppo_freeze.training.loading import WeightSource, read_sources
from ppo_freeze.training.recorder import Recorder, write_curve
from ppo_freeze.training.resume import latest_checkpoint
from ppo_freeze.training.runner import Runner, Seed
from ppo_freeze.training.setup import set_up, simulation_of

FactoryFor = Callable[[list[WeightSource]], Factory | None]


@dataclasses.dataclass(frozen=True)
class Trained:
    """What a run leaves in memory."""

    make_policy: Callable[..., Any]  # these three are as Brax's `train` returns them
    params: Any
    metrics: dict[str, float]
    policies: dict[int, SavedPolicy]  # by seed
    starts: dict[int, SavedPolicy]  # the same at step 0, if the run has no folder to keep them
    summaries: dict[int, dict[str, Any]]  # the same; none if there was nothing to train or save


def run(env: Env, config: Config, factory_for: FactoryFor, *, guarded: bool = False) -> Trained:
    """Sets up each seed, and repeats PPO's iteration up to the budget.

    `factory_for` gives the network factory, which may depend on the weights that are loaded. Where
    it gives None, the network is that of those weights, or else Brax's MLPs. A `guarded` run
    stops at step 0 if its policy fails without the shift.
    """
    if config.evaluation.eval_env is not None:
        check_env(config.evaluation.eval_env, "eval_env")
    seeds.check_resumed(config)
    warn_of_unused_gpu()
    output = config.output
    count = config.sizes.num_seeds
    console = Console(output.verbose and jax.process_index() == 0)
    simulation = simulation_of(config, console)
    summaries = {}
    with _undone_if_refused(output), contextlib.ExitStack() as stack:
        parent = _claim(output, stack) if count > 1 else None
        every = [_prepare(env, x, factory_for, simulation, stack) for x in seeds.configs_of(config)]
        lead = every[0].setup
        starts = {} if output.folder else {seed.number: seed.policy() for seed in every}
        lead.devices.agree(0)  # every host has read the folder before it changes
        if parent:
            if not output.resume:
                stack.enter_context(parent)
            parent.write_config(seeds.whole_values(config, lead.config))
        for seed in every:
            seed.recorder.open(stack, seed.saved_step, finished=not seed.setup.schedule.iterations)
            seed.recorder.keep_teacher(seed.setup.teacher)
        display.show_start(console, lead, output.folder)
        if config.sizes.num_timesteps or output.folder:
            # A kill between two seeds' saves leaves some behind.
            for step in sorted({seed.saved_step for seed in every})[1:]:
                behind = [seed for seed in every if seed.saved_step < step]
                Runner(iterate_seeds, behind, console, output.folder).catch_up(step)
            guard = functools.partial(check_base, env) if guarded else None
            summaries = Runner(iterate_seeds, every, console, output.folder, guard).run()
            display.show_summaries(console, summaries)
            if parent:
                parent.write_summary(seeds.summary_of(summaries))
            for folder in filter(None, [parent, *(seed.recorder.folder for seed in every)]):
                write_curve(folder)
    return Trained(
        make_policy=lead.make_policy,
        params=seeds.params_of([seed.weights() for seed in every], count),
        metrics=seeds.merged([seed.monitor.reported for seed in every], count),
        policies={seed.number: seed.last_policy() for seed in every},
        starts=starts,
        summaries=summaries,
    )


@contextlib.contextmanager
def _undone_if_refused(output: Output) -> Iterator[None]:
    """Empties a new folder if its base fails, so that the mended command can use it."""
    try:
        yield
    except FailingBaseError:
        if output.folder and not output.resume and jax.process_index() == 0:
            discard_unstarted(output.folder)
        raise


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
    env: Env,
    config: Config,
    factory_for: FactoryFor,
    simulation: Simulation,
    stack: contextlib.ExitStack,
) -> Seed:
    """Returns one seed, checked and ready. Nothing is written yet."""
    output = config.output
    folder = _claim(output, stack)
    checkpoint = latest_checkpoint(output.folder) if output.folder and output.resume else None
    if checkpoint:
        check_code(checkpoint.policy.inputs, config.settings, config.settings.named)
        sources = [
            WeightSource("resume", "the checkpoint", checkpoint.policy.weights, checkpoint.policy)
        ]
    else:
        sources = read_sources(config)
    factory = factory_for(sources)
    setup, state, history = set_up(env, config, factory, sources, checkpoint, simulation)
    recorder = Recorder(setup.config, folder, setup.devices.leads)
    return Seed(setup, state, history, recorder, history.env_steps if checkpoint else -1)
