import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from brax.training.agents.ppo.losses import PPONetworkParams as BraxParams
from flax.core import FrozenDict, freeze
from flax.traverse_util import path_aware_map
from toy import same

from ppo_freeze import GradientStep, PPONetworkParams

MODULES = {"Encoder_0": "zero", "BCModel_0": "zero", "ResidualPolicy_0": "adam"}
VARIABLES, CRITIC = {"params": MODULES}, {"params": {"hidden_0": "adam"}}
FROZEN = ["policy/BCModel_0", "policy/Encoder_0"]


def weights(container=dict):
    policy = {name: {"kernel": jnp.array([3.0, 4.0])} for name in MODULES}
    policy = {"params": policy, "batch_stats": {"Encoder_0": {"mean": jnp.ones(2)}}}
    value = {"params": {"hidden_0": {"kernel": jnp.ones(2)}}}
    return PPONetworkParams(container(policy), container(value))


def loss(params, factor=1.0):
    return factor * sum(jnp.sum(x**2) / 2 for x in jax.tree.leaves(params))


def labelled(labels):
    return optax.multi_transform({"adam": optax.adamw(0.1), "zero": optax.set_to_zero()}, labels)


def sam(**options):
    uphill = optax.chain(optax.contrib.normalize(), optax.sgd(0.5))
    return optax.contrib.sam(optax.sgd(0.1), uphill, **options)


def on_plateau():
    return optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau(0.5, 1, rtol=0.9))


def matrices(tree):
    return path_aware_map(lambda _, x: x.ndim > 1, tree)


def moved(step, params):
    new, _, _ = jax.jit(lambda p: step(loss, p, step.init(p)))(params)
    assert jax.tree.structure(new) == jax.tree.structure(params)
    assert same(new.policy["batch_stats"], params.policy["batch_stats"])
    old = {**params.policy["params"], **params.value["params"]}
    new = {**new.policy["params"], **new.value["params"]}
    return {name for name in old if not same(old[name], new[name])}


def by_path(tree):
    def label(path, _):
        return "zero" if any(x in str(path) for x in ("Encoder_0", "BCModel_0")) else "adam"

    return jax.tree.map_with_path(label, tree)


@pytest.mark.parametrize("container", [dict, freeze])
@pytest.mark.parametrize(
    "labels",
    [
        MODULES,
        FrozenDict(MODULES),
        VARIABLES,
        freeze(VARIABLES),
        {"policy": VARIABLES, "value": "adam"},
        {"policy": MODULES, "value": "adam"},
        freeze({"policy": VARIABLES, "value": CRITIC}),
        PPONetworkParams(VARIABLES, CRITIC),
        PPONetworkParams(freeze(VARIABLES), "adam"),
        BraxParams(VARIABLES, "adam"),
        by_path,
        lambda params: PPONetworkParams(by_path(params.policy), "adam"),
    ],
)
def test_every_form_of_labels_freezes_the_same_modules(labels, container):
    params = weights(container)
    step = GradientStep(labelled(labels), params, fallback=optax.adam(0.1))
    assert step.frozen == FROZEN
    assert moved(step, params) == {"ResidualPolicy_0", "hidden_0"}


def test_labels_and_names_combine():
    step = GradientStep(
        labelled({**MODULES, "BCModel_0": "adam"}), weights(), freeze="value", fallback=None
    )
    assert moved(step, weights()) == {"BCModel_0", "ResidualPolicy_0"}


def test_a_label_function_gets_the_view_that_is_named():
    def labels(modules):
        return {name: "adam" if name.startswith("Res") else "zero" for name in modules}

    step = GradientStep(labelled(labels), weights(), view="modules", fallback=optax.sgd(1))
    assert step.frozen == FROZEN


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adamw(0.1, weight_decay=0.5),
        optax.lamb(0.1),
        optax.lion(0.1),
        optax.adafactor(0.1),
        optax.noisy_sgd(0.1, key=0),
        optax.MultiSteps(optax.adamw(0.1), 1),
        optax.apply_if_finite(optax.adamw(0.1), 3),
        optax.inject_hyperparams(optax.adamw)(0.1),
        optax.chain(optax.adam(0.1), optax.contrib.reduce_on_plateau()),
    ],
)
def test_frozen_weights_survive_any_optimizer(optimizer):
    step = GradientStep(optimizer, weights(), freeze=["Encoder_0", "BCModel_0"])
    assert moved(step, weights()) == {"ResidualPolicy_0", "hidden_0"}


