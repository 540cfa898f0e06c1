import re

import h5py
import numpy as np
import pytest
import toy
from demo_files import FILES, obs_key, save

from ppo_freeze.bc import columns
from ppo_freeze.bc.demos import read_demos
from ppo_freeze.errors import UsageError
from ppo_freeze.store.policy import read_policy

# Twelve of each, so that sorting names as text would put 10 before 2.
EPISODES = np.repeat(np.arange(12), np.arange(3, 15))
ENDS = np.diff(EPISODES, append=12) > 0
OBS = np.random.default_rng(0).standard_normal((len(ENDS), 12), np.float32)
ACTIONS = 2 * np.tanh(OBS[:, :2])
OBS[:, 5] = 7
ONES = np.ones((2, 3))


def hdf5(path, datasets):
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "a") as file:
        file.update(datasets)
    return str(path)


def table(tmp_path, text, **options):
    (tmp_path / "demos.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_demos(str(tmp_path / "demos.csv"), **options)


def refused(message):
    return pytest.raises(UsageError, match=re.escape(message))


@pytest.mark.parametrize("layout", FILES)
def test_every_format_reads_as_the_steps_that_were_saved(tmp_path, layout):
    save(layout, tmp_path / FILES[layout], OBS, ACTIONS, ENDS)
    demos = read_demos(str(tmp_path / FILES[layout]), obs_key(layout))
    assert toy.same(demos[:4], (OBS, ACTIONS, EPISODES))


@pytest.mark.slow
def test_every_format_clones_to_the_same_policy(cli):
    policies = []
    for layout, name in FILES.items():
        save(layout, name, OBS, ACTIONS, ENDS)
        flags = "--obs-key", obs_key(layout), "--epochs", 2, "--encoder-sizes", 8
        assert cli("bc", "--demos", name, "--out", layout, *flags)[0] == 0
        policies.append(read_policy(layout, "run"))
    for policy in policies[1:]:
        assert toy.same(policy.weights, policies[0].weights)
        assert policy.description == policies[0].description


@pytest.mark.parametrize("layout", FILES)
def test_input_past_the_limit_is_refused(tmp_path, monkeypatch, layout):
    save(layout, tmp_path / FILES[layout], OBS, ACTIONS, ENDS)
    monkeypatch.setattr(columns, "MAX_BYTES", 1000)
    with refused("the limit is"):
        read_demos(str(tmp_path / FILES[layout]), obs_key(layout))


@pytest.mark.parametrize("group", ["", "episode_0/"])
def test_hdf5_is_judged_by_the_declared_shapes_of_what_is_read(tmp_path, group):
    path = hdf5(tmp_path / "d.h5", {f"{group}actions": ONES, f"{group}observations/arm": ONES})
    with h5py.File(path, "a") as file:
        file.create_dataset(f"{group}observations/camera", (2, 2**37), "f4", chunks=(1, 64))
    assert read_demos(path, "arm").observations.shape == (2, 3)
    with refused("1,024.0 GiB; the limit is 16"):
        read_demos(path, "camera")


@pytest.mark.parametrize(
    ("layout", "place"),
    [
        ("npz", "observations[7, 10]"),
        ("d4rl", "observations[7, 10]"),
        ("minari", "/episode_2/observations[0, 10]"),
        ("robomimic", "/data/demo_2/obs/object[0, 4]"),
        ("csv", "line 9, column obs_10"),
    ],
)
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_value_that_is_not_finite_is_refused_with_its_place(tmp_path, layout, place, value):
    obs = OBS.copy()
    obs[7, 10] = value
    save(layout, tmp_path / FILES[layout], obs, ACTIONS, ENDS)
    with refused(f"{place} is {value}"):
        read_demos(str(tmp_path / FILES[layout]), obs_key(layout))


@pytest.mark.parametrize("layout", ["npz", "d4rl"])
def test_a_file_cut_short_is_refused(tmp_path, layout):
    path = tmp_path / FILES[layout]
    save(layout, path, OBS, ACTIONS, ENDS)
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(UsageError, match=r"expected an npz file|cannot read it as HDF5"):
        read_demos(str(path))


def test_a_minari_folder_with_nested_observations_and_weights(tmp_path):
    with refused("has no data/main_data.hdf5"):
        read_demos(str(tmp_path))
    episode = {"actions": ONES, "observations/arm/angle": [1, 2, 3], "weights": [4, 5]}
    episode["observations/goal"] = np.arange(12).reshape(3, 2, 2)
    hdf5(tmp_path / "data/main_data.hdf5", {f"episode_0/{k}": x for k, x in episode.items()})
    demos = read_demos(str(tmp_path), "goal,arm/angle")
    assert demos.observations.tolist() == [[0, 1, 2, 3, 1], [4, 5, 6, 7, 2]]
    assert demos.weights.tolist() == [4, 5]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("state", "keys and sizes: object (6), robot (6)"),
        ("robot,objct", "Did you mean 'object'?"),
        ("robot,robot", "each once"),
    ],
)
def test_several_observation_keys_need_a_choice(tmp_path, keys, message):
    save("robomimic", tmp_path / "d.hdf5", OBS, ACTIONS, ENDS)
    with refused(message):
        read_demos(str(tmp_path / "d.hdf5"), keys)


