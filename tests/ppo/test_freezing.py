"""Frozen means: the same function of the raw observation, at no cost."""

import contextlib
import functools

import jax
import numpy as np
import optax
import pytest
import toy
from brax.training.acme.running_statistics import normalize
from onnx_files import playground_policy, save

import ppo_freeze
from ppo_freeze.params.tree import keep
from ppo_freeze.ppo.state import AXIS
from ppo_freeze.ppo.update import update

BASE = ["Encoder_0", "BCModel_0"]
LABELS = {"Encoder_0": "zero", "BCModel_0": "zero", "ResidualPolicy_0": "adam"}
OBS = np.random.default_rng(0).normal(size=(16, 4)).astype(np.float32)


def labelled(labels):
    return optax.multi_transform({"adam": optax.adamw(1e-2), "zero": optax.set_to_zero()}, labels)


@pytest.fixture(scope="module")
def pretrained():
    normalizer, policy, value = toy.train(2, network_factory=toy.own_networks, run_evals=False)[1]
    statistics = jax.tree.map(lambda x: x + 0.5, policy["batch_stats"])
    return normalizer, {**policy, "batch_stats": statistics}, value


def base_output(params):
    _, seen = toy.OwnPolicy(8).apply(params[1], normalize(OBS, params[0]), mutable="intermediates")
    return seen["intermediates"]["base"]


@pytest.mark.parametrize(
    "how",
    [
        {"optimizer": optax.adamw(1e-2, weight_decay=0.1), "freeze": BASE},
        {"optimizer": labelled(ppo_freeze.PPONetworkParams({"params": LABELS}, "adam"))},
        {"optimizer": optax.MultiSteps(labelled(LABELS), 2)},
    ],
)
def test_a_frozen_module_computes_the_same_after_training(pretrained, how):
    env = toy.Point(gain=1.0)  # its observations spread wider, which would move a normalizer
    _, after, _ = toy.train(
        3, env, network_factory=toy.own_networks, restore_params=pretrained, run_evals=False, **how
    )
    assert toy.same(base_output(after), base_output(pretrained))
    assert toy.same(after[1]["batch_stats"], pretrained[1]["batch_stats"])
    for name, label in LABELS.items():
        assert toy.same(after[1]["params"][name], pretrained[1]["params"][name]) == (
            label == "zero"
        )
    assert not toy.same(after[2], pretrained[2])


@pytest.mark.slow
def test_the_held_normalizer_can_be_let_go(pretrained):
    options = {"restore_params": pretrained, "freeze": BASE, "hold_normalizer": False}
    _, after, _ = toy.train(2, network_factory=toy.own_networks, run_evals=False, **options)
    assert not toy.same(base_output(after), base_output(pretrained))


@pytest.mark.slow
def test_keys_that_only_the_critic_reads_keep_updating_and_never_change_an_action():
    env = toy.Point(privileged=True)
    options = {"network_factory": functools.partial(toy.SMALL, value_obs_key="secret")}
    _, before, _ = toy.train(1, env, run_evals=False, **options)
    make_policy, after, _ = toy.train(
        2, env, restore_params=before, freeze="policy/hidden_0", run_evals=False, **options
    )
    assert toy.same(after[0].mean["state"], before[0].mean["state"])
    assert not toy.same(after[0].mean["secret"], before[0].mean["secret"])
    act = functools.partial(make_policy(after), key_sample=jax.random.PRNGKey(0))
    actions = [act({"state": OBS, "secret": np.full((16, 2), x)})[0] for x in (0.0, 9.0)]
    assert toy.same(*actions)


def update_flops(width, **how):
    """Of one gradient step as the trainer compiles it, and the size of the optimizer's state."""
    factory = functools.partial(toy.own_networks, width=width)
    with (
        pytest.warns(UserWarning, match="initial weights stay") if how else contextlib.nullcontext()
    ):
        seed = toy.ready(network_factory=factory, max_grad_norm=1.0, **how)
    plan, state = seed.plan, jax.device_get(seed.state)
    key, inputs = state.key, toy.update_inputs(seed)
    batch = jax.eval_shape(plan.collect, *toy.collecting(seed))[1]

    def one_update(learner, batch):
        step = jax.vmap(lambda _: update(learner, batch, key, inputs), axis_name=AXIS)
        return step(np.zeros(1))

    # Frozen weights are left out of the result, where they would count as copies.
    def trained(learner, batch):
        return keep(one_update(learner, batch)[0].params, plan.gradient_step.trainable)

    flops = jax.jit(trained).lower(state.learner, batch).compile().cost_analysis()["flops"]
    return flops, sum(np.size(x) for x in jax.tree.leaves(state.learner.optimizer))


@pytest.mark.parametrize(
    "how", [{"freeze": BASE}, pytest.param({"optimizer": labelled(LABELS)}, marks=pytest.mark.slow)]
)
def test_the_size_of_a_frozen_module_does_not_show_in_the_update(how):
    small, large = update_flops(8, **how), update_flops(256, **how)
    assert large == small


def test_the_size_of_a_trained_module_does():
    small, large = update_flops(8), update_flops(256)
    assert large[0] > 10 * small[0]
    assert large[1] > 10 * small[1]


def test_a_run_in_which_only_the_noise_would_train_is_refused(tmp_path):
    file = save(playground_policy(), tmp_path / "p.onnx")
    imported = {"init_from": file, "network_factory": None}
    with pytest.raises(ValueError, match=r"only policy/Noise_0 would train(.|\n)*as `base`"):
        toy.ready(freeze=["Encoder_0", "BCModel_0"], **imported)
    toy.ready(freeze=["Encoder_0"], unfreeze={"BCModel_0": 1}, iterations=2, **imported)
    normal = functools.partial(toy.SMALL, distribution_type="normal")
    first = toy.train(0, network_factory=normal)[1]
    with pytest.raises(ValueError, match="only policy/std_param would train"):
        toy.ready(network_factory=normal, restore_params=first, freeze=["MLP_0", "Dense_0"])
