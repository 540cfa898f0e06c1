"""Networks written with flax's nnx."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toy
from brax.training.networks import FeedForwardNetwork
from flax import nnx

import ppo_freeze

OBS = np.random.default_rng(0).normal(size=(16, 4)).astype(np.float32)


class Policy(nnx.Module):
    def __init__(self, training, rngs):
        self.front, self.head = nnx.Linear(4, 8, rngs=rngs), nnx.Linear(8, 4, rngs=rngs)
        self.norm = nnx.BatchNorm(8, use_running_average=not training, rngs=rngs)
        self.drop = nnx.Dropout(0.1, deterministic=not training, rngs=rngs)

    def __call__(self, obs):
        return self.head(self.drop(self.norm(self.front(obs))))


def networks(*args, training, **options):
    graph = nnx.graphdef(Policy(training, nnx.Rngs(0)))
    policy = FeedForwardNetwork(
        lambda key: nnx.state(Policy(training, nnx.Rngs(key))),
        lambda _, state, obs: nnx.merge(graph, state)(obs),
    )
    return toy.SMALL(*args, **options).replace(policy_network=policy)


def test_only_parameters_reach_the_optimizer():
    old = Policy(False, nnx.Rngs(0))
    step = ppo_freeze.GradientStep(optax.adamw(0.1), old)
    new, state, _ = jax.jit(lambda x: step(lambda x: jnp.sum(x(OBS)), x, step.init(x)))(old)
    assert optax.tree.size(state.opt_state[0].mu) == optax.tree.size(nnx.state(old, nnx.Param))
    assert toy.same(nnx.state(new, nnx.BatchStat), nnx.state(old, nnx.BatchStat))
    assert not toy.same(new.norm.scale, old.norm.scale)


@pytest.mark.filterwarnings("ignore:.*initial weights stay")
@pytest.mark.slow
def test_batch_norm_and_dropout_train_save_and_resume(tmp_path):
    factory = functools.partial(networks, training=True)
    options = {"network_factory": factory, "freeze": "front", "run_evals": False}
    make_policy, whole, _ = toy.train(2, **options)
    toy.train(1, out=tmp_path, **options)
    _, resumed, _ = toy.train(2, resume=tmp_path, **options)
    assert jax.tree.all(jax.tree.map(lambda a, b: (a == b).all(), resumed[1], whole[1]))
    assert (whole[1]["norm"]["var"][...] == 1).all()
    assert (whole[1]["norm"]["scale"][...] != 1).all()
    wanted, _ = make_policy(whole, deterministic=True)(OBS, jax.random.key(0))
    loaded = ppo_freeze.load_policy(tmp_path, network_factory=factory)
    np.testing.assert_allclose(loaded(OBS), wanted, atol=1e-5)
