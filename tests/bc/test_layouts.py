"""The layouts that other tools write, and what is refused before any values are read."""

import io
import tracemalloc
import zipfile
from types import SimpleNamespace

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toy

from ppo_freeze.bc.demos import read_demos
from ppo_freeze.errors import UsageError, UsageWarning
from ppo_freeze.rollout.record import record
from ppo_freeze.sim.simulation import Simulation

LENGTHS = np.arange(3, 15)
EPISODES = np.repeat(np.arange(12), LENGTHS)
STARTS, CUTS = np.diff(EPISODES, prepend=-1) > 0, np.cumsum(LENGTHS)
OBS = np.random.default_rng(0).standard_normal((len(EPISODES), 3), np.float32)
ACTIONS = np.tanh(OBS[:, :2])
# Each episode's observations, with a final one that no action follows, and its actions.
APART = [
    (np.r_[obs, [[9, 9, 9]]], actions)
    for obs, actions in zip(np.split(OBS, CUTS[:-1]), np.split(ACTIONS, CUTS[:-1]), strict=True)
]
WITH_FINALS = np.concatenate([obs for obs, _ in APART])


def write(path, arrays):
    if path.suffix == ".npz":
        np.savez(path, **arrays)
    else:
        with h5py.File(path, "w") as file:
            file.update(arrays)
    return str(path)


def assert_all_steps(demos):
    assert toy.same(demos[:3], (OBS, ACTIONS, EPISODES))


@pytest.mark.parametrize("obs", [OBS, WITH_FINALS], ids=["plain", "final observations"])
@pytest.mark.parametrize(
    "marks",
    [
        {"indices": CUTS[:-1], "terminal": np.ones(12, bool)},
        {"episode_starts": STARTS, "episode_returns": np.ones(12)},
        {"episode_starts": CUTS - LENGTHS},
        {"episode_ends": CUTS},
        {"episode_lengths": LENGTHS},
        {"terminal": np.roll(STARTS, -1)},
        {"is_first": STARTS, "is_last": np.roll(STARTS, -1), "indices": [2, 5]},
        {"episode_id": 2**62 + EPISODES},
    ],
    ids=",".join,
)
def test_every_kind_of_mark_gives_the_same_steps(tmp_path, obs, marks):
    assert_all_steps(read_demos(write(tmp_path / "d.npz", {"obs": obs, "acts": ACTIONS, **marks})))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"obs": WITH_FINALS[1:], "episode_starts": STARTS}, "12 more rows, not 11"),
        ({"episode_ends": CUTS + 1}, "doesn't divide 102 steps"),
        ({"episode_lengths": LENGTHS[1:]}, "doesn't divide 102 steps"),
        ({"obs": np.ones((102, 3, 4))}, "may be steps or episodes"),
        ({"acts": np.ones((102, 2, 4))}, "with a row for each step"),
    ],
)
def test_marks_and_shapes_that_do_not_add_up_are_refused(tmp_path, changes, message):
    with pytest.raises(UsageError, match=message):
        read_demos(write(tmp_path / "d.npz", {"obs": OBS, "acts": ACTIONS} | changes))


def test_stacked_episodes_lose_their_final_observations(tmp_path):
    obs, actions = OBS[:20].reshape(4, 5, 3), ACTIONS[:16].reshape(4, 4, 2)
    demos = read_demos(write(tmp_path / "d.npz", {"obs": obs, "acts": actions}))
    assert np.array_equal(demos.observations, obs[:, :4].reshape(16, 3))


def test_minari_infos_lose_their_last_row_and_dict_actions_are_joined(tmp_path):
    arrays = {}
    for number, (obs, actions) in enumerate(APART):
        episode = {"observations": obs[:, :2], "infos/goal": obs[:, 2]}
        episode |= {"actions/wrist": actions[:, 1], "actions/arm": actions[:, :1]}
        arrays |= {f"episode_{number}/{name}": x for name, x in episode.items()}
    assert_all_steps(read_demos(write(tmp_path / "d.hdf5", arrays), "observations,infos/goal"))


def test_tuple_actions_keep_their_order(tmp_path):
    arrays = {f"episode_0/actions/_index_{i}": [i / 2] for i in range(12)}
    demos = read_demos(write(tmp_path / "d.hdf5", arrays | {"episode_0/observations": [1, 2]}))
    assert demos.actions.tolist() == [[i / 2 for i in range(12)]]


def test_maniskill_trajectories_are_episodes(tmp_path):
    arrays = {}
    for number, (obs, actions) in enumerate(APART):
        episode = {"obs": obs, "actions": actions, "env_states/actors/cube": obs + 1}
        episode["terminated"] = np.arange(len(actions)) > 0  # it stays on after a success
        arrays |= {f"traj_{number}/{name}": x for name, x in episode.items()}
    assert_all_steps(read_demos(write(tmp_path / "a.h5", arrays)))
    write(tmp_path / "b.h5", arrays)
    with pytest.raises(UsageError, match=r"a\.h5: it holds several episodes"):
        read_demos(str(tmp_path))


