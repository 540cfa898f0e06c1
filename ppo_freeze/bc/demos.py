"""Demonstrations from a file's columns: a row for each step, with its episode and its weight."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ppo_freeze.bc.columns import (
    EPISODES,
    OBSERVATIONS,
    WEIGHTS,
    Column,
    Columns,
    Recording,
    action_names,
    check_size,
    in_order,
    listing,
    needed,
    one_of,
    per_step,
)
from ppo_freeze.config import kinds
from ppo_freeze.errors import UsageError, brief, suggestion, warn

_MAX_MISSING = 2**20  # a small HDF5 array may be left at its fill value on purpose
_MAX_DISCRETE = 32  # integer actions with more values than this are a scale, like a servo's ticks
_LEROBOT_PREFIX = "observation."
# The names that mark episodes. These have a flag for each step.
_ENDS = (
    *("terminals", "terminations", "terminated", "dones", "done"),
    *("timeouts", "truncations", "truncated"),
)
# These are flags only where there is one for each step.
_MAYBE_ENDS = ("terminal", "termination", "timeout", "truncation", "is_last", "episode_ends")
_MAYBE_STARTS = ("episode_starts", "episode_start", "is_first")
# These may have a number for each episode.
_OFFSETS = ("episode_starts", "episode_ends")
_LENGTHS = ("episode_lengths", "traj_lengths")


class Demos(NamedTuple):
    observations: np.ndarray  # [step, observation]
    actions: np.ndarray  # [step, action]
    episodes: np.ndarray  # [step]: numbered from 0
    weights: np.ndarray | None  # [step]
    obs_keys: tuple[str, ...]  # what `observations` joins, in order
    weights_name: str | None
    obs_shape: tuple[int, ...]  # of one step's observation, before it was flattened
    action_keys: tuple[str, ...]  # what `actions` joins, in order
    held_out: np.ndarray | None = None  # [step]: whether to validate on it, if the file says
    note: str = ""  # what was left out, or how the steps were split


def read_demos(
    source: str, obs_key: str = "state", sample_weights: str = "auto", mask: str = "auto"
) -> Demos:
    """Reads an npz, HDF5 or CSV file, a folder of episodes, or a LeRobot dataset.

    `mask` chooses among a robomimic file's demos. "auto" splits them by `train` and `valid`, and
    "none" takes them all. A NAME splits by NAME_train and NAME_valid, or else takes the demos of
    NAME. The rest is as in `Cloning`.
    """
    # h5py is slow to load, and `collect` needs none.
    from ppo_freeze.bc.formats import open_recording

    path = Path(source).expanduser()
    keys = kinds.listed(kinds.text)(obs_key)
    if not keys or len({key.lower() for key in keys}) < len(keys):
        raise UsageError(f"`obs_key`: expected names, each once, got {obs_key!r}")
    try:
        with open_recording(path, mask) as recording:
            return _demos(recording, keys, sample_weights)
    except UsageError as error:
        cause = str(error)
    except OSError as error:
        cause = error.strerror or brief(error)
    except MemoryError:
        cause = "it doesn't fit in memory"
    raise UsageError(f"`demos`: {path}: {cause}")


def _demos(recording: Recording, keys: Sequence[str], sample_weights: str) -> Demos:
    columns = recording.columns
    _refuse_cameras(recording, keys)
    parts = _observations(columns, keys)
    seen = list(parts.values())
    actions = [columns[name] for name in action_names(columns)]
    weights = _weights_column(columns, sample_weights)
    rows = _rows(columns, seen, actions)
    _check_declared([*seen, *actions], math.prod(rows))
    episodes = _episodes_of(columns, rows)
    observations = _side_by_side([_observed(part, actions[0], rows, episodes) for part in seen])
    step_shape = seen[0].shape[len(rows) :] if len(seen) == 1 else ()
    held_out = None
    if recording.held_out is not None:
        held_out = np.isin(columns["episode"].read(None), recording.held_out)
    return Demos(
        observations,
        _side_by_side([_taken(part, len(episodes)) for part in actions]),
        episodes,
        _weights(weights, len(episodes)) if weights else None,
        tuple(parts),
        weights.name if weights else None,
        step_shape or observations.shape[1:],
        tuple(part.name for part in actions),
        held_out,
        _note(recording, parts),
    )


def _refuse_cameras(recording: Recording, keys: Sequence[str]) -> None:
    """Refuses a key that names an image or a video, and a dataset that observes nothing else."""
    for camera in recording.cameras:
        for key in keys:
            if camera.lower() in (key.lower(), _LEROBOT_PREFIX + key.lower()):
                raise UsageError(f"{camera} holds images, and a clone reads only states")
    has_states = any(name.lower().startswith(OBSERVATIONS) for name in recording.columns)
    if recording.cameras and not has_states and tuple(keys) == ("state",):
        raise UsageError(
            "it has images and no observation.state, and a clone reads only states. "
            f"`obs_key` can name: {listing(recording.columns)}"
        )


def _note(recording: Recording, parts: dict[str, Column]) -> str:
    """Returns the reader's note, and which of a LeRobot dataset's observations were left out."""
    notes = [recording.note] if recording.note else []
    unused = {}
    for name, column in recording.columns.items():
        if name.startswith(_LEROBOT_PREFIX) and column not in parts.values():
            unused[name.removeprefix(_LEROBOT_PREFIX)] = f"{name} ({_step_size(column)})"
    if unused:
        keys = ",".join([*parts, next(iter(unused))])
        notes.append(f"left out: {listing(unused.values())}; add with `obs_key`, as in {keys}")
    if recording.cameras:
        notes.append(f"images are passed over: {listing(recording.cameras)}")
    return "\n".join(notes)


def _observations(columns: Columns, keys: Sequence[str]) -> dict[str, Column]:
    """Returns them by key. A key names an entry of a dict of observations, or else any array."""
    prefixes = [name + joint for name in OBSERVATIONS for joint in "/_."]
    entries = {}
    for name in in_order(columns):
        for prefix in prefixes:
            if name.lower().startswith(prefix):
                entries[name[len(prefix) :]] = columns[name]

    def find(key: str) -> Column:
        plain = OBSERVATIONS if key == "state" else (key.lower(),)
        keyed = one_of(columns, [prefix + key.lower() for prefix in prefixes])
        if found := keyed or one_of(columns, plain):
            return found
        if not entries:
            return columns[needed(columns, plain)]
        cause = "its observations are a dict."
        if key != "state":
            cause = f"it has no observation named {key!r}.{suggestion(key, entries)}"
        sizes = (f"{name} ({_step_size(entry)})" for name, entry in entries.items())
        raise UsageError(
            f"{cause} Choose with `obs_key`, "
            f"as in {','.join(list(entries)[:2])}\n  keys and sizes: {listing(sizes)}"
        )

    lone = len(entries) == 1 and any(x in next(iter(entries.values())).name for x in "/.")
    if lone and tuple(keys) == ("state",) and not one_of(columns, OBSERVATIONS):
        return entries
    parts: dict[str, Column] = {}
    for key in keys:
        column = find(key)
        # A clone looks its key up in an env's dict, so both spellings must give the same one.
        if key.lower().startswith(_LEROBOT_PREFIX):
            key = column.name[len(_LEROBOT_PREFIX) :]
        if key in parts or column in parts.values():
            raise UsageError(f"`obs_key` names {key} twice")
        parts[key] = column
    return parts


def _step_size(column: Column) -> str:
    try:
        return " x ".join(map(str, column.shape[1:])) or "1"
    except UsageError:
        return "unreadable"


def _rows(columns: Columns, seen: list[Column], actions: list[Column]) -> tuple[int, ...]:
    """Returns the leading axes of the actions: [step], or [episode, time]."""
    first = actions[0]
    lead = max(seen, key=lambda part: len(part.shape))
    shape = min((part.shape for part in actions), key=len)
    rows = shape[:2] if len(shape) > 2 else shape[:1]
    # [N, A] beside [N, H, size] is steps with a history, or episodes with one action a step.
    unclear = len(shape) == 2 < len(lead.shape) and lead.shape[0] == shape[0]
    if unclear and lead.shape[1] - shape[1] in (0, 1) and not _has_marks(columns, shape[0]):
        if lead.shape[1] != shape[1] and not _has_marks(columns, math.prod(shape)):
            raise UsageError(
                f"{lead.name} {lead.shape} and {first.name} {shape} may be steps or episodes. "
                "For steps, add an array `episode`; for episodes, give the actions a third axis"
            )
        rows = shape
    lacks_features = len(rows) == 2 and len(lead.shape) == 2  # episodes and steps, and no more
    has_wrong_axes = not rows or len(shape) > 3 or lacks_features
    for other in [*actions, *seen]:
        ours = other.shape[: len(rows)]
        has_final_rows = other in seen and ours[:-1] == rows[:-1] and ours > rows
        if has_wrong_axes or not (ours == rows or has_final_rows):
            raise UsageError(_mismatch(lead if other is first else other, first))
        if 0 in other.shape:
            raise UsageError("it holds no steps" if 0 in rows else f"{other.name} is empty")
    return rows


def _mismatch(part: Column, actions: Column) -> str:
    return (
        f"expected {part.name} and {actions.name} with a row for each step, "
        f"got shapes {part.shape} and {actions.shape}"
    )


def _check_declared(parts: list[Column], steps: int) -> None:
    """Refuses by the shapes alone what is too large, or larger than the file has data for."""
    # The values become float32, and each step gets an int64 episode.
    check_size(4 * sum(math.prod(part.shape) for part in parts) + 8 * steps)
    for part in parts:
        if part.missing > _MAX_MISSING:
            raise UsageError(
                f"{part.name} declares shape {part.shape}, but {part.missing:,} of its values "
                "were never written"
            )


def _observed(
    part: Column, actions: Column, rows: tuple[int, ...], episodes: np.ndarray
) -> np.ndarray:
    """Returns a row for each step, without the final observation that episodes may end with."""
    steps = len(episodes)
    count = math.prod(part.shape[: len(rows)])
    if count == steps:
        return part.read().reshape(steps, -1)
    blocks = episodes if len(rows) == 1 else np.arange(steps) // rows[1]
    finals_before = np.cumsum(np.diff(blocks, prepend=blocks[0]) != 0)
    if count != steps + finals_before[-1] + 1:
        raise UsageError(
            f"{_mismatch(part, actions)}. A final observation for each episode would be dropped, "
            f"but that makes {finals_before[-1] + 1:,} more rows, not {count - steps:,}"
        )
    return part.read().reshape(count, -1)[np.arange(steps) + finals_before]


def _taken(part: Column, steps: int) -> np.ndarray:
    actions = part.read().reshape(steps, -1)
    if _look_discrete(actions):
        warn(
            f"`demos`: {part.name} holds only integers, as discrete actions do. They are cloned "
            "as continuous, so the policy will give values in between"
        )
    return actions


def _look_discrete(actions: np.ndarray) -> bool:
    """Returns whether the actions are integers, with few distinct values in every entry."""
    if actions.min() == actions.max() or not np.array_equal(actions, actions.round()):
        return False
    return all(len(np.unique(entry)) <= _MAX_DISCRETE for entry in actions.T)


def _side_by_side(arrays: list[np.ndarray]) -> np.ndarray:
    return np.hstack(arrays) if len(arrays) > 1 else arrays[0]


def _weights_column(columns: Columns, choice: str) -> Column | None:
    if choice == "none":
        return None
    if choice == "auto":
        return one_of(columns, WEIGHTS)
    return columns[needed(columns, [choice.lower()])]


def _weights(column: Column, steps: int) -> np.ndarray:
    try:
        weights = per_step(column, steps)
        column.require(weights, weights >= 0, "a weight of 0 or more")
        if not weights.any():
            raise UsageError(f"{column.name} is 0 for every step, which leaves nothing to learn")
    except UsageError as error:
        raise UsageError(f"{error}. To clone without weights: `sample_weights` none") from None
    return weights.ravel()


def _has_marks(columns: Columns, steps: int) -> bool:
    """Returns whether some column marks the episodes of exactly this many steps."""
    names = (*EPISODES, *_ENDS, *_MAYBE_STARTS)
    return any(_count(columns[x]) == steps for x in columns if x.lower() in names)


def _episodes_of(columns: Columns, rows: tuple[int, ...]) -> np.ndarray:
    """Returns each step's episode, numbered from 0. `rows` is [step] or [episode, time]."""
    steps = math.prod(rows)
    if numbers := one_of(columns, EPISODES):
        # In their own type, since large whole numbers would merge as floats.
        return np.unique(per_step(numbers, steps, None).ravel(), return_inverse=True)[1]
    starts = np.zeros(steps + 1, bool)
    starts[:: rows[-1]] = True
    for key, column in columns.items():
        name = key.lower()
        if name in _ENDS or (name in _MAYBE_ENDS and _count(column) == steps):
            starts[np.flatnonzero(per_step(column, steps)) + 1] = True
        elif name in _MAYBE_STARTS and _count(column) == steps:
            starts[np.flatnonzero(per_step(column, steps))] = True
        # The imitation library writes `indices` beside `terminal`. Alone, it could mean anything.
        elif name in _OFFSETS or (name == "indices" and "terminal" in columns):
            starts[_offsets(column, steps, lengths=False)] = True
        elif name in _LENGTHS and _count(column) < steps:
            starts[_offsets(column, steps, lengths=True)] = True
    return np.cumsum(starts[:-1]) - 1


def _count(column: Column) -> int:
    return math.prod(column.shape)


def _offsets(column: Column, steps: int, lengths: bool) -> np.ndarray:
    """Returns the steps at which episodes begin, from a number for each episode."""
    if _count(column) <= steps + 1:
        values = column.read(float).ravel()
        offsets = np.cumsum(values) if lengths else values
        rising = (np.diff(offsets, prepend=-1) > 0) & (offsets % 1 == 0) & (offsets <= steps)
        if rising.all() and (not lengths or values.sum() == steps):
            return offsets.astype(int)
    raise UsageError(
        f"{column.name}, of shape {column.shape}, doesn't divide {steps} steps into episodes"
    )
