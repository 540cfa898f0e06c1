"""Warm-up, KL limits, staged unfreezing and pruning, on a residual over the toy's policy."""

import functools
import itertools
import tomllib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toy
from toy import STRIDE

import ppo_freeze
from ppo_freeze.optim.stages import make_stages
from ppo_freeze.store.policy import read_policy

BASE = ["Encoder_0", "BCModel_0"]
OBS = np.random.default_rng(0).normal(size=(64, 4)).astype(np.float32)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    toy.train(10, out=folder, run_evals=False)
    return folder


@pytest.fixture(scope="module")
def residual(base):
    sizes = {"policy_hidden_layer_sizes": (20,), "value_hidden_layer_sizes": (8,)}
    factory = functools.partial(ppo_freeze.make_residual_networks, base=base, **sizes)
    return {"network_factory": factory, "freeze": BASE}


def history(iterations, **options):
    """The params before the first iteration and after each, and each one's metrics."""
    seen, metrics = [], []
    toy.train(
        iterations,
        num_evals=iterations + 1,
        run_evals=False,
        policy_params_fn=lambda step, _, params: seen.append(params),
        progress_fn=lambda step, row: metrics.append(row),
        **options,
    )
    return seen, metrics


def changes(seen, pick):
    return [not toy.same(pick(a), pick(b)) for a, b in itertools.pairwise(seen)]


def module(name):
    return lambda params: params[1]["params"][name]


def test_only_the_critic_changes_during_warm_up(base):
    seen, metrics = history(
        4,
        restore_checkpoint_path=base,
        critic_warmup_iterations=2,
        hold_normalizer=False,
        optimizer=optax.adamw(3e-3, weight_decay=0.5),
        learning_rate_schedule="ADAPTIVE_KL",
        post_update_fn=lambda params, _: optax.tree.scale(0.99, params),
    )
    assert changes(seen, lambda params: params[1]) == [False, False, True, True]
    assert changes(seen, lambda params: params[0]) == [False, False, True, True]
    assert changes(seen, lambda params: params[2]) == [True] * 4
    assert metrics[1]["training/learning_rate"] == pytest.approx(3e-3)


@pytest.mark.slow
def test_a_fresh_normalizer_is_primed_before_warm_up(residual):
    seen, _ = history(2, critic_warmup_iterations=1, **residual)
    assert [int(params[0].count.lo) for params in seen] == [0, STRIDE, 2 * STRIDE]


