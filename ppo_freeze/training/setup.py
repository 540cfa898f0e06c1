"""From one seed's config to its plan and its first state."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from brax.envs.base import Env
from brax.training.agents.ppo.networks import make_inference_fn

from ppo_freeze.config.run import Config
from ppo_freeze.console import Console
from ppo_freeze.errors import UsageError
from ppo_freeze.networks import lora
from ppo_freeze.networks.description import Factory
from ppo_freeze.networks.observations import ObservationSpec, shapes_in
from ppo_freeze.networks.policy import Policy, recurrent_inference_fn
from ppo_freeze.networks.precision import at_precision, name_of
from ppo_freeze.params.tree import PPONetworkParams
from ppo_freeze.ppo.state import Learner, Plan, TrainState
from ppo_freeze.ppo.terms import LossTerm
from ppo_freeze.rollout.evaluate import Evaluator
from ppo_freeze.sim.episodes import Episodes, dropped_names, unstarted
from ppo_freeze.sim.gauges import TrackingBonus
from ppo_freeze.sim.shifts.applied import shift_of
from ppo_freeze.sim.shifts.disturbances import IN_TRAINING, disturbed
from ppo_freeze.sim.simulation import Simulation
from ppo_freeze.sim.source import facts_of, listing_terms, observer_of
from ppo_freeze.store.policy import SavedPolicy
from ppo_freeze.training import checks, limits, plan, resume, terms, widen
from ppo_freeze.training.devices import Devices, local_copy
from ppo_freeze.training.loading import WeightSource, check_graph_fits, load_sources, whole_policy
from ppo_freeze.training.networks import Initialization, make_networks, with_lora
from ppo_freeze.training.resume import Checkpoint, History
from ppo_freeze.training.schedule import RunSchedule, Unshifted
from ppo_freeze.training.teacher import read_teacher, teacher_terms


@dataclasses.dataclass(frozen=True)
class Setup:
    """What is settled about one seed before its first iteration, and never changes."""

    config: Config
    devices: Devices
    schedule: RunSchedule
    initial: Initialization  # with any adapters. `first_params` and `make_policy` are without
    plans: dict[int, Plan]  # by the step at which each begins. The first is in force
    evaluator: Evaluator | None
    first_params: PPONetworkParams  # at step 0 of the run, even if it is resumed
    task: dict[str, Any]  # how to make the env again
    env_details: dict[str, Any]  # what else tells it from other envs
    teacher: SavedPolicy | None  # if it was read from a path
    setting: dict[str, Any]  # what an exact resume depends on
    facts: dict[str, str]  # for the start-up table
    make_policy: Callable[..., Any]  # as Brax's `train` returns it

    @property
    def first_plan(self) -> Plan:
        return self.plans[min(self.plans)]


def set_up(
    env: Env,
    config: Config,
    factory: Factory | None,
    sources: list[WeightSource],
    checkpoint: Checkpoint | None,
    simulation: Simulation,
) -> tuple[Setup, TrainState, History]:
    """Checks all that the caller can have got wrong, the quickest first. It compiles nothing."""
    history = checkpoint.history if checkpoint else History()
    done = history.env_steps
    config = _normalizing_as_loaded(config, sources).with_schedules(done)
    devices = Devices(config)
    _check_schedules(config, done, {})
    if checkpoint:
        simulation = simulation.resuming(checkpoint.state.record["setting"]["physics"])
    size = config.sizes.num_envs // devices.count
    obs_spec = simulation.observation_shapes(env, size)
    with listing_terms(env):
        plain = initialize(config, factory, sources, env, obs_spec)
    checks.check_options(config, plain, obs_spec)
    initial = with_lora(plain, config)
    teacher = read_teacher(config, config.output.folder if checkpoint else None)
    loss_terms = terms.make_terms(config, teacher_terms(config, teacher, plain, obs_spec))
    _check_schedules(config, done, loss_terms)
    training = plan.what_trains(config, initial, obs_spec, checkpoint)

    _, rollout_key = jax.random.split(jax.random.PRNGKey(config.sizes.seed))
    key, models_key = jax.random.split(rollout_key)
    trained_in = _for_training(env, config)
    episodes, engine, physics = simulation.run(trained_in, size, models_key, devices.count)
    evaluates = config.evaluation.run_evals and config.evaluation.num_evals > 0
    devices.check_memory(episodes, config.evaluation.num_eval_envs if evaluates else 0)
    checks.check_episodes(config, episodes, shift_of(env))
    unshifted = _unshifted(config, env, episodes, checkpoint)
    schedule = RunSchedule(config, done, episodes.env.shift, unshifted, loss_terms)
    plans = plan.make_plans(config, initial, training, episodes, loss_terms, unshifted)
    first_plan = plans[min(plans)]
    evaluator = None
    if evaluates and devices.leads:
        evaluator = _evaluator(config, plain, simulation, env, obs_spec)
    state = _first_state(config, initial, first_plan, key, devices.count)
    terms.check_terms(config, first_plan, state)

    task = config.task.record()
    task["episode_length"] = config.envs.episode_length
    task["action_repeat"] = config.envs.action_repeat
    env_details = resume.env_details(env, config)
    first_params = plain.params
    setting = {"device count": devices.count, "physics": engine}
    precision = name_of(config.networks.matmul_precision)
    facts = {"physics": physics, "device": str(devices), "precision": precision} | facts_of(env)
    if config.envs.disturbances:
        added = shift_of(trained_in).entries[len(shift_of(env).entries) :]
        kinds = ", ".join(entry.shift.kind for entry in added)
        facts["disturbances"] = kinds or "none that this env can have"
    if checkpoint:
        changed = resume.task_changed(checkpoint, task | env_details, not schedule.iterations)
        if changed:
            history.initial_return = history.initial_unshifted_return = None
            history.initial_success = None
        dropped = dropped_names(episodes)
        state, facts["resumed"] = resume.restored(checkpoint, state, setting, dropped, changed)
        first_params = checkpoint.state.restore("first_params", lora.merged(state.learner.params))
        initial.normalizer_origins = dict.fromkeys(state.normalizer.obs_keys, "the checkpoint")
    setup = Setup(
        config=config,
        devices=devices,
        schedule=schedule,
        initial=initial,
        plans=plans,
        evaluator=evaluator,
        first_params=local_copy(first_params),
        task=task,
        env_details=env_details,
        teacher=teacher,
        setting=setting,
        facts=facts,
        make_policy=_inference_fn(config, plain),
    )
    return setup, devices.put(state), history


def initialize(
    config: Config,
    factory: Factory | None,
    sources: list[WeightSource],
    env: Env,
    obs_spec: ObservationSpec,
) -> Initialization:
    """Makes the networks, loads the sources into them, and gives them their limits."""
    action_size = int(env.action_size)
    observer = observer_of(env)
    is_robot = observer is not None
    whole = whole_policy(sources)
    resumed = whole is not None and sources[-1].option == "resume"
    columns = None
    if config.networks.widen:
        columns = widen.columns_in(observer)
    else:
        check_graph_fits(sources, obs_spec, action_size)
    initial = make_networks(config, factory, whole, obs_spec, action_size, columns, resumed=resumed)
    if limits.clips_by_default(config, initial.networks, is_robot):
        initial.clipped_except = {key: [] for key in initial.normalizer.obs_keys}
    load_sources(initial, sources, config, obs_spec, columns)
    limits.limit_residual(initial, config, env, whole, is_robot=is_robot, resumed=resumed)
    limits.clip_observations(initial, whole if resumed else None)
    return initial


def _for_training(env: Env, config: Config) -> Env:
    """Returns the env with what only training has. Evaluations take it as it is."""
    if config.envs.disturbances:
        env = disturbed(env, IN_TRAINING)
    if config.objective.tracking_bonus:
        env = TrackingBonus(env, config.objective.tracking_bonus)
    return env


def _check_schedules(config: Config, step: int, loss_terms: dict[str, LossTerm]) -> None:
    """Refuses a schedule, of an option or of a term's weight, that is out of range at this step."""
    RunSchedule(config, step, terms=loss_terms).values_at(step)


