"""How far one gradient step moves each module."""

from unittest import mock

import jax
import numpy as np
import optax
import pytest
import toy
from toy import STRIDE

from ppo_freeze.ppo.state import AXIS
from ppo_freeze.ppo.update import update

pytestmark = pytest.mark.filterwarnings("ignore::ppo_freeze.errors.UsageWarning")
LAYERS = [(root, name) for root in ("policy", "value") for name in ("hidden_0", "hidden_1")]


def unit_slope(params, *_):
    return optax.tree.sum(params), {}


def step_sizes(at=0, **options):
    """For each layer, the size of the trainer's update at a step, where every gradient is 1."""
    seed = toy.ready(iterations=4, **options)
    seed.history.env_steps = at
    toy.runner(seed).unfreeze()
    inputs = toy.update_inputs(seed, at)
    old = jax.device_get(seed.state.learner)
    old = old._replace(learning_rate=inputs.scheduled.coefficients.learning_rate)
    step = jax.vmap(lambda _: update(old, None, None, inputs)[0].params, axis_name=AXIS)
    with mock.patch("ppo_freeze.ppo.update.Loss", lambda *_: unit_slope):
        change = optax.tree.sub(old.params, jax.jit(step)(np.zeros(1)))
    return [float(getattr(change, root)["params"][name]["bias"].mean()) for root, name in LAYERS]


OWN = {"module_learning_rates": {"value": 0.01, "policy/hidden_1": 0.002}}
LABELLED = optax.multi_transform({"all": optax.sgd(0.5)}, {"hidden_0": "all", "hidden_1": "all"})


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({"learning_rate": 0.0, **OWN}, [0, 0.002, 0.01, 0.01]),
        ({"learning_rate": lambda _: 0.0, **OWN}, [0, 0.002, 0.01, 0.01]),
        ({"learning_rate": 0.0, "optimizer": optax.sgd(0.01), **OWN}, [0, 0.002, 0.01, 0.01]),
        ({"learning_rate": 0.0, "optimizer": LABELLED}, [0.5, 0.5, 0, 0]),
        (
            {"learning_rate": [(0, 0.0), (2 * STRIDE, 0.1)], "at": STRIDE, **OWN},
            [0.05, 0.001, 0.005, 0.005],
        ),
    ],
)
def test_a_learning_rate_of_zero_stops_nothing_that_has_its_own(options, sizes):
    assert step_sizes(**options) == pytest.approx(sizes, rel=1e-3)


def test_an_adaptive_rate_cannot_start_at_zero():
    with pytest.raises(ValueError, match="can't start at 0"):
        toy.ready(learning_rate=0.0, learning_rate_schedule="ADAPTIVE_KL")


EASED = 0.1 * np.sqrt(1 - 0.999)
SGD_POLICY = optax.multi_transform({"a": optax.sgd(0.1)}, {"hidden_0": "a", "hidden_1": "a"})


@pytest.mark.parametrize(
    ("optimizer", "unfreeze", "sizes"),
    [
        (optax.sgd(0.1, momentum=0.9), {"hidden_0": STRIDE}, [0.1] * 4),
        (SGD_POLICY, {"hidden_0": STRIDE}, [0.1, 0.1, EASED, 0.1]),
        (None, {"hidden_0": STRIDE, "policy": STRIDE}, [EASED, EASED, EASED, 0.1]),
        (None, {"hidden_0": STRIDE, "policy": 0}, [0.1, 0.1, EASED, 0.1]),
        (None, {"hidden_0": STRIDE, "policy": 2 * STRIDE}, [EASED, 0, EASED, 0.1]),
    ],
)
def test_only_adam_is_eased_after_unfreezing_and_only_once(optimizer, unfreeze, sizes):
    options = {"optimizer": optimizer, "unfreeze": unfreeze, "learning_rate": 0.1}
    assert step_sizes(STRIDE, **options) == pytest.approx(sizes, rel=1e-3)


def sam(**options):
    return optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.5), **options)


def test_sam_takes_a_schedule_only_in_its_opaque_mode():
    options = {"at": STRIDE, "learning_rate": [(0, 0.1), (2 * STRIDE, 0.0)]}
    assert step_sizes(optimizer=sam(opaque_mode=True), **options) == pytest.approx([0.05] * 4)
    with pytest.raises(ValueError, match="opaque_mode=True"):
        step_sizes(optimizer=sam(), **options)
