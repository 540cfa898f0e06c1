"""A run's complete config: every option in its group, and where each value came from."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from ppo_freeze.config import kinds, train
from ppo_freeze.config.inputs import Inputs
from ppo_freeze.config.options import Options, options_of
from ppo_freeze.config.settings import Origin, Settings, checked_values, overlay
from ppo_freeze.errors import UsageError

_TEACHER_COST = 0.1


@dataclasses.dataclass(frozen=True)
class Config:
    """All the options, checked, with the objects that they name."""

    task: train.Task
    architecture: train.Architecture
    safeguards: train.Safeguards
    sizes: train.Sizes
    envs: train.Envs
    networks: train.Networks
    objective: train.Objective
    teaching: train.Teaching
    optimization: train.Optimization
    pruning: train.Pruning
    normalization: train.Normalization
    evaluation: train.Evaluation
    output: train.Output
    settings: Settings  # each value that isn't a default, as it was given, and its origin
    inputs: Inputs = dataclasses.field(default_factory=dict)  # the user's files, as they were read

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """Sorts the values into their groups. Those of a plain mapping are the caller's."""
        if not isinstance(values, Settings):
            values = Settings.of(checked_values(values, train.OPTIONS), Origin.CALLER)
        groups: list[Any] = [group.pick(values) for group in train.GROUPS]
        config = cls(*groups, settings=values)  # type: ignore[misc]
        if config.evaluation.run_evals and config.envs.episode_length is None:
            raise UsageError("`episode_length`: evaluation needs it; or set `run_evals` to false")
        return config

    def replace(self, **changes: Any) -> Self:
        """Returns the config with some options derived from the others, and checked again."""
        derived = Settings.of(checked_values(changes, train.OPTIONS), Origin.DERIVED)
        fields: dict[str, Any] = {"settings": overlay(self.settings, derived)}
        for name, group in self._groups().items():
            if changes.keys() & vars(group).keys():
                fields[name] = group.pick(vars(group) | changes)
        return dataclasses.replace(self, **fields)

    def with_schedules(self, done: int = 0) -> Self:
        """Fills in the schedules that depend on the budget, of which some steps are `done`.

        They are then saved. Otherwise a run that is extended would grow pruned weights back, and
        raise its teacher's weight again.
        """
        config, budget = self, self.sizes.num_timesteps
        if self.pruning.sparsity and not self.pruning.pruning_steps:
            warm_up = self.optimization.critic_warmup_iterations * self.steps_per_iteration
            first = max(done, warm_up)
            left = max(budget - first, 2)
            config = config.replace(pruning_steps=(first + left // 10, first + left * 6 // 10))
        if self.teaching.teacher is not None and self.teaching.teacher_cost is None:
            first = self.teaching.distill_steps
            last = max(budget, first + 1)
            config = config.replace(teacher_cost=((first, _TEACHER_COST), (last, 0.0)))
        return config

    def values(self) -> dict[str, Any]:
        """Returns every option by name."""
        values: dict[str, Any] = {}
        for group in self._groups().values():
            values |= vars(group)
        return values

    def saved_values(self) -> dict[str, Any]:
        """Returns what the run's config file holds: text where text named an object.

        An option of the env or the architecture that isn't set is left out, since its default is
        the env's or the factory's own.
        """
        values = dict(
            self.settings.only([*train.TASK, *train.ARCHITECTURE, *vars(self.safeguards)])
        )
        for name, option in options_of(train.TRAIN_GROUPS).items():
            value = self.settings.get(name, option.default)
            has_no_text = option.kind is kinds.python_object and value is None
            if option.saved and not has_no_text:
                values[name] = value
        return values

    def _groups(self) -> dict[str, Options]:
        return {name: x for name, x in vars(self).items() if isinstance(x, Options)}

    @property
    def steps_per_iteration(self) -> int:
        return train.steps_per_iteration(self.values())

    @property
    def updates_per_iteration(self) -> int:
        return self.sizes.num_updates_per_batch * self.sizes.num_minibatches

    @property
    def gradient_steps(self) -> int:
        return train.gradient_steps(self.values())
