"""rsl_rl's checkpoints: one that it wrote, and each layout made from its keys."""

import functools
import os
import re
import sys

import numpy as np
import pytest
import toy
from onnx_files import imported_episode, observations

from ppo_freeze import load_policy, make_residual_networks
from ppo_freeze.errors import UsageError, UsageWarning
from ppo_freeze.store.policy import read_policy

torch = pytest.importorskip("torch")
nn = torch.nn

OBS, STD = observations(100, 4), torch.tensor([0.3, 0.7])


def values_of(saved, obs):
    shapes = {"state": saved.description.observation_size, "privileged_state": obs.shape[-1]}
    made = saved.description.factory()(shapes, saved.description.action_size)
    return made.value_network.apply(None, saved.weights.value, {"privileged_state": obs})


def std_of(saved):
    return np.exp(saved.weights.policy["params"]["Noise_0"]["log_std"])


class Model(nn.Module):
    """An actor or a critic, with the keys that it has from rsl_rl 4 on."""

    def __init__(self, outputs, normalized=True, memory=None):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, outputs))
        self.rnn = nn.ModuleDict({"rnn": memory(4, 4, num_layers=2)} if memory else {})
        self.obs_normalizer, self.normalized = nn.Module(), normalized
        for name in ("_mean", "_std") * normalized:
            self.obs_normalizer.register_buffer(name, 0.1 + torch.rand(1, 4))

    @torch.no_grad()
    def episode(self):
        x = torch.tensor(OBS)
        if self.normalized:
            x = (x - self.obs_normalizer._mean) / (self.obs_normalizer._std + 0.01)
        return self.mlp(self.rnn.rnn(x)[0] if self.rnn else x).numpy()


def joined(actor, critic, **noise):
    tensors = noise
    for name, model in (("actor", actor), ("critic", critic)):
        tensors |= model.mlp.state_dict(prefix=f"{name}.")
        tensors |= model.obs_normalizer.state_dict(prefix=f"{name}_obs_normalizer.")
        tensors |= model.rnn.state_dict(prefix=f"memory_{name[0]}.")
    return {"model_state_dict": tensors, "iter": 3, "infos": None}


def with_normalizers_beside(actor, critic):
    tensors = joined(actor, critic, std=STD)["model_state_dict"]
    return {
        "model_state_dict": {key: x for key, x in tensors.items() if "normalizer" not in key},
        "obs_norm_state_dict": actor.obs_normalizer.state_dict(),
        "critic_obs_norm_state_dict": critic.obs_normalizer.state_dict(),
    }


def as_a_fork_saves(actor, critic):
    saved = with_normalizers_beside(actor, critic)
    saved["actor_obs_norm_state_dict"] = saved.pop("obs_norm_state_dict")
    return saved | {"optimizer_state_dict": {"state": {0: STD}}, "rnd_state_dict": {"w": STD}}


def apart(actor, critic, noise):
    return {
        "actor_state_dict": actor.state_dict() | noise,
        "critic_state_dict": critic.state_dict(),
    }


LAYOUTS = {
    "1": lambda *models: joined(*models, std=STD),
    "2": with_normalizers_beside,
    "fork of 2": as_a_fork_saves,
    "3": lambda *models: joined(*models, log_std=STD.log()),
    "4": lambda *models: apart(*models, {"std": STD}),
    "5": lambda *models: apart(*models, {"distribution.log_std_param": STD.log()}),
}


def read(checkpoint, folder):
    torch.save(checkpoint, folder / "model_3.pt")
    return read_policy(folder / "model_3.pt", "path", assume="activation=tanh")


def test_a_file_that_rsl_rl_wrote_gives_its_actions_values_and_noise(root):
    saved = read_policy(root / "tests/data/rsl_rl/model_4.pt", "path")
    theirs = np.load(root / "tests/data/rsl_rl/expected.npz")
    assert saved.assumed == {"activation": "elu", "critic": True}
    np.testing.assert_allclose(imported_episode(saved, theirs["obs"]), theirs["actions"], atol=1e-5)
    np.testing.assert_allclose(values_of(saved, theirs["critic_obs"]), theirs["values"], atol=1e-5)
    np.testing.assert_allclose(std_of(saved), theirs["std"], rtol=1e-6)


