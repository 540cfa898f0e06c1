"""What happens at which step: the budget, evaluations, restarts, and scheduled values."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from ppo_freeze.config import kinds
from ppo_freeze.config.options import checked
from ppo_freeze.config.run import Config
from ppo_freeze.config.train import OPTIONS
from ppo_freeze.errors import UsageError
from ppo_freeze.optim.pruning import sparsity_at
from ppo_freeze.optim.schedules import value_at
from ppo_freeze.optim.stages import easing
from ppo_freeze.ppo.loss import Coefficients
from ppo_freeze.ppo.state import ScheduledValues
from ppo_freeze.ppo.terms import LossTerm
from ppo_freeze.sim.curriculum import as_words
from ppo_freeze.sim.episodes import Progress
from ppo_freeze.sim.shifts.applied import AppliedShifts


@dataclasses.dataclass(frozen=True)
class Unshifted:
    """How many of a device's envs train without the shift."""

    share: float  # as it was asked for
    size: int
    count: int

    @classmethod
    def nearest(cls, share: float, size: int) -> "Unshifted":
        """Returns the nearest count to the share, and refuses one that is none or all."""
        count = round(share * size)
        if share and count in (0, size):
            raise UsageError(
                f"`unshifted_share`: {share:g} of a device's {size} envs is "
                f"{'all' if count else 'none'} of them. Give another share, or raise `num_envs`"
            )
        return cls(share, size, count)

    def envs(self) -> np.ndarray:
        """Returns which they are: spread evenly, since time limits are staggered by the index."""
        so_far = np.minimum(np.ceil(np.arange(self.size + 1) * self.share), self.count)
        return np.diff(so_far) > 0


class RunSchedule:
    """The schedule of a run that has `done` some steps. Steps are Python integers, of any size."""

    def __init__(
        self,
        config: Config,
        done: int = 0,
        shift: AppliedShifts | None = None,
        unshifted: Unshifted | None = None,
        terms: Mapping[str, LossTerm] | None = None,
    ) -> None:
        """`shift` is that of the envs, if its amounts are theirs to follow."""
        self._config = config
        self._shift = shift
        self._terms = terms or {}
        self.unshifted = unshifted or Unshifted(0.0, 1, 0)
        self.steps_per_iteration = size = config.steps_per_iteration
        self.iterations = max(_divide_up(config.sizes.num_timesteps - done, size), 0)
        self.last_step = done + self.iterations * size
        self.warmup_steps = config.optimization.critic_warmup_iterations * size
        self._evaluations = max(config.evaluation.num_evals - 1, 1)
        # Restarts lie two episodes apart, or some env would never run a whole one between them.
        episode = (config.envs.episode_length or 1) * config.sizes.num_envs
        most = self.last_step // size // _divide_up(2 * episode, size)
        self.restarts_asked = self._evaluations * config.envs.num_resets_per_eval
        self.restarts = min(self.restarts_asked, most)

    def reports_at(self, step: int) -> bool:
        """Returns whether callbacks and an evaluation follow the iteration that ends at `step`."""
        return self._passes(step, self._evaluations)

    def values_at(self, step: int) -> ScheduledValues:
        """Returns the values for the iteration that begins at `step`."""

        def number(name: str, kind: kinds.Kind, schedule: Any) -> np.float32:
            return np.float32(checked(name, kind, value_at(schedule, step)))

        def of_option(name: str) -> np.float32 | None:
            kind = OPTIONS[name].kind.number  # type: ignore[attr-defined]
            schedule = self._config.values()[name]
            return None if schedule is None else number(name, kind, schedule)

        values = {name: of_option(name) for name in Coefficients._fields if name in OPTIONS}
        weights = {k: number(f"{k}_cost", kinds.real(), x.weight) for k, x in self._terms.items()}
        has_ppo = all(step >= term.ppo_starts_at for term in self._terms.values())
        return ScheduledValues(
            coefficients=Coefficients(
                **values, term_weights=weights, ppo_weight=np.float32(has_ppo)
            ),
            priming=np.False_,
            # At 0 too, to undo priming's episodes.
            restart=np.bool_(step == 0 or self._passes(step, self.restarts)),
            warming_up=np.bool_(step < self.warmup_steps),
            easings={name: np.float32(x) for name, x in self._easings(step).items()},
            sparsity=np.float32(self._sparsity(step)),
            progress=Progress(as_words(step), self._bounds(step)),
        )

    def _bounds(self, step: int) -> np.ndarray | None:
        """Returns the bounds of the shift in each of a device's envs."""
        if not (self._shift and self._shift.entries):
            return None
        unshifted = self.unshifted.envs()[:, None, None]
        return np.where(unshifted, self._shift.neutral(), self._shift.bounds(step))

    def _easings(self, step: int) -> dict[str, float]:
        """Returns the easing of each name in `unfreeze`, which is 0 until its step."""
        easings = {}
        for name, first in (self._config.networks.unfreeze or {}).items():
            if first == 0:
                easings[name] = 1.0
            elif step < first:
                easings[name] = 0.0
            else:
                iterations = (step - first) // self.steps_per_iteration
                easings[name] = easing(iterations * self._config.updates_per_iteration)
        return easings

    def _sparsity(self, step: int) -> float:
        """Returns the sparsity due at the iteration's end, so that the last reaches the goal."""
        options = self._config.pruning
        if not options.sparsity or step < self.warmup_steps:
            return 0.0
        return sparsity_at(step + self.steps_per_iteration, options.sparsity, options.pruning_steps)

    def _passes(self, step: int, marks: int) -> bool:
        """Returns whether the iteration up to `step` passed one of `marks` evenly spaced steps."""
        last = max(self.last_step, 1)
        return step > 0 and step * marks // last > (step - self.steps_per_iteration) * marks // last


def _divide_up(a: int, b: int) -> int:
    """Returns `a / b` rounded up, exactly for integers of any size."""
    return -(-a // b)
