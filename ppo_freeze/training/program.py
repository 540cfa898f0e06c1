"""Compiling the iteration and the evaluation, and running the iteration."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import jax

from ppo_freeze._compat import learners_compiler_options
from ppo_freeze.errors import RunError
from ppo_freeze.memory import check_program_fits
from ppo_freeze.ppo.state import ScheduledValues, TrainState
from ppo_freeze.rollout.collect import EpisodeStats
from ppo_freeze.rollout.evaluate import Evaluator
from ppo_freeze.store.weights import Weights

Outcome = tuple[dict[str, float], EpisodeStats]


class CompiledIteration:
    """One iteration of all the seeds. It compiles in the background, and holds no state."""

    def __init__(self, lowered: jax.stages.Lowered) -> None:
        self._program = _compiling(lowered)

    def wait(self) -> None:
        """Returns once it is compiled, or raises if it won't fit in the device's memory."""
        check_program_fits(self._program.result())

    def __call__(
        self, states: list[TrainState], scheduled: ScheduledValues
    ) -> tuple[list[TrainState], list[Outcome]]:
        """Returns each seed's next state, and its metrics and episodes. `states` are used up."""
        try:
            states, results = self._program.result()(states, scheduled)
            results = jax.device_get(results)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise RunError(
                "the device ran out of memory: lower `num_envs` or `batch_size`"
            ) from error
        return states, [({k: float(x) for k, x in each.items()}, stats) for each, stats in results]


def compile_evaluation(evaluators: Sequence[Evaluator], weights: Weights) -> Callable[[], None]:
    """Starts compiling one program for all the evaluators. Returns a function that waits for it."""
    program = _compiling(evaluators[0].lower(*weights[:2])) if evaluators else None

    def wait() -> None:
        for evaluator in evaluators:
            assert program
            evaluator.program = program.result()

    return wait


def _compiling(lowered: jax.stages.Lowered) -> Future[jax.stages.Compiled]:
    """Compiles in a thread of its own, since that keeps about one core busy, and not Python."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(lowered.compile, learners_compiler_options())
    pool.shutdown(wait=False)
    return future
