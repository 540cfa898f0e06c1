import logging
import os
import shutil
import tempfile

import numpy as np
import pytest

from ppo_freeze.errors import RunError
from ppo_freeze.store import arrays, files

ARRAYS = [np.arange(3.0), np.arange(5000.0) ** 0.5]


def holds_the_arrays(folder):
    return all(map(np.array_equal, arrays.read_arrays(folder), ARRAYS))


@pytest.mark.parametrize("name", ["sweep [v2]", "a** b?", "a\\b", "gs:", "a.__lock"])
def test_arrays_are_kept_under_any_name(tmp_path, monkeypatch, name):
    folder = tmp_path / name
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    arrays.write_arrays(folder / "policy", ARRAYS)
    assert holds_the_arrays(folder / "policy")
    assert (folder / "policy/manifest.ocdbt").exists()  # which Brax needs
    assert (os.listdir(tmp_path), os.listdir(folder)) == ([name], ["policy"])


def test_what_orbax_left_unmerged_under_brackets_opens_there_and_elsewhere(tmp_path):
    folder = tmp_path / "sweep [v2]/policy"
    arrays._checkpointer().save(folder, ARRAYS)
    assert holds_the_arrays(folder)
    assert holds_the_arrays(shutil.move(folder, tmp_path / "plain"))


def test_a_failed_write_logs_no_traceback(tmp_path, monkeypatch, caplog):
    def full(*_, **__):
        raise ValueError("RESOURCE_EXHAUSTED: Failed to write: No space left on device [..]")

    monkeypatch.setattr("tensorstore.open", full)
    caplog.set_level(logging.ERROR, "absl")
    with pytest.raises(RunError, match=r"disk: No space left on device\."), files.writing("disk"):
        arrays.write_arrays(tmp_path / "policy", ARRAYS)
    assert "Traceback" not in caplog.text


def test_a_file_may_have_the_longest_name(tmp_path):
    files.write_whole(tmp_path / ("a" * 255), b"1")
    assert (tmp_path / ("a" * 255)).read_bytes() == b"1"
