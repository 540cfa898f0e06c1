"""The host loop: iterations, and between them metrics, evaluations, callbacks and checkpoints."""

import math
import time
from typing import Any

from ppo_freeze.console import Console, Progress, amount
from ppo_freeze.errors import RunError
from ppo_freeze.params.tree import PPONetworkParams, movement
from ppo_freeze.ppo import display, signals
from ppo_freeze.ppo.health import Health
from ppo_freeze.ppo.metrics import Totals
from ppo_freeze.ppo.trainer import Trainer
from ppo_freeze.store.boards import Board
from ppo_freeze.store.brax_folder import BraxFolder
from ppo_freeze.store.run_folder import RunFolder

Metrics = dict[str, float]


class Loop:
    """`folder` and `brax_folder` are None where nothing is to be written."""

    def __init__(
        self,
        trainer: Trainer,
        console: Console,
        folder: RunFolder | None,
        brax_folder: BraxFolder | None,
        boards: list[Board],
        resumed: bool,
    ) -> None:
        self._trainer, self._console, self._resumed = trainer, console, resumed
        self._folder, self._brax_folder, self._boards = folder, brax_folder, boards
        self._history, self._timetable = trainer.history, trainer.timetable
        self._options, self._output = trainer.config.evaluation, trainer.config.output
        self._health = Health(trainer.config)
        self._since_report, self._since_log = Totals(), Totals()
        self._saved_step = self._history.env_steps if resumed else None
        self._saved_at = time.monotonic()
        self._score: float | None = None  # the deterministic return of the current weights
        self._shown_return = ""
        self._reported: Metrics = {}

    def run(self) -> Metrics:
        """Trains up to the budget. Returns the metrics of the last evaluation."""
        trainer, history, last = self._trainer, self._history, self._timetable.last_step
        before = PPONetworkParams(*trainer.weights()[1:])
        if self._timetable.iterations:
            self._console.say(
                "compiling the training iteration" + " and the evaluation" * bool(trainer.evaluator)
            )
            trainer.compile()
        with (
            signals.StopRequest(bool(self._output.folder)) as request,
            Progress(self._console, last, history.env_steps) as progress,
        ):
            if not self._resumed:
                self._begin()
                progress.update(0, self._status(), news=True)
            if self._timetable.iterations:
                trainer.prime_normalizer()
            while history.env_steps < last:
                if trainer.unfreeze():
                    frozen = ", ".join(trainer.plan.step.frozen) or "nothing"
                    self._console.say(
                        f"unfrozen at step {history.env_steps:,}; now frozen: {frozen}"
                    )
                reported = self._advance()
                progress.update(history.env_steps, self._status(), news=reported)
                overdue = time.monotonic() - self._saved_at >= self._output.checkpoint_seconds
                stop, save = trainer.devices.agree(request.number, reported or overdue)
                if (stop or save) and (self._health.sound or history.env_steps == last):
                    self._save()
                if stop and history.env_steps < last:
                    self._console.note(f"stopped. {self._way_back()}")
                    signals.stop(stop)
        self._finish(before)
        return self._reported

    def _begin(self) -> None:
        """Step 0, before anything has changed."""
        first = self._options.num_evals > 1
        metrics = self._evaluate(for_caller=first, for_summary=True)
        self._history.initial_return = self._score
        self._log(metrics)
        self._save()
        self._call_back(metrics if first and metrics else None)

    def _advance(self) -> bool:
        """One iteration and what is due after it. Returns whether that was a report."""
        history, stride = self._history, self._timetable.stride
        orders = self._timetable.orders(history.env_steps)
        began = time.perf_counter()
        metrics, tally = self._trainer.iterate(orders)
        seconds = time.perf_counter() - began
        history.env_steps += stride
        history.seconds += seconds
        history.broken_episodes += int(tally.broken)
        self._score = None

        applied = {
            name: float(x) for name, x in orders.coefficients._asdict().items() if x is not None
        }
        metrics = applied | metrics
        if not self._trainer.config.optimization.sets_the_rate:
            del metrics["learning_rate"]
        if not self._trainer.config.objective.pretrained_kl_cost:
            del metrics["pretrained_kl_cost"]
        this = Totals().add(stride, seconds, metrics, tally)
        self._since_report.add(stride, seconds, metrics, tally)
        self._since_log.add(stride, seconds, metrics, tally)
        row = this.training_metrics() | this.episode_metrics()
        if cause := self._health.check(metrics, tally):
            self._log(row)
            raise RunError(f"stopped at step {history.env_steps:,}; {cause}. {self._way_back()}")
        if not self._trainer.evaluator and this.finished:
            self._shown_return = amount(row["episode/sum_reward"])
        self._log_episodes()
        due = self._timetable.reports_at(history.env_steps)
        self._log(row | self._report() if due else row)
        return due

    def _report(self) -> Metrics:
        last = self._history.env_steps == self._timetable.last_step
        evaluation = self._evaluate(for_caller=True, for_summary=last or bool(self._folder))
        training = self._since_report.training_metrics() | {
            "training/walltime": self._history.seconds
        }
        self._since_report = Totals()
        if self._options.num_evals:
            self._reported = evaluation | training
        if self._brax_folder:
            self._brax_folder.save(self._history.env_steps, self._trainer.policy())
        self._call_back(self._reported or None)
        return evaluation

    def _evaluate(self, *, for_caller: bool, for_summary: bool) -> Metrics:
        """The caller's evaluation may sample. The summary's, which ranks checkpoints, doesn't."""
        evaluator, deterministic = self._trainer.evaluator, self._options.deterministic_eval
        if not evaluator:
            return {}
        weights = self._trainer.weights()[:2]
        metrics = evaluator(*weights, deterministic) if for_caller else {}
        if metrics and deterministic:
            self._score = metrics["eval/episode_reward"]
        elif for_summary and (self._folder or self._output.verbose):
            exact = evaluator(*weights, True)
            self._score, metrics = exact["eval/episode_reward"], metrics or exact
        if metrics:
            shown = metrics["eval/episode_reward"] if self._score is None else self._score
            self._shown_return = amount(shown)
        return metrics

    def _call_back(self, metrics: Metrics | None) -> None:
        if not self._trainer.devices.leads:
            return
        step = self._history.env_steps
        for board in self._boards:
            board.log_weights(step, PPONetworkParams(*self._trainer.weights()[1:]))
        if self._options.policy_params_fn:
            self._options.policy_params_fn(
                step, self._trainer.make_policy, tuple(self._trainer.weights())
            )
        if self._options.progress_fn and metrics is not None:
            self._options.progress_fn(step, dict(metrics))

    def _log_episodes(self) -> None:
        totals, options = self._since_log, self._options
        if totals.steps >= (options.training_metrics_steps or 0):
            self._since_log = Totals()
            if options.log_training_metrics and options.progress_fn and self._trainer.devices.leads:
                metrics = totals.training_metrics("episode") | totals.episode_metrics()
                options.progress_fn(self._history.env_steps, metrics)

    def _log(self, metrics: Metrics) -> None:
        if self._folder:
            self._folder.log({"env_steps": self._history.env_steps, **metrics})
        for board in self._boards:
            board.log(self._history.env_steps, metrics)

    def _save(self) -> None:
        if self._output.folder:
            state = self._trainer.resume_state()
            if self._folder:
                score = self._score if math.isfinite(self._score or 0) else None
                self._folder.save(self._history.env_steps, self._trainer.policy(score), state)
            self._saved_step, self._saved_at = self._history.env_steps, time.monotonic()

    def _way_back(self) -> str:
        if not self._folder or self._saved_step is None:
            return ""
        self._folder.wait()
        return (
            f"Step {self._saved_step:,} is saved, and `resume` {self._folder.path} goes on from it."
        )

    def _status(self) -> str:
        history = self._history
        parts = [f"{history.env_steps:>{len(f'{self._timetable.last_step:,}')},} steps"]
        parts += [f"return {self._shown_return:>6}"] if self._shown_return else []
        parts += [f"{history.env_steps / history.seconds:,.0f} steps/s"] if history.seconds else []
        return "  ".join(parts)

    def _finish(self, before: PPONetworkParams) -> None:
        trainer, history = self._trainer, self._history
        if not self._timetable.iterations:  # resumed at its end
            self._reported = self._evaluate(for_caller=True, for_summary=True)
        summary: dict[str, Any] = {
            "env_steps": history.env_steps,
            "initial_return": history.initial_return,
            "final_return": self._score,
            "steps_per_second": history.env_steps / history.seconds if history.seconds else 0.0,
            "fused_physics": trainer.fused,
            "frozen": trainer.plan.step.frozen,
            "moved": movement(before, PPONetworkParams(*trainer.weights()[1:])),
            "priming_steps": history.priming_steps,
            "broken_episodes": history.broken_episodes,
            "skipped_updates": int(trainer.state.learner.optimizer.skipped),
        }
        if self._folder:
            self._folder.write_summary(summary)
        display.show_summary(self._console, summary)
