import jax.numpy as jnp
import numpy as np
import pytest
import toy


class Nested(toy.Point):
    def _obs(self, place):
        return {"arm": {"x": place[0], "past": jnp.stack([place, 2 * place])}, "goal": -place}


@pytest.mark.slow
def test_a_clone_of_a_nested_entry_runs_in_its_env_and_is_fine_tuned(cli):
    place = np.random.default_rng(0).uniform(-1, 1, (600, 2))
    obs = {"obs/arm/x": place[:, 0], "obs/arm/past": np.stack([place, 2 * place], axis=1)}
    np.savez("first.npz", **obs, actions=-place, episode=np.arange(600) // 10)
    env = "--env", f"{__file__}:Nested"
    quick = "--obs-key", "arm/x", "--epochs", 2, "--encoder-sizes", 8
    assert cli("bc", "--demos", "first.npz", "--out", "base", *env, *quick)[::2] == (0, "")
    assert cli("train", *env, "--base", "base", "--out", "tuned")[::2] == (0, "")
    assert cli("collect", "tuned", "--episodes", 4, "--out", "second.npz")[::2] == (0, "")
    assert cli("bc", "--demos", "second.npz", "--out", "again", *quick)[::2] == (0, "")