@pytest.mark.parametrize("suffix", [".hdf5", ".npz"])
def test_a_folder_has_a_file_for_each_episode(tmp_path, suffix):
    for number, (obs, actions) in enumerate(APART):
        arrays = {"observations/qpos": obs[:-1], "observations/qvel": obs[1:], "action": actions}
        write(tmp_path / f"episode_{number}{suffix}", arrays)
    for other in ("notes.txt", f"._episode_0{suffix}"):
        (tmp_path / other).write_text("no episode")
    assert_all_steps(read_demos(str(tmp_path), "qpos"))
    (tmp_path / f"episode_7{suffix}").write_text("damaged")
    with pytest.raises(UsageError, match=f"episode_7{suffix}: "):
        read_demos(str(tmp_path), "qpos")


@pytest.mark.parametrize("dtype", [int, bool, float])
def test_integer_actions_are_warned_of(tmp_path, dtype):
    arrays = {"obs": OBS, "actions/arm": ACTIONS, "actions/grip": STARTS.astype(dtype)}
    with pytest.warns(UsageWarning, match="actions/grip holds only integers"):
        read_demos(write(tmp_path / "d.npz", arrays))


def test_integer_actions_with_many_values_are_not_warned_of(tmp_path, recwarn):
    ticks = np.c_[2000 + np.arange(len(OBS)) % 33, STARTS]
    read_demos(write(tmp_path / "d.npz", {"obs": OBS, "actions": ticks}))
    assert not recwarn.list
    with pytest.warns(UsageWarning, match="holds only integers"):
        read_demos(write(tmp_path / "d.npz", {"obs": OBS, "actions": ticks.clip(max=2031)}))


def test_csv_episode_ids_are_text(tmp_path):
    (tmp_path / "d.csv").write_text(
        "episode,obs_0,action_0\n1.1,0,.5\n1.10,0,.5\n1.10,0,.5\nb,0,.5"
    )
    assert read_demos(str(tmp_path / "d.csv")).episodes.tolist() == [0, 1, 1, 2]


def declare(path, rows, group="", **options):
    """Writes a small file whose arrays claim to have this many rows."""
    if path.suffix == ".npz":
        header = io.BytesIO()
        fields = {"descr": "<f4", "fortran_order": False, "shape": (rows, 1)}
        np.lib.format.write_array_header_1_0(header, fields)
        with zipfile.ZipFile(path, "w") as archive:
            for name in ("obs", "actions"):
                archive.writestr(f"{name}.npy", header.getvalue())
    else:
        with h5py.File(path, "w") as file:
            for name in ("obs", "actions"):
                file.create_dataset(group + name, (rows, 1), "f4", **options)


@pytest.mark.parametrize(
    ("files", "rows", "options", "message"),
    [
        (["a.h5"], 600_000_000, {}, "never written"),
        (["a.h5"], 600_000_000, {"chunks": True, "compression": "gzip"}, "never written"),
        (["a.h5"], 600_000_000, {"group": "traj_0/"}, "never written"),
        (["a.npz"], 600_000_000, {}, "never written"),
        (["a.npz"], 2**31, {}, "32.0 GiB; the limit is 16"),
        (["a.h5", "b.h5", "c.npz"], 2**29, {}, "24.0 GiB; the limit is 16"),
    ],
)
def test_what_is_only_declared_is_refused_without_allocating(
    tmp_path, files, rows, options, message
):
    for name in files:
        declare(tmp_path / name, rows, **options)
    tracemalloc.start()
    try:
        with pytest.raises(UsageError, match=message):
            read_demos(str(tmp_path))
        assert tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()


def test_a_virtual_dataset_needs_its_source(tmp_path):
    values = np.full((2**21, 1), 0.5, np.float32)
    layout = h5py.VirtualLayout(values.shape, values.dtype)
    layout[:] = h5py.VirtualSource("source.h5", "x", values.shape)
    with h5py.File(tmp_path / "d.h5", "w") as file:
        for name in ("obs", "actions"):
            file.create_virtual_dataset(name, layout)
    with pytest.raises(UsageError, match="never written"):
        read_demos(str(tmp_path / "d.h5"))
    write(tmp_path / "source.h5", {"x": values})
    assert np.array_equal(read_demos(str(tmp_path / "d.h5")).actions, values)


class Nested(toy.Point):
    def _obs(self, place):
        return {"arm": {"x": place[0], "past": jnp.stack([place, 2 * place])}, "goal": -place}


def test_nested_scalar_and_history_observations_are_recorded_and_read(tmp_path):
    networks = SimpleNamespace(
        policy_network=SimpleNamespace(apply=lambda _, __, obs: obs["goal"]),
        parametric_action_distribution=SimpleNamespace(mode=lambda logits: logits),
    )
    key = jax.random.PRNGKey(0)
    episodes = Simulation(5, 1, "xla").run(Nested(), 3, key).episodes
    path = write(tmp_path / "d.npz", record(episodes, networks, None, None, key, 0.1))
    past, both = read_demos(path, "arm/past"), read_demos(path, "arm/x,arm/past")
    place = -past.actions
    assert past.episodes.tolist() == [0] * 5 + [1] * 5 + [2] * 5
    assert np.array_equal(past.observations, np.c_[place, 2 * place])
    assert np.array_equal(both.observations, np.c_[place[:, 0], place, 2 * place])
