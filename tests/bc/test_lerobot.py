"""LeRobot datasets, laid out as its own writer does, and the ways they get damaged."""

import json
import re
import shutil
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ppo_freeze.bc import parquet
from ppo_freeze.bc.demos import read_demos
from ppo_freeze.errors import UsageError

LENGTHS = [4, 6, 3, 5]
EPISODES = np.repeat(np.arange(4), LENGTHS)
FRAMES = np.concatenate([np.arange(length) for length in LENGTHS])
VALUES = np.random.default_rng(0).standard_normal((18, 14), np.float32)
STATE, ENV, GRIP, POSE, ACTIONS = np.split(VALUES, [3, 5, 6, 12], axis=1)
FEATURES = {
    "observation.state": STATE,
    "observation.environment_state": ENV,
    "observation.grip": GRIP,
    "observation.pose": POSE.reshape(18, 2, 3),
    "action": ACTIONS,
    "episode_index": EPISODES[:, None],
    "frame_index": FRAMES[:, None],
}
V2_PATH = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
V3_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
# The file with episodes 2 and 3 in version 3.0.
SECOND = "data/chunk-000/file-001.parquet"
LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


def arrow(values):
    """A shape of (1,) is stored as a number, one axis as a fixed list, and more as nested lists."""
    if values.shape[1:] == (1,):
        return pa.array(values[:, 0])
    if values.ndim == 2:
        return pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
    return pa.array(values.tolist())


def save(table, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, row_group_size=3, compression="none")


