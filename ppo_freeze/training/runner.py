"""The host loop: iterations, and between them evaluations, callbacks and checkpoints."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ppo_freeze.console import Console, Progress, interval_of
from ppo_freeze.errors import RunError
from ppo_freeze.networks import lora
from ppo_freeze.networks.residual import residual_bound
from ppo_freeze.optim.stages import carried_over
from ppo_freeze.params.tree import PPONetworkParams, movement
from ppo_freeze.ppo.state import Plan, ScheduledValues, TrainState
from ppo_freeze.store import signals
from ppo_freeze.store.policy import SavedPolicy, policy_folder
from ppo_freeze.store.resume import ResumeState
from ppo_freeze.store.weights import Weights
from ppo_freeze.training import display, resume
from ppo_freeze.training.devices import CompiledIteration, Outcome, compile_evaluation, local_copy
from ppo_freeze.training.monitor import Metrics, Monitor
from ppo_freeze.training.recorder import Recorder
from ppo_freeze.training.seeds import merged, params_of
from ppo_freeze.training.setup import Setup


@dataclasses.dataclass
class Seed:
    """One seed of a run, as it stands. Only the `Runner` changes it."""

    setup: Setup
    state: TrainState
    history: resume.History
    recorder: Recorder
    saved_step: int = -1  # of its latest checkpoint
    plan: Plan = dataclasses.field(init=False)
    monitor: Monitor = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self.plan = self.setup.first_plan
        self.monitor = Monitor(self.setup.config, self.setup.evaluator)

    @property
    def number(self) -> int:
        return self.setup.config.sizes.seed

    def weights(self) -> Weights:
        """Returns a copy of the weights on this host, with any adapters merged."""
        statistics, params = local_copy(
            (self.state.normalizer.statistics, self.state.learner.params)
        )
        params = lora.merged(params)
        return Weights(statistics, params.policy, params.value)

    def policy(self, score: float | None = None) -> SavedPolicy:
        setup = self.setup
        return SavedPolicy(
            self.weights(),
            setup.initial.description,
            setup.task,
            score,
            env_details=setup.env_details,
            inputs=setup.config.inputs,
            success=self.monitor.success,
        )

    def last_policy(self) -> SavedPolicy:
        """Returns the policy that it ended with, which knows its checkpoint if it has one."""
        folder = self.setup.config.output.folder
        path = folder and policy_folder(folder.absolute(), self.history.env_steps)
        return dataclasses.replace(self.policy(), path=path)

    def resume_state(self) -> ResumeState:
        """Returns what a checkpoint needs beside the policy. All hosts must call this together."""
        setup = self.setup
        return resume.resume_state(
            setup.devices.gather(self.state),
            setup.first_params,
            self.history,
            self.plan,
            setup.config.sizes.num_envs,
            setup.setting,
            setup.schedule.unshifted,
        )

    def summary(self) -> dict[str, Any]:
        setup, history = self.setup, self.history
        weights = self.weights()
        return {
            "env_steps": history.env_steps,
            **self._success(),
            "initial_return": history.initial_return,
            "final_return": self.monitor.score,
            "initial_unshifted_return": history.initial_unshifted_return,
            "final_unshifted_return": self.monitor.unshifted_score,
            "steps_per_second": history.env_steps / history.seconds if history.seconds else 0.0,
            "physics": setup.setting["physics"],
            "matmul_precision": setup.facts["precision"],
            "frozen": self.plan.gradient_step.frozen,
            "residual_bound": residual_bound(weights.policy),
            "moved": movement(setup.first_params, _params(weights)),
            "priming_steps": history.priming_steps,
            "broken_episodes": history.broken_episodes,
            "skipped_updates": int(self.state.learner.optimizer.skipped),
        }

    def _success(self) -> dict[str, Any]:
        """Returns what the summary says of success, which is nothing if the env doesn't tell."""
        if self.monitor.success is None:
            return {}
        episodes = self.setup.config.evaluation.num_eval_envs
        shares = {"initial": self.history.initial_success, "final": self.monitor.success}
        said: dict[str, Any] = {}
        for when, share in shares.items():
            said[f"{when}_success"] = share
            said[f"{when}_success_interval"] = None
            if share is not None:
                said[f"{when}_success_interval"] = list(interval_of(share, episodes))
        return said


