"""A base that plans several actions at once is a policy whose memory is its queue."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toy
from onnx_files import Net, expected, save, session

import ppo_freeze
from ppo_freeze import UsageError

FROZEN = ["Encoder_0", "BCModel_0"]
OBS = np.random.default_rng(0).normal(size=(12, 4)).astype(np.float32)


def planner(path, steps=4, actions=2, batch="batch"):
    net = Net()
    flat = net.Tanh(net.dense(net.Elu(net.dense("obs", 4, 8)), 8, steps * actions))
    chunk = net.Reshape(flat, [-1, steps, actions])
    value = net.ReduceSum(flat, [1])
    return save(net.model({"obs": [batch, 4]}, {"actions": chunk, "value": value}), path)


def queued(chunks, steps, ended=None):
    """A plain queue over the chunk that each step's observation would give."""
    queue, actions = [], []
    for time, chunk in enumerate(chunks):
        queue = queue or list(chunk[:steps])
        actions.append(queue.pop(0))
        if ended is not None and ended[time]:
            queue = []
    return np.array(actions)


def stepped(policy, observations):
    state, actions = policy.initial_state(), []
    for obs in observations:
        action, state = policy.step(obs, state)
        actions.append(action)
    return np.array(actions)


def deployed(path, observations):
    runner, actions = session(path), []
    first, *others = runner.get_inputs()
    states = {x.name: np.zeros([1, x.shape[1]], np.float32) for x in others}
    for obs in observations:
        action, *after = runner.run(None, {first.name: obs[None], **states})
        states = dict(zip(states, after, strict=True))
        actions.append(action[0])
    return np.array(actions)


@pytest.mark.parametrize("steps", [None, 3, 1])
def test_an_imported_planner_acts_as_a_plain_queue_and_exports_one(tmp_path, steps):
    path = planner(tmp_path / "base.onnx", batch=1 if steps == 3 else "batch")
    wanted = queued(expected(path, obs=OBS).reshape(-1, 4, 2), steps)
    policy = ppo_freeze.load_policy(path, execute_steps=steps)
    np.testing.assert_allclose(stepped(policy, OBS), wanted, atol=1e-6)
    out = ppo_freeze.export_policy(path, tmp_path / "out.onnx", execute_steps=steps).path
    assert session(out).get_outputs()[0].name == "actions"
    np.testing.assert_allclose(deployed(out, OBS), wanted, atol=1e-6)


