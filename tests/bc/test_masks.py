"""robomimic's filter keys, which choose and split a file's demos."""

import re

import h5py
import numpy as np
import pytest

from ppo_freeze.bc.demos import read_demos
from ppo_freeze.errors import UsageError

MASKS = {
    "train": [10, 0, 2, 3],
    "valid": [11, 1],
    "20_percent": [2, 3, 11],
    "20_percent_train": [2, 3],
    "20_percent_valid": [11],
    "better": [10, 9],
}


def write(folder, masks, dtype="S"):
    """Writes 12 demos. Demo N has N % 3 + 1 steps, and each of them observes N."""
    path = folder / "d.hdf5"
    with h5py.File(path, "w") as file:
        for demo in range(12):
            file[f"data/demo_{demo}/obs/object"] = np.full((demo % 3 + 1, 2), float(demo))
            file[f"data/demo_{demo}/actions"] = np.full((demo % 3 + 1, 1), demo + 0.5)
        for name, demos in masks.items():
            file[f"mask/{name}"] = np.array([f"demo_{demo}" for demo in demos], dtype)
    return str(path)


def steps_of(demos):
    return [demo for demo in demos for _ in range(demo % 3 + 1)]


@pytest.mark.parametrize("dtype", ["S", h5py.string_dtype()], ids=["bytes", "text"])
@pytest.mark.parametrize(
    ("mask", "used", "valid", "note"),
    [
        ("auto", [0, 1, 2, 3, 10, 11], [1, 11], "2 held out in mask/valid; 6 in neither"),
        ("20_percent", [2, 3, 11], [11], "2 in mask/20_percent_train"),
        ("better", [9, 10], None, "2 of 12 demos"),
        ("train", [0, 2, 3, 10], None, "4 of 12 demos"),
        ("none", range(12), None, "^$"),
    ],
)
def test_a_mask_chooses_and_splits_the_demos(tmp_path, dtype, mask, used, valid, note):
    demos = read_demos(write(tmp_path, MASKS, dtype), mask=mask)
    steps = steps_of(used)
    assert demos.observations[:, 0].tolist() == steps
    assert demos.actions[:, 0].tolist() == [demo + 0.5 for demo in steps]
    assert demos.episodes.tolist() == [list(used).index(demo) for demo in steps]
    assert re.search(note, demos.note)
    if valid is None:
        assert demos.held_out is None
    else:
        assert demos.held_out.dtype == bool
        assert demos.held_out.tolist() == [demo in valid for demo in steps]


@pytest.mark.parametrize(
    ("masks", "used", "note"),
    [
        ({}, range(12), "^$"),
        ({"train": [1], "better": [2]}, range(12), "every demo is used.*better, train"),
        ({"train": [1, 2], "valid": []}, [1, 2], "0 held out"),
    ],
)
def test_without_demos_to_validate_on_there_is_no_split(tmp_path, masks, used, note):
    demos = read_demos(write(tmp_path, masks))
    assert demos.observations[:, 0].tolist() == steps_of(used)
    assert demos.held_out is None
    assert re.search(note, demos.note)


def test_a_demo_in_both_masks_is_held_out(tmp_path):
    demos = read_demos(write(tmp_path, {"train": [0, 3], "valid": [3]}))
    assert demos.held_out.tolist() == [False, True]
    assert "1 in both" in demos.note


def test_a_demo_that_is_left_out_is_not_read(tmp_path):
    path = write(tmp_path, {"train": [0], "valid": [3]})
    with h5py.File(path, "a") as file:
        file["data/demo_1/actions"][0] = np.nan
    assert read_demos(path).actions.tolist() == [[0.5], [3.5]]


def test_a_demo_without_steps_does_not_shift_the_split(tmp_path):
    path = write(tmp_path, {"train": [0, 3, 9], "valid": [6]})
    with h5py.File(path, "a") as file:
        del file["data/demo_0"]
        file["data/demo_0/obs/object"] = np.zeros((0, 2))
        file["data/demo_0/actions"] = np.zeros((0, 1))
    assert read_demos(path).held_out.tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("masks", "mask", "message"),
    [
        (MASKS, "beter", "Did you mean 'better'?\n  masks: 20_percent, 20_percent_train,"),
        ({}, "better", "it has no masks"),
        ({"better": []}, "better", "mask/better is empty"),
        ({"train": [0, 12], "valid": [1]}, "auto", "mask/train lists /data/demo_12, which"),
        ({"train": [1], "valid": [1]}, "auto", "mask/train has no demo that isn't in mask/valid"),
    ],
)
def test_a_mask_that_cannot_be_used_is_refused(tmp_path, masks, mask, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        read_demos(write(tmp_path, masks), mask=mask)


def test_a_mask_of_numbers_is_refused_unless_masks_are_off(tmp_path):
    path = write(tmp_path, {"train": [0]})
    with h5py.File(path, "a") as file:
        file["mask/valid"] = [1, 2]
    with pytest.raises(UsageError, match="mask/valid is no list of the demos' names"):
        read_demos(path)
    assert read_demos(path, mask="none").episodes.max() == 11


def test_a_clone_is_validated_on_the_masks_demos(cli, tmp_path):
    flags = "--mask", "20_percent", "--epochs", 1, "--encoder-sizes", 4, "--out", "clone"
    status, said, _ = cli("bc", "--demos", write(tmp_path, MASKS), *flags)
    assert status == 0
    assert f"cloning {len(steps_of([2, 3]))} steps, with {len(steps_of([11]))} held out" in said


def test_other_formats_have_no_masks(tmp_path):
    np.savez(tmp_path / "d.npz", obs=[[1.0]], actions=[[0.5]])
    (tmp_path / "d.csv").write_text("obs_0,action_0\n1,.5\n")
    for name in ("d.npz", "d.csv"):
        assert read_demos(str(tmp_path / name), mask="none").held_out is None
        with pytest.raises(UsageError, match="it has no masks"):
            read_demos(str(tmp_path / name), mask="train")
