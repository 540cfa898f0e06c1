"""Clones demonstrations into a base policy: Encoder_0 and BCModel_0.

No env is needed. Given one, it checks the sizes and reports the clone's return.
"""

import dataclasses
import time
from pathlib import Path
from typing import Any

from ppo_freeze.bc.config import Cloning
from ppo_freeze.cli.commands.evaluate import score
from ppo_freeze.cli.playback import playback_of
from ppo_freeze.cli.task import Task
from ppo_freeze.config.optimizers import AtLearningRate
from ppo_freeze.config.options import fields_of, loaded
from ppo_freeze.console import Console
from ppo_freeze.errors import UsageError
from ppo_freeze.imports import quietly
from ppo_freeze.training import signals

GROUPS = [Cloning, Task]
_SECONDS_BETWEEN_SAVES = 5


def run(flags: dict[str, Any]) -> None:
    task = {name: x for name, x in flags.items() if name in fields_of([Task])}
    if task and "env" not in task:
        raise UsageError(f"`{next(iter(task))}` needs `env`")
    options = Cloning.pick(flags)
    with quietly():
        from ppo_freeze.bc.clone import Cloner
        from ppo_freeze.store.run_folder import RunFolder, check_unused

    for name in flags.keys() & {"encoder_sizes", "activation"} if options.init_from else ():
        raise UsageError(f"`{name}` can't be chosen with `init_from`, whose network is kept")
    optimizer = loaded(fields_of([Cloning])["optimizer"], options.optimizer)
    if "learning_rate" in flags and not isinstance(optimizer, AtLearningRate | None):
        raise UsageError("`learning_rate` can't be chosen, since `optimizer` has a rate of its own")
    out, console = Path(options.out or "").expanduser(), Console()
    check_unused(out)
    cloner = Cloner(options, optimizer)
    playback = playback_of(cloner.policy(), task) if task else None
    with RunFolder(out, new=True, keep=1) as folder:
        folder.write_config({name: x for name, x in vars(options).items() if name != "out"} | task)
        _fit_and_save(cloner, folder, playback.env if playback else None, console)
    facts = score(playback._replace(policy=cloner.policy().weights.policy)) if playback else {}
    console.facts(facts | {"saved": f"{out}, for train --base"})


def _fit_and_save(cloner: Any, folder: Any, env: Any, console: Console) -> None:
    """Trains, and saves the best epoch so far: every few seconds, and however training ends."""
    with quietly():
        from ppo_freeze.report.curve import write_curve
        from ppo_freeze.sim.load import made_from
        from ppo_freeze.training.inputs import inputs_of

    task, inputs = made_from(env), {} if env is None else inputs_of(env, {})
    saved_step, saved_at, finished = -1, time.monotonic(), False

    def save() -> None:
        nonlocal saved_step, saved_at
        if (step := cloner.best.get("gradient_steps", -1)) > saved_step:
            folder.save(step, dataclasses.replace(cloner.policy(task), inputs=inputs))
            saved_step, saved_at = step, time.monotonic()

    def after_epoch(row: dict[str, Any]) -> None:
        folder.log(row)
        if request.number:
            signals.stop(request.number)
        if time.monotonic() - saved_at >= _SECONDS_BETWEEN_SAVES:
            save()

    with signals.StopRequest(True) as request:
        try:
            cloner.fit(console, after_epoch)
            finished = True
        finally:
            if cloner.best:
                save()
                folder.write_summary(cloner.summary())
                if not finished:
                    console.note(
                        f"stopped. Epoch {cloner.best['epoch']}, the best so far, is saved. To go "
                        f"on from it, clone with `init_from` {folder.path} into a new `out`"
                    )
    if request.number:
        signals.stop(request.number)
    write_curve(folder.path)
