"""A whole run, from its options to its result."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import jax

from ppo_freeze.console import Console
from ppo_freeze.ppo import display
from ppo_freeze.ppo.config import Config
from ppo_freeze.ppo.loop import Loop
from ppo_freeze.ppo.resuming import latest_checkpoint
from ppo_freeze.ppo.start import Source, read_sources, whole_policy
from ppo_freeze.ppo.trainer import Trainer
from ppo_freeze.report.curve import write_curve
from ppo_freeze.sim.load import check_env
from ppo_freeze.store.boards import Board, TensorBoard, WeightsAndBiases
from ppo_freeze.store.brax_folder import BraxFolder
from ppo_freeze.store.run_folder import RunFolder, check_unused

Result = tuple[Callable[..., Any], tuple[Any, Any, Any], dict[str, float]]
_NOT_SAVED = {"out", "resume", "verbose", "progress_fn", "policy_params_fn"}


def run(env: Any, values: Mapping[str, Any], typed: Mapping[str, Any]) -> Result:
    """Trains with the options in `values`.

    `typed` is for the saved config: the env, and the text that any object was made from.
    """
    config = Config.of(values)
    check_env(env, "environment")
    if config.evaluation.eval_env is not None:
        check_env(config.evaluation.eval_env, "eval_env")
    output, leads = config.output, jax.process_index() == 0
    console, folder, checkpoint = Console(output.verbose and leads), None, None
    with contextlib.ExitStack() as stack:
        if output.folder and leads:
            folder = RunFolder(output.folder, new=not output.resume, keep=output.keep_checkpoints)
        if output.folder and output.resume:
            if folder:
                stack.enter_context(folder)
            checkpoint = latest_checkpoint(output.folder)
        elif folder:
            check_unused(folder.path)
        if checkpoint:
            config = Config.of(values, checkpoint.history.env_steps)
            sources = [
                Source("resume", "the checkpoint", checkpoint.policy.weights, checkpoint.policy)
            ]
        else:
            sources = read_sources(config.networks)
            config = configured(values, sources)

        trainer = Trainer(env, config, sources, checkpoint, console)
        facts = trainer.facts | ({"run folder": str(output.folder)} if folder else {})
        trainer.devices.agree(0)  # every host has read the folder before it changes
        brax_path = output.save_checkpoint_path if leads else None
        brax_folder = BraxFolder(brax_path) if brax_path else None
        settings = _settings(config, typed)
        saved_step = trainer.history.env_steps if checkpoint else -1
        boards: list[Board] = []
        if output.wandb and leads:  # before the folder is used, since a login may be missing
            boards.append(
                WeightsAndBiases(output.wandb, str(folder.path) if folder else None, settings)
            )
            stack.callback(boards[-1].close)
        if folder:
            if output.resume:
                folder.rewind(saved_step)
            else:
                stack.enter_context(folder)
            folder.write_config(settings)
            if output.tensorboard:
                boards.append(TensorBoard(folder.path / "tensorboard", saved_step))
                stack.callback(boards[-1].close)
        display.show_start(console, trainer.start, trainer.plan, trainer.timetable, facts)
        metrics = {}
        if config.sizes.num_timesteps or folder:
            metrics = Loop(trainer, console, folder, brax_folder, boards, bool(checkpoint)).run()
        if folder:
            write_curve(folder.path)
    normalizer, policy, value = trainer.weights()
    return trainer.make_policy, (normalizer, policy, value), metrics


def configured(values: Mapping[str, Any], sources: list[Source]) -> Config:
    """By default, observations are normalized as for a policy that `init_from` loads whole."""
    whole = whole_policy([source for source in sources if source.option == "init_from"])
    if not whole:
        return Config.of(values)
    cloned = whole.description.kind == "base" and whole.weights.value is None
    # A clone has statistics of its own, so there the normalizer only serves the new critic.
    normalized = cloned or whole.description.normalize_observations
    return Config.of({"normalize_observations": normalized, **values})


def _settings(config: Config, typed: Mapping[str, Any]) -> dict[str, Any]:
    """What the saved config holds, with what was typed first."""
    settings = {**typed, **config.values(), **typed, "pruning_steps": config.pruning.pruning_steps}
    unset = {name for name in ("restore_params", "eval_env") if settings[name] is None}
    return {name: x for name, x in settings.items() if name not in _NOT_SAVED | unset}
