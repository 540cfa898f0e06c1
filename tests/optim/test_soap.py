import jax
import numpy as np
import optax
import pytest
import toy

from ppo_freeze.optim.soap import soap

RANDOM = np.random.default_rng(0)


def updates_of(optimizer, gradients):
    def step(state, gradient):
        update, state = optimizer.update(gradient, state)
        return state, update

    first = jax.tree.map(lambda x: x[0], gradients)
    return jax.lax.scan(step, optimizer.init(first), gradients)[1]


def test_vectors_and_a_matrix_before_its_first_refresh_move_as_under_adam():
    gradients = {"bias": RANDOM.normal(size=(12, 3)), "kernel": RANDOM.normal(size=(12, 4, 3))}
    ours = updates_of(soap(0.1, refresh_every=8), gradients)
    adams = updates_of(optax.adam(0.1, b2=0.99), gradients)
    np.testing.assert_allclose(ours["bias"], adams["bias"], atol=1e-5)
    np.testing.assert_allclose(ours["kernel"][:7], adams["kernel"][:7], atol=1e-5)
    assert np.abs(ours["kernel"][8:] - adams["kernel"][8:]).max() > 0.01


@pytest.mark.parametrize("one_sided", [False, True])
def test_turning_the_inputs_only_turns_the_updates(one_sided):
    turn = np.linalg.qr(RANDOM.normal(size=(3, 3)))[0]
    gradients = RANDOM.normal(size=(10, 3, 3))
    optimizer = soap(0.1, eps=1e-3, refresh_every=1, one_sided=one_sided)
    plain, turned = updates_of(optimizer, gradients), updates_of(optimizer, turn @ gradients)
    np.testing.assert_allclose(turned, turn @ plain, atol=2e-3)


def test_the_momentum_outlasts_each_change_of_basis():
    gradients = RANDOM.normal(size=(10, 4, 3))
    optimizer, momentum = soap(0.1, refresh_every=3), 0
    state, update = optimizer.init(gradients[0]), jax.jit(optimizer.update)
    for gradient in gradients:
        _, state = update(gradient, state)
        momentum = 0.9 * momentum + 0.1 * gradient
    rows, columns = (state[0].sides[axis].basis for axis in (0, 1))
    np.testing.assert_allclose(rows @ state[0].mean @ columns.T, momentum, atol=1e-5)


@pytest.mark.slow
def test_a_run_names_it_and_resumes_exactly(tmp_path):
    options = {"optimizer": "soap(refresh_every=3)"}
    _, whole, _ = toy.train(4, **options)
    toy.train(2, out=tmp_path / "run", **options)
    _, resumed, _ = toy.train(4, resume=tmp_path / "run", **options)
    jax.tree.map(np.testing.assert_array_equal, whole, resumed)


def test_several_seeds_find_their_eigenvectors_one_at_a_time():
    # As a batch, two layers at once would wait for each other's threads for ever.
    optimizer, gradients = soap(0.1, refresh_every=1), RANDOM.normal(size=(2, 3, 5, 4))
    together = jax.jit(jax.vmap(lambda each: updates_of(optimizer, each)))
    calls = [x for x in together.lower(gradients).as_text().splitlines() if "@lapack" in x]
    assert calls
    assert all('num_batch_dims = "0"' in call for call in calls)