def test_a_lone_observation_key_is_read_and_not_the_simulators_states(tmp_path):
    demo = {"data/demo_1/actions": ONES, "data/demo_1/states": ONES}
    with refused("/data/demo_1 has no obs"):
        read_demos(hdf5(tmp_path / "d.hdf5", demo))
    demos = read_demos(hdf5(tmp_path / "d.hdf5", {"data/demo_1/obs/flat": 2 * ONES}))
    assert (demos.obs_keys, demos.observations.min()) == (("flat",), 2)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"observations": np.ones((3, 4))}, "/episode_1/observations has shape (3, 4)"),
        ({"observations": np.ones((4, 3))}, "has shape (4, 3); expected (3, 3)"),
        ({"observations": [b"a", b"b"]}, "/episode_1/observations is no array of numbers"),
        ({}, "/episode_1 has no dataset named observations"),
        ({"observations": ONES, "weights": [1, 1]}, "/episode_0 has no dataset named weights"),
    ],
)
def test_episodes_that_disagree_are_refused(tmp_path, second, message):
    first = {"episode_0/observations": np.ones((3, 3)), "episode_0/actions": ONES}
    second = {f"episode_1/{name}": x for name, x in {"actions": ONES, **second}.items()}
    with refused(message):
        read_demos(hdf5(tmp_path / "d.hdf5", first | second))


@pytest.mark.parametrize(
    "text",
    [
        "obs_0,obs_1,action_0,done\n0.5,-2,1.25,1\n3,1e-3,0,0\n",
        "\ufeffobs_0;obs_1;action_0;done\r\n0,5;-2;1,25;TRUE\r\n3;1,0E-03;0;FALSE\r\n;;;\r\n",
        " OBS_1 \tObs 0\tAction[0]\tTerminal\n\n-2\t0,5\t1,25\t1\n \n0,001\t3\t0\t0",
        'obs_0,obs_1,action,done,\n"0,5",-2,"1,25",1\n3,"0,001",0,0\n',
        "Observations, actions\n\n,obs_0,obs_1,action_0,episode\n0,.5,-2,1.25,b\n1,3,.001,0,a\n",
        'note,obs_0,obs_1,action_0,done,next_obs_5\n"a, b.\nc",.5,-2,1.25,1,nan\n,3,.001,0,0,\n',
    ],
)
def test_a_csv_reads_alike_however_it_was_saved(tmp_path, text):
    expected = np.float32([[0.5, -2], [3, 0.001]]), [[1.25], [0]], [0, 1]
    assert all(map(np.array_equal, table(tmp_path, text)[:3], expected))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("obs_0,obs_2,action_0\n1,2,3", "has obs_2 but no obs_1"),
        ("obs_1,obs_2,action_0\n1,2,3", "but no obs_0"),
        ("obs_0,Obs_00,action_0\n1,2,3", "both obs_0 and Obs_00"),
        ("obs_0,obs_1 (m),action_0\n1,2,3", "has 'obs_1 (m)'; name it obs_1"),
        ('Title\nobs_0,action_0,x\n\n1,2,"a\nb"\n1,,c', "line 6, column action_0 is empty"),
        ("obs_0,action_0\n1,#N/A", "line 2, column action_0 is '#N/A'"),
        ("obs_0,action_0\n1,1e39", "line 2, column action_0 is inf"),
        ("obs_0,action_0,x\n1,2,3\n1,2", "line 3 has 2 cells, and the header has 3"),
        ("obs_0,action_0\n0,5,1", "Decimal commas need quotes"),
        ('obs_0,action_0,x\n1,2,"a\n1,2,b', "line 2: unexpected end of data"),
        ("obs_0;action_0\n1.234;0,5", "the decimal mark is unclear"),
        ("obs_0;action_0\n1,234;1", "'1,234', which may be decimals or thousands"),
        (",obs_0,action_0\n0,1,2\n1,1,2\nTotal,2,4", "line 4 is a row of 'Total'"),
        ("obs_0,action_0\n", "no steps"),
        ("1,2\n3,4", "is a header like obs_0"),
        ("", "it is empty"),
        ("obs_0,action_0\n1,2".encode("utf-16"), "save it as CSV UTF-8"),
        ("obs_0,action_0,weight\n1,2,1\n1,2,-3", "line 3, column weight is -3"),
        ("obs_0,action_0,weight\n1,2,0\n1,2,0", "weight is 0 for every step"),
    ],
)
def test_a_bad_or_ambiguous_csv_is_refused_with_the_cause(tmp_path, text, message):
    with refused(message):
        table(tmp_path, text)


def test_a_long_csv_keeps_its_order_and_its_line_numbers(tmp_path):
    text = "obs_0,action_0\n" + "".join(f"{step},0\n\n" for step in range(40_000))
    assert np.array_equal(table(tmp_path, text).observations[:, 0], np.arange(40_000))
    with refused("line 80002, column obs_0 is nan"):
        table(tmp_path, text + "nan,0")


def test_weights_can_be_named_or_turned_off(tmp_path):
    text = "obs_0,action_0,Weight,quality\n1,2,3,4"
    assert table(tmp_path, text).weights.tolist() == [3]
    assert table(tmp_path, text, sample_weights="quality").weights.tolist() == [4]
    assert table(tmp_path, text, sample_weights="none").weights is None
    with refused("none of the arrays score. It has: obs, action, weight, quality"):
        table(tmp_path, text, sample_weights="score")
