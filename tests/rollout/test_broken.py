"""Episodes that end in a NaN are never scored, or recorded, as good ones."""

import re

import jax.numpy as jnp
import numpy as np
import pytest
from gauge import Gauge


class Brittle(Gauge):
    """Costs 1 and errs by 2 at each step. If its luck is below `limit`, its first step is NaN."""

    def __init__(self, limit=-100.0):
        super().__init__()
        self.limit = limit

    def step(self, state, action):
        state = super().step(state, action)
        obs = jnp.where(state.info["luck"] < self.limit, jnp.nan, state.obs)
        return state.replace(obs=obs, reward=-jnp.ones(()))


@pytest.fixture
def run(cli):
    quick = "--num-timesteps=0", "--episode-length=10", "--num-envs=8", "--num-eval-envs=16"
    assert cli("train", f"--env={__file__}:Brittle", *quick, "--no-run-evals", "--out=run")[0] == 0
    return "run"


def test_a_broken_episode_counts_as_the_worst_whole_one(cli, run):
    status, output, error = cli("eval", run, "--env-args=limit=-0.5")
    assert status == 1
    assert re.search(r"\b\d+ of 16 episodes ended in a NaN", error)
    assert re.search(r"return +-10 ", output)
    assert re.search(r"mass_error per step +2 ± 0", output)


@pytest.mark.parametrize("sweep", [(), ("--sweep=strength=1/0.5",)])
def test_episodes_that_all_break_have_no_score(cli, run, sweep):
    status, output, error = cli("eval", run, "--env-args=limit=100", *sweep)
    assert (status, "ended in a NaN" in error) == (1, True)
    assert re.search(
        r"0.5 +\S+ +0 ± 0 +none +0 ± 0 +none" if sweep else "mass_error per step +none", output
    )


def test_broken_episodes_are_no_demonstrations(cli, point):
    env = f"--env={point}", "--env-args=nan_rate=0.5"
    assert cli("train", *env, "--num-timesteps=0", "--no-run-evals", "--out=run")[0] == 0
    assert cli("collect", "run", "--episodes=16")[0] == 0
    lengths = np.unique(np.load("demos.npz")["episode"], return_counts=True)[1]
    assert 0 < len(lengths) < 16
    assert set(lengths) == {10}