@pytest.mark.parametrize("version", LAYOUTS)
def test_each_layout_gives_the_actions_values_and_noise_of_torch(version, tmp_path):
    actor, critic = (Model(size, normalized=version != "1") for size in (2, 1))
    saved = read(LAYOUTS[version](actor, critic), tmp_path)
    np.testing.assert_allclose(imported_episode(saved, OBS), actor.episode(), atol=1e-5)
    np.testing.assert_allclose(values_of(saved, OBS), critic.episode()[:, 0], atol=1e-5)
    np.testing.assert_allclose(std_of(saved), STD, rtol=1e-6)


@pytest.mark.parametrize(("version", "memory"), [("3", nn.LSTM), ("5", nn.GRU)])
def test_a_recurrent_actor_comes_without_its_recurrent_critic(version, memory, tmp_path):
    actor, critic = (Model(size, memory=memory) for size in (2, 1))
    with pytest.warns(UsageWarning, match="is recurrent, so it is left out"):
        saved = read(LAYOUTS[version](actor, critic), tmp_path)
    assert saved.weights.value is None
    np.testing.assert_allclose(imported_episode(saved, OBS), actor.episode(), atol=1e-5)


def with_settings(checkpoint, folder, text, assume=None):
    (folder / "params").mkdir(exist_ok=True)
    (folder / "params/agent.yaml").write_text(text)
    torch.save(checkpoint, folder / "model_3.pt")
    return read_policy(folder / "model_3.pt", "path", assume=assume)


ONE_SECTION = """
obs_groups: {}
policy: {class_name: ActorCritic, activation: lrelu, actor_hidden_dims: [6], noise: null}
hook: !!python/object/apply:os.mkdir [loaded]
"""
OWN_SECTIONS = """
obs_groups: {actor: !!python/tuple [joints, command], critic: !!python/tuple [critic]}
policy: {}
actor:
  activation: relu
  network_cfg: {class_name: "rsl_rl.modules:MLP", hidden_dims: [6], last_activation: tanh}
  distribution_cfg: {class_name: GaussianDistribution}
critic: {activation: sigmoid, hidden_dims: !!python/tuple [6], network_cfg: null}
"""


def test_the_activation_is_the_one_recorded_beside_the_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    actor, critic = Model(2), Model(1)
    actor.mlp[1] = critic.mlp[1] = nn.LeakyReLU()
    saved = with_settings(LAYOUTS["3"](actor, critic), tmp_path, ONE_SECTION)
    np.testing.assert_allclose(imported_episode(saved, OBS), actor.episode(), atol=1e-5)
    np.testing.assert_allclose(values_of(saved, OBS), critic.episode()[:, 0], atol=1e-5)
    assert "activation" not in saved.assumed and not os.path.exists("loaded")


def test_each_network_has_its_own_activations_and_the_actor_its_groups(tmp_path):
    actor, critic = Model(2), Model(1)
    actor.mlp[1], critic.mlp[1] = nn.ELU(), nn.Sigmoid()  # network_cfg has rsl_rl's default
    actor.mlp.append(nn.Tanh())
    saved = with_settings(LAYOUTS["5"](actor, critic), tmp_path, OWN_SECTIONS)
    groups = {"command": OBS[:, 3:], "joints": OBS[:, :3], "state": -OBS}
    np.testing.assert_allclose(load_policy(saved.path)(groups), actor.episode(), atol=1e-5)
    np.testing.assert_allclose(values_of(saved, OBS), critic.episode()[:, 0], atol=1e-5)
    assert saved.description.graph.high == [1, 1]


