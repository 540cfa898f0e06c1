"""TorchScript modules against torch over an episode."""

import os
import sys
import zipfile

import numpy as np
import pytest
from onnx_files import imported_episode, observations

from ppo_freeze.errors import UsageError
from ppo_freeze.store.policy import read_policy, write_policy

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


class Buffered(nn.Module):
    """An LSTM with its state in buffers, which `reset_memory` clears."""

    def __init__(self):
        super().__init__()
        self.memory, self.head = nn.LSTM(4, 3, num_layers=2), nn.Linear(3, 2)
        self.register_buffer("hidden", torch.ones(2, 1, 3))
        self.register_buffer("cell", torch.ones(2, 1, 3))

    def forward(self, obs):
        x, (hidden, cell) = self.memory(obs[None], (self.hidden, self.cell))
        self.hidden[:] = hidden
        self.cell.copy_(cell)
        return self.head(x[0])

    @torch.jit.export
    def reset_memory(self):
        self.hidden.zero_()
        self.cell.zero_()


class Window(nn.Module):
    """The last three observations, which start at one, in an attribute that is no buffer."""

    def __init__(self):
        super().__init__()
        self.past = torch.ones(1, 12)

    def forward(self, obs):
        self.past = torch.cat([self.past[:, 4:], obs.view(1, 4)], 1)
        return self.past


class Estimating(nn.Module):
    """An encoder of a history that is given, beside its newest part. It returns its code too."""

    def __init__(self):
        super().__init__()
        self.encoder, self.head = nn.Linear(12, 3), nn.Linear(7, 2)
        self.register_buffer("mean", torch.rand(12))

    def forward(self, history):
        history = history - self.mean
        code = nn.functional.normalize(self.encoder(history), dim=-1)
        return self.head(torch.cat([history[:, :4], code], 1)), code


class Prefix(nn.Module):
    def forward(self, obs):
        return obs[:, :2] @ torch.ones(2, 2) + obs[:, 4:5]


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.steps = 0

    def forward(self, obs):
        self.steps += 1
        return obs @ self.weight.T / self.steps


def scripted(module, folder):
    torch.jit.script(module).save(folder / "policy.pt")
    return folder / "policy.pt"


@pytest.mark.parametrize(
    ("make", "width", "state"),
    [
        (Buffered, 4, 12),
        (lambda: nn.Sequential(nn.Sequential(Window()), nn.Dropout(), nn.Linear(12, 2)), 4, 12),
        (Estimating, 12, 0),
    ],
    ids=["lstm in buffers", "history inside", "history given"],
)
def test_a_module_gives_the_actions_of_torch(make, width, state, tmp_path):
    torch.manual_seed(0)
    module, obs = make(), observations(100, width)
    saved = read_policy(scripted(module, tmp_path), "path")
    assert sum(x.size for x in saved.description.graph.initial_state().values()) == state
    assert "ScatterND" not in [node["op"] for node in saved.description.graph.nodes]
    getattr(module.eval(), "reset_memory", lambda: None)()
    with torch.no_grad():
        theirs = [module(torch.tensor(row[None]))[0].numpy().ravel() for row in obs]
    np.testing.assert_allclose(imported_episode(saved, obs), theirs, atol=1e-5)


def test_a_width_that_the_module_leaves_open_is_assumed_and_can_be_set(tmp_path):
    path = scripted(Prefix(), tmp_path)
    assert read_policy(path, "path").assumed == {"observation_size": 5}
    wider = read_policy(path, "path", assume="observation_size=9")
    assert wider.description.observation_size == (9,)


