"""A pixel task with a network of its own, whose pretrained convolutional encoder stays frozen.

    ppo-freeze train --env envs/beacon.py:Beacon

A dot must reach a beacon, and the policy sees only a picture of the two. The encoder was trained
with the controls straight. Now they are turned by 90 degrees, and a new head has to learn them.
This is how the encoder was made:

    ppo-freeze train --env envs/beacon.py:Beacon --env-args turn=0 --init-from none \\
        --freeze none --learning-rate 3e-3 --num-timesteps 300k --out runs/beacon
    cp -r runs/beacon/checkpoints/LAST_STEP/policy envs/beacon_pretrained
"""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from brax.envs.base import State
from brax.training import distribution, networks
from brax.training.agents.ppo.networks import PPONetworks
from flax import linen as nn

SIZE = 12  # pixels
CAMERA = "pixels/top"  # the trainer doesn't normalize what is named pixels/...


class Beacon:
    action_size = 2
    recipe: ClassVar = {
        "num_timesteps": 100_000,
        "episode_length": 32,
        "num_envs": 256,
        "batch_size": 32,
        "unroll_length": 8,
        "discounting": 0.9,
        "learning_rate": 1e-3,
        "reward_scaling": 1.0,
        "network_factory": "beacon.py:make_networks",
        "init_from": "beacon_pretrained:Encoder_0",
        "freeze": "Encoder_0",
    }

    def __init__(self, turn: float = 90) -> None:
        cos, sin = jnp.cos(jnp.radians(turn)), jnp.sin(jnp.radians(turn))
        self._controls = 0.15 * jnp.array([[cos, -sin], [sin, cos]])

    def reset(self, rng: jax.Array) -> State:
        places = jax.random.uniform(rng, (2, 2), minval=-0.8, maxval=0.8)  # the dot, the beacon
        return State(places, self._observe(places), jnp.zeros(()), jnp.zeros(()))

    def step(self, state: State, action: jax.Array) -> State:
        places = jnp.clip(state.pipeline_state.at[0].add(self._controls @ action), -1, 1)
        reward = jnp.exp(-3 * jnp.linalg.norm(places[0] - places[1]))
        return state.replace(pipeline_state=places, obs=self._observe(places), reward=reward)

    def _observe(self, places: jax.Array) -> dict[str, jax.Array]:
        squared = jnp.sum((_grid(SIZE)[:, :, None] - places) ** 2, axis=-1)
        return {CAMERA: jnp.exp(-squared / 0.05), "state": places.ravel()}


class Encoder(nn.Module):
    """An image to keypoints: where each of the last convolution's channels is brightest."""

    @nn.compact
    def __call__(self, image: jax.Array) -> jax.Array:
        maps = nn.Conv(8, (1, 1))(nn.relu(nn.Conv(8, (3, 3), strides=2)(image)))
        attention = nn.softmax(10 * maps, axis=(-3, -2))
        keypoints = jnp.einsum("...hwc,hwx->...cx", attention, _grid(SIZE // 2))
        return keypoints.reshape(*image.shape[:-3], -1)


class Policy(nn.Module):
    """Flax names the two parts Encoder_0 and MLP_0, which is what --freeze goes by."""

    outputs: int

    @nn.compact
    def __call__(self, image: jax.Array) -> jax.Array:
        return networks.MLP([64, 64, self.outputs], activation=nn.swish)(Encoder()(image))


def make_networks(
    observation_size: dict[str, tuple[int, ...]],
    action_size: int,
    preprocess_observations_fn: Callable[..., Any],
) -> PPONetworks:
    """The policy reads the picture. The critic, which only training needs, reads the positions."""
    actions = distribution.NormalTanhDistribution(action_size)
    module = Policy(actions.param_size)
    policy = networks.FeedForwardNetwork(
        init=lambda key: module.init(key, jnp.zeros((1, *observation_size[CAMERA]))),
        apply=lambda normalizer, variables, obs: module.apply(variables, obs[CAMERA]),
    )
    critic = networks.make_value_network(observation_size, preprocess_observations_fn, (64, 64))
    return PPONetworks(policy, critic, actions)


def _grid(size: int) -> jax.Array:
    """[height, width, 2]: each pixel's place, from -1 to 1."""
    axis = jnp.linspace(-1, 1, size)
    return jnp.stack(jnp.meshgrid(axis, axis, indexing="ij"), axis=-1)
