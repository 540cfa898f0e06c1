"""Checkpoints that stock Brax trained and saved. data/brax/README.md says how."""

import functools
import os
import pickle
import shutil

import jax
import numpy as np
import pytest
import toy
from brax.io import model
from brax.training.agents.ppo.networks import make_ppo_networks

import ppo_freeze

NAMES = ["ppo_brax0142", "ppo_normal_dict_brax0142", "bc_brax0142", "ppo_brax0121"]


def assume_for(name, source):
    return {"activation": "tanh"} if "normal" in name and source == "params.pkl" else None


def check_actions(policy, folder):
    for file in ("expected.npz", "expected_wide.npz"):
        data = np.load(folder / file)
        obs = data.get("obs", {key[4:]: data[key] for key in data if key.startswith("obs_")})
        np.testing.assert_allclose(policy(obs), data["action"], atol=1e-5, rtol=0)


@pytest.mark.parametrize("source", ["checkpoint", "checkpoint/*", "params.pkl"])
@pytest.mark.parametrize("name", NAMES)
def test_a_sample_gives_its_actions(samples, name, source):
    path = next((samples / name).glob(source))
    check_actions(ppo_freeze.load_policy(path, assume=assume_for(name, source)), samples / name)


class Shaped(toy.Point):
    """The toy, with the samples' sizes."""

    action_size = 1

    def _obs(self, place):
        obs = super()._obs(place)
        if not self.privileged:
            return obs
        obs = obs["state"]
        return {"state": obs, "privileged_state": jax.numpy.concatenate([obs, place])}


@pytest.mark.parametrize("name", NAMES)
def test_a_sample_is_a_base_that_a_new_residual_leaves_unchanged(samples, name):
    for source in ("checkpoint", "params.pkl"):
        networks = ppo_freeze.make_residual_networks(
            {"state": (4,)}, 1, base=samples / name / source, assume=assume_for(name, source)
        )
        variables = networks.policy_network.init(jax.random.PRNGKey(0))
        assert set(variables["params"]) == {"Encoder_0", "BCModel_0", "ResidualPolicy_0"}

        def policy(obs, networks=networks, variables=variables):
            logits = networks.policy_network.apply(None, variables, obs)
            return networks.parametric_action_distribution.mode(logits)

        check_actions(policy, samples / name)


@pytest.mark.parametrize(
    "source", ["checkpoint", pytest.param("params.pkl", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("name", [pytest.param(NAMES[0], marks=pytest.mark.slow), *NAMES[1:]])
def test_a_sample_can_be_fine_tuned(samples, name, source):
    seen = []
    make_policy, after, _ = toy.train(
        1,
        Shaped(privileged="dict" in name),
        network_factory=None,
        init_from=samples / name / source,
        assume=assume_for(name, source),
        freeze="policy/hidden_0" if "normal" not in name else "MLP_0",
        run_evals=False,
        policy_params_fn=lambda step, _, params: seen.append(params),
    )

    def policy(obs):
        obs = obs["state"] if name.startswith("bc") else obs
        return make_policy(seen[0], deterministic=True)(obs, None)[0]

    check_actions(policy, samples / name)
    assert not toy.same(after[1], seen[0][1])


def test_relative_paths_and_the_home_folder_work(samples, monkeypatch):
    monkeypatch.setenv("HOME", str(samples))
    monkeypatch.chdir(samples)
    for path in ("~/ppo_brax0142/checkpoint", "ppo_brax0142/checkpoint/", "ppo_brax0142"):
        check_actions(ppo_freeze.load_policy(path), samples / "ppo_brax0142")


def test_what_is_assumed_is_printed_and_nothing_else(samples, capsys):
    ppo_freeze.load_policy(samples / "ppo_brax0142/checkpoint")
    assert not capsys.readouterr().out
    ppo_freeze.load_policy(samples / "ppo_brax0142/params.pkl", assume="activation=relu")
    assert "normalize_observations=True,activation=relu,tanh_squash=True" in capsys.readouterr().out


def test_a_clone_without_its_tanh_is_what_braxs_loader_gives(samples):
    data = np.load(samples / "bc_brax0142/expected_wide.npz")
    policy = ppo_freeze.load_policy(samples / "bc_brax0142", assume={"tanh_squash": False})
    np.testing.assert_allclose(policy(data["obs_state"]), data["action_load_policy"], atol=1e-5)


def test_a_factory_says_what_a_pickle_does_not(samples):
    folder = samples / "ppo_normal_dict_brax0142"
    factory = functools.partial(
        make_ppo_networks,
        policy_hidden_layer_sizes=(32, 32),
        activation=jax.nn.tanh,
        distribution_type="normal",
    )
    check_actions(ppo_freeze.load_policy(folder / "params.pkl", factory), folder)


def test_a_pickle_of_a_users_own_network_opens_with_its_factory(tmp_path):
    make_policy, params, _ = toy.train(0, network_factory=toy.own_networks)
    model.save_params(str(tmp_path / "own"), params)
    with pytest.raises(ValueError, match="network_factory"):
        ppo_freeze.load_policy(tmp_path / "own")
    action = ppo_freeze.load_policy(tmp_path / "own", toy.own_networks)(np.ones(4))
    np.testing.assert_allclose(action, make_policy(params, True)(np.ones(4), None)[0], atol=1e-6)


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_pickle_that_names_anything_else_is_refused_and_not_run(tmp_path):
    (tmp_path / "params").write_bytes(pickle.dumps(MakesAFolder(str(tmp_path / "ran"))))
    with pytest.raises(ValueError, match=r"refused: it names \w+\.mkdir"):
        ppo_freeze.load_policy(tmp_path / "params")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "seems to be empty"),
        (b"some notes\n", "seems to be text"),
        (pickle.dumps(np.ones(9))[:-20], "no pickle"),
        (pickle.dumps(np.array([{}])), "not of numbers"),
        (pickle.dumps({"params": np.ones(2)}), "holds no policy"),
    ],
)
def test_another_file_is_named_as_such(tmp_path, content, message):
    (tmp_path / "params").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        ppo_freeze.load_policy(tmp_path / "params")


def test_a_gutted_folder_is_named_as_damaged(samples, tmp_path):
    step = shutil.copytree(next(samples.glob("ppo_brax0142/checkpoint/*")), tmp_path / "5")
    shutil.rmtree(step / "d")
    with pytest.raises(ValueError, match="is damaged"):
        ppo_freeze.load_policy(tmp_path)


def test_observations_of_the_wrong_width_are_refused(samples):
    with pytest.raises(ValueError, match=r"shape \(4,\), got \(8, 1\)"):
        ppo_freeze.load_policy(samples / "ppo_brax0142")(np.ones((8, 1)))
