"""Cloning into a run folder."""

import dataclasses
import time
from typing import Any

from ppo_freeze.bc.clone import Cloner
from ppo_freeze.config.inputs import Inputs
from ppo_freeze.console import Console
from ppo_freeze.store import signals
from ppo_freeze.store.run_folder import RunFolder

_SECONDS_BETWEEN_SAVES = 5


def fit_and_save(
    cloner: Cloner, folder: RunFolder, console: Console, task: dict[str, Any], inputs: Inputs
) -> None:
    """Trains, and saves the best epoch so far: every few seconds, and however training ends.

    `task` and `inputs` say how to make the clone's env again, if it has one.
    """
    from ppo_freeze.report.curves import write_curve  # slow to load, and `collect` needs no plot

    saved_step = -1
    saved_at = time.monotonic()
    finished = False

    def save() -> None:
        nonlocal saved_step, saved_at
        step = cloner.best.gradient_steps if cloner.best else -1
        if step > saved_step:
            folder.save(step, dataclasses.replace(cloner.policy(task), inputs=inputs))
            saved_step, saved_at = step, time.monotonic()

    def after_epoch(row: dict[str, float]) -> None:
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
                        f"stopped. Epoch {cloner.best.epoch}, the best so far, is saved. To go "
                        f"on from it, clone with `init_from` {folder.path} into a new `out`"
                    )
    if request.number:
        signals.stop(request.number)
    write_curve(folder.path)
