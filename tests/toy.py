"""A tiny analytic env, small networks and quick options, which most tests share."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
from brax.envs.base import State
from brax.training import distribution, networks
from brax.training.agents.ppo.networks import PPONetworks, make_ppo_networks
from flax import linen as nn

import ppo_freeze
from ppo_freeze.config.run import Config
from ppo_freeze.console import Console
from ppo_freeze.ppo.iteration import iterate_seeds
from ppo_freeze.ppo.update import UpdateInputs
from ppo_freeze.resolve.run import resolve_finetune
from ppo_freeze.sim.episodes import unpack
from ppo_freeze.training.loading import read_sources
from ppo_freeze.training.recorder import Recorder
from ppo_freeze.training.runner import Runner, Seed
from ppo_freeze.training.setup import set_up, simulation_of

SMALL = functools.partial(
    make_ppo_networks, policy_hidden_layer_sizes=(16,), value_hidden_layer_sizes=(16,)
)
QUICK = {
    "episode_length": 10,
    "num_envs": 16,
    "batch_size": 8,
    "num_minibatches": 2,
    "unroll_length": 8,
    "learning_rate": 3e-3,
    "discounting": 0.5,
    "normalize_observations": True,
    "num_eval_envs": 32,
}
STRIDE = 8 * 2 * 8


class Point:
    """A point on a plane that is paid for being near the origin.

    Observations are the position, off-centre and off-scale so that a normalizer matters, twice
    over. A share `nan_rate` of episodes goes NaN at step `nan_at`.
    """

    action_size = 2
    recipe = {  # noqa: RUF012
        **QUICK,
        "num_timesteps": 4 * STRIDE,
        "policy_hidden_layer_sizes": (16,),
        "value_hidden_layer_sizes": (16,),
        "num_evals": 3,
    }

    def __init__(self, privileged=False, nan_rate=0.0, nan_at=3, gain=0.3):
        self.privileged, self.nan_rate, self.nan_at, self.gain = privileged, nan_rate, nan_at, gain

    def reset(self, rng):
        place_key, nan_key = jax.random.split(rng)
        place = jax.random.uniform(place_key, (2,), minval=-1, maxval=1)
        info = {"count": jnp.zeros(()), "doomed": jax.random.uniform(nan_key) < self.nan_rate}
        return State(place, self._obs(place), jnp.zeros(()), jnp.zeros(()), {}, info)

    def step(self, state, action):
        count = state.info["count"] + 1
        place = jnp.clip(state.pipeline_state + self.gain * action, -1, 1)
        place = jnp.where(state.info["doomed"] & (count >= self.nan_at), jnp.nan, place)
        return state.replace(
            pipeline_state=place,
            obs=self._obs(place),
            reward=1 - jnp.linalg.norm(place),
            info={**state.info, "count": count},
        )

    def _obs(self, place):
        obs = jnp.concatenate([place, 5 + 10 * place])
        return {"state": obs, "secret": 3 + place**2} if self.privileged else obs


class Encoder(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=True)(nn.Dense(self.width)(x))
        return nn.tanh(nn.Dense(self.width)(nn.tanh(x)))


class BCModel(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(4)(x)


class ResidualPolicy(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(4)(x)


class OwnPolicy(nn.Module):
    """As a user would write it: a shared normalizer in front, and `batch_stats` inside."""

    width: int

    @nn.compact
    def __call__(self, obs):
        base = BCModel()(Encoder(self.width)(obs))
        self.sow("intermediates", "base", base)
        return base + ResidualPolicy()(obs)


def own_networks(observation_size, action_size, preprocess_observations_fn, width=8):
    module, preprocess = OwnPolicy(width), preprocess_observations_fn
    policy = networks.FeedForwardNetwork(
        lambda key: module.init(key, jnp.zeros((1, 4))),
        lambda normalizer, variables, obs: module.apply(variables, preprocess(obs, normalizer)),
    )
    critic = networks.make_value_network(observation_size, preprocess, (8,))
    return PPONetworks(policy, critic, distribution.NormalTanhDistribution(action_size))


def options(**changes):
    return {**QUICK, "network_factory": SMALL, "verbose": False, **changes}


def train(iterations, env=None, **changes):
    """Evaluates only if an option speaks of that, since it is one more program to compile."""
    if not changes.keys() & {"num_evals", "eval_env", "deterministic_eval", "resume"}:
        changes.setdefault("run_evals", False)
    return ppo_freeze.train(env or Point(), iterations * STRIDE, **options(**changes))


def ready(env=None, iterations=1, **changes):
    """One seed of a run, set up but not compiled."""
    config = Config.of(options(num_timesteps=iterations * STRIDE, run_evals=False, **changes))
    sources, simulation = read_sources(config), simulation_of(config, Console(False))
    made = set_up(
        env or Point(), config, config.networks.network_factory, sources, None, simulation
    )
    return Seed(*made, Recorder(config, None, True))


def resolved(**keywords):
    """Each option that `finetune` would have with these keywords, with text not yet loaded."""
    return dict(resolve_finetune(keywords).config.settings)


def runner(*seeds):
    return Runner(iterate_seeds, seeds, Console(False))


def compiled(seed):
    made = runner(seed)
    made.compile()
    return made


def collecting(seed):
    """The arguments with which its plan would collect the next batch."""
    state = jax.tree.map(np.array, seed.state)
    envs = unpack(state.env_state, seed.plan.collect.episodes)
    return state.normalizer.statistics, state.learner.params, envs, state.memory, state.key


def update_inputs(seed, step=0):
    """What the gradient steps of the iteration at `step` would share."""
    state = jax.device_get(seed.state)
    scheduled = seed.setup.schedule.values_at(step)
    return UpdateInputs(state.normalizer.statistics, state.terms, scheduled, None, seed.plan)


def same(a, b):
    """Whether two trees hold the same bits."""
    pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
    return all(np.array_equal(x, y) for x, y in pairs)


def rows(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def summary(run):
    return json.loads((run / "summary.json").read_text())