@pytest.mark.slow
def test_the_kl_penalty_holds_the_policy_near_its_start(base):
    def drift(cost):
        seen, metrics = history(12, restore_checkpoint_path=base, pretrained_kl_cost=cost)
        network = toy.SMALL((4,), 2, lambda obs, state: (obs - state.mean) / state.std)
        obs = np.hstack([np.tanh(OBS[:, :2]), 5 + 10 * np.tanh(OBS[:, :2])])
        first, last = (network.policy_network.apply(*x[:2], obs) for x in (seen[0], seen[-1]))
        return float(np.abs(last - first).mean()), metrics[-1]

    (free, loose), (held, tight) = drift(1e-9), drift(30.0)
    assert held < free / 3
    assert tight["training/pretrained_kl"] < loose["training/pretrained_kl"] / 9
    expected = 30 * tight["training/pretrained_kl"]
    assert tight["training/pretrained_kl_loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_past_the_kl_limit_no_more_updates_are_taken():
    options = {"num_minibatches": 1, "batch_size": 16, "learning_rate": 3e-2}
    stopped, metrics = history(1, num_updates_per_batch=9, max_kl=1e-3, **options)
    assert metrics[0]["training/updates_taken"] == 1
    once, _ = history(1, num_updates_per_batch=1, **options)
    np.testing.assert_allclose(*(optax.tree.norm(x[1][1]) for x in (stopped, once)), rtol=1e-6)
    _, metrics = history(1, num_updates_per_batch=9, max_kl=1e3, **options)
    assert metrics[0]["training/updates_taken"] == 9


@pytest.mark.slow
def test_a_module_is_still_until_its_step_and_moves_after_it(residual):
    options = {**residual, "optimizer": optax.adamw(3e-3), "learning_rate": 1e-4}
    unfreeze = {"BCModel_0": STRIDE + 1, "Encoder_0": 3 * STRIDE}
    seen, metrics = history(4, unfreeze=unfreeze, max_grad_norm=0.1, **options)
    assert changes(seen, module("BCModel_0")) == [False, False, True, True]
    assert changes(seen, module("Encoder_0")) == [False, False, False, True]
    assert ["training/grad_norm/policy/BCModel_0" in row for row in metrics] == [0, 0, 1, 1]
    assert toy.same(seen[2], history(2, max_grad_norm=0.1, **options)[0][2])


@pytest.mark.slow
def test_optimizer_state_carries_over_and_a_new_module_is_eased_in(residual):
    seed = toy.ready(unfreeze={"BCModel_0": STRIDE}, iterations=2, **residual)
    toy.compiled(seed).iterate(seed.setup.schedule.values_at(0))
    before = jax.device_get(seed.state.learner.optimizer.opt_state[0])
    seed.history.env_steps = STRIDE
    assert toy.runner(seed).unfreeze()
    after = jax.device_get(seed.state.learner.optimizer.opt_state[0])
    assert after.count == before.count == 4
    for old, new in ((before.mu, after.mu), (before.nu, after.nu)):
        assert optax.tree.norm(old.value) > 0
        assert toy.same(old.value, new.value)
        assert toy.same(*(x.policy["params"]["ResidualPolicy_0"] for x in (old, new)))
        assert optax.tree.norm(new.policy["params"]["BCModel_0"]) == 0

    # Adam, 5,000 steps in, on a new weight with a steady gradient: no step passes the rate.
    m = v = 0.0
    for update in range(400):
        m, v = 0.9 * m + 0.1, 0.999 * v + 0.001
        pace = seed.setup.schedule.values_at((1 + update // 4) * STRIDE).easings["BCModel_0"]
        assert pace * m / np.sqrt(v / (1 - 0.999**5000)) <= 1.001
    assert pace * m / np.sqrt(v) > 0.99


@pytest.mark.parametrize("stop", [pytest.param(2, marks=pytest.mark.by_hand), 3])
@pytest.mark.filterwarnings("ignore:`unfreeze`.*stays frozen")
@pytest.mark.slow
def test_resuming_is_exact_at_any_stage(residual, tmp_path, stop):
    options = residual | {
        "unfreeze": "BCModel_0@256",
        "critic_warmup_iterations": 1,
        "pretrained_kl_cost": 0.1,
        "max_kl": 0.01,
        "sparsity": 0.5,
        "pruning_steps": (0, 2 * STRIDE),
        "run_evals": False,
    }
    whole = toy.train(5, **options)[1]
    toy.train(stop, out=tmp_path, **options)
    assert toy.same(ppo_freeze.train(toy.Point(), 5 * STRIDE, resume=tmp_path)[1], whole)
    assert toy.summary(tmp_path)["frozen"] == ["policy/Encoder_0"]


def test_a_pruned_residual_is_sparse_as_saved_and_its_base_untouched(residual, tmp_path):
    start = toy.train(0, **residual)[1][1]["params"]
    optimizer = optax.chain(optax.adam(1e-2), optax.add_noise(1e-6, 0.0, key=0))
    options = {"optimizer": optimizer, "learning_rate": 1e-4, "run_evals": False}
    toy.train(10, sparsity=0.8, out=tmp_path, **residual, **options)
    _, policy, value = read_policy(tmp_path, "run").weights
    for layer in ("Dense_0", "Dense_1"):
        weights = policy["params"]["ResidualPolicy_0"][layer]
        assert np.mean(weights["kernel"] == 0) == pytest.approx(0.8)
        assert weights["bias"].all()
    assert all(toy.same(policy["params"][name], start[name]) for name in BASE)
    assert value["params"]["hidden_0"]["kernel"].all()
    logged = [row["training/sparsity/policy/ResidualPolicy_0"] for row in toy.rows(tmp_path)[1:]]
    cubic = [0.8 * (1 - (1 - min(n / 5, 1)) ** 3) for n in range(10)]
    assert logged == pytest.approx(cubic, abs=0.02)


@pytest.mark.slow
def test_a_resumed_run_can_drop_the_kl_penalty_and_start_to_prune(residual, tmp_path):
    toy.train(1, pretrained_kl_cost=0.1, run_evals=False, out=tmp_path, **residual)
    ppo_freeze.train(toy.Point(), 11 * STRIDE, resume=tmp_path, pretrained_kl_cost=0, sparsity=0.5)
    saved = tomllib.loads((tmp_path / "config.toml").read_text())
    assert saved["pruning_steps"] == [2 * STRIDE, 7 * STRIDE]
    assert toy.rows(tmp_path)[2]["training/sparsity/policy/ResidualPolicy_0"] == 0


def test_stages_freeze_modules_whose_keys_hold_slashes():
    params = {"net/~/linear": {"w": np.ones(2)}, "base": {"params": {"Dense_0": np.ones(2)}}}
    params |= {"head": np.ones(2)}

    def make_step(freeze):
        return ppo_freeze.GradientStep(optax.sgd(1), params, freeze=freeze)

    (stage,) = make_stages(make_step, params, ["net*", "Dense_0"], {})
    assert stage.step.trainable == {"head"}


def test_a_fresh_normalizer_that_unfreezing_would_hold_gets_a_warning():
    with pytest.warns(UserWarning, match="observations stay raw"):
        toy.ready(iterations=2, unfreeze={"policy/hidden_0": STRIDE})


@pytest.mark.slow
def test_the_smallest_weights_are_the_ones_pruned(base):
    old = read_policy(base, "run").weights.policy["params"]["hidden_0"]["kernel"]
    options = {"restore_checkpoint_path": base, "learning_rate": 0.0, "run_evals": False}
    new = toy.train(1, sparsity=0.25, **options)[1][1]["params"]["hidden_0"]["kernel"]
    np.testing.assert_array_equal(new, np.where(abs(old) > np.quantile(abs(old), 0.25), old, 0))


def test_the_hook_gets_the_optimizers_state_and_cannot_reach_frozen_weights(residual):
    def fill(params, opt_state):
        return jax.tree.map(lambda x: jnp.full_like(x, opt_state[0].count / 100), params)

    seen, _ = history(2, post_update_fn=fill, **residual)
    updates = ppo_freeze.count_gradient_steps(2 * STRIDE, **toy.options())
    assert updates == 8
    np.testing.assert_allclose(module("ResidualPolicy_0")(seen[2])["Dense_0"]["kernel"], 0.08)
    assert changes(seen, module("Encoder_0")) == [False, False]


@pytest.mark.slow
def test_the_residuals_size_is_logged_beside_the_bases(residual):
    def constant(params, _):
        return jax.tree.map_with_path(lambda at, x: 0 * x + 0.5 * ("bias" in str(at)), params)

    _, metrics = history(1, post_update_fn=constant, residual_scale=0.2, **residual)
    assert metrics[0]["training/residual_size"] == pytest.approx(np.tanh(0.1), rel=1e-4)
    assert 0.05 < metrics[0]["training/base_action_size"] < 1


@pytest.mark.slow
def test_a_constant_schedule_equals_the_plain_number(residual):
    numbers = {
        "discounting": 0.7,
        "gae_lambda": 0.8,
        "entropy_cost": 0.01,
        "clipping_epsilon": 0.1,
        "residual_scale": 0.5,
        "learning_rate": 2e-3,
    }
    forms = float, optax.constant_schedule, lambda x: [(0, x), (STRIDE, x)]
    plain, *others = (
        toy.train(2, run_evals=False, **residual, **{k: form(x) for k, x in numbers.items()})[1]
        for form in forms
    )
    assert all(toy.same(plain, other) for other in others)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"unfreeze": "BCModel0@1"}, "`unfreeze`: no module.*Did you mean 'BCModel_0'"),
        ({"unfreeze": "BCModel_0"}, "NAME@VALUE"),
        ({"sparsity": 80}, "`sparsity`.*at most 0.999"),
        ({"sparsity": 0.5, "freeze": [*BASE, "ResidualPolicy_0/Dense_*"]}, "no kernel that trains"),
        ({"sparsity": 0.5, "pruning_steps": "5,1"}, "a step and a later one"),
        ({"post_update_fn": lambda params, state: None}, "`post_update_fn`: expected"),
        ({"pretrained_kl_cost": 1, "network_factory": toy.SMALL, "freeze": ()}, "no policy is"),
        (
            {
                "unfreeze": "BCModel_0@1",
                "optimizer": optax.multi_transform(
                    {"go": optax.adam(1e-3), "stay": optax.set_to_zero()},
                    {"Encoder_0": "stay", "BCModel_0": "stay", "ResidualPolicy_0": "go"},
                ),
            },
            "`optimizer` never moves BCModel_0",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_mistake_is_named(residual, mistake, message):
    with pytest.raises(ValueError, match=message):
        toy.train(2, run_evals=False, **residual | mistake)


@pytest.mark.parametrize(
    "late",
    [
        {"unfreeze": {"BCModel_0": STRIDE}},
        {"critic_warmup_iterations": 1},
        {"pruning_steps": (0, STRIDE + 1), "sparsity": 0.5},
    ],
)
def test_a_step_past_the_end_of_the_run_gets_a_warning(residual, late):
    with pytest.warns(UserWarning, match=f"`{next(iter(late))}`.*the run ends at step {STRIDE}"):
        toy.ready(**residual, **late)
