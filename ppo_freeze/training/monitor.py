"""How one seed is doing: its metrics over the iterations, its evaluations and its health."""

from ppo_freeze.config.run import Config
from ppo_freeze.ppo.state import ScheduledValues
from ppo_freeze.rollout.collect import EpisodeStats
from ppo_freeze.rollout.evaluate import Evaluator
from ppo_freeze.store.run_folder import UNSHIFTED
from ppo_freeze.store.weights import Weights
from ppo_freeze.training.health import Health
from ppo_freeze.training.metrics import Totals

Metrics = dict[str, float]


class Monitor:
    """Turns the results of iterations into rows of metrics, under Brax's names."""

    def __init__(self, config: Config, evaluator: Evaluator | None) -> None:
        self._config, self._evaluator = config, evaluator
        self._since_report, self._since_log = Totals(), Totals()
        self.health = Health(config)
        self.score: float | None = None  # the deterministic return of the current weights
        self.unshifted_score: float | None = None  # the same without the env's shift, if it has one
        self.latest_return: float | None = None
        self.latest_kind = ""  # how the actions behind that return were chosen
        self.reported: Metrics = {}  # what the caller was last told

    def add(
        self, scheduled: ScheduledValues, seconds: float, metrics: Metrics, stats: EpisodeStats
    ) -> Metrics:
        """Takes in an iteration, and returns its row."""
        self.score = self.unshifted_score = None
        self.health.add(metrics, stats)
        applied = scheduled.coefficients._asdict()
        applied |= {f"{name}_cost": x for name, x in applied.pop("term_weights").items()}
        del applied["ppo_weight"]
        metrics = {name: float(x) for name, x in applied.items() if x is not None} | metrics
        if not self._config.optimization.sets_the_rate:
            del metrics["learning_rate"]
        this = Totals()
        for totals in (this, self._since_report, self._since_log):
            totals.add(self._config.steps_per_iteration, seconds, metrics, stats)
        row = this.training_metrics() | this.episode_metrics()
        if not self._evaluator and this.finished:
            self.latest_return, self.latest_kind = row["episode/sum_reward"], "stochastic"
        return row

    def episode_metrics(self) -> Metrics:
        """Returns Brax's `episode/...` metrics since they were last due, or none if they aren't."""
        totals = self._since_log
        if totals.steps < (self._config.evaluation.training_metrics_steps or 0):
            return {}
        self._since_log = Totals()
        return totals.training_metrics("episode") | totals.episode_metrics()

    def report(self, weights: Weights, step: int, seconds: float, *, last: bool) -> Metrics:
        """Evaluates, and sets `reported`. Returns the evaluation's metrics."""
        evaluation = self.evaluate(weights, step, scored=last or bool(self._config.output.folder))
        training, self._since_report = self._since_report.training_metrics(), Totals()
        if self._config.evaluation.num_evals:
            self.reported = evaluation | training | {"training/walltime": seconds}
        return evaluation

    def evaluate(
        self, weights: Weights, step: int, *, scored: bool, for_caller: bool = True
    ) -> Metrics:
        """Returns the caller's evaluation, which may sample. `scored` also sets `score`."""
        evaluator, output = self._evaluator, self._config.output
        if not evaluator:
            return {}

        def measure(deterministic: bool) -> Metrics:
            metrics = evaluator(*weights[:2], deterministic, step)
            if evaluator.shift.entries:
                totals, _ = evaluator.episodes(
                    *weights[:2], deterministic, step, evaluator.shift.neutral()
                )
                unshifted = float(totals["sum_reward"].mean())
                metrics[UNSHIFTED] = unshifted
            if deterministic:
                self.score = metrics["eval/episode_reward"]
                self.unshifted_score = metrics.get(UNSHIFTED)
            return metrics

        deterministic = self._config.evaluation.deterministic_eval
        metrics = measure(deterministic) if for_caller else {}
        if scored and (output.folder or output.verbose) and not (metrics and deterministic):
            exact = measure(True)
            metrics = metrics or exact
        if metrics:
            sampled = metrics["eval/episode_reward"]
            self.latest_return = sampled if self.score is None else self.score
            self.latest_kind = "stochastic" if self.score is None else "deterministic"
        return metrics
