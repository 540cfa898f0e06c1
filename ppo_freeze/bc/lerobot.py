"""Opening a LeRobot dataset: its metadata, and which files hold its frames.

meta/info.json                             the version, the features, the totals and `data_path`
data/chunk-000/episode_000000.parquet      versions 2.0 and 2.1: a file for each episode
data/chunk-000/file-000.parquet            version 3.0: many episodes in each file
meta/episodes/chunk-000/file-000.parquet   version 3.0: the file that each episode is in
"""

import glob
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from ppo_freeze.bc.columns import ACTIONS, EPISODES, Column, Recording, in_order
from ppo_freeze.errors import UsageError, refusing
from ppo_freeze.imports import require

_INFO = "meta/info.json"
# The fields that `data_path` may have in each version.
_FIELDS = {
    "v2.0": ("episode_chunk", "episode_index"),
    "v2.1": ("episode_chunk", "episode_index"),
    "v3.0": ("chunk_index", "file_index"),
}
_FIELD = re.compile(r"\{(\w+)(?::\d{0,2}d)?\}")
_CAMERAS = ("image", "video")
_NUMBERS = ("float", "int", "uint", "bool")


class _Info(NamedTuple):
    version: str
    data_path: str  # a template, relative to the dataset's folder
    total_episodes: int
    total_frames: int
    chunks_size: int
    shapes: dict[str, tuple[int, ...]]  # of one frame, for each feature that holds numbers
    cameras: tuple[str, ...]


def dataset_folder(path: Path) -> Path | None:
    """Returns the dataset's folder, if `path` is that or its `data` folder."""
    if (path / _INFO).is_file():
        return path
    parent = path.absolute().parent
    if path.name == "data" and path.is_dir() and (parent / _INFO).is_file():
        return parent
    return None


def refuse_parquet(path: Path) -> None:
    """Says what to do if `path` is a Parquet file, or a folder of them that isn't a dataset."""
    if path.is_dir():
        patterns = ("*.parquet", "chunk-*/*.parquet", "data/*.parquet", "data/*/*.parquet")
        if not any(any(path.glob(pattern)) for pattern in patterns):
            return
    elif path.suffix.lower() != ".parquet" or not path.exists():
        return
    for parent in path.absolute().parents[:4]:
        if (parent / _INFO).is_file():
            raise UsageError(f"it is a part of a LeRobot dataset; name the whole folder, {parent}")
    if (path / "meta_data").is_dir():
        raise UsageError("it is a LeRobot dataset of version 1; convert it with LeRobot first")
    raise UsageError(f"Parquet is read only as a LeRobot dataset, and {_INFO} is missing")


def read_lerobot(folder: Path) -> Recording:
    """Returns a column for each feature that holds numbers. Only metadata is read so far."""
    require("lerobot", "pyarrow")
    from ppo_freeze.bc.parquet import Feature, Frames

    info = _read_info(folder)
    # Every file that fits the template, as LeRobot too reads all that it finds.
    pattern = _FIELD.sub("*", glob.escape(info.data_path))
    names = in_order(glob.glob(pattern, root_dir=folder))
    frames = Frames(folder, names, info.total_episodes)
    note = ""
    if frames.count < info.total_frames:
        raise UsageError(_shortfall(folder, info, frames.count))
    if frames.count == 0:
        raise UsageError("it holds no steps")
    if frames.count > info.total_frames:
        note = f"it holds {frames.count:,} frames, though {_INFO} states {info.total_frames:,}"

    columns: dict[str, Column] = {"episode_index": Feature(frames, "episode_index", (1,))}
    for name, shape in info.shapes.items():
        if name.lower() not in EPISODES:
            # Actions of several axes would be taken for [episode, time, action].
            columns[name] = Feature(frames, name, shape, flat=name.lower() in ACTIONS)
    return Recording(columns, note=note, cameras=info.cameras)