@pytest.mark.parametrize(
    ("optimizer", "extra"),
    [
        (optax.MultiSteps(on_plateau(), 2), "value"),
        (optax.MultiSteps(on_plateau(), 2).gradient_transformation(), "value"),
        (sam(), None),
        (optax.MultiSteps(sam(), 2), None),
        (optax.chain(optax.clip(9.0), sam(opaque_mode=True)), "grad_fn"),
        (optax.adamw(0.1, weight_decay=0.5, mask=matrices), None),
    ],
)
def test_steps_beside_a_frozen_module_are_those_of_plain_optax(optimizer, extra):
    head = {"kernel": jnp.array([[3.0, 4.0]]), "bias": jnp.array([1.0])}
    params = {"Encoder_0": head, "Head_0": head}
    step = GradientStep(optimizer, params, freeze="Encoder_0")

    def plain(_, carry):
        head, state = carry
        extras = {"value": loss((head, params["Encoder_0"])), "grad_fn": lambda x, _: x}
        extras = {name: x for name, x in extras.items() if name == extra}
        updates, state = optimizer.update(jax.grad(loss)(head), state, head, **extras)
        return optax.apply_updates(head, updates), state

    wanted, its_state = jax.lax.fori_loop(0, 6, plain, (head, optimizer.init(head)))
    new, state = jax.lax.fori_loop(
        0, 6, lambda _, carry: step(loss, *carry)[:2], (params, step.init(params))
    )
    assert same(new["Encoder_0"], head)
    assert optax.tree.allclose(new["Head_0"], wanted, rtol=1e-5)
    assert optax.tree.size(state.opt_state) == optax.tree.size(its_state)


def test_a_mask_function_fits_beside_labels_that_freeze():
    decay = optax.add_decayed_weights(0.1, mask=matrices)
    step = GradientStep(optax.chain(decay, labelled(MODULES)), weights(), fallback=optax.sgd(1))
    assert step.frozen == FROZEN
    assert moved(step, weights()) == {"ResidualPolicy_0", "hidden_0"}


def test_frozen_weights_have_no_state_and_no_share_of_the_clipping_norm():
    params = {"Encoder_0": jnp.full(100, 9.0), "Head_0": jnp.array([3.0, 4.0])}
    step = GradientStep(optax.sgd(1.0, momentum=0.9), params, freeze="Encoder_0", max_grad_norm=1)
    new, state, metrics = step(loss, params, step.init(params))
    np.testing.assert_allclose(new["Head_0"], [3 - 0.6, 4 - 0.8], rtol=1e-6)
    assert [x.size for x in jax.tree.leaves(state.opt_state)] == [2]
    assert (metrics["grad_norm"], metrics["grad_norm/Head_0"]) == (5, 5)
    assert metrics["weight_norm/Head_0"] == pytest.approx(4)


@pytest.mark.parametrize("factor", [np.nan, np.inf])
def test_a_step_that_is_not_finite_is_skipped_and_counted(factor):
    step, params = GradientStep(optax.adam(0.1), weights()), weights()
    first = step.init(params)
    new, state, metrics = step(loss, params, first, factor)
    assert same((new, state.opt_state), (params, first.opt_state))
    new, state, _ = step(loss, new, state)
    assert (state.steps, state.skipped, metrics["skipped"]) == (2, 1, 1)
    assert not same(new, params)


def test_labels_that_fit_nothing_get_a_tree_to_paste_and_no_arrays():
    with pytest.raises(ValueError, match="fit no view") as caught:
        GradientStep(labelled({"Encoder": "zero", "Residual": "adam"}), weights())
    message = str(caught.value)
    assert len(message) < 400
    assert "Array" not in message
    pasted = json.loads(message.splitlines()[-1])
    optimizer = optax.multi_transform({"train": optax.sgd(1)}, pasted)
    assert GradientStep(optimizer, weights(), fallback=optax.sgd(1)).frozen == []


def removed_function(updates, state, params):
    return jax.tree_map(lambda x: x, updates), state


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (optax.adam, r"Call it: adam\(3e-4\)"),
        ("adam", "expected an optax"),
        (3e-4, "expected an optax"),
        (optax.masked(optax.adam(1), {k: x == "adam" for k, x in MODULES.items()}), "raw gradient"),
        (optax.GradientTransformation(lambda _: (), removed_function), "tree_map"),
        (optax.lbfgs(), "line search"),
        (optax.chain(optax.sgd(1), optax.scale_by_backtracking_linesearch(3)), "line search"),
        (optax.lookahead(optax.sgd(1), 2, 0.5), "since lookahead"),
        (optax.contrib.sophia(0.1), "since sophia"),
        (optax.contrib.dpsgd(0.1, 1.0, 1.0, 0), "since dpsgd"),
        (optax.set_to_zero(), "everything is frozen"),
    ],
)
def test_a_mistaken_optimizer_is_named(optimizer, message):
    with pytest.raises(ValueError, match=message):
        GradientStep(optimizer, weights(), fallback=optax.sgd(1))
