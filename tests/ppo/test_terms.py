"""A user's own losses."""

import jax
import jax.numpy as jnp
import pytest
import toy

from ppo_freeze import LossTerm
from ppo_freeze.errors import UsageError


def lean_right(batch):
    return (batch.policy(batch.obs)[:, 0] - 0.5) ** 2


def test_a_term_is_minimized_and_logged_under_its_name(tmp_path):
    terms = {"lean": LossTerm(lean_right, weight="50@0,100@1280")}
    options = {"loss_terms": terms, "run_evals": False}
    make_policy, params, _ = toy.train(30, toy.Point(gain=0.0), out=tmp_path, **options)
    obs = jax.vmap(toy.Point().reset)(jax.random.split(jax.random.PRNGKey(0), 50)).obs
    actions = make_policy(params, deterministic=True)(obs, None)[0]
    assert abs(actions[:, 0] - 0.5).mean() < 0.1  # the actions change nothing else in this env
    first, *_, last = toy.rows(tmp_path)[1:]
    assert (first["training/lean_cost"], last["training/lean_cost"]) == (50, 100)
    assert last["training/lean_loss"] == pytest.approx(100 * last["training/lean"])


def test_a_terms_state_and_notes_move_on_and_survive_a_resume(tmp_path):
    term = LossTerm(
        lambda batch: batch.state + abs(batch.notes - 2 * batch.obs).sum(axis=1),
        init=lambda *_: jnp.zeros(()),
        annotate=lambda batch: 2 * batch.obs,
        update=lambda count, _: count + 1,
    )
    options = {"loss_terms": {"count": term}, "run_evals": False}
    toy.train(2, out=tmp_path, **options)
    with pytest.raises(UsageError, match="loss_terms"):
        toy.train(4, resume=tmp_path)
    toy.train(4, resume=tmp_path, **options)
    assert [row["training/count"] for row in toy.rows(tmp_path)[1:]] == [0, 1, 2, 3]


def test_the_command_line_takes_a_term_and_finds_it_again(cli, point, tmp_path):
    (tmp_path / "own.py").write_text("def seven(batch):\n    return 7.0\n")
    flags = "--loss-terms", "seven=own.py:seven", "--no-run-evals", "--out", "run"
    assert cli("train", "--env", point, *flags, "--num-timesteps", 0)[0] == 0
    assert cli("train", "--resume", "run", "--num-timesteps", toy.STRIDE)[0] == 0
    assert toy.rows(tmp_path / "run")[-1]["training/seven"] == 7


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ({"entropy": lean_right}, "'entropy' can't name a term"),
        ({"a": 3}, "a function or a LossTerm for a"),
        ({"a": lambda batch: batch.obs.T}, "a gives an array of shape"),
        ({"a": lambda batch: batch.observations}, "a fails: .*observations"),
        ({"a": LossTerm(lean_right, weight=-1)}, "loss_terms"),
        ({"a": LossTerm(lean_right, rollout_step=lambda obs, _: obs.place)}, "a fails: .*place"),
        ({"a": LossTerm(lean_right, init=lambda *_: 0, update=lambda *_: jnp.ones(2))}, "`update`"),
    ],
)
def test_a_mistake_in_a_term_is_named_before_anything_compiles(terms, message):
    with pytest.raises((ValueError, TypeError), match=message):
        toy.ready(loss_terms=terms)


AGE = LossTerm(
    lambda batch: batch.notes,
    rollout_step=lambda obs, steps: (steps, steps + 1),
    initial_memory=lambda: jnp.zeros(()),
)


def test_a_terms_rollout_step_has_a_memory_that_restarts_with_each_episode():
    seed = toy.ready(loss_terms={"age": AGE}, episode_length=3)
    batch = jax.jit(seed.plan.collect)(*toy.collecting(seed))[1]
    assert batch.inputs.terms["age"].tolist() == 16 * [[0, 1, 2, 0, 1, 2, 0, 1]]


@pytest.mark.slow
def test_a_terms_memory_survives_a_resume(tmp_path):
    options = {"loss_terms": {"age": AGE}, "run_evals": False}
    toy.train(2, out=tmp_path / "whole", **options)
    toy.train(1, out=tmp_path / "parts", **options)
    toy.train(2, resume=tmp_path / "parts", **options)
    whole, parts = (toy.rows(tmp_path / run)[-1]["training/age"] for run in ("whole", "parts"))
    assert whole == parts > 0


def test_ppo_waits_for_the_term_that_starts_it_last():
    terms = {
        "a": LossTerm(lean_right, ppo_starts_at=100),
        "b": LossTerm(lean_right, ppo_starts_at=9),
    }
    schedule = toy.ready(loss_terms=terms).setup.schedule
    weights = [schedule.values_at(step).coefficients.ppo_weight for step in (0, 99, 100)]
    assert weights == [0, 0, 1]
