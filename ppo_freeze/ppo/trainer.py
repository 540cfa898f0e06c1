"""A run, put together and ready for its first iteration."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from brax.training.agents.ppo.networks import make_inference_fn

from ppo_freeze.console import Console
from ppo_freeze.errors import RunError, UsageError
from ppo_freeze.optim.stages import carried_over
from ppo_freeze.ppo import checks, normalizer, plan, resuming
from ppo_freeze.ppo.config import Config
from ppo_freeze.ppo.devices import Devices, in_parallel, local_copy
from ppo_freeze.ppo.resuming import Checkpoint, History
from ppo_freeze.ppo.start import Source, begin
from ppo_freeze.ppo.state import Learner, Orders, TrainState
from ppo_freeze.ppo.timetable import Timetable
from ppo_freeze.rollout.collect import Tally
from ppo_freeze.rollout.evaluate import Evaluator
from ppo_freeze.sim.load import made_from
from ppo_freeze.sim.packing import unstarted
from ppo_freeze.sim.simulation import Simulation
from ppo_freeze.store.policy import SavedPolicy
from ppo_freeze.store.resume import ResumeState
from ppo_freeze.store.weights import Weights


class Trainer:
    """Holds the state on the devices, and the compiled functions of it.

    Making one checks everything that the caller can have got wrong, the quickest first.
    """

    def __init__(
        self,
        env: Any,
        config: Config,
        sources: list[Source],
        checkpoint: Checkpoint | None,
        console: Console,
    ) -> None:
        self.config, self.devices = config, Devices(config)
        self.history = checkpoint.history if checkpoint else History()
        self.timetable = Timetable(config, self.history.env_steps)
        self.timetable.orders(self.history.env_steps)  # a schedule may be out of range
        simulation = _simulation(config, console)
        size = config.sizes.num_envs // self.devices.count
        obs_shapes = simulation.observation_shapes(env, size)
        self.start = begin(config, sources, obs_shapes, int(env.action_size))
        checks.check_options(config, self.start, obs_shapes)
        rate, record = plan.reference_rate(config), checkpoint and checkpoint.state.record
        if record and callable(config.optimization.learning_rate):
            rate = record["reference_rate"]  # a function's peak depends on the budget
        stages = plan.stages_of(config, self.start, rate)
        held = plan.held_keys(config, self.start, stages[0].step, obs_shapes)
        pruned = plan.pruned_kernels(config, self.start, stages)
        current = resuming.stage_of(checkpoint, stages) if checkpoint else 0
        step, self.stages_ahead = stages[current].step, stages[current + 1 :]
        if checkpoint:
            resuming.check_fit(
                checkpoint, self.start.description, step.frozen, config.sizes.num_envs
            )
            if config.normalization.hold_normalizer is None:
                held = frozenset(checkpoint.state.record["held"])

        _, rollout_key = jax.random.split(jax.random.PRNGKey(config.sizes.seed))
        key, models_key = jax.random.split(rollout_key)
        episodes, self.fused, physics = simulation.run(env, size, models_key, self.devices.count)
        evaluation = config.evaluation
        evaluates = evaluation.run_evals and evaluation.num_evals > 0
        self.devices.check_memory(episodes, evaluation.num_eval_envs * evaluates)
        checks.check_episodes(config, episodes)
        self._plan_for = functools.partial(
            plan.make_plan,
            config,
            self.start,
            episodes=episodes,
            rate=rate,
            held=held,
            pruned=pruned,
        )
        self.plan = self._plan_for(step)
        self.evaluator = None
        if evaluates and self.devices.leads:
            self.evaluator = self._make_evaluator(simulation, env, obs_shapes)

        self.facts = {"physics": physics, "device": str(self.devices)}
        self._setting = {"device count": self.devices.count, "fused physics": self.fused}
        self._task = {
            **made_from(env),
            "episode_length": config.envs.episode_length,
            "action_repeat": config.envs.action_repeat,
        }
        learner = Learner(self.start.params, step.init(self.start.params), np.float32(rate))
        fleets, statistics = unstarted(episodes, self.devices.count), self.start.normalizer
        anchor = (
            (statistics, learner.params.policy) if config.objective.pretrained_kl_cost else None
        )
        self.state = self.devices.put(TrainState(learner, statistics, key, fleets, anchor))
        if checkpoint:
            self._restore(checkpoint)

    def _make_evaluator(self, simulation: Simulation, env: Any, obs_shapes: Any) -> Evaluator:
        other, size = self.config.evaluation.eval_env, self.config.evaluation.num_eval_envs
        if other is not None:
            shapes = obs_shapes, simulation.observation_shapes(other, size)
            ours, theirs = zip(
                jax.tree.map(np.shape, shapes), (env.action_size, other.action_size), strict=True
            )
            if theirs != ours:
                raise UsageError(
                    f"`eval_env`: its observations and actions are {theirs}, not {ours}"
                )
            env = other
        return Evaluator(simulation, env, self.start.networks, size, self.config.sizes.seed)

    def _restore(self, checkpoint: Checkpoint) -> None:
        fresh = self.devices.gather(self.state)
        state, self.facts["resumed"] = resuming.restored(checkpoint, fresh, self._setting)
        self.state = self.devices.put(state)
        keys = normalizer.keys_of(state.normalizer)
        self.start.normalizer_origins = dict.fromkeys(keys, "the checkpoint")

    @functools.cached_property
    def make_policy(self) -> Callable[..., Any]:
        objective = self.config.objective
        with_value = objective.bootstrap_on_timeout or objective.clipping_epsilon_value is not None
        return make_inference_fn(
            self.start.networks, with_value, objective.use_distributional_critic
        )

    def compile(self) -> None:
        jobs: list[Callable[[], Any]] = [self.lower().compile]
        if self.evaluator:
            jobs.append(self.evaluator.prepare(*self.weights()[:2]))
        self._iterate = in_parallel(*jobs)[0]

    def unfreeze(self) -> bool:
        """Moves on to a later stage if its step has come, and says so. That compiles once more."""
        due = [each for each in self.stages_ahead if each.first_step <= self.history.env_steps]
        if not due:
            return False
        self.stages_ahead, self.plan = self.stages_ahead[len(due) :], self._plan_for(due[-1].step)
        learner = self.state.learner
        optimizer = carried_over(learner.optimizer, self.plan.step.init(local_copy(learner.params)))
        learner = self.devices.replicate(learner._replace(optimizer=optimizer))
        self.state = self.state._replace(learner=learner)
        self._iterate = self.lower().compile()
        return True

    def lower(self) -> jax.stages.Lowered:
        return self.devices.lower(
            self.plan, self.state, self.timetable.orders(self.history.env_steps)
        )

    def iterate(self, orders: Orders) -> tuple[dict[str, float], Tally]:
        try:
            self.state, metrics, tally = self._iterate(self.state, orders)
            metrics, tally = jax.device_get((metrics, tally))
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise RunError(
                "the device ran out of memory: lower `num_envs` or `batch_size`"
            ) from error
        return {name: float(value) for name, value in metrics.items()}, tally

    def prime_normalizer(self) -> None:
        """Gives a normalizer that has seen nothing one batch, so that learning starts on scale."""
        statistics = self.weights().normalizer
        if normalizer.count_of(statistics) == 0 and normalizer.keys_of(statistics) - self.plan.held:
            orders = self.timetable.orders(self.history.env_steps)
            self.iterate(orders._replace(epochs=np.int32(0), warming_up=np.False_))
            self.history.priming_steps += self.timetable.stride

    def weights(self) -> Weights:
        params = self.state.learner.params
        return local_copy(Weights(self.state.normalizer, params.policy, params.value))

    def policy(self, score: float | None = None) -> SavedPolicy:
        return SavedPolicy(self.weights(), self.start.description, self._task, score)

    def resume_state(self) -> ResumeState:
        """All hosts must call this together."""
        state = self.devices.gather(self.state)
        return resuming.resume_state(
            state, dataclasses.replace(self.history), self.plan, self._setting
        )


def _simulation(config: Config, console: Console) -> Simulation:
    fields = (field.name for field in dataclasses.fields(Simulation) if field.name != "announce")
    return Simulation(**{name: getattr(config.envs, name) for name in fields}, announce=console.say)
