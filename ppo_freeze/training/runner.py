"""The host loop: iterations, and between them callbacks, progress and checkpoints."""

import contextlib
import dataclasses
import time
from collections.abc import Sequence
from pathlib import Path

from ppo_freeze.console import Console, Progress
from ppo_freeze.errors import RunError
from ppo_freeze.training import display, seeds, signals
from ppo_freeze.training.program import Cohort
from ppo_freeze.training.recorder import Journal, Metrics


class Loop:
    """Trains seeds that are at the same step. `folder` is the one that resumes them all."""

    def __init__(self, journals: Sequence[Journal], console: Console, folder: Path | None) -> None:
        self._journals, self._console, self._folder = journals, console, folder
        self._cohort = Cohort(*(journal.trainer for journal in journals))
        self._lead = self._cohort.lead
        self._history, self._timetable = self._lead.history, self._lead.timetable
        self._options, self._count = self._lead.config.evaluation, self._lead.config.sizes.num_seeds

    def run(self) -> None:
        """Trains up to the budget."""
        self._train(self._timetable.last_step)

    def catch_up(self, step: int) -> None:
        """Trains up to where other seeds are. Callbacks expect all seeds, so they are left out."""
        names = ", ".join(str(trainer.config.sizes.seed) for trainer in self._cohort.trainers)
        self._console.say(f"bringing seed {names} up to the others, at step {step:,}")
        self._options = dataclasses.replace(self._options, progress_fn=None, policy_params_fn=None)
        self._train(min(step, self._timetable.last_step))

    def _train(self, last: int) -> None:
        cohort, history = self._cohort, self._history
        if history.env_steps < last:
            evaluation = " and the evaluation" * bool(self._lead.evaluator)
            self._console.say(f"compiling the training iteration{evaluation}")
            cohort.compile()
        with contextlib.ExitStack() as stack:
            request = stack.enter_context(signals.StopRequest(bool(self._folder)))
            if fresh := self._journals[0].saved_step < 0:
                self._call_back([journal.begin() for journal in self._journals])
            if history.env_steps < last:
                cohort.wait()
                cohort.prime_normalizer()
            for folder in filter(None, (journal.folder for journal in self._journals)):
                folder.wait()  # so that a run with metrics past step 0 has had a checkpoint
            progress = stack.enter_context(Progress(self._console, last, history.env_steps))
            if fresh:
                progress.update(0, self._status(), news=True)
            saved_at = time.monotonic()
            while history.env_steps < last:
                reported = self._advance()
                progress.update(history.env_steps, self._status(), news=reported)
                overdue = time.monotonic() - saved_at >= self._lead.config.output.checkpoint_seconds
                stop, save = self._lead.devices.agree(request.number, reported or overdue)
                sound = all(journal.health.sound for journal in self._journals)
                if history.env_steps >= last or ((stop or save) and sound):
                    for journal in self._journals:
                        journal.save()
                    saved_at = time.monotonic()
                if stop and history.env_steps < self._timetable.last_step:
                    self._console.note(f"stopped. {self._way_back()}")
                    signals.stop(stop)

    def _advance(self) -> bool:
        """One iteration and what is due after it. Returns whether that was a report."""
        if self._cohort.unfreeze():
            frozen = ", ".join(self._lead.plan.step.frozen) or "nothing"
            self._console.say(f"unfrozen at step {self._history.env_steps:,}; now frozen: {frozen}")
        orders, began = self._cohort.orders(), time.perf_counter()
        results = self._cohort.iterate(orders)
        seconds = time.perf_counter() - began
        for journal, result in zip(self._journals, results, strict=True):
            if cause := journal.record(orders, seconds, *result):
                seed = f" of seed {journal.trainer.config.sizes.seed}" * (self._count > 1)
                step = journal.trainer.history.env_steps
                raise RunError(f"stopped at step {step:,}{seed}; {cause}. {self._way_back()}")
        if self._options.log_training_metrics:
            self._tell([journal.episode_metrics() for journal in self._journals])
        due = self._timetable.reports_at(self._history.env_steps)
        if due:
            self._call_back([journal.reported for journal in self._journals])
        return due

    def _call_back(self, metrics: list[Metrics]) -> None:
        if self._options.policy_params_fn and self._lead.devices.leads:
            params = seeds.params_of(self._cohort.trainers)
            self._options.policy_params_fn(self._history.env_steps, self._lead.make_policy, params)
        self._tell(metrics)

    def _tell(self, metrics: list[Metrics]) -> None:
        if self._options.progress_fn and self._lead.devices.leads and any(metrics):
            self._options.progress_fn(self._history.env_steps, seeds.merged(metrics, self._count))

    def _way_back(self) -> str:
        for journal in self._journals:
            if not journal.folder or journal.saved_step < 0:
                return ""
            journal.folder.wait()
        return f"Step {journal.saved_step:,} is saved, and `resume` {self._folder} goes on from it."

    def _status(self) -> str:
        history = self._history
        returns = [x for journal in self._journals if (x := journal.latest_return) is not None]
        parts = [f"{history.env_steps:>{len(f'{self._timetable.last_step:,}')},} steps"]
        kind = max(journal.latest_kind for journal in self._journals)
        parts += [f"return {display.spread(returns):>6} ({kind})"] if returns else []
        if history.seconds:
            each = " a seed" * (self._count > 1)
            parts.append(f"{history.env_steps / history.seconds:,.0f} steps/s{each}")
        return "  ".join(parts)
