"""The example in which contact matters, beside a plain loop in C MuJoCo."""

import jax
import numpy as np
import pytest

import ppo_freeze
from benchmarks import arm_judge
from envs import peg


@pytest.mark.slow
@pytest.mark.parametrize(("miss", "share"), [(0, 1), (0.003, 0)])
def test_the_expert_seats_the_peg_unless_it_misses_by_millimetres(miss, share):
    def expert(obs):
        return peg.expert(obs.at[peg.HOLE].add(np.array([miss, 0])))

    env = peg.Peg()
    scored = ppo_freeze.evaluate_policy(
        expert, env=env, episodes=16, episode_length=60, physics="mujoco"
    )
    judged = arm_judge.insert_peg(env.mj_model, jax.jit(jax.vmap(expert)), 16, seed=0)
    assert scored.measures["success"].mean == judged.mean() == share
