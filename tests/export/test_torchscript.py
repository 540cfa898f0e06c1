"""Exports as TorchScript, called as deploy scripts call them, against the originals."""

import json
import sys

import numpy as np
import onnx
import pytest
import toy
from onnx_files import Net, expected, flagged_policy, observations, save, session

import ppo_freeze
from ppo_freeze.errors import RunError, UsageError, UsageWarning
from ppo_freeze.export import agreement
from ppo_freeze.store.policy import read_policy, write_check

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

OBS = 3 * observations(20, 4)


@pytest.fixture(autouse=True)
def small(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(agreement, "STEPS", 5)
    torch.manual_seed(0)
    torch.set_num_threads(1)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory = nn.LSTM(4, 8, num_layers=2)
        self.actor = nn.Sequential(nn.Linear(8, 8), nn.ELU(), nn.Linear(8, 2))
        self.register_buffer("hidden_state", torch.zeros(2, 1, 8))
        self.register_buffer("cell_state", torch.zeros(2, 1, 8))

    def forward(self, x):
        out, (hidden, cell) = self.memory(x.unsqueeze(0), (self.hidden_state, self.cell_state))
        self.hidden_state[:] = hidden
        self.cell_state[:] = cell
        return self.actor(out.squeeze(0))


class Delayed(nn.Module):
    """It acts on an old observation, through two states of which one doesn't start at zero."""

    def __init__(self):
        super().__init__()
        self.register_buffer("newer", torch.zeros(4))
        self.register_buffer("older", torch.ones(4))

    def forward(self, obs):
        action = self.older[:2] + obs.view(4)[2:]
        self.older = self.newer.clone()
        self.newer = obs.view(4).clone()
        return action


class Pair(nn.Linear):
    def forward(self, obs):
        return obs.sum(-1), obs @ self.weight.T


class Planner(nn.Linear):
    def forward(self, obs):
        return torch.tanh(obs @ self.weight.T).view(-1, 3, 2)


def scripted(module, **extra_files):
    torch.jit.save(torch.jit.script(module), "original.pt", extra_files)
    return torch.jit.load("original.pt")


def exported(policy="original.pt", out="policy.pt", **options):
    return torch.jit.load(ppo_freeze.export_policy(policy, out, **options).path)


def episode(module):
    return np.array([module(torch.from_numpy(obs)[None]).detach().numpy() for obs in OBS])


def stepped(policy):
    state, actions = policy.initial_state(), []
    for obs in OBS:
        action, state = policy.step(obs, state)
        actions.append(action[None])
    return np.array(actions)


def metadata():
    files = {"ppo_freeze.json": ""}
    torch.jit.load("policy.pt", _extra_files=files)
    return json.loads(files["ppo_freeze.json"])


def test_an_mlp_takes_the_originals_shapes_and_rounds_as_it_does(monkeypatch):
    original = scripted(nn.Sequential(nn.Linear(4, 32), nn.ELU(), nn.Linear(32, 2)), gains="20,1")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    module = exported()
    for shape in [(4,), (1, 4), (7, 4), (2, 3, 4)]:
        obs = torch.randn(shape)
        torch.testing.assert_close(module(input=obs), original(input=obs), rtol=0, atol=1e-6)
    np.testing.assert_array_equal(episode(module), episode(original))
    with pytest.raises(torch.jit.Error, match=r"must end in \[4\]"):
        module(torch.zeros(1, 8))
    files = {"gains": ""}
    torch.jit.load("policy.pt", _extra_files=files)
    assert files == {"gains": b"20,1"}


def test_an_lstm_keeps_its_state_in_the_originals_buffers_and_imports_again():
    original, module = scripted(Recurrent()), exported()
    actions = episode(original)
    np.testing.assert_array_equal(episode(module), actions)
    assert [name for name, _ in module.named_buffers()] == ["hidden_state", "cell_state"]
    torch.testing.assert_close(list(module.buffers()), list(original.buffers()))
    with pytest.raises(torch.jit.Error, match="one observation at a time"):
        module(torch.zeros(2, 4))
    for reset in (module.reset, module.reset_memory):
        reset()
        np.testing.assert_array_equal(episode(module), actions)
    np.testing.assert_allclose(stepped(ppo_freeze.load_policy("policy.pt")), actions, atol=1e-6)


def test_states_start_at_their_own_values_and_an_action_needs_no_batch_axis():
    actions = episode(scripted(Delayed()))
    module = exported()
    assert module.older.tolist() == [1, 1, 1, 1] and actions.shape == (20, 2)
    for _ in range(2):
        np.testing.assert_allclose(episode(module), actions, atol=1e-6, strict=True)
        module.reset()


def test_a_tuple_keeps_the_actions_place_and_says_that_the_rest_is_gone():
    original, obs = scripted(Pair(4, 2).double()), torch.randn(3, 4).double()
    with pytest.warns(UsageWarning, match="at index 1. Its other entries are None"):
        other, action = exported(assume="output=1")(obs)
    assert other is None
    torch.testing.assert_close(action, original(obs)[1], rtol=0, atol=1e-6)


@pytest.mark.parametrize("steps", [3, 2])
def test_a_module_that_plans_chunks_gives_one_action_a_call(steps):
    chunks = episode(scripted(Planner(4, 6)))
    queued = np.array([chunks[time - time % steps, :, time % steps] for time in range(len(OBS))])
    with pytest.warns(UsageWarning, match="one action"):
        module = exported(execute_steps=steps)
    np.testing.assert_allclose(episode(module), queued, atol=1e-6, strict=True)
    np.testing.assert_allclose(stepped(ppo_freeze.load_policy("policy.pt")), queued, atol=1e-6)


def test_an_onnx_base_gives_its_inputs_in_order_and_its_names_stay_text():
    net = Net()
    late, early = "x); torch.save(x, 'written'", "self"
    action = net.Add(net.dense(late, 3, 2), net.dense(early, 1, 2))
    inputs = {late: [1, 3], "unread": [1, 1], early: [1, 1]}
    model = net.model(inputs, {"actions": action, "value": net.Neg("unread")})
    onnx.helper.set_model_props(model, {"joint_names": "hip,knee"})
    path = save(model, "base.onnx")
    with pytest.warns(UsageWarning, match="An ONNX export has value"):
        module = exported(path)
    rows = {late: OBS[:, :3], "unread": OBS[:, :1], early: OBS[:, 3:]}
    actions = module(*map(torch.from_numpy, rows.values()))
    np.testing.assert_allclose(actions, expected(path, "actions", **rows), atol=1e-5)
    assert metadata() == {"joint_names": "hip,knee"}


def test_an_onnx_bases_start_flag_still_clears_the_state():
    module = exported(save(flagged_policy("episode_starts", 1, "training"), "base.onnx"))
    obs = torch.from_numpy(OBS[:1])
    first, second, again = (module(obs, torch.tensor([flag])) for flag in (0.0, 0.0, 1.0))
    assert torch.equal(first, again) and not torch.allclose(first, second)


def test_a_wrong_translation_is_caught_and_onnxs_options_are_refused(tmp_path, monkeypatch):
    from ppo_freeze.onnx.to_torch import source

    scripted(nn.Sequential(nn.Linear(4, 2), nn.Tanh()))
    monkeypatch.setitem(source._FUNCTIONS, "Tanh", "erf")
    with pytest.raises(RunError, match="differ from the policy's"):
        exported()
    with pytest.raises(UsageError, match=r"is for \.onnx files"):
        exported(any_batch=True)
    assert not (tmp_path / "policy.pt").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"base": "original.pt", "freeze": ["Encoder_0", "BCModel_0"], "memory": "gru"},
        {"init_from": "original.pt", "lora": ["Encoder_0", "BCModel_0"]},
    ],
    ids=["a residual with memory", "adapters"],
)
def test_a_trained_policy_is_the_onnx_export_with_its_metadata_and_verdict(options):
    before = episode(scripted(Recurrent()))
    run = ppo_freeze.finetune(
        toy.Point(), out="run", critic_warmup_iterations=0, check=False, **options
    )
    check = {"verdict": "worse", "reason": "It falls.", "repaired": "", "physics": "", "rows": []}
    write_check(read_policy("run", "run"), check)
    with pytest.raises(UsageError, match="worse than its base"):
        exported("run")
    actions = episode(exported("run", force=True))
    assert np.abs(actions - before).max() > 1e-4
    np.testing.assert_allclose(actions, stepped(run.policy), atol=1e-5)

    runner = session(ppo_freeze.export_policy("run", "policy.onnx", force=True).path)
    states = {}
    for each in runner.get_inputs()[1:]:
        states[each.name] = np.zeros([n if isinstance(n, int) else 1 for n in each.shape], "f")
    for obs, action in zip(OBS, actions, strict=True):
        theirs, *after = runner.run(None, {"obs": obs[None], **states})
        states = dict(zip(states, after, strict=True))
        np.testing.assert_allclose(action, theirs, atol=1e-5)
    assert metadata() == runner.get_modelmeta().custom_metadata_map
    assert metadata()["ppo_freeze.verdict"] == "worse"


@pytest.mark.slow
def test_a_run_resumes_though_it_has_no_record_of_how_its_base_is_called(tmp_path):
    scripted(nn.Linear(4, 2))
    options = {"run_evals": False, "check": False}
    ppo_freeze.finetune(toy.Point(), base="original.pt", out="run", num_timesteps=0, **options)
    (path,) = tmp_path.glob("run/checkpoints/*/policy/policy.json")
    record = json.loads(path.read_text())
    del record["network"]["options"]["spec"]["script"]
    path.write_text(json.dumps(record))
    ppo_freeze.finetune(toy.Point(), resume="run", num_timesteps=toy.STRIDE)
    assert read_policy("run", "run").step == toy.STRIDE
