"""Iterations' results under Brax's names, alone or averaged."""

import dataclasses
from collections import Counter
from collections.abc import Mapping
from typing import Self

from ppo_freeze.rollout.collect import EpisodeStats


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
        """Means over the episodes that ended; none if none did."""
        totals = self.episodes.items() if self.finished else ()
        return {f"episode/{name}": total / self.finished for name, total in totals}
