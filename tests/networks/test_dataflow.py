"""Freezing the front of a network changes nothing that it computes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toy
from brax.training.networks import FeedForwardNetwork
from flax import linen as nn

OBS = np.random.default_rng(0).normal(size=(16, 4)).astype(np.float32)
BETWEEN = {
    "batch norm": lambda x: nn.BatchNorm(use_running_average=False)(x),
    "faint mean": lambda x: x - 1e-3 * x.mean(axis=0),
    "roll": lambda x: jnp.roll(x, 1, axis=0),
    "attention": lambda x: nn.softmax(x @ x.T) @ x,
    "dropout": lambda x: nn.Dropout(0.5, deterministic=False)(x, rng=jax.random.key(0)),
    "layer norm": lambda x: nn.LayerNorm()(x),
}


class Policy(nn.Module):
    between: str

    @nn.compact
    def __call__(self, obs):
        x = BETWEEN[self.between](nn.Dense(8)(obs))
        return nn.Dense(4, kernel_init=nn.initializers.zeros, name="head")(x)


def networks(*args, between, **options):
    module = Policy(between)
    policy = FeedForwardNetwork(
        lambda key: module.init(key, OBS),
        lambda _, variables, obs: module.apply(variables, obs, mutable="batch_stats")[0],
    )
    return toy.SMALL(*args, **options).replace(policy_network=policy)


@pytest.mark.parametrize("between", BETWEEN)
@pytest.mark.filterwarnings("ignore:.*initial weights stay")
@pytest.mark.slow
def test_a_frozen_front_computes_what_the_whole_network_does(between):
    factory = functools.partial(networks, between=between)
    seed = toy.ready(network_factory=factory, freeze="Dense_0")
    agent, start = seed.plan.collect.agent, seed.setup.initial
    params = jax.tree.map(lambda x: x + 0.5, start.params)
    inputs, _ = jax.jit(agent.inputs)(
        start.normalizer.statistics, params, OBS, agent.initial_memory((16,))
    )
    wanted = start.networks.policy_network.apply(None, params.policy, OBS)
    logits, _ = jax.jit(agent.logits)(start.normalizer.statistics, params, inputs, ())
    np.testing.assert_allclose(logits, wanted, atol=1e-4)
    assert (inputs.policy is not None) == (between == "layer norm")