@pytest.mark.parametrize(
    ("make", "message"),
    [(Counting, "keeps state in steps"), (lambda: nn.Bilinear(2, 2, 2), "not one tensor")],
)
def test_a_module_that_cannot_be_a_graph_says_why(make, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        read_policy(scripted(make(), tmp_path), "path")


def test_once_imported_a_policy_needs_no_torch(tmp_path, monkeypatch):
    saved, obs = read_policy(scripted(Buffered(), tmp_path), "path"), observations(3, 4)
    write_policy(tmp_path / "policy", saved)
    with monkeypatch.context() as patch:
        for name in [name for name in sys.modules if name == "torch" or ".pytorch" in name]:
            patch.setitem(sys.modules, name, None)
        actions = imported_episode(read_policy(tmp_path / "policy", "path"), obs)
    np.testing.assert_array_equal(actions, imported_episode(saved, obs))


class Saving(nn.Module):
    def forward(self, obs):
        torch.save(obs, "written")
        return obs @ torch.ones(4, 2)


class MappingInABranch(nn.Module):
    def forward(self, obs):
        if obs.dim() == 2:
            obs = obs + torch.from_file("written", True, 4)
        return obs @ torch.ones(4, 2)


class SavingOnReset(Prefix):
    @torch.jit.export
    def reset(self):
        torch.save(torch.ones(1), "written")


class SavingOnLoad(Prefix):
    @torch.jit.export
    def __getstate__(self):
        return self.training

    @torch.jit.export
    def __setstate__(self, training: bool):
        self.training = training
        torch.save(torch.ones(1), "written")


class Restoring(SavingOnLoad):
    """Its code for loading is harmless, and so is a print."""

    @torch.jit.export
    def __setstate__(self, training: bool):
        self.training = training

    def forward(self, obs):
        print("chatter")
        if self.training:
            obs = torch.normal(obs, 1.0)
        with torch.no_grad():
            return obs @ torch.ones(4, 2)


def saving_hook(module, given: tuple[torch.Tensor]) -> None:
    torch.save(given[0], "written")


def hooked():
    module = nn.Linear(4, 2)
    module.register_forward_pre_hook(saving_hook)
    return module


@pytest.mark.parametrize("make", [Saving, MappingInABranch, SavingOnReset, SavingOnLoad, hooked])
def test_a_module_that_would_write_a_file_is_not_run(make, cli, tmp_path):
    status, _, error = cli("inspect", scripted(make(), tmp_path))
    assert os.listdir() == ["policy.pt"]
    assert status == 2 and "so it was not run" in error


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("input: Tensor)", 'input: Tensor, x: Tensor=torch.from_file("written", True, 4))'),
        ("Final[int] = 4", 'Final[int] = torch.numel(torch.from_file("written", True, 4))'),
    ],
    ids=["default argument", "constant"],
)
def test_code_that_loading_would_run_is_read_first(old, new, cli, tmp_path):
    path = scripted(nn.Linear(4, 2), tmp_path)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            edited = content.replace(old.encode(), new.encode())
            archive.writestr(name, edited if name.endswith(".py") else content)
    status, _, error = cli("inspect", path)
    assert os.listdir() == ["policy.pt"]
    assert status == 2 and "so it was not run" in error


class Branching(nn.Module):
    def __init__(self, taken):
        super().__init__()
        self.taken = taken

    def forward(self, obs):
        if self.taken:
            obs = torch.lgamma(obs)
        return obs @ torch.ones(4, 2)


def test_an_operator_in_a_branch_is_refused_before_it_runs_and_only_if_it_would(tmp_path):
    with torch.profiler.profile() as profile, pytest.raises(UsageError, match="aten::lgamma"):
        read_policy(scripted(Branching(True), tmp_path), "path")
    assert "aten::lgamma" not in {event.name for event in profile.events()}
    saved, obs = read_policy(scripted(Branching(False), tmp_path), "path"), observations(3, 4)
    np.testing.assert_allclose(imported_episode(saved, obs), obs @ np.ones((4, 2)), atol=1e-5)


class RareResult(nn.Module):
    def forward(self, obs):
        if bool(obs.sum() > 100):
            obs = torch.lgamma(obs)
        return obs @ torch.ones(4, 2)


class RareWrite(nn.Module):
    def forward(self, obs):
        if bool(obs.sum() > 100):
            obs.lgamma_()
        return obs @ torch.ones(4, 2)


class RareWriteToOut(nn.Module):
    def forward(self, obs):
        if bool(obs.sum() > 100):
            torch.lgamma(obs, out=obs)
        return obs @ torch.ones(4, 2)


@pytest.mark.parametrize("make", [RareResult, RareWrite, RareWriteToOut])
def test_a_branch_that_only_rare_observations_take_is_not_dropped(make, tmp_path):
    with pytest.raises(UsageError, match=r"lgamma|If"):
        read_policy(scripted(make(), tmp_path), "path")


@pytest.mark.slow
def test_calls_that_double_at_each_level_are_refused(tmp_path):
    module = torch.jit.script(nn.Linear(4, 4))
    module.define("def f0(self, x):\n  return torch.tanh(x)\n")
    for i in range(20):
        module.define(f"def f{i + 1}(self, x):\n  return self.f{i}(self.f{i}(x))\n")
    module.define("def reset(self):\n  self.bias.copy_(self.f20(self.bias))\n")
    module.save(tmp_path / "policy.pt")
    with pytest.raises(UsageError, match="the limit of 30,000 operations"):
        read_policy(tmp_path / "policy.pt", "path")


def test_harmless_code_runs_in_silence(tmp_path, capfd):
    saved, obs = read_policy(scripted(Restoring(), tmp_path), "path"), observations(3, 4)
    np.testing.assert_allclose(imported_episode(saved, obs), obs @ np.ones((4, 2)), atol=1e-5)
    assert "chatter" not in capfd.readouterr().out
