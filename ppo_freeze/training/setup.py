"""From one seed's config to its plan and its first state."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from brax.training.agents.ppo.networks import make_inference_fn

from ppo_freeze.config.run import Config
from ppo_freeze.console import Console
from ppo_freeze.errors import UsageError
from ppo_freeze.networks import lora, normalizer
from ppo_freeze.networks.bound import recurrent_inference_fn
from ppo_freeze.networks.description import Factory
from ppo_freeze.networks.policy import Network, Policy
from ppo_freeze.networks.precision import at_precision, name_of
from ppo_freeze.params.tree import PPONetworkParams
from ppo_freeze.policies import bound_policy
from ppo_freeze.ppo.state import Learner, Plan, TrainState
from ppo_freeze.rollout.evaluate import Evaluator
from ppo_freeze.sim.episodes import Episodes
from ppo_freeze.sim.packing import dropped_names, unstarted
from ppo_freeze.sim.shifts.applied import shift_of
from ppo_freeze.sim.simulation import Simulation
from ppo_freeze.sim.source import facts_of, listing_terms
from ppo_freeze.store.policy import SavedPolicy
from ppo_freeze.training import checks, plan, resume, terms
from ppo_freeze.training.adapters import adapted
from ppo_freeze.training.devices import Devices, local_copy
from ppo_freeze.training.resume import Checkpoint, History
from ppo_freeze.training.schedule import RunSchedule, Unshifted
from ppo_freeze.training.start import Source, Start, begin, whole_policy
from ppo_freeze.training.teacher import read_teacher, teacher_of


@dataclasses.dataclass(frozen=True)
class Setup:
    """What is settled about one seed before its first iteration, and never changes."""

    config: Config
    devices: Devices
    schedule: RunSchedule
    start: Start  # with any adapters. `first_params` and `make_policy` are without
    plans: dict[int, Plan]  # by the step at which each begins. The first is in force
    evaluator: Evaluator | None
    first_params: PPONetworkParams  # at step 0 of the run, even if it is resumed
    task: dict[str, Any]  # how to make the env again
    traits: dict[str, Any]  # what else tells it from other envs
    teacher: SavedPolicy | None  # if it was read from a path
    setting: dict[str, Any]  # what an exact resume depends on
    facts: dict[str, str]  # for the start-up table
    make_policy: Callable[..., Any]  # as Brax's `train` returns it

    @property
    def first_plan(self) -> Plan:
        return self.plans[min(self.plans)]


def set_up(
    env: Any,
    config: Config,
    factory: Factory | None,
    sources: list[Source],
    checkpoint: Checkpoint | None,
    simulation: Simulation,
) -> tuple[Setup, TrainState, History]:
    """Checks all that the caller can have got wrong, the quickest first. It compiles nothing."""
    history = checkpoint.history if checkpoint else History()
    config = _normalizing_as_loaded(config, sources).with_schedules(history.env_steps)
    devices = Devices(config)
    RunSchedule(config, history.env_steps).values_at(history.env_steps)  # refuses one out of range
    if checkpoint:
        simulation = simulation.resuming(checkpoint.state.record["setting"]["physics"])
    size = config.sizes.num_envs // devices.count
    obs_shapes = simulation.observation_shapes(env, size)
    with listing_terms(env):
        plain = begin(config, factory, sources, env, obs_shapes)
    checks.check_options(config, plain, obs_shapes)
    start = adapted(plain, config)
    saved_teacher = read_teacher(config, config.output.folder if checkpoint else None)
    teacher = bound_policy(saved_teacher) if saved_teacher else config.teaching.teacher
    teacher = teacher_of(teacher, plain, obs_shapes)
    training = plan.what_trains(config, start, obs_shapes, checkpoint)

    _, rollout_key = jax.random.split(jax.random.PRNGKey(config.sizes.seed))
    key, models_key = jax.random.split(rollout_key)
    episodes, engine, physics = simulation.run(env, size, models_key, devices.count)
    evaluates = config.evaluation.run_evals and config.evaluation.num_evals > 0
    devices.check_memory(episodes, config.evaluation.num_eval_envs * evaluates)
    checks.check_episodes(config, episodes, shift_of(env))
    unshifted = _unshifted(config, episodes, checkpoint)
    schedule = RunSchedule(config, history.env_steps, episodes.env.shift, unshifted)
    plans = plan.make_plans(config, start, training, episodes, teacher)
    first_plan, evaluator = plans[min(plans)], None
    if evaluates and devices.leads:
        evaluator = _evaluator(config, plain, simulation, env, obs_shapes)
    state = _first_state(config, start, first_plan, key, devices.count)
    terms.check_terms(first_plan, state)

    task = config.task.record()
    task["episode_length"] = config.envs.episode_length
    task["action_repeat"] = config.envs.action_repeat
    traits, first_params = resume.traits_of(env, config), plain.params
    setting = {"device count": devices.count, "physics": engine}
    precision = name_of(config.networks.matmul_precision)
    facts = {"physics": physics, "device": str(devices), "precision": precision} | facts_of(env)
    if checkpoint:
        if changed := resume.task_changed(checkpoint, task | traits, not schedule.iterations):
            history.initial_return = history.initial_unshifted_return = None
        dropped = dropped_names(episodes)
        state, facts["resumed"] = resume.restored(checkpoint, state, setting, dropped, changed)
        first_params = checkpoint.state.restore("first_params", lora.merged(state.learner.params))
        keys = normalizer.keys_of(state.normalizer)
        start.normalizer_origins = dict.fromkeys(keys, "the checkpoint")
    setup = Setup(
        config=config,
        devices=devices,
        schedule=schedule,
        start=start,
        plans=plans,
        evaluator=evaluator,
        first_params=local_copy(first_params),
        task=task,
        traits=traits,
        teacher=saved_teacher,
        setting=setting,
        facts=facts,
        make_policy=_inference_fn(config, plain),
    )
    return setup, devices.put(state), history


def _normalizing_as_loaded(config: Config, sources: list[Source]) -> Config:
    """Returns the config, normalizing as the policy of `init_from` did unless it says otherwise."""
    whole = whole_policy([source for source in sources if source.option == "init_from"])
    if not whole or "normalize_observations" in config.settings:
        return config
    # A clone has statistics of its own, so there the normalizer only serves the new critic.
    cloned = whole.description.kind == "base" and whole.weights.value is None
    return config.replace(normalize_observations=cloned or whole.description.normalize_observations)


def _unshifted(config: Config, episodes: Episodes, checkpoint: Checkpoint | None) -> Unshifted:
    """Returns the envs that train without the shift. A resumed run keeps those that it had."""
    share = config.envs.unshifted_share if episodes.env.shift.entries else 0.0
    count = resume.unshifted_count(checkpoint, share, episodes.size) if checkpoint else None
    if count is None:
        return Unshifted.nearest(share, episodes.size)
    return Unshifted(share, episodes.size, count)


def simulation_of(config: Config, console: Console) -> Simulation:
    names = {field.name for field in dataclasses.fields(Simulation)} & vars(config.envs).keys()
    return Simulation(**{name: getattr(config.envs, name) for name in names}, announce=console.say)


def _first_state(
    config: Config, start: Start, first: Plan, key: jax.Array, num_devices: int
) -> TrainState:
    """Returns the state of a new run, on the host."""
    optimizer, rate = first.gradient_step.init(start.params), first.update.reference_rate
    return TrainState(
        learner=Learner(params=start.params, optimizer=optimizer, learning_rate=np.float32(rate)),
        normalizer=start.normalizer,
        observation_counts=start.observation_counts,
        key=key,
        env_state=unstarted(first.collect.episodes, num_devices),
        memory=first.collect.agent.initial_memory((config.sizes.num_envs,)),
        terms=terms.first_states(first.terms, start.normalizer, start.params),
    )


def _evaluator(
    config: Config, start: Start, simulation: Simulation, env: Any, obs_shapes: Any
) -> Evaluator:
    other, size = config.evaluation.eval_env, config.evaluation.num_eval_envs
    if other is not None:
        shapes = jax.tree.map(np.shape, (obs_shapes, simulation.observation_shapes(other, size)))
        ours, theirs = zip(shapes, (env.action_size, other.action_size), strict=True)
        if theirs != ours:
            raise UsageError(f"`eval_env`: its observations and actions are {theirs}, not {ours}")
        env = other
    networks = at_precision(start.networks, config.networks.matmul_precision)
    return Evaluator(simulation, env, networks, size, config.sizes.seed)


def _inference_fn(config: Config, start: Start) -> Callable[..., Any]:
    networks = at_precision(start.networks, "auto")  # as `load_policy` multiplies
    policy, objective = Policy.of(networks), config.objective
    if policy.has_memory:
        return recurrent_inference_fn(policy, start.description.observation_size)
    with_value = objective.bootstrap_on_timeout or objective.clipping_epsilon_value is not None
    with_value &= not Network(start.networks.value_network).has_memory
    return make_inference_fn(networks, with_value, objective.use_distributional_critic)
