"""What is kept of one seed as it trains: metrics, evaluations, checkpoints and a summary."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any

from ppo_freeze.params.tree import PPONetworkParams, movement
from ppo_freeze.ppo.state import ScheduledValues
from ppo_freeze.rollout.collect import EpisodeStats
from ppo_freeze.store.boards import Board, TensorBoard, WeightsAndBiases
from ppo_freeze.store.brax_folder import BraxFolder
from ppo_freeze.store.run_folder import RunFolder
from ppo_freeze.training.health import Health
from ppo_freeze.training.metrics import Totals
from ppo_freeze.training.setup import Trainer

Metrics = dict[str, float]


class Journal:
    """`folder` is None where nothing is to be written. `settings` go into its config file."""

    def __init__(
        self, trainer: Trainer, folder: RunFolder | None, settings: Mapping[str, Any], resumed: bool
    ) -> None:
        self.trainer, self.folder, self.settings = trainer, folder, settings
        self._history, self._timetable = trainer.history, trainer.timetable
        self._options, self._output = trainer.config.evaluation, trainer.config.output
        brax_path = self._output.save_checkpoint_path if trainer.devices.leads else None
        self._brax_folder = BraxFolder(brax_path) if brax_path else None
        self._boards: list[Board] = []
        self._earlier_summary: dict[str, Any] = {}  # of a run that had ended already
        self._since_report, self._since_log = Totals(), Totals()
        self._score: float | None = None  # the deterministic return of the current weights
        self.health = Health(trainer.config)
        self.saved_step = self._history.env_steps if resumed else -1
        self.latest_return: float | None = None
        self.latest_kind = ""  # how the actions behind that return were chosen
        self.reported: Metrics = {}

    def open(self, stack: contextlib.ExitStack) -> None:
        """Starts writing. A folder that is resumed must be locked already."""
        folder, output = self.folder, self._output
        if output.wandb and self.trainer.devices.leads:  # first, since a login may be missing
            several = self.trainer.config.sizes.num_seeds > 1
            group = str(folder.path.parent if several else folder.path) if folder else None
            self._boards.append(WeightsAndBiases(output.wandb, group, self.settings))
            stack.callback(self._boards[-1].close)
        if not folder:
            return
        if output.resume:
            finished = not self._timetable.iterations
            self._earlier_summary = folder.rewind(self.saved_step, finished=finished)
        else:
            stack.enter_context(folder)
        folder.write_config(self.settings)
        if output.tensorboard:
            self._boards.append(TensorBoard(folder.path / "tensorboard", self.saved_step))
            stack.callback(self._boards[-1].close)

    def begin(self) -> Metrics:
        """Step 0, before anything has changed. Returns what the caller is told of it."""
        first = self._options.num_evals > 1
        metrics = self._evaluate(for_caller=first or bool(self.folder), for_summary=True)
        self._history.initial_return = self._score
        self._log(metrics, weights=True)
        self.save()
        return metrics if first else {}

    def record(
        self, orders: ScheduledValues, seconds: float, metrics: Metrics, stats: EpisodeStats
    ) -> str | None:
        """One iteration, and the report that may be due. Returns any cause to stop the run."""
        history, config, stride = self._history, self.trainer.config, self._timetable.stride
        history.env_steps += stride
        history.seconds += seconds
        history.broken_episodes += int(stats.broken)
        self._score = None

        applied = {k: float(x) for k, x in orders.coefficients._asdict().items() if x is not None}
        metrics = applied | metrics
        if not config.optimization.sets_the_rate:
            del metrics["learning_rate"]
        if not config.objective.pretrained_kl_cost:
            del metrics["pretrained_kl_cost"]
        this = Totals().add(stride, seconds, metrics, stats)
        self._since_report.add(stride, seconds, metrics, stats)
        self._since_log.add(stride, seconds, metrics, stats)
        row = this.training_metrics() | this.episode_metrics()
        if not self.trainer.evaluator and this.finished:
            self.latest_return, self.latest_kind = row["episode/sum_reward"], "stochastic"
        cause = self.health.check(metrics, stats)
        due = not cause and self._timetable.reports_at(history.env_steps)
        self._log(row | self._report() if due else row, weights=due)
        return cause

    def episode_metrics(self) -> Metrics:
        """Brax's `episode/...` metrics since they were last due; none if they aren't yet."""
        totals = self._since_log
        if totals.steps < (self._options.training_metrics_steps or 0):
            return {}
        self._since_log = Totals()
        return totals.training_metrics("episode") | totals.episode_metrics()

    def save(self) -> None:
        """All hosts must call this together."""
        if self._output.folder:
            state = self.trainer.resume_state()
            if self.folder:
                score = self._score if math.isfinite(self._score or 0) else None
                self.folder.save(self._history.env_steps, self.trainer.policy(score), state)
            self.saved_step = self._history.env_steps

    def finish(self) -> dict[str, Any]:
        """Writes the summary, and returns it."""
        trainer, history = self.trainer, self._history
        if not self._timetable.iterations:  # resumed at its end
            self.reported = self._evaluate(for_caller=True, for_summary=True)
        moved = movement(trainer.first_params, PPONetworkParams(*trainer.weights()[1:]))
        summary: dict[str, Any] = {
            "env_steps": history.env_steps,
            "initial_return": history.initial_return,
            "final_return": self._score,
            "steps_per_second": history.env_steps / history.seconds if history.seconds else 0.0,
            "fused_physics": trainer.fused,
            "matmul_precision": trainer.facts["precision"],
            "frozen": trainer.plan.step.frozen,
            "moved": self._earlier_summary.get("moved", moved),
            "priming_steps": history.priming_steps,
            "broken_episodes": history.broken_episodes,
            "skipped_updates": int(trainer.state.learner.optimizer.skipped),
        }
        if self.folder:
            self.folder.write_summary(summary)
        return summary

    def _report(self) -> Metrics:
        last = self._history.env_steps == self._timetable.last_step
        evaluation = self._evaluate(for_caller=True, for_summary=last or bool(self.folder))
        training = self._since_report.training_metrics()
        self._since_report = Totals()
        if self._options.num_evals:
            self.reported = evaluation | training | {"training/walltime": self._history.seconds}
        if self._brax_folder:
            self._brax_folder.save(self._history.env_steps, self.trainer.policy())
        return evaluation

    def _evaluate(self, *, for_caller: bool, for_summary: bool) -> Metrics:
        """The caller's evaluation may sample. The summary's, which ranks checkpoints, doesn't."""
        evaluator, deterministic = self.trainer.evaluator, self._options.deterministic_eval
        if not evaluator:
            return {}
        weights = self.trainer.weights()[:2]
        metrics = evaluator(*weights, deterministic) if for_caller else {}
        if metrics and deterministic:
            self._score = metrics["eval/episode_reward"]
        elif for_summary and (self.folder or self._output.verbose):
            exact = evaluator(*weights, True)
            self._score, metrics = exact["eval/episode_reward"], metrics or exact
        if metrics:
            sampled = metrics["eval/episode_reward"]
            self.latest_return = sampled if self._score is None else self._score
            self.latest_kind = "stochastic" if self._score is None else "deterministic"
        return metrics

    def _log(self, metrics: Metrics, *, weights: bool) -> None:
        step = self._history.env_steps
        if self.folder:
            self.folder.log({"env_steps": step, **metrics})
        for board in self._boards:
            board.log(step, metrics)
            if weights:
                board.log_weights(step, PPONetworkParams(*self.trainer.weights()[1:]))
