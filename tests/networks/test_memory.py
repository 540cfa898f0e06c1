"""Policies with memory: in the rollout, in the update, and once they are saved."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import onnx_files
import pytest
import toy
from brax.training.agents.ppo.networks import PPONetworks
from flax import linen as nn
from onnx_files import expected_episode, observations

import ppo_freeze
from ppo_freeze.errors import UsageError
from ppo_freeze.ppo.loss import Loss

SIZES = {"policy_hidden_layer_sizes": (8,), "value_hidden_layer_sizes": (8,)}
LSTM = functools.partial(ppo_freeze.make_recurrent_networks, memory_size=6, **SIZES)
OBS = observations(30, 4)


def episode(policy, rows=OBS):
    state, actions = policy.initial_state(), []
    for row in rows:
        action, state = policy.step(row, state)
        actions.append(action)
    return np.array(actions)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Episodes of 10 steps in segments of 8, so they restart inside segments."""
    folder = tmp_path_factory.mktemp("lstm")
    return folder, *toy.train(4, network_factory=LSTM, out=folder, run_evals=False)[:2]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    path = tmp_path_factory.mktemp("base") / "lstm.onnx"
    onnx_files.save(onnx_files.recurrent_policy(), path)
    return path


def on_base(base, **memory):
    factory = functools.partial(ppo_freeze.make_residual_networks, base=base, **SIZES, **memory)
    return {"network_factory": factory, "freeze": "Encoder_0,BCModel_0"}


@pytest.mark.slow
def test_a_memory_learns_a_cue_that_is_shown_once(cli, root, tmp_path):
    flags = "--env", f"{root}/envs/partial.py:Cue", "--env-args", "steps=4", "--num-evals", 1
    memory = "--memory", "gru", "--memory-size", 16
    assert cli("train", *flags, *memory, "--num-timesteps", "30k", "--out", "run")[0] == 0
    assert toy.summary(tmp_path / "run")["final_return"] > 0.9  # without one, 0 on average


def test_the_first_ratio_is_one_with_restarts_inside_segments(run):
    assert max(row["training/first_ratio_error"] for row in toy.rows(run[0])[1:]) < 1e-5


@pytest.mark.slow
def test_resuming_is_exact(run, tmp_path):
    toy.train(2, network_factory=LSTM, out=tmp_path, run_evals=False)
    assert toy.same(toy.train(4, network_factory=LSTM, resume=tmp_path, run_evals=False)[1], run[2])


@pytest.mark.parametrize("kind", [pytest.param("lstm", marks=pytest.mark.slow), "residual"])
def test_the_gradient_is_that_of_a_plain_loop(kind, base):
    own = on_base(base, memory="gru", memory_size=3) if kind == "residual" else {}
    options = {"network_factory": LSTM, "entropy_cost": 0.0, "normalize_advantage": False} | own
    seed = toy.ready(**options, episode_length=5, unroll_length=4, clipping_epsilon=0.9)
    plan, networks, collect = seed.plan, seed.setup.initial.networks, jax.jit(seed.plan.collect)
    normalizer, params, envs, memory, key = toy.collecting(seed)
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda x: np.float32(x + 0.05 * rng.normal(size=x.shape)), params)
    (envs, memory), *_ = collect(normalizer, params, envs, memory, key)
    batch = collect(normalizer, params, envs, memory, key)[1]
    assert batch.ended[:, :-1].any() and all(x.any() for x in jax.tree.leaves(batch.memory))

    def outputs(network, variables, state):
        for t in range(4):
            output, state = network.apply(normalizer, variables, batch.inputs.obs[:, t], state)
            yield output
            restart = functools.partial(jnp.where, batch.ended[:, t, None])
            state = jax.tree.map(
                lambda x, f=restart: f(0, x.reshape(16, -1)).reshape(x.shape), state
            )
        yield network.apply(normalizer, variables, batch.last.obs, state)[0]

    def plain(params):
        logits = list(outputs(networks.policy_network, params.policy, batch.memory.policy))
        values = list(outputs(networks.value_network, params.value, batch.memory.value))
        fixed, advantage, total = jax.lax.stop_gradient(values), 0, 0
        for t in reversed(range(4)):
            ended = batch.ended[:, t]
            after = jnp.where(ended, batch.final_value[:, t], fixed[t + 1])
            error = batch.reward[:, t] + 0.5 * after - fixed[t]
            advantage = error + 0.5 * 0.95 * ~ended * advantage
            new = networks.parametric_action_distribution.log_prob(
                logits[t], batch.raw_action[:, t]
            )
            total -= jnp.exp(new - batch.log_prob[:, t]) * advantage
            total += 0.25 * (values[t] - fixed[t] - advantage) ** 2
        return total.mean() / 4

    coefficients = seed.setup.schedule.values_at(0).coefficients
    loss = Loss(plan.collect.agent, plan.loss, {})
    ours = jax.jit(jax.grad(lambda x: loss(x, normalizer, batch, coefficients, {}, key)[0]))(params)
    theirs = jax.jit(jax.grad(plain))(params)
    module = "ResidualPolicy_0" if own else "Memory_0"
    for part in (lambda x: x.policy["params"][module], lambda x: x.value["params"]):
        for a, b in zip(jax.tree.leaves(part(ours)), jax.tree.leaves(part(theirs)), strict=True):
            assert abs(b).max() > 1e-6
            np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("memory", [{}, {"memory": "gru", "memory_size": 7}], ids=["mlp", "gru"])