def test_at_step_0_training_acts_as_the_queue_does_across_episode_ends(tmp_path):
    path = planner(tmp_path / "base.onnx")

    def factory(*sizes, **keywords):
        return ppo_freeze.make_residual_networks(*sizes, **keywords, base=path, execute_steps=3)

    seed = toy.ready(network_factory=factory, freeze=FROZEN, episode_length=5, unroll_length=12)
    _, batch, _ = jax.jit(seed.plan.collect)(*toy.collecting(seed))
    assert batch.ended[0].sum() == 2
    for obs, means, ended in zip(batch.inputs.obs, batch.logits[0], batch.ended, strict=True):
        chunks = expected(path, obs=np.asarray(obs)).reshape(-1, 4, 2)
        np.testing.assert_allclose(means, queued(chunks, 3, ended), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("freeze", [FROZEN, []])
def test_a_residual_corrects_each_step_from_the_newest_observation(tmp_path, freeze):
    path, run = planner(tmp_path / "base.onnx"), tmp_path / "run"
    options = {"freeze": freeze, "critic_warmup_iterations": 0, "check": False}
    ppo_freeze.finetune(toy.Point(), base=path, execute_steps=3, out=run, **options)
    rows = [row for row in toy.rows(run) if "training/first_ratio_error" in row]
    assert rows[0]["training/first_ratio_error"] < 1e-4
    resumed = ppo_freeze.finetune(toy.Point(), resume=run, num_timesteps=5 * toy.STRIDE)
    actions = stepped(resumed.policy, OBS)
    other = stepped(resumed.policy, OBS + 0.5 * (np.arange(12) == 1)[:, None].astype("f"))
    assert np.abs(actions - other).max(axis=1).nonzero()[0].tolist() == [1]
    out = ppo_freeze.export_policy(run, tmp_path / "out.onnx").path
    np.testing.assert_allclose(deployed(out, OBS), actions, atol=1e-5)


def test_a_planners_own_memory_moves_on_only_when_it_plans(tmp_path):
    net = Net()
    memory = net.Tanh(net.Add(net.dense("obs", 4, 3), "h_in"))
    chunk = net.Reshape(net.dense(memory, 3, 6), [-1, 3, 2])
    inputs = {"obs": ["batch", 4], "h_in": ["batch", 3]}
    path = save(net.model(inputs, {"actions": chunk, "h_out": memory}), tmp_path / "base.onnx")
    runner, state, wanted = session(path), np.zeros((1, 3), np.float32), []
    for obs in OBS[::3]:
        actions, state = runner.run(None, {"obs": obs[None], "h_in": state})
        wanted += list(actions[0])
    np.testing.assert_allclose(stepped(ppo_freeze.load_policy(path), OBS), wanted, atol=1e-6)
    out = ppo_freeze.export_policy(path, tmp_path / "out.onnx").path
    np.testing.assert_allclose(deployed(out, OBS), wanted, atol=1e-6)


def test_an_output_that_the_env_takes_whole_is_one_action(tmp_path):
    path = planner(tmp_path / "base.onnx", steps=2, actions=1)
    wanted = expected(path, obs=OBS)
    run = ppo_freeze.finetune(toy.Point(), base=path, num_timesteps=0, out=None)
    np.testing.assert_allclose(run.policy(OBS), wanted, atol=1e-6)
    assert ppo_freeze.evaluate_policy(path, env=toy.Point(), episodes=2).broken == 0
    policy = ppo_freeze.load_policy(path, assume="chunked=false")
    np.testing.assert_allclose(policy(OBS), wanted, atol=1e-6)
    ppo_freeze.finetune(toy.Point(), teacher=path, num_timesteps=0, out=None)


def test_rows_with_bounds_of_their_own_are_one_action(tmp_path):
    net = Net()
    flat = net.Mul(net.Tanh(net.dense("obs", 4, 2)), np.float32([1, 0.1]))
    model = net.model({"obs": ["batch", 4]}, {"actions": net.Reshape(flat, [-1, 2, 1])})
    graph = ppo_freeze.load_policy(save(model, tmp_path / "a.onnx")).source.opened.description.graph
    assert graph.chunk == 1
    assert graph.high == pytest.approx([1, 0.1])


def test_a_policy_that_was_worse_stays_so_with_other_steps(tmp_path):
    saved = ppo_freeze.load_policy(planner(tmp_path / "base.onnx")).source.opened
    for verdict, kept in [("worse", True), ("better", False)]:
        other = dataclasses.replace(saved, check={"verdict": verdict}, score=1.0).executing(2)
        assert (bool(other.check), other.score) == (kept, None)


def test_a_function_may_plan_too(tmp_path):
    def plan(obs):
        return obs[:2] * jnp.arange(1.0, 4.0)[:, None]

    options = {"env": toy.Point(), "episodes": 1, "episode_length": 7, "execute_steps": 2}
    demos = np.load(ppo_freeze.collect_demos(plan, tmp_path / "demos.npz", **options))
    chunks = [plan(obs) for obs in demos["observations"]]
    np.testing.assert_allclose(demos["actions"], queued(chunks, 2), atol=1e-6)


def test_a_clone_learns_the_steps_ahead_but_none_of_the_next_episode(tmp_path):
    """Each episode counts up from its own start, and the rows of two are interleaved."""
    count = np.random.default_rng(0).uniform(-1, 1, (100, 1, 2)) + 0.1 * np.arange(4)[:, None]
    episode = np.broadcast_to(np.arange(200).reshape(100, 1, 2), count.shape).ravel()
    np.savez(tmp_path / "d.npz", obs=count.reshape(-1, 1), actions=count.ravel(), episode=episode)
    options = {"chunk": 3, "execute_steps": 2, "encoder_sizes": [32], "batch_size": 16}
    options |= {"epochs": 100, "patience": 100}
    clone = ppo_freeze.clone_policy(tmp_path / "d.npz", tmp_path / "clone", **options)
    actions = stepped(clone.policy, np.float32([[-0.5], [9], [0.2], [9]]))
    np.testing.assert_allclose(actions[:, 0], [-0.5, -0.4, 0.2, 0.3], atol=0.02)
    whole = ppo_freeze.load_policy(clone, execute_steps=3)
    assert stepped(whole, np.float32([[0], [9], [9]]))[2, 0] == pytest.approx(0.2, abs=0.02)


def test_steps_that_no_chunk_has_are_refused(tmp_path):
    path = planner(tmp_path / "base.onnx")
    with pytest.raises(UsageError, match="plans 4 steps, not 5"):
        ppo_freeze.finetune(toy.Point(), base=path, execute_steps=5, out=None)
    for start in ({}, {"base": lambda obs: obs[:2]}):
        with pytest.raises(UsageError, match="plans a chunk"):
            ppo_freeze.finetune(toy.Point(), execute_steps=2, out=None, **start)
    with pytest.raises(UsageError, match="plans a chunk"):
        ppo_freeze.inspect_policy("ant", execute_steps=2)
    np.savez(tmp_path / "d.npz", obs=OBS, actions=OBS, episode=np.arange(12) // 3)
    with pytest.raises(UsageError, match="no episode has 4 steps"):
        ppo_freeze.clone_policy(tmp_path / "d.npz", tmp_path / "clone", chunk=4)