def test_assume_overrules_the_record_and_says_so(tmp_path):
    actor, assume = Model(2), "activation=tanh,last_activation=sigmoid"
    actor.mlp.append(nn.Sigmoid())
    with pytest.warns(UsageWarning, match="activation=tanh, though its params/agent.yaml says"):
        saved = with_settings(LAYOUTS["3"](actor, Model(1)), tmp_path, ONE_SECTION, assume)
    np.testing.assert_allclose(imported_episode(saved, OBS), actor.episode(), atol=1e-5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("policy: {activation: snake}", "no activation is named 'snake'"),
        ("policy: {actor_hidden_dims: [512, 256]}", "so it is another run's"),
        ("actor: {distribution_cfg: {class_name: TanhGaussian}}", "its actor has TanhGaussian"),
        ("policy: [", "agent.yaml beside it can't be read"),
    ],
)
def test_settings_that_we_cannot_follow_are_refused(text, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        with_settings(LAYOUTS["3"](Model(2), Model(1)), tmp_path, text)


def starting(path, how, **assume):
    assume["activation"] = "tanh"
    if how == "init_from":
        return {"init_from": str(path), "network_factory": None, "assume": assume}
    return {"network_factory": functools.partial(make_residual_networks, base=path, assume=assume)}


@pytest.mark.parametrize("how", ["base", "init_from"])
def test_fine_tuning_starts_with_the_trained_critic_unless_told_not_to(how, tmp_path):
    actor, critic = Model(2), Model(1)
    path = read(LAYOUTS["5"](actor, critic), tmp_path).path

    def first_values(**assume):
        start = toy.ready(**starting(path, how, **assume)).setup.initial
        return start.networks.value_network.apply(
            start.normalizer.statistics, start.params.value, OBS
        )

    np.testing.assert_allclose(first_values(), critic.episode()[:, 0], atol=1e-5)
    assert not np.allclose(first_values(critic=False), critic.episode()[:, 0], atol=0.01)


@pytest.mark.parametrize("how", ["base", "init_from"])
def test_a_critic_of_other_observations_is_left_out_with_a_warning(how, tmp_path):
    critic = Model(1, normalized=False)
    critic.mlp[0] = nn.Linear(7, 6)
    path = read(LAYOUTS["5"](Model(2), critic), tmp_path).path
    with pytest.warns(UsageWarning, match="takes 7 inputs: no observation has them"):
        start = toy.ready(**starting(path, how)).setup.initial
    assert start.params.value["params"]["hidden_0"]["kernel"].shape[0] == 4


def test_a_run_on_a_checkpoint_resumes_and_opens_without_torch(cli, point, tmp_path, monkeypatch):
    actor = Model(2)
    path = read(LAYOUTS["3"](actor, Model(1)), tmp_path).path
    flags = "--env", point, "--out", "run", "--assume", "activation=tanh", "--no-run-evals"
    status, out, _ = cli("train", *flags, "--init-from", path, "--num-timesteps", 0)
    assert status == 0 and re.search(r"value/hidden_0 +30 +trained +loaded", out)
    path.unlink()
    monkeypatch.setitem(sys.modules, "torch", None)
    np.testing.assert_allclose(load_policy("run")(OBS), actor.episode(), atol=1e-5)
    assert cli("train", "--resume", "run", "--num-timesteps", toy.STRIDE)[0] == 0


class Foreign:
    """Makes a folder if it is unpickled."""

    def __reduce__(self):
        return os.mkdir, ("unpickled",)


REFUSED = {
    "no actor as rsl_rl saves one: it holds critic": {"critic_state_dict": Model(1).state_dict()},
    "it holds weight, bias. Export the policy to ONNX": nn.Linear(4, 2).state_dict(),
    "names torch.nn.modules.linear.Linear, .* Export the policy to ONNX": nn.Linear(4, 2),
    "mkdir": LAYOUTS["1"](Model(2), Model(1)) | {"infos": Foreign()},
    "its actor has estimator.weight": joined(Model(2), Model(1), **{"estimator.weight": STD}),
    "its actor has encoder_state_dict": LAYOUTS["5"](Model(2), Model(1))
    | {"encoder_state_dict": {"layers": [STD]}},
    "its actor has obs_normalizer._clip": apart(
        Model(2), Model(1), {"std": STD, "obs_normalizer._clip": STD}
    ),
    "its actor has a second obs_normalizer._mean": LAYOUTS["5"](Model(2), Model(1))
    | {"obs_norm_state_dict": Model(2).obs_normalizer.state_dict()},
    "it has no std": apart(Model(4), Model(1), {}),
    "don't fit together": apart(Model(3), Model(1), {"std": STD}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_another_checkpoint_is_refused_briefly_and_runs_nothing(message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=message) as error:
        read(REFUSED[message], tmp_path)
    assert len(str(error.value)) < 400 and os.listdir() == ["model_3.pt"]


def test_a_damaged_weight_is_noticed(tmp_path):
    torch.save(LAYOUTS["1"](Model(2), Model(1)), path := tmp_path / "model_3.pt")
    path.write_bytes(path.read_bytes().replace(STD.numpy().tobytes(), (2 * STD).numpy().tobytes()))
    with pytest.raises(UsageError, match="fails its checksum"):
        read_policy(path, "path")
