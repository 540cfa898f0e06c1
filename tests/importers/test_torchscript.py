"""TorchScript modules against torch over an episode."""

import sys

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
        (lambda: nn.Sequential(Window(), nn.Dropout(), nn.Linear(12, 2)), 4, 12),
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