def write(root, version="v3.0", features=FEATURES, files=None):
    """Writes a dataset with an embedded image, and a video that wasn't downloaded."""
    table = pa.table({name: arrow(values) for name, values in features.items()})
    images = pa.array([{"bytes": b"PNG", "path": "frame.png"}] * 18)
    table = table.append_column("observation.images.top", images)
    if version == "v3.0":
        for index, rows in enumerate(files or [np.arange(10), np.arange(10, 18)]):
            save(table.take(rows), root / V3_PATH.format(chunk_index=0, file_index=index))
        places = pa.table({"data/chunk_index": [0] * 4, "data/file_index": [0, 0, 1, 1]})
        save(places, root / "meta/episodes/chunk-000/file-000.parquet")
    else:
        for episode in range(4):
            name = V2_PATH.format(episode_chunk=episode // 3, episode_index=episode)
            save(table.filter(episode == EPISODES), root / name)
    stated = {name: {"dtype": str(x.dtype), "shape": x.shape[1:]} for name, x in features.items()}
    stated["observation.images.top"] = {"dtype": "image", "shape": [10**5, 10**5, 3]}
    stated["observation.images.side"] = {"dtype": "video", "shape": [480, 640, 3]}
    stated["language"] = {"dtype": "string", "shape": [1]}
    info = {"codebase_version": version, "total_episodes": 4, "total_frames": 18, "chunks_size": 3}
    info |= {"data_path": V3_PATH if version == "v3.0" else V2_PATH, "features": stated}
    (root / "meta").mkdir(exist_ok=True)
    (root / "meta/info.json").write_text(json.dumps(info))
    return str(root)


def edit_info(root, **changes):
    path = root / "meta/info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def replace_column(path, name, rows):
    table = pq.read_table(path).drop_columns(name)
    save(table if rows is None else table.append_column(name, pa.array(rows)), path)


def refused(message):
    return pytest.raises(UsageError, match=re.escape(message))


def assert_all_steps(demos):
    np.testing.assert_array_equal(demos.observations, STATE)
    np.testing.assert_array_equal(demos.actions, ACTIONS)
    np.testing.assert_array_equal(demos.episodes, EPISODES)


@pytest.mark.parametrize("version", ["v2.0", "v2.1", "v3.0"])
@pytest.mark.parametrize("inner", ["", "data"])
def test_states_and_actions_are_read(tmp_path, version, inner):
    write(tmp_path, version)
    demos = read_demos(str(tmp_path / inner))
    assert_all_steps(demos)
    assert (demos.obs_keys, demos.held_out) == (("state",), None)


def test_the_note_says_what_was_left_out(tmp_path):
    note = read_demos(write(tmp_path)).note
    assert "left out: observation.environment_state (2), observation.grip (1)," in note
    assert "as in state,environment_state" in note
    assert "passed over: observation.images.top, observation.images.side" in note
    assert "left out" not in read_demos(str(tmp_path), "state,environment_state,grip,pose").note


@pytest.mark.parametrize("prefix", ["", "observation."])
def test_keys_are_joined_by_short_or_full_names(tmp_path, prefix):
    keys = ("environment_state", "state", "grip", "pose")
    demos = read_demos(write(tmp_path), ",".join(prefix + key for key in keys))
    np.testing.assert_array_equal(demos.observations, np.hstack([ENV, STATE, GRIP, POSE]))
    assert demos.obs_keys == keys


@pytest.mark.parametrize("actions", [GRIP, POSE.reshape(18, 2, 3), POSE.reshape(18, 3, 1, 2)])
def test_a_frame_may_be_one_number_or_have_several_axes(tmp_path, actions):
    demos = read_demos(write(tmp_path, features=FEATURES | {"action": actions}), "pose")
    np.testing.assert_array_equal(demos.actions, actions.reshape(18, -1))
    np.testing.assert_array_equal(demos.observations, POSE)
    assert demos.obs_shape == (2, 3)


def test_other_usual_names_are_read(tmp_path):
    marks = {"episode_index": EPISODES[:, None], "frame_index": FRAMES[:, None]}
    for state in ("state", "observation.environment_state"):
        features = marks | {state: STATE, "actions": ACTIONS}
        assert_all_steps(read_demos(write(tmp_path, features=features)))


def test_rows_come_in_episode_and_frame_order(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_BATCH_VALUES", 4)
    files = np.split(np.random.default_rng(1).permutation(18), 3)
    assert_all_steps(read_demos(write(tmp_path, files=files)))


def test_embedded_images_are_not_read(tmp_path):
    write(tmp_path)
    content = bytearray((tmp_path / SECOND).read_bytes())
    group = pq.read_metadata(tmp_path / SECOND).row_group(0)
    image = group.column(group.num_columns - 2)
    start = image.dictionary_page_offset
    content[start : start + 20] = b"\xff" * 20
    (tmp_path / SECOND).write_bytes(content)
    with pytest.raises((OSError, pa.ArrowException)):
        pq.read_table(tmp_path / SECOND)
    assert_all_steps(read_demos(str(tmp_path)))


def test_files_may_be_links_as_in_a_hugging_face_cache(tmp_path):
    root = tmp_path / "snapshot [1]"
    write(root)
    (root / SECOND).rename(tmp_path / "blob")
    (root / SECOND).symlink_to(tmp_path / "blob")
    assert_all_steps(read_demos(str(root)))
    (tmp_path / "blob").unlink()
    with refused(f"{SECOND} is no file"):
        read_demos(str(root))


def test_more_frames_than_stated_are_read_with_a_note(tmp_path):
    write(tmp_path)
    edit_info(tmp_path, total_frames=13, total_episodes=3)
    demos = read_demos(str(tmp_path))
    assert_all_steps(demos)
    assert "18 frames, though meta/info.json states 13" in demos.note


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("images.side", "observation.images.side holds images"),
        ("state,observation.images.top", "observation.images.top holds images"),
        ("enviroment_state", "Did you mean 'environment_state'?"),
        ("state,observation.state", "names state twice"),
    ],
)
def test_a_bad_key_is_refused(tmp_path, keys, message):
    with refused(message):
        read_demos(write(tmp_path), keys)


def test_a_dataset_of_images_alone_is_refused(tmp_path):
    features = {name: FEATURES[name] for name in ("action", "episode_index", "frame_index")}
    with refused("it has images and no observation.state"):
        read_demos(write(tmp_path, features=features))


@pytest.mark.parametrize("part", [SECOND, "data/chunk-000"])
def test_a_part_of_a_dataset_points_to_the_whole(tmp_path, part):
    write(tmp_path)
    with refused(f"name the whole folder, {tmp_path}"):
        read_demos(str(tmp_path / part))


@pytest.mark.parametrize(
    ("version", "name", "message"),
    [
        ("v3.0", SECOND, f"{SECOND} is missing: it holds 10 frames, but meta/info.json states 18"),
        ("v2.1", "data/chunk-001/episode_000003.parquet", "001/episode_000003.parquet is missing"),
        ("v3.0", "meta/info.json", "meta/info.json is missing"),
    ],
)
def test_a_missing_file_is_named(tmp_path, version, name, message):
    write(tmp_path, version)
    (tmp_path / name).unlink()
    with refused(message):
        read_demos(str(tmp_path))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (SECOND, LFS, f"{SECOND} is a Git LFS pointer"),
        (SECOND, "", f"{SECOND} is cut short"),
        ("meta/info.json", LFS, "meta/info.json is a Git LFS pointer"),
        ("meta/info.json", '{"codebase_', "meta/info.json is not JSON"),
        ("meta/info.json", "[]", "codebase_version is missing"),
    ],
)
def test_a_file_with_other_content_is_named(tmp_path, name, text, message):
    write(tmp_path)
    (tmp_path / name).write_text(text)
    with refused(message):
        read_demos(str(tmp_path))


