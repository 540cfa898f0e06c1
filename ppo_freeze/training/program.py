"""The compiled iteration, for one seed or for several at once."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from ppo_freeze.errors import RunError
from ppo_freeze.memory import check_program_fits
from ppo_freeze.networks import normalizer
from ppo_freeze.ppo.state import ScheduledValues
from ppo_freeze.rollout.collect import EpisodeStats
from ppo_freeze.training.setup import Trainer


class Cohort:
    """Trainers that differ only in their seed, and are at the same step. Most runs have one."""

    def __init__(self, *trainers: Trainer) -> None:
        self.trainers, self.lead = trainers, trainers[0]

    def orders(self) -> ScheduledValues:
        """For the next iteration."""
        return self.lead.timetable.orders(self.lead.history.env_steps)

    def lower(self) -> jax.stages.Lowered:
        states = [trainer.state for trainer in self.trainers]
        return self.lead.devices.lower(self.lead.plan, states, self.orders())

    def compile(self) -> None:
        """Returns once it can evaluate. The first evaluation overlaps the iteration's compiling."""
        evaluator = self.lead.evaluator
        evaluation = evaluator and _compiling(evaluator.lower(*self.lead.weights()[:2]))
        self._program = _compiling(self.lower())
        for trainer in self.trainers:
            if trainer.evaluator and evaluation:
                trainer.evaluator.program = evaluation.result()

    def wait(self) -> None:
        """Until the iteration is compiled."""
        check_program_fits(self._program.result())

    def unfreeze(self) -> bool:
        """Moves on to a later stage if its step has come, and says so. That compiles once more."""
        moved = [trainer.unfreeze() for trainer in self.trainers][0]  # noqa: RUF015
        if moved:
            self._program = _compiling(self.lower())
            self.wait()
        return moved

    def iterate(self, orders: ScheduledValues) -> list[tuple[dict[str, float], EpisodeStats]]:
        """Each trainer's metrics and episodes. Fetching them is the iteration's only wait."""
        try:
            states, results = self._program.result()([x.state for x in self.trainers], orders)
            results = jax.device_get(results)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise RunError(
                "the device ran out of memory: lower `num_envs` or `batch_size`"
            ) from error
        for trainer, state in zip(self.trainers, states, strict=True):
            trainer.state = state
        return [({k: float(x) for k, x in metrics.items()}, stats) for metrics, stats in results]

    def prime_normalizer(self) -> None:
        """Gives statistics that have seen nothing one batch, so that learning starts on scale."""
        if normalizer.needs_priming(self.lead.state.observation_counts, self.lead.plan.held):
            self.iterate(self.orders()._replace(epochs=np.int32(0), warming_up=np.False_))
            for trainer in self.trainers:
                trainer.history.priming_steps += trainer.timetable.stride


def _compiling(lowered: jax.stages.Lowered) -> Future[jax.stages.Compiled]:
    """In a thread of its own, since compiling keeps about one core busy, and not Python."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(lowered.compile, _compiler_options())
    pool.shutdown(wait=False)
    return future


def _compiler_options() -> dict[str, Any]:
    """Before JAX 0.12, a CPU learns up to a tenth faster on Eigen's products and wide vectors."""
    if jax.default_backend() != "cpu" or jax.__version_info__ >= (0, 12):
        return {}
    return {
        "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE",
        "xla_cpu_prefer_vector_width": 512,
    }
