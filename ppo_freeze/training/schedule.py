"""What happens at which step: the budget, evaluations, restarts, and scheduled values."""

import numpy as np

from ppo_freeze.config.options import checked
from ppo_freeze.config.train import OPTIONS, Config
from ppo_freeze.optim.pruning import sparsity_at
from ppo_freeze.optim.schedules import value_at
from ppo_freeze.optim.stages import easing
from ppo_freeze.ppo.loss import Coefficients
from ppo_freeze.ppo.state import ScheduledValues


class RunSchedule:
    """Steps are Python integers, so no count overflows."""

    def __init__(self, config: Config, done: int = 0) -> None:
        self._config, self.stride = config, config.steps_per_iteration
        self.iterations = max(-((done - config.sizes.num_timesteps) // self.stride), 0)
        self.last_step = done + self.iterations * self.stride
        self.warmup_steps = config.optimization.critic_warmup_iterations * self.stride
        self._evaluations = max(config.evaluation.num_evals - 1, 1)
        # Restarts lie two episodes apart, or some env would never run a whole one between them.
        episode = (config.envs.episode_length or 1) * config.sizes.num_envs
        most = self.last_step // self.stride // -(-2 * episode // self.stride)
        self.restarts_asked = self._evaluations * config.envs.num_resets_per_eval
        self.restarts = min(self.restarts_asked, most)

    def reports_at(self, step: int) -> bool:
        """Whether the iteration that ends at `step` is followed by callbacks and an evaluation."""
        return self._passes(step, self._evaluations)

    def orders(self, step: int) -> ScheduledValues:
        """For the iteration that begins at `step`."""
        options, values = self._config.values(), []
        for name in Coefficients._fields:
            value = options[name]
            if value is not None:
                kind = OPTIONS[name].metadata["kind"].number
                value = np.float32(checked(name, kind, value_at(value, step)))
            values.append(value)
        epochs = np.int32(self._config.sizes.num_updates_per_batch)
        restart = step == 0 or self._passes(step, self.restarts)  # at 0, to undo priming's episodes
        warming_up = np.bool_(step < self.warmup_steps)
        paces = {name: np.float32(x) for name, x in self._paces(step).items()}
        sparsity = np.float32(self._sparsity(step))
        return ScheduledValues(
            Coefficients(*values), epochs, np.bool_(restart), warming_up, paces, sparsity
        )

    def _paces(self, step: int) -> dict[str, float]:
        """Returns the easing of each name in `unfreeze`, which is 0 until its step."""
        paces = {}
        for name, first in (self._config.networks.unfreeze or {}).items():
            updates = (step - first) // self.stride * self._config.updates_per_iteration
            paces[name] = easing(updates) if 0 < first <= step else float(first == 0)
        return paces

    def _sparsity(self, step: int) -> float:
        """That of the iteration's end, so that the last one reaches the goal."""
        options = self._config.pruning
        if not options.sparsity or step < self.warmup_steps:
            return 0.0
        return sparsity_at(step + self.stride, options.sparsity, options.pruning_steps)

    def _passes(self, step: int, marks: int) -> bool:
        """Whether one of `marks`, evenly spaced up to the last step, lies in the stride before."""
        last = max(self.last_step, 1)
        return step > 0 and step * marks // last > (step - self.stride) * marks // last
