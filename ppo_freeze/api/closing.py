"""The check with which a fine-tuning run ends."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
from brax.envs.base import Env

from ppo_freeze.api.check import checked, keep
from ppo_freeze.config.run import Config
from ppo_freeze.config.settings import Settings
from ppo_freeze.console import Console
from ppo_freeze.errors import UsageError, brief, warn
from ppo_freeze.report.check import show_check, verdict_line
from ppo_freeze.resolve.playback import Opened
from ppo_freeze.sim.source import observer_of
from ppo_freeze.store.policy import SavedPolicy, read_policy
from ppo_freeze.store.run_folder import RunFolder
from ppo_freeze.training import seeds
from ppo_freeze.training.run import Trained


def with_checks(trained: Trained, env: Env, config: Config, objects: Mapping[str, Any]) -> Trained:
    """Checks each seed's policy, and adds the result to it and to its summary.

    `objects` are the run's options that no folder holds. A check that can't run loses nothing.
    """
    if jax.process_index() > 0:
        return trained
    if not config.envs.wrap_env:
        warn("the policy is not checked, since `wrap_env` is false")
        return trained
    console = Console(config.output.verbose)
    policies, summaries = dict(trained.policies), dict(trained.summaries)
    for seed, saved in trained.policies.items():
        which = f"seed {seed}" if len(policies) > 1 else "the policy"
        console.say(f"\nchecking {which} against its base")
        own = {**objects, "seed": seed}
        # The run's kernel takes a third of C MuJoCo's time. But a robot's lacks its model's solver.
        if summaries[seed]["physics"] == "fused" and not observer_of(env):
            own["physics"] = "fused"
        check = _check(saved, trained.starts.get(seed), own, console)
        if not check:
            continue
        show_check(console, check)
        policies[seed] = dataclasses.replace(saved, check=check)
        summaries[seed] = summaries[seed] | {"check": check}
        if saved.run and check["verdict"] == "worse":
            _check_the_best(saved, own, console)
    if config.output.folder and len(policies) > 1:
        with RunFolder(config.output.folder, new=False) as folder:
            folder.write_summary(seeds.summary_of(summaries))
    return dataclasses.replace(trained, policies=policies, summaries=summaries)


def _check(
    saved: SavedPolicy, start: SavedPolicy | None, objects: Mapping[str, Any], console: Console
) -> dict[str, Any] | None:
    """Returns the check, which the checkpoint then keeps. A run with none gives its `start`."""
    other = Opened(start, Settings(), objects, "the run's step 0") if start else None
    try:
        if saved.path:  # as `check` reads it, with the user's files as the checkpoint has them
            saved = read_policy(saved.path, "run")
        check = saved.check or checked(Opened(saved, Settings(), objects), other, console)
    except Exception as error:  # the user's env may fail in any way under new wrappers
        cause = error if isinstance(error, UsageError) else brief(error)
        warn(f"the policy is not checked: {cause}")
        return None
    if saved.path:
        keep(saved, check)
    return check


def _check_the_best(last: SavedPolicy, objects: Mapping[str, Any], console: Console) -> None:
    """Gives a verdict to the checkpoint that `export` will point to."""
    try:
        best = read_policy(last.run, "run", best=True)
    except UsageError:  # none was evaluated
        return
    if best.step not in (0, last.step) and (check := _check(best, None, objects, console)):
        console.say(f" the best checkpoint, of step {best.step:,}, is {verdict_line(check)}")