@pytest.mark.slow
def test_the_update_never_runs_a_frozen_recurrent_base(base, memory):
    seed = toy.ready(**on_base(base, **memory))
    plan, (normalizer, params, *rest) = seed.plan, toy.collecting(seed)
    batch = jax.jit(plan.collect)(normalizer, params, *rest)[1]
    coefficients = seed.setup.schedule.values_at(0).coefficients
    for name in ("Encoder_0", "BCModel_0"):
        modules = params.policy["params"]
        modules[name] = jax.tree.map(lambda x: x * np.nan, modules[name])
    loss = jax.jit(Loss(plan.collect.agent, plan.loss, {}))
    total, metrics = loss(params, normalizer, batch, coefficients, {}, rest[-1])
    assert np.isfinite(total) and metrics["ratio_error"] < 1e-5


def test_a_loaded_policy_is_stepped_as_the_returned_one_is(run):
    folder, make_policy, params = run
    policy = ppo_freeze.load_policy(folder)
    actions = episode(policy)
    np.testing.assert_allclose(actions, episode(make_policy(params, deterministic=True)), atol=1e-6)
    forgetful = policy.step(OBS, policy.initial_state(len(OBS)))[0]
    np.testing.assert_allclose(forgetful[0], actions[0], atol=1e-6)
    assert abs(forgetful[1:] - actions[1:]).max() > 1e-3
    with pytest.raises(UsageError, match=r"policy\.step\(obs, state\)"):
        policy(OBS)


def test_a_policy_with_no_memory_can_be_stepped_too():
    policy, rows = ppo_freeze.load_policy("ant"), observations(3, 27)
    np.testing.assert_allclose(episode(policy, rows), policy(rows), atol=1e-5)


def test_the_export_matches_in_onnxruntime_over_an_episode(run, cli):
    names = "--output-names", "actions,next_state_0,next_state_1"
    assert cli("export", run[0], "--out", "policy.onnx", *names)[0] == 0
    theirs = expected_episode("policy.onnx", OBS, {f"state_{i}": f"next_state_{i}" for i in (0, 1)})
    np.testing.assert_allclose(theirs, episode(ppo_freeze.load_policy(run[0])), atol=1e-5)
    np.testing.assert_allclose(theirs, episode(ppo_freeze.load_policy("policy.onnx")), atol=1e-5)


@pytest.mark.slow
def test_a_repaired_recurrent_file_goes_back_with_its_own_names(base, cli, tmp_path):
    toy.train(2, **on_base(base), out="run", run_evals=False)
    assert cli("export", "run", "--out", "policy.onnx")[0] == 0
    pairs = {"h_in": "h_out", "c_in": "c_out"}
    theirs = expected_episode("policy.onnx", OBS, pairs)
    np.testing.assert_allclose(theirs, episode(ppo_freeze.load_policy("run")), atol=1e-5)
    assert 1e-4 < abs(theirs - expected_episode(base, OBS, pairs)).max() < 1


def test_collect_and_eval_carry_the_state_and_clear_it(run, cli, point):
    flags = "--env", point, "--episodes", 3
    assert cli("collect", run[0], *flags, "--out", "demos.npz")[0] == 0
    demos, policy = np.load("demos.npz"), ppo_freeze.load_policy(run[0])
    obs, actions = (demos[name].reshape(3, 10, -1) for name in ("observations", "actions"))
    np.testing.assert_allclose([episode(policy, x) for x in obs], actions, atol=1e-5)
    assert cli("eval", run[0], *flags)[0] == 0


@pytest.mark.slow
def test_each_of_several_seeds_has_its_own_memory_and_a_frozen_one_stays(run):
    options = {"network_factory": LSTM, "init_from": str(run[0]), "freeze": "policy/Memory_0"}
    first, second = (x[1]["params"] for x in toy.train(2, num_seeds=2, **options)[1])
    assert toy.same(first["Memory_0"], run[2][1]["params"]["Memory_0"])
    assert not toy.same(first["MLP_0"], second["MLP_0"])


class Own(nn.Module):
    @nn.compact
    def __call__(self, obs, state):
        state, x = nn.GRUCell(5)(state, obs)
        return nn.Dense(4)(x), state


@pytest.mark.slow
def test_a_users_own_recurrent_module_trains(tmp_path):
    def factory(observation_size, action_size, preprocess_observations_fn):
        plain = toy.SMALL(observation_size, action_size, preprocess_observations_fn)
        policy = ppo_freeze.RecurrentNetwork(
            lambda key: Own().init(key, jnp.zeros(4), jnp.zeros(5)),
            lambda normalizer, variables, obs, state: Own().apply(
                variables, preprocess_observations_fn(obs, normalizer), state
            ),
            lambda: jnp.full(5, 0.5),
        )
        return PPONetworks(policy, plain.value_network, plain.parametric_action_distribution)

    toy.train(2, network_factory=factory, out=tmp_path, run_evals=False)
    assert toy.rows(tmp_path)[-1]["training/first_ratio_error"] < 1e-5
    assert toy.summary(tmp_path)["moved"]["policy/GRUCell_0"] > 0
    assert ppo_freeze.load_policy(tmp_path, factory).initial_state(3).tolist() == [[0.5] * 5] * 3