def _normalizing_as_loaded(config: Config, sources: list[WeightSource]) -> Config:
    """Returns the config, normalizing as the policy of `init_from` did unless it says otherwise."""
    whole = whole_policy([source for source in sources if source.option == "init_from"])
    if not whole or "normalize_observations" in config.settings:
        return config
    # A clone has statistics of its own, so there the normalizer only serves the new critic.
    cloned = whole.description.kind == "base" and whole.weights.value is None
    return config.replace(normalize_observations=cloned or whole.description.normalize_observations)


def _unshifted(
    config: Config, env: Env, episodes: Episodes, checkpoint: Checkpoint | None
) -> Unshifted:
    """Returns the envs that train without the shift. A resumed run keeps those that it had."""
    can_be_undone = shift_of(env).entries and episodes.env.shift.entries
    share = config.envs.unshifted_share if can_be_undone else 0.0
    count = resume.unshifted_count(checkpoint, share, episodes.size) if checkpoint else None
    if count is None:
        return Unshifted.nearest(share, episodes.size)
    return Unshifted(share, episodes.size, count)


def simulation_of(config: Config, console: Console) -> Simulation:
    names = {field.name for field in dataclasses.fields(Simulation)} & vars(config.envs).keys()
    return Simulation(**{name: getattr(config.envs, name) for name in names}, announce=console.say)


def _first_state(
    config: Config, initial: Initialization, first: Plan, key: jax.Array, num_devices: int
) -> TrainState:
    """Returns the state of a new run, on the host."""
    optimizer = first.gradient_step.init(initial.params)
    rate = first.update.reference_rate
    return TrainState(
        learner=Learner(params=initial.params, optimizer=optimizer, learning_rate=np.float32(rate)),
        normalizer=initial.normalizer,
        key=key,
        env_state=unstarted(first.collect.episodes, num_devices),
        memory=first.collect.agent.initial_memory((config.sizes.num_envs,)),
        terms=terms.first_states(first.terms, initial.normalizer.statistics, initial.params),
    )


def _evaluator(
    config: Config,
    initial: Initialization,
    simulation: Simulation,
    env: Env,
    obs_spec: ObservationSpec,
) -> Evaluator:
    other, size = config.evaluation.eval_env, config.evaluation.num_eval_envs
    if other is not None:
        ours = shapes_in(obs_spec), env.action_size
        theirs = shapes_in(simulation.observation_shapes(other, size)), other.action_size
        if theirs != ours:
            raise UsageError(f"`eval_env`: its observations and actions are {theirs}, not {ours}")
        env = other
    networks = at_precision(initial.networks, config.networks.matmul_precision)
    return Evaluator(simulation, env, networks, size, config.sizes.seed)


def _inference_fn(config: Config, initial: Initialization) -> Callable[..., Any]:
    networks = at_precision(initial.networks, "auto")  # as `load_policy` multiplies
    policy = Policy.of(networks)
    objective = config.objective
    if policy.has_memory:
        return recurrent_inference_fn(policy, initial.description.observation_size)
    with_value = objective.bootstrap_on_timeout or objective.clipping_epsilon_value is not None
    with_value &= not initial.network("value").has_memory
    return make_inference_fn(networks, with_value, objective.use_distributional_critic)