class Runner:
    """Repeats `iteration` on seeds that are at the same step. `folder` resumes them all.

    `guard` gets the set-up and the metrics of step 0 without the shift, and may refuse to go on.
    """

    def __init__(
        self,
        iteration: Callable[..., Any],
        seeds: Sequence[Seed],
        console: Console,
        folder: Path | None = None,
        guard: Callable[[Setup, Metrics], None] | None = None,
    ) -> None:
        self._guard = guard
        self.seeds = seeds
        self._iteration = iteration
        self._console = console
        self._folder = folder
        self._setup = seeds[0].setup
        self._schedule = self._setup.schedule
        self._options = self._setup.config.evaluation
        self._count = self._setup.config.sizes.num_seeds

    @property
    def step(self) -> int:
        return self.seeds[0].history.env_steps

    def run(self) -> dict[int, dict[str, Any]]:
        """Trains up to the budget. Returns each seed's summary, which it has written too."""
        self._train(self._schedule.last_step)
        if not self._schedule.iterations:  # it was resumed at its end
            for seed in self.seeds:
                weights = seed.weights()
                seed.monitor.reported = seed.monitor.evaluate(weights, self.step, scored=True)
        summaries = {}
        for seed in self.seeds:
            summaries[seed.number] = seed.recorder.write_summary(seed.summary())
        return summaries

    def catch_up(self, step: int) -> None:
        """Trains up to where other seeds are. Callbacks expect all seeds, so they are left out."""
        names = ", ".join(str(seed.number) for seed in self.seeds)
        self._console.say(f"bringing seed {names} up to the others, at step {step:,}")
        self._options = dataclasses.replace(self._options, progress_fn=None, policy_params_fn=None)
        self._train(min(step, self._schedule.last_step))

    def lower(self) -> jax.stages.Lowered:
        """Traces the iteration under the current plan."""
        states = [seed.state for seed in self.seeds]
        scheduled = self._schedule.values_at(self.step)
        return self._setup.devices.lower(self._iteration, self.seeds[0].plan, states, scheduled)

    def compile(self) -> None:
        """Returns once it can evaluate. The iteration goes on compiling in the background."""
        evaluators = [seed.setup.evaluator for seed in self.seeds if seed.setup.evaluator]
        wait = compile_evaluation(evaluators, self.seeds[0].weights())
        self._program = CompiledIteration(self.lower())
        wait()

    def iterate(self, scheduled: ScheduledValues) -> list[Outcome]:
        """Moves each seed's state on by one iteration, without counting or recording it."""
        states, outcomes = self._program([seed.state for seed in self.seeds], scheduled)
        for seed, state in zip(self.seeds, states, strict=True):
            seed.state = state
        return outcomes

    def prime_normalizer(self) -> None:
        """Gives statistics that have seen nothing one batch, so that learning starts on scale."""
        lead = self.seeds[0]
        if lead.state.normalizer.needs_priming(lead.plan.normalizer.held):
            scheduled = self._schedule.values_at(self.step)
            self.iterate(scheduled._replace(priming=np.True_, warming_up=np.False_))
            for seed in self.seeds:
                seed.history.priming_steps += self._schedule.steps_per_iteration

    def unfreeze(self) -> bool:
        """Moves on to a later plan if its step has come. Returns whether it did."""
        first = max(step for step in self._setup.plans if step <= self.step)
        if self._setup.plans[first] is self.seeds[0].plan:
            return False
        for seed in self.seeds:
            seed.plan = seed.setup.plans[first]
            learner = seed.state.learner
            fresh = seed.plan.gradient_step.init(local_copy(learner.params))
            learner = learner._replace(optimizer=carried_over(learner.optimizer, fresh))
            seed.state = seed.state._replace(learner=seed.setup.devices.replicate(learner))
        return True

    def _train(self, last: int) -> None:
        if self.step < last:
            evaluation = " and the evaluation" if self._setup.evaluator else ""
            self._console.say(f"compiling the training iteration{evaluation}")
            self.compile()
        with contextlib.ExitStack() as stack:
            request = stack.enter_context(signals.StopRequest(bool(self._folder)))
            fresh = self.seeds[0].saved_step < 0
            if fresh:
                self._begin()
            if self.step < last:
                self._program.wait()
                self.prime_normalizer()
            for seed in self.seeds:
                seed.recorder.wait()  # so that a run with metrics past step 0 has had a checkpoint
            progress = stack.enter_context(Progress(self._console, last, self.step))
            if fresh:
                progress.update(0, self._status(), news=True)
            saved_at = time.monotonic()
            while self.step < last:
                reported = self._advance()
                progress.update(self.step, self._status(), news=reported)
                unsaved_seconds = time.monotonic() - saved_at
                overdue = unsaved_seconds >= self._setup.config.output.checkpoint_seconds
                stop, save = self._setup.devices.agree(request.number, reported or overdue)
                healthy = all(seed.monitor.health.healthy for seed in self.seeds)
                if self.step >= last or ((stop or save) and healthy):
                    for seed in self.seeds:
                        self._save(seed)
                    saved_at = time.monotonic()
                if stop and self.step < self._schedule.last_step:
                    self._console.note(f"stopped. {self._how_to_resume()}")
                    signals.stop(stop)

    def _begin(self) -> None:
        """Evaluates and saves step 0, and tells the caller of it."""
        told = self._options.num_evals > 1
        for_caller = told or bool(self._folder)
        rows = [
            x.monitor.evaluate(x.weights(), 0, scored=True, for_caller=for_caller)
            for x in self.seeds
        ]
        if self._guard and self._schedule.iterations:  # all seeds have one base
            self._guard(self._setup, self.seeds[0].monitor.without_shift(self.seeds[0].weights()))
        for seed, metrics in zip(self.seeds, rows, strict=True):
            seed.history.initial_return = _finite(seed.monitor.score)
            seed.history.initial_unshifted_return = _finite(seed.monitor.unshifted_score)
            seed.history.initial_success = seed.monitor.success
            seed.recorder.log(0, metrics)
            seed.recorder.log_weights(0, _params(seed.weights()))
            self._save(seed)
        self._call_back([metrics if told else {} for metrics in rows])

    def _advance(self) -> bool:
        """Runs one iteration and what is due after it. Returns whether that was a report."""
        if self.unfreeze():
            self._program = CompiledIteration(self.lower())
            self._program.wait()
            frozen = ", ".join(self.seeds[0].plan.gradient_step.frozen) or "nothing"
            self._console.say(f"unfrozen at step {self.step:,}; now frozen: {frozen}")
        scheduled = self._schedule.values_at(self.step)
        began = time.perf_counter()
        outcomes = self.iterate(scheduled)
        seconds = time.perf_counter() - began
        step = self.step + self._schedule.steps_per_iteration
        due = self._schedule.reports_at(step)
        for seed, (metrics, stats) in zip(self.seeds, outcomes, strict=True):
            seed.history.env_steps = step
            seed.history.seconds += seconds
            seed.history.broken_episodes += int(stats.broken)
            row = seed.monitor.add(scheduled, seconds, metrics, stats)
            cause = seed.monitor.health.cause_to_stop
            if due and not cause:
                row |= self._report(seed)
            seed.recorder.log(step, row)
            if cause:
                which = f" of seed {seed.number}" if self._count > 1 else ""
                raise RunError(f"stopped at step {step:,}{which}; {cause}. {self._how_to_resume()}")
        if self._options.log_training_metrics:
            self._tell([seed.monitor.episode_metrics() for seed in self.seeds])
        if due:
            self._call_back([seed.monitor.reported for seed in self.seeds])
        return due

    def _report(self, seed: Seed) -> Metrics:
        """Evaluates one seed, and writes what goes with that. Returns the evaluation's metrics."""
        policy = seed.policy()
        history = seed.history
        last = history.env_steps == self._schedule.last_step
        evaluation = seed.monitor.report(
            policy.weights, history.env_steps, history.seconds, last=last
        )
        seed.recorder.save_for_brax(history.env_steps, policy)
        seed.recorder.log_weights(history.env_steps, _params(policy.weights))
        return evaluation

    def _save(self, seed: Seed) -> None:
        """Saves a checkpoint, if the run has a folder. All hosts must call this together."""
        if self._folder:
            state = seed.resume_state()
            policy = seed.policy(_finite(seed.monitor.score))
            seed.recorder.save(self.step, policy, state)
            seed.saved_step = self.step

    def _call_back(self, metrics: list[Metrics]) -> None:
        if self._options.policy_params_fn and self._setup.devices.leads:
            params = params_of([seed.weights() for seed in self.seeds], self._count)
            self._options.policy_params_fn(self.step, self._setup.make_policy, params)
        self._tell(metrics)

    def _tell(self, metrics: list[Metrics]) -> None:
        if self._options.progress_fn and self._setup.devices.leads and any(metrics):
            self._options.progress_fn(self.step, merged(metrics, self._count))

    def _how_to_resume(self) -> str:
        for seed in self.seeds:
            if not seed.recorder.folder or seed.saved_step < 0:
                return ""
            seed.recorder.wait()
        return f"Step {seed.saved_step:,} is saved, and `resume` {self._folder} goes on from it."

    def _status(self) -> str:
        monitors = [seed.monitor for seed in self.seeds]
        return display.status(
            self.seeds[0].history, self._schedule.last_step, monitors, self._count
        )


def _params(weights: Weights) -> PPONetworkParams:
    return PPONetworkParams(weights.policy, weights.value)


def _finite(score: float | None) -> float | None:
    """Returns None for the NaN of an evaluation in which every episode broke."""
    return score if score is not None and math.isfinite(score) else None
