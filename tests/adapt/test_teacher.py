import functools

import jax
import numpy as np
import optax
import pytest
import toy
from onnx_files import Net, playground_policy, save
from toy import STRIDE

import ppo_freeze
from ppo_freeze.errors import UsageError


@pytest.fixture
def teacher(tmp_path):
    """Reads the two entries of `secret`, which the student doesn't see, and ignores the reward."""
    net = Net()
    action = net.Tanh(net.MatMul(net.Sub("x", 3.0), np.eye(2, dtype=np.float32)))
    return save(net.model({"x": [1, 2]}, {"y": action}), tmp_path / "teacher.onnx")


@pytest.mark.slow
def test_the_student_learns_the_teachers_action_and_then_ppo_takes_over(teacher, tmp_path):
    env, run = toy.Point(privileged=True, gain=0.0), tmp_path / "run"
    options = {"teacher": teacher, "distill_steps": 150 * STRIDE, "optimizer": optax.adam(1e-2)}
    options |= {"max_kl": 1e-4, "run_evals": False}
    toy.train(150, env, out=run, **options)
    obs = jax.vmap(env.reset)(jax.random.split(jax.random.PRNGKey(0), 64)).obs
    wanted = np.tanh(obs["state"][:, :2] ** 2)
    assert abs(ppo_freeze.load_policy(run)(obs) - wanted).mean() < 0.05
    toy.train(151, env, resume=run, **options)
    *_, last, first = toy.rows(run)
    assert last["training/policy_loss"] == 0 != first["training/policy_loss"]
    assert (last["training/teacher_cost"], first["training/teacher_cost"]) == (
        1,
        pytest.approx(0.1),
    )
    assert last["training/policy_dist_mean_std"] == pytest.approx(0.1, abs=0.03)
    assert last["training/v_loss"] < 0.5 * toy.rows(run)[1]["training/v_loss"]


def test_a_teachers_memory_runs_through_episodes_for_a_student_with_its_own(tmp_path):
    memory = functools.partial(ppo_freeze.make_recurrent_networks, memory_size=4)
    toy.train(0, network_factory=memory, out=tmp_path)
    seed = toy.ready(teacher=tmp_path, network_factory=memory, episode_length=3, seed=1)
    batch = jax.jit(seed.plan.collect)(*toy.collecting(seed))[1]
    policy = ppo_freeze.load_policy(tmp_path)
    for step in range(8):
        if step % 3 == 0:
            state = policy.initial_state(16)
        action, state = policy.step(batch.inputs.obs[:, step], state)
        np.testing.assert_allclose(batch.inputs.terms["teacher"][:, step], action, atol=1e-5)


@pytest.mark.slow
def test_a_teachers_memory_resumes_from_the_names_that_format_2_gave_it(tmp_path):
    memory = functools.partial(ppo_freeze.make_recurrent_networks, memory_size=4)
    toy.train(0, network_factory=memory, out=tmp_path / "teacher")
    options = {"teacher": tmp_path / "teacher", "teacher_cost": 1.0, "run_evals": False}
    whole = toy.train(2, **options)[1]
    toy.train(1, out=tmp_path / "run", **options)
    record = tmp_path / f"run/checkpoints/{STRIDE:012d}/resume/resume.json"
    text = record.read_text()
    assert '"terms/teacher/0"' in text
    record.write_text(text.replace('"terms/teacher/', '"teacher/'))
    assert toy.same(toy.train(2, resume=tmp_path / "run", **options)[1], whole)


def test_a_teacher_that_does_not_fit_is_refused(teacher, tmp_path):
    with pytest.raises(UsageError, match=r"`teacher`: .*shape \(2,\)"):
        toy.ready(teacher=teacher)
    with pytest.raises(UsageError, match="gives 3 actions, but the env has 2"):
        toy.ready(teacher=save(playground_policy(4, 3), tmp_path / "other.onnx"))
    with pytest.raises(UsageError, match="`distill_steps` needs `teacher`"):
        toy.ready(distill_steps=5)
