"""Noticing when numbers that aren't finite have stopped being rare, and where they began."""

import math
from collections.abc import Mapping

from ppo_freeze.config.run import Config
from ppo_freeze.errors import warn
from ppo_freeze.rollout.collect import EpisodeStats

_MOST, _PATIENCE = 0.5, 3  # a run stops once over this share is lost, this many iterations running
_OFF_SCALE = 1e4  # deviations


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
            broken, ended = self._broken, self._broken + self._finished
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