def test_a_file_cut_short_is_named(tmp_path):
    write(tmp_path)
    (tmp_path / SECOND).write_bytes((tmp_path / SECOND).read_bytes()[:-100])
    with refused(f"{SECOND} is cut short"):
        read_demos(str(tmp_path))


def test_a_copy_of_a_file_is_refused(tmp_path):
    write(tmp_path)
    shutil.copy(tmp_path / SECOND, tmp_path / "data/chunk-000/file-001 copy.parquet")
    with refused("frame 0 of episode 2 is there twice: in data/chunk-000/file-001 copy.parquet"):
        read_demos(str(tmp_path))


def stating(*shape):
    state = {"dtype": "float32", "shape": shape}
    return {"features": {"observation.state": state, "action": {"dtype": "float32", "shape": [2]}}}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"codebase_version": "v4.0"}, "codebase_version is 'v4.0'; expected v2.0, v2.1, v3.0"),
        ({"storage_format": "lance"}, "storage_format is 'lance'"),
        ({"total_frames": 19}, "it holds 18 frames, but meta/info.json states 19"),
        ({"total_episodes": 5}, "it holds 4 episodes, but meta/info.json states 5"),
        ({"total_frames": "18"}, "total_frames is '18'; expected int"),
        ({"features": {"action": {"shape": [2]}}}, "action's dtype is missing"),
        ({"data_path": f"../other/{V3_PATH}"}, "leaves the dataset's folder"),
        ({"data_path": f"/{V3_PATH}"}, "leaves the dataset's folder"),
        ({"data_path": V2_PATH}, "is no path with the fields chunk_index and file_index"),
        ({"data_path": "data/{file_index.real}"}, "is no path with the fields"),
        (stating(-3), "observation.state's shape is [-3]"),
        (stating(0), "observation.state is empty"),
        (stating(4), "has a list of 3 values, but meta/info.json gives it the shape [4]"),
        # 18 frames of 2**28 float32 values.
        (stating(2**28), "it holds 18.0 GiB; the limit is 16"),
    ],
)
def test_bad_metadata_is_refused(tmp_path, changes, message):
    write(tmp_path)
    edit_info(tmp_path, **changes)
    with refused(message):
        read_demos(str(tmp_path))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("action", [1.5], "action has a list of 1 values"),
        ("action", None, "action has a null"),
        ("action", [1.5, None], "action has a null"),
        ("action", [1.5, np.nan], "action[1] is nan"),
        ("action", [1e300, 1.5], "action[0] is inf"),
        (
            "observation.pose",
            [[1.0, 2.0], [3.0, 4.0, 5.0, 6.0]],
            "observation.pose has a list of 2",
        ),
        ("episode_index", None, "episode_index has a null"),
    ],
)
def test_a_bad_value_is_refused_with_its_place(tmp_path, monkeypatch, name, value, message):
    monkeypatch.setattr(parquet, "_BATCH_VALUES", 4)
    write(tmp_path, files=[np.arange(10, 18), np.arange(10)])
    rows = pq.read_table(tmp_path / SECOND)[name].to_pylist()
    rows[5] = value
    replace_column(tmp_path / SECOND, name, rows)
    with refused(f"{SECOND}, row 5: {message}"):
        read_demos(str(tmp_path), "pose")


@pytest.mark.parametrize(
    ("name", "rows", "message"),
    [
        ("action", None, f"{SECOND} has no column action"),
        ("action", ["left"] * 8, "action holds string; expected numbers"),
        ("action", [0.5] * 8, "action is a single number"),
        ("frame_index", [0.5] * 8, "frame_index holds other values than whole numbers"),
    ],
)
def test_a_bad_column_is_refused(tmp_path, name, rows, message):
    write(tmp_path)
    replace_column(tmp_path / SECOND, name, rows)
    with refused(message):
        read_demos(str(tmp_path))


def test_without_pyarrow_the_extra_is_named(tmp_path, monkeypatch):
    write(tmp_path)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with refused("pip install '.[lerobot]'"):
        read_demos(str(tmp_path))
