"""The devices that a run uses, as a mesh with one axis, and the programs compiled for them."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ppo_freeze._compat import allow_empty_arrays_on_several_devices, learners_compiler_options
from ppo_freeze.config.run import Config
from ppo_freeze.config.train import nearest_multiple
from ppo_freeze.errors import RunError, UsageError
from ppo_freeze.hardware import bytes_of, check_fits, check_program_fits, device_memory
from ppo_freeze.params.tree import Tree, is_key, to_numpy, typed_like
from ppo_freeze.ppo.state import AXIS, Plan, ScheduledValues, TrainState
from ppo_freeze.rollout.collect import EpisodeStats
from ppo_freeze.rollout.evaluate import Evaluator
from ppo_freeze.sim.episodes import Episodes
from ppo_freeze.store.weights import Weights

_SAME = PartitionSpec()
_SPLIT = PartitionSpec(AXIS)
_PER_ENV = ("env_state", "memory")  # the parts of the state that are split over the devices
_LAYOUT: Any = TrainState._make(_SPLIT if x in _PER_ENV else _SAME for x in TrainState._fields)
Outcome = tuple[dict[str, float], EpisodeStats]


class Devices:
    """Places the state on the devices, and maps the iteration over them."""

    def __init__(self, config: Config) -> None:
        hosts = range(jax.process_count())
        limit = config.sizes.max_devices_per_host
        chosen = [x for host in hosts for x in jax.local_devices(host)[:limit]]
        self.count = len(chosen)
        self.hosts = len(hosts)
        self.leads = jax.process_index() == 0
        self._mesh = Mesh(np.array(chosen), (AXIS,))
        self._config = config
        for name in ("num_envs", "batch_size"):
            size = getattr(config.sizes, name)
            if size % self.count:
                raise UsageError(
                    f"`{name}`: {size} can't be shared by {self.count} devices. The nearest that "
                    f"can is {nearest_multiple(size, self.count)}; or set `max_devices_per_host`."
                )
        if self.count > 1:
            allow_empty_arrays_on_several_devices()

    def __str__(self) -> str:
        hosts = f", on {self.hosts} hosts" if self.hosts > 1 else ""
        return f"{self.count} x {jax.local_devices()[0].device_kind}{hosts}"

    def lower(
        self,
        iteration: Callable[..., Any],
        plan: Plan,
        states: list[TrainState],
        scheduled: ScheduledValues,
    ) -> jax.stages.Lowered:
        """Traces `iteration` on all devices. The program uses up the states given to it."""
        layout = [_LAYOUT] * len(states)
        on_each = jax.shard_map(
            functools.partial(iteration, plan=plan),
            mesh=self._mesh,
            in_specs=(layout, _SAME),
            out_specs=(layout, _SAME),
            check_vma=False,  # a native kernel can't say how its result varies
        )
        return jax.jit(on_each, donate_argnums=0).lower(states, scheduled)

    def put(self, state: TrainState) -> TrainState:
        """Returns a copy on the devices of a state that every host has whole."""
        parts = zip(_LAYOUT, state, strict=True)
        return TrainState(*(self._place(spec, part) for spec, part in parts))

    def replicate(self, tree: Tree) -> Tree:
        """Like `put`, for a part of the state that every device has a copy of."""
        return self._place(_SAME, tree)

    def _place(self, spec: PartitionSpec, tree: Tree) -> Tree:
        def place(x: Any) -> jax.Array:
            if isinstance(x, jax.Array) and is_key(x):
                data = place(jax.random.key_data(x))
                return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
            x = np.array(x, jax.numpy.result_type(x))
            return jax.make_array_from_callback(
                x.shape, NamedSharding(self._mesh, spec), x.__getitem__
            )

        return jax.tree.map(place, tree)

    def gather(self, state: TrainState) -> TrainState:
        """Returns the state with every host's envs in it. All hosts must call this together."""
        if self.hosts == 1:
            return state
        parts = {name: getattr(state, name) for name in _PER_ENV}
        return state._replace(**multihost_utils.process_allgather(parts, tiled=True))

    def agree(self, *flags: int) -> list[int]:
        """Returns the maximum of each flag over all hosts, so that they stop or save together."""
        if self.hosts == 1:
            return list(flags)
        return multihost_utils.process_allgather(np.array(flags, np.int32)).max(axis=0).tolist()

    def check_memory(self, episodes: Episodes, evaluation_envs: int) -> None:
        """Refuses sizes at which the envs or the batch alone would overfill a device."""
        sizes = self._config.sizes
        steps = sizes.batch_size * sizes.num_minibatches * sizes.unroll_length // self.count
        a_step = bytes_of(episodes.obs_shapes) + 4 * (3 * episodes.action_size + 5)
        an_env = bytes_of(episodes.shapes) / episodes.size
        needs = {
            "`num_envs`": 2 * an_env * episodes.size,
            "`num_eval_envs`": an_env * evaluation_envs,
            "`batch_size`, `num_minibatches` or `unroll_length`": 2 * a_step * steps,
        }
        a_seed = sum(needs.values())
        culprit = max(needs, key=needs.__getitem__) if a_seed > device_memory() else "`num_seeds`"
        check_fits(a_seed * sizes.num_seeds, f"lower {culprit}")


def local_copy(tree: Tree) -> Tree:
    """Returns replicated arrays as plain ones on this host, which outlive their state."""
    return jax.tree.map(lambda x: typed_like(jax.device_put(to_numpy(x)), x), tree)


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
        outcomes = []
        for metrics, stats in results:
            outcomes.append(({name: float(x) for name, x in metrics.items()}, stats))
        return states, outcomes


def compile_evaluation(evaluators: Sequence[Evaluator], weights: Weights) -> Callable[[], None]:
    """Starts compiling one program for all the evaluators. Returns a function that waits for it."""
    if not evaluators:
        return lambda: None
    program = _compiling(evaluators[0].lower(weights.normalizer, weights.policy))

    def wait() -> None:
        for evaluator in evaluators:
            evaluator.program = program.result()

    return wait


def _compiling(lowered: jax.stages.Lowered) -> Future[jax.stages.Compiled]:
    """Compiles in a thread of its own, since that keeps about one core busy, and not Python."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(lowered.compile, learners_compiler_options())
    pool.shutdown(wait=False)
    return future
