"""Brax's PPO and rejax's, with the options that flags of our `train` come to."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import ppo_freeze
from ppo_freeze.cli.flags import parse
from ppo_freeze.config.options import options_of
from ppo_freeze.config.run import Config
from ppo_freeze.config.train import TRAIN_GROUPS
from ppo_freeze.imports import quietly
from ppo_freeze.resolve.architecture import choose_factory
from ppo_freeze.resolve.run import resolve_finetune
from ppo_freeze.sim.simulation import Simulation
from ppo_freeze.sim.source import EnvSource
from ppo_freeze.training.loading import read_sources

with quietly():
    from brax.training.agents.ppo import train as ppo


def config_of(flags: list[str]) -> Config:
    """Returns what these flags of `train` and their recipe come to. It makes no env."""
    run: Any = ppo_freeze.finetune(**parse("train", flags), dry_run=True)
    return run.config


class Job:
    """The env of a `train` command, and its keywords for `ppo_freeze.train` or Brax's."""

    def __init__(self, flags: list[str]) -> None:
        given = parse("train", flags) | {"out": None, "check": False}
        self.env, config = resolve_finetune(given).start()
        self.steps_per_iteration = config.steps_per_iteration
        self._name = str(given["env"])
        values = config.values()
        chosen = config.settings.only(options_of(TRAIN_GROUPS)).without(["out"])
        self.keywords = {name: values[name] for name in chosen}
        if factory := choose_factory(config, read_sources(config)):
            self.keywords["network_factory"] = factory

    def train_ours(self, **changes: Any) -> Any:
        return ppo_freeze.train(self.env, **self.keywords | changes)

    def train_with_brax(self, **changes: Any) -> Any:
        """Brax's trainer calls `jax.device_put_replicated`, which jax 0.10 removed."""
        jax.device_put_replicated = _replicated
        if EnvSource(self._name).suite:
            from mujoco_playground._src.wrapper import wrap_for_brax_training

            changes["wrap_env_fn"] = wrap_for_brax_training
        return ppo.train(self.env, **self.keywords | changes)


class OnKernels:
    """One env on our fused physics, for another trainer to `vmap`."""

    def __init__(self, env: Any) -> None:
        simulation = Simulation(1, physics="fused")
        self._one = simulation.run(env, 1, jax.random.PRNGKey(0)).episodes.dynamics
        self.action_size, self.unwrapped = env.action_size, self

    def reset(self, rng: jax.Array) -> Any:
        return jax.tree.map(lambda x: x[0], self._one.reset([], rng[None]))

    def step(self, state: Any, action: jax.Array) -> Any:
        """Brax's wrappers add to `info` and `metrics`, and the kernel takes only the env's own."""
        own = state.replace(
            info={name: state.info[name] for name in self._one.state.info},
            metrics={name: state.metrics[name] for name in self._one.state.metrics},
        )
        own, action, steps = jax.tree.map(lambda x: x[None], (own, action, state.info["steps"]))
        following = jax.tree.map(lambda x: x[0], self._one.step(own, [], action, steps)[0])
        metrics = state.metrics | following.metrics
        return following.replace(info=state.info | following.info, metrics=metrics)


def brax_iterations(flags: list[str], tell: Callable[[int], None], count: int = 10_000) -> None:
    """Trains with no evaluation, and tells of the steps so far after each iteration."""
    job = Job(flags)
    job.train_with_brax(
        num_timesteps=count * job.steps_per_iteration,
        num_evals=count + 1,
        run_evals=False,
        policy_params_fn=lambda steps, *_: tell(int(steps)),
    )


def brax_return(flags: list[str]) -> float:
    """Returns what Brax's trainer scores at its end. It gets our kernel, to save time."""
    job = Job(flags)
    job.env = OnKernels(job.env)  # type: ignore[assignment]
    *_, metrics = job.train_with_brax(num_evals=1)
    return float(metrics["eval/episode_reward"])


def rejax_iterations(flags: list[str], tell: Callable[[int], None]) -> None:
    """As `brax_iterations`. rejax has one size for both networks, and takes only Brax's envs."""
    from rejax import PPO

    config = config_of(flags)
    values, stride = config.values(), config.steps_per_iteration
    trainer = PPO.create(
        env=f"brax/{values['env']}",
        env_params={"backend": values["backend"]},
        agent_kwargs={"hidden_layer_sizes": values["policy_hidden_layer_sizes"]},
        num_envs=values["num_envs"],
        num_steps=stride // values["num_envs"],
        num_minibatches=values["num_minibatches"],
        num_epochs=values["num_updates_per_batch"],
        learning_rate=values["learning_rate"],
        gamma=values["discounting"],
        normalize_observations=values["normalize_observations"],
    )
    state = jax.jit(trainer.init_state)(jax.random.PRNGKey(0))
    iterate = jax.jit(trainer.train_iteration)
    for count in itertools.count(1):
        state = jax.block_until_ready(iterate(state))
        tell(count * stride)


def _replicated(x: Any, devices: Sequence[Any]) -> Any:
    sharding = NamedSharding(Mesh(np.array(devices), ("copies",)), PartitionSpec("copies"))
    return jax.tree.map(lambda leaf: jax.device_put(np.stack([leaf] * len(devices)), sharding), x)