def _read_info(folder: Path) -> _Info:
    text = (folder / _INFO).read_bytes()
    if text.startswith(b"version https://git-lfs"):
        raise UsageError(f"{_INFO} is a Git LFS pointer; fetch the data with: git lfs pull")
    with refusing(f"{_INFO} is not JSON"):
        info = json.loads(text)
    version = _entry(info, "codebase_version", str)
    if version not in _FIELDS:
        raise UsageError(
            f"{_INFO}: codebase_version is {version!r:.40}; expected {', '.join(_FIELDS)}"
        )
    if storage := info.get("storage_format"):
        raise UsageError(f"{_INFO}: storage_format is {storage!r:.40}; only Parquet is read")
    shapes = {}
    cameras = []
    for name, feature in _entry(info, "features", dict).items():
        dtype = _entry(feature, "dtype", str, f"{name}'s ")
        if dtype in _CAMERAS:
            cameras.append(name)
        elif dtype.startswith(_NUMBERS):
            shapes[name] = _shape(name, feature)
    return _Info(
        version,
        _template(_entry(info, "data_path", str), version),
        _entry(info, "total_episodes", int),
        _entry(info, "total_frames", int),
        max(_entry(info, "chunks_size", int), 1),
        shapes,
        tuple(cameras),
    )


def _entry(table: object, key: str, kind: type, owner: str = "") -> Any:
    """Returns an entry of info.json, or of a table in it, which must be of this kind."""
    if not isinstance(table, dict) or key not in table:
        raise UsageError(f"{_INFO}: {owner}{key} is missing")
    if type(table[key]) is not kind:
        raise UsageError(f"{_INFO}: {owner}{key} is {table[key]!r:.40}; expected {kind.__name__}")
    return table[key]


def _shape(name: str, feature: object) -> tuple[int, ...]:
    shape = _entry(feature, "shape", list, f"{name}'s ")
    is_sizes = all(type(size) is int and size >= 0 for size in shape)
    if not is_sizes or math.prod(shape) >= 2**63:
        raise UsageError(f"{_INFO}: {name}'s shape is {shape!r:.40}; expected a list of sizes")
    return tuple(shape)


def _template(data_path: str, version: str) -> str:
    """Returns `data_path`, if it stays in the folder and has only this version's fields."""
    problem = f"{_INFO}: data_path {data_path!r:.100}"
    # As text, not resolved: the files of a Hugging Face cache are links that leave the folder.
    path = PureWindowsPath(data_path)  # which splits at either kind of slash
    if path.anchor or ".." in path.parts:
        raise UsageError(f"{problem} leaves the dataset's folder")
    fields = _FIELDS[version]
    is_known = set(_FIELD.findall(data_path)) <= set(fields)
    if not is_known or re.search(r"[{}\x00]", _FIELD.sub("", data_path)):
        raise UsageError(f"{problem} is no path with the fields {' and '.join(fields)}")
    return data_path


def _shortfall(folder: Path, info: _Info, count: int) -> str:
    """Returns the message for too few frames, with the first file that is missing, if any is."""
    message = f"it holds {count:,} frames, but {_INFO} states {info.total_frames:,}"
    for name in _expected_files(folder, info):
        if not (folder / name).exists():
            return f"{name} is missing: {message}"
    return message


def _expected_files(folder: Path, info: _Info) -> Iterator[str]:
    """Yields the file of each episode, going by the metadata."""
    from ppo_freeze.bc.parquet import read_integers

    if info.version == "v3.0":
        for name in in_order(glob.glob("meta/episodes/*/*.parquet", root_dir=folder)):
            chunks = read_integers(folder, name, "data/chunk_index")
            files = read_integers(folder, name, "data/file_index")
            for chunk, file in zip(chunks, files, strict=True):
                yield info.data_path.format(chunk_index=chunk, file_index=file)
    elif "{episode_index" in info.data_path:
        for episode in range(info.total_episodes):
            chunk = episode // info.chunks_size
            yield info.data_path.format(episode_chunk=chunk, episode_index=episode)
