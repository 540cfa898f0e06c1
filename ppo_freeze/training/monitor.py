"""How one seed is doing: its metrics over the iterations, its evaluations and its health."""

import dataclasses
import math
from collections import Counter
from collections.abc import Mapping
from typing import Self

from ppo_freeze.config.run import Config
from ppo_freeze.errors import warn
from ppo_freeze.ppo.state import ScheduledValues
from ppo_freeze.rollout.collect import EpisodeStats
from ppo_freeze.rollout.evaluate import Evaluator
from ppo_freeze.store.run_folder import SUCCESS, UNSHIFTED
from ppo_freeze.store.weights import Weights

_MOST = 0.5  # a run stops once over this share is lost,
_PATIENCE = 3  # for this many iterations running
_OFF_SCALE = 1e4  # deviations
Metrics = dict[str, float]


@dataclasses.dataclass
class Totals:
    """Sums over some iterations."""

    steps: int = 0
    seconds: float = 0.0
    finished: int = 0
    broken: int = 0
    training: Counter[str] = dataclasses.field(default_factory=Counter)
    counts: Counter[str] = dataclasses.field(default_factory=Counter)  # a module may join late
    episodes: Counter[str] = dataclasses.field(default_factory=Counter)

    def add(
        self, steps: int, seconds: float, metrics: Mapping[str, float], stats: EpisodeStats
    ) -> Self:
        self.steps += steps
        self.seconds += seconds
        self.finished += int(stats.finished)
        self.broken += int(stats.broken)
        self.training.update(metrics)
        self.counts.update(metrics.keys())
        self.episodes.update({name: float(total) for name, total in stats.totals.items()})
        return self

    def training_metrics(self, prefix: str = "training") -> dict[str, float]:
        means = {name: total / self.counts[name] for name, total in self.training.items()}
        means |= {"sps": self.steps / self.seconds, "broken_episodes": self.broken}
        return {f"{prefix}/{name}": value for name, value in means.items()}

    def episode_metrics(self) -> dict[str, float]:
        """Returns means over the episodes that ended; none if none did."""
        if not self.finished:
            return {}
        return {f"episode/{name}": total / self.finished for name, total in self.episodes.items()}


class Health:
    """Watches one seed's iterations for NaNs, infinities and observations far off scale."""

    def __init__(self, config: Config) -> None:
        sizes = config.sizes
        self._segments = sizes.batch_size * sizes.num_minibatches
        an_episode = (config.envs.episode_length or 0) * sizes.num_envs / config.steps_per_iteration
        self._window = max(math.ceil(an_episode), _PATIENCE)
        self._iterations = self._broken = self._finished = 0
        self._warned_of_scale = False
        self._troubles: list[str] = []  # of the latest iterations, if each had one
        self.cause_to_stop: str | None = None

    @property
    def healthy(self) -> bool:
        """Whether the state is fit for a checkpoint."""
        return not self._troubles

    def add(self, metrics: Mapping[str, float], stats: EpisodeStats) -> None:
        """Takes in an iteration, and sets `cause_to_stop` if the run can't go on."""
        self._check_scale(metrics.get("max_normalized_observation", 0))
        trouble = self._trouble(metrics, stats)
        self._troubles = [*self._troubles, trouble] if trouble else []
        # An env that breaks late in every episode loses few segments, but never finishes one.
        self._iterations += 1
        self._broken += int(stats.broken)
        self._finished += int(stats.finished + stats.staggered)
        if self._iterations % self._window == 0:
            broken = self._broken
            ended = broken + self._finished
            self._broken = self._finished = 0
            if broken > max(_MOST * ended, _PATIENCE):
                self.cause_to_stop = (
                    f"the env went first: {broken} of {ended} episodes ended in a NaN or infinity"
                )
        if len(self._troubles) >= _PATIENCE:
            self.cause_to_stop = self._troubles[0]

    def _check_scale(self, farthest: float) -> None:
        if farthest > _OFF_SCALE and not self._warned_of_scale:
            self._warned_of_scale = True
            warn(
                f"an observation is {farthest:.0e} deviations from its mean, which can stall "
                "learning. If the normalizer is held or stopped, it was made where that entry "
                "hardly varied: see `hold_normalizer` and `normalize_until_count`"
            )

    def _trouble(self, metrics: Mapping[str, float], stats: EpisodeStats) -> str | None:
        lost = metrics["lost_fraction"]
        if lost > _MOST and stats.bad_actions / self._segments > lost / 2:
            return "the policy went first: it gave NaN or infinite actions for finite observations"
        if lost > _MOST:
            return f"the env went first: {lost:.0%} of segments held a NaN or infinity from it"
        if metrics["skipped"] > _MOST:
            return (
                f"the optimizer went first: {metrics['skipped']:.0%} of its steps had a NaN or "
                "infinite loss, gradient or update. Try a lower `learning_rate`, or `max_grad_norm`"
            )
        return None


class Monitor:
    """Turns the results of iterations into rows of metrics, under Brax's names."""

    def __init__(self, config: Config, evaluator: Evaluator | None) -> None:
        self._config = config
        self._evaluator = evaluator
        self._since_report, self._since_log = Totals(), Totals()
        self.health = Health(config)
        self.score: float | None = None  # the deterministic return of the current weights
        self.unshifted_score: float | None = None  # the same without the env's shift, if it has one
        self.success: float | None = None  # the share of `score`'s episodes, if the env tells
        self._unshifted: Metrics = {}  # the whole of the latest such evaluation
        self.latest_return: float | None = None
        self.latest_success: float | None = None
        self.latest_kind = ""  # how the actions behind that return were chosen
        self.reported: Metrics = {}  # what the caller was last told

    def add(
        self, scheduled: ScheduledValues, seconds: float, metrics: Metrics, stats: EpisodeStats
    ) -> Metrics:
        """Takes in an iteration, and returns its row."""
        self.score = self.unshifted_score = self.success = None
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
            self.latest_success = row.get("episode/success_rate")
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
        training = self._since_report.training_metrics()
        self._since_report = Totals()
        if self._config.evaluation.num_evals:
            self.reported = evaluation | training | {"training/walltime": seconds}
        return evaluation

    def without_shift(self, weights: Weights) -> Metrics:
        """Returns the deterministic evaluation at step 0, with the shift undone if it can be."""
        evaluator = self._evaluator
        if self._unshifted or not evaluator:
            return self._unshifted
        neutral = evaluator.shift.neutral() if evaluator.shift.entries else None
        return evaluator(weights.normalizer, weights.policy, True, 0, neutral)

    def evaluate(
        self, weights: Weights, step: int, *, scored: bool, for_caller: bool = True
    ) -> Metrics:
        """Returns the caller's evaluation, which may sample. `scored` also sets `score`."""
        evaluator, output = self._evaluator, self._config.output
        if not evaluator:
            return {}

        def measure(deterministic: bool) -> Metrics:
            metrics = unshifted = evaluator(weights.normalizer, weights.policy, deterministic, step)
            if evaluator.shift.entries:
                neutral = evaluator.shift.neutral()
                unshifted = evaluator(
                    weights.normalizer, weights.policy, deterministic, step, neutral
                )
                metrics[UNSHIFTED] = unshifted["eval/episode_reward"]
            if deterministic:
                self._unshifted = unshifted
                self.score = metrics["eval/episode_reward"]
                self.success = metrics.get(SUCCESS)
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
            self.latest_success = metrics.get(SUCCESS) if self.score is None else self.success
            self.latest_kind = "stochastic" if self.score is None else "deterministic"
        return metrics
