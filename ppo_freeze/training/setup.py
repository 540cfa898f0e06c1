"""One seed of a run, put together and ready for its first iteration."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from brax.training.agents.ppo.networks import make_inference_fn

from ppo_freeze.config.train import Config
from ppo_freeze.console import Console
from ppo_freeze.errors import UsageError
from ppo_freeze.networks import normalizer
from ppo_freeze.networks.precision import at_precision, name_of
from ppo_freeze.optim.stages import carried_over
from ppo_freeze.params.tree import PPONetworkParams
from ppo_freeze.ppo.state import Learner, TrainState
from ppo_freeze.rollout.evaluate import Evaluator
from ppo_freeze.sim.load import made_from
from ppo_freeze.sim.packing import dropped_names, unstarted
from ppo_freeze.sim.simulation import Simulation
from ppo_freeze.store.policy import SavedPolicy
from ppo_freeze.store.resume import ResumeState
from ppo_freeze.store.weights import Weights
from ppo_freeze.training import checks, plan
from ppo_freeze.training import resume as resuming
from ppo_freeze.training.devices import Devices, local_copy
from ppo_freeze.training.resume import Checkpoint, History
from ppo_freeze.training.schedule import RunSchedule
from ppo_freeze.training.start import Source, begin


class Trainer:
    """Holds the state on the devices, which a `Cohort` moves on.

    Making one checks everything that the caller can have got wrong, the quickest first.
    """

    def __init__(
        self,
        env: Any,
        config: Config,
        sources: list[Source],
        checkpoint: Checkpoint | None,
        simulation: Simulation,
    ) -> None:
        self.config, self.devices = config, Devices(config)
        self.history = checkpoint.history if checkpoint else History()
        self.timetable = RunSchedule(config, self.history.env_steps)
        self.timetable.orders(self.history.env_steps)  # a schedule may be out of range
        self._task = {
            **made_from(env),
            "episode_length": config.envs.episode_length,
            "action_repeat": config.envs.action_repeat,
        }
        self._traits = resuming.traits_of(env, config)
        if checkpoint:
            simulation = simulation.resuming(checkpoint.state.record["setting"]["fused physics"])
        size = config.sizes.num_envs // self.devices.count
        obs_shapes = simulation.observation_shapes(env, size)
        self.start = begin(config, sources, obs_shapes, int(env.action_size))
        checks.check_options(config, self.start, obs_shapes, resumed=bool(checkpoint))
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

        precision = name_of(config.networks.matmul_precision)
        self.facts = {"physics": physics, "device": str(self.devices), "precision": precision}
        self._setting = {"device count": self.devices.count, "fused physics": self.fused}
        learner = Learner(self.start.params, step.init(self.start.params), np.float32(rate))
        fleets, statistics = unstarted(episodes, self.devices.count), self.start.normalizer
        anchor = (
            (statistics, learner.params.policy) if config.objective.pretrained_kl_cost else None
        )
        counts = self.start.observation_counts
        self.state = self.devices.put(TrainState(learner, statistics, key, fleets, counts, anchor))
        if checkpoint:
            self._restore(checkpoint)
        self.first_params = PPONetworkParams(*self.weights()[1:])
        if checkpoint:
            self.first_params = resuming.first_params(checkpoint, self.first_params)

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
        networks = at_precision(self.start.networks, self.config.networks.matmul_precision)
        return Evaluator(simulation, env, networks, size, self.config.sizes.seed)

    def _restore(self, checkpoint: Checkpoint) -> None:
        fresh = self.devices.gather(self.state)
        dropped = dropped_names(self.plan.collect.episodes)
        task, done = self._task | self._traits, not self.timetable.iterations
        if changed := resuming.task_changed(checkpoint, task, done):
            self.history.initial_return = None
        state, self.facts["resumed"] = resuming.restored(
            checkpoint, fresh, self._setting, dropped, changed
        )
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

    def unfreeze(self) -> bool:
        """Moves on to a later stage if its step has come, and says so."""
        due = [each for each in self.stages_ahead if each.first_step <= self.history.env_steps]
        if not due:
            return False
        self.stages_ahead, self.plan = self.stages_ahead[len(due) :], self._plan_for(due[-1].step)
        learner = self.state.learner
        optimizer = carried_over(learner.optimizer, self.plan.step.init(local_copy(learner.params)))
        learner = self.devices.replicate(learner._replace(optimizer=optimizer))
        self.state = self.state._replace(learner=learner)
        return True

    def weights(self) -> Weights:
        params = self.state.learner.params
        return local_copy(Weights(self.state.normalizer, params.policy, params.value))

    def policy(self, score: float | None = None) -> SavedPolicy:
        return SavedPolicy(
            self.weights(), self.start.description, self._task, score, traits=self._traits
        )

    def resume_state(self) -> ResumeState:
        """All hosts must call this together."""
        state = self.devices.gather(self.state)
        return resuming.resume_state(
            state, self.first_params, dataclasses.replace(self.history), self.plan, self._setting
        )


def simulation_of(config: Config, console: Console) -> Simulation:
    names = {field.name for field in dataclasses.fields(Simulation)} & vars(config.envs).keys()
    return Simulation(**{name: getattr(config.envs, name) for name in names}, announce=console.say)
