"""Reading a log: which column is what, and which rows are whole."""

import dataclasses
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np

from ppo_freeze.bc.columns import Column, listing
from ppo_freeze.bc.formats import open_table
from ppo_freeze.errors import UsageError, suggestion
from ppo_freeze.sim.legged.description import matching

_EXAMPLE = "time,position.JOINT,target.JOINT"
_POSITION = r"(?:(?:joint|dof)_)?(?:positions?|pos|qpos|q)"
_WANTED = r"(?:targets?|desired|des|command|cmd)"
# Targets come first, since `q_des` also begins as a position does.
_ROLES = {
    "target": rf"{_WANTED}_{_POSITION}|{_POSITION}_{_WANTED}|(?:joint_)?targets?|ctrl",
    "position": _POSITION,
}
_TIME = re.compile(r"(?:t|time|times|time_?stamps?)(?:_(s|sec|seconds|ms|us|ns))?")
_SECONDS = {"ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_GYRO = re.compile(
    r"(?:(?:.+_)?gyro(?:scope)?|(?:(?:imu|base|body|state)_)*ang(?:ular)?_vel(?:ocity)?)"
    r"(?:_?[xyz012])?(?:_(rad|deg)_s(?:ec)?)?"
)
_DEGREES = re.compile(r"[\W_]deg(?:rees?)?(?![a-z])|°", re.IGNORECASE)
_SKIPPED = "-"  # in `order`, a motor that the model lacks
_NAMES = ("joints", "joint_names")
_LARGEST = 1e30


@dataclasses.dataclass(frozen=True)
class Log:
    """A log's whole rows. Positions and targets are [row, joint]."""

    joints: list[str]  # in the order of `spellings`
    times: np.ndarray  # seconds from the first row, rising
    positions: np.ndarray
    targets: np.ndarray  # each holds from its row's time until the next row's
    gyro: dict[str, np.ndarray]  # the base's angular velocity by column, as [row, axis], with NaNs
    order: list[str]  # what the file's numbered joints were taken for, if `order` was given
    dropped: int  # rows that lacked a value, or had the time of the next


def read_log(
    path: Path,
    spellings: Mapping[str, Sequence[str]],
    needed: Sequence[str],
    order: Sequence[str],
    ignored: Collection[str] = (),
) -> Log:
    """Reads a CSV or npz file.

    Args:
        spellings: each joint that a log may have, with the names that it may go by there.
        needed: the joints that it must have.
        order: names or globs for the joints that the file only numbers.
        ignored: those of `spellings` that have no position as their target.
    """
    if not path.is_file():
        raise UsageError("it is no file" if path.exists() else "there is no such file")
    with open_table(path, _known_titles, _EXAMPLE) as columns:
        clock, times = _times(columns)
        if not len(times):
            raise UsageError("it has no rows")
        numbered = _in_order(order, spellings)
        found = _by_joint(columns, len(times), spellings, numbered, {*ignored, _SKIPPED})
        joints = _complete(found, spellings, needed)
        positions, targets = (_stacked(found[x], joints, x) for x in ("position", "target"))
        gyro = _gyro(columns, len(times))
        rows = _whole_rows(clock, times, positions, targets)
    gyro = {name: x[rows] for name, x in gyro.items() if np.isfinite(x[rows]).any()}
    dropped, times = len(times) - len(rows), times[rows] - times[rows[0]]
    return Log(joints, times, positions[rows], targets[rows], gyro, numbered, dropped)


def _whole_rows(
    clock: Column, times: np.ndarray, positions: np.ndarray, targets: np.ndarray
) -> np.ndarray:
    """Returns the rows that have all their values, and a time of their own."""
    rows = np.flatnonzero(np.isfinite(np.column_stack([times, positions, targets])).all(axis=1))
    if len(rows):  # a program may write zeros until the robot's first message
        rows = rows[positions[rows].any(axis=1).argmax() :]
    if len(rows) < 2:
        raise UsageError(
            f"{len(rows)} of its {len(times):,} rows have a value in each column. Write the newest "
            "positions in the same row as the targets"
        )
    steps = np.diff(times[rows])
    if (steps < 0).any():
        place = clock.place([int(rows[1:][steps < 0][0])])
        raise UsageError(
            f"its time goes back at {place}. Sort the rows by time, or keep one recording"
        )
    if np.median(steps) == 0:
        raise UsageError(
            f"most of its rows repeat a time, so {clock.name} was saved with too few digits. "
            "Count it from the start of the log, or save it as float64"
        )
    return rows[np.append(steps > 0, True)]


def _gyro(columns: Sequence[Column], rows: int) -> dict[str, np.ndarray]:
    gyro = {}
    for column in columns:
        if found := _GYRO.fullmatch(_plain(column.name)):
            values = _values(column, rows)
            gyro[column.name] = np.radians(values) if found[1] == "deg" else values
    return gyro


def _stacked(by_joint: Mapping[str, np.ndarray], joints: list[str], role: str) -> np.ndarray:
    for joint in joints:
        if np.isnan(by_joint[joint]).all():
            raise UsageError(f"no row has a {role} for {joint}")
    return np.stack([by_joint[joint] for joint in joints], axis=1)


def _plain(title: str) -> str:
    """Returns the same text for `Position.FL hip (rad)` and `position_fl_hip`."""
    return re.sub(r"[\W_]+", "_", title.lower()).strip("_").removesuffix("_rad")


def _role_of(title: str) -> tuple[str, str] | None:
    """Returns whether it is a position or a target, and the rest, which says of which joint."""
    plain = _plain(title)
    for role, words in _ROLES.items():
        for pattern in (rf"(?:{words})(?:_|(?=\d)|$)(.*)", rf"(.+?)_(?:{words})"):
            if found := re.fullmatch(pattern, plain):
                return role, found[1]
    return None


def _known_titles(titles: list[str]) -> tuple[int]:
    short = [title for title in titles if len(title) < 200]  # or it was split at the wrong mark
    return (sum(bool(_role_of(title) or _TIME.fullmatch(_plain(title))) for title in short),)


def _times(columns: Sequence[Column]) -> tuple[Column, np.ndarray]:
    """Returns the column of time, and its values in seconds."""
    clocks = [(x, found[1]) for x in columns if (found := _TIME.fullmatch(_plain(x.name)))]
    if any(column.name.endswith("data.pkl") for column in columns):
        raise UsageError("it is a PyTorch file; save its arrays with numpy.savez")
    if not clocks:
        raise UsageError(f"it has no column named time. It has: {listing(x.name for x in columns)}")
    if len(clocks) > 1:
        raise UsageError(f"it has both {clocks[0][0].name} and {clocks[1][0].name}; keep one")
    column, unit = clocks[0]
    if not column.shape or column.shape[1:] not in ((), (1,)):
        raise UsageError(f"{column.name} has shape {column.shape}; expected a number for each row")
    return column, _values(column, column.shape[0])[:, 0] * _SECONDS.get(unit, 1)


def _values(column: Column, rows: int) -> np.ndarray:
    """Returns a column as [row, entry]. NaN stands for a value that wasn't logged."""
    if column.shape[:1] != (rows,) or len(column.shape) > 2 or column.missing:
        raise UsageError(f"{column.name} has shape {column.shape}, but there are {rows:,} times")
    values = column.load(float)
    column.require(values, ~(np.abs(values) > _LARGEST), "a finite number")
    return values if values.ndim == 2 else values[:, None]


def _by_spelling(spellings: Mapping[str, Sequence[str]]) -> dict[str, str]:
    joints = {_plain(name): joint for joint, names in spellings.items() for name in names}
    return joints | {_plain(joint): joint for joint in spellings}


def _in_order(order: Sequence[str], spellings: Mapping[str, Sequence[str]]) -> list[str]:
    """Returns the joints that these names and globs stand for."""
    joints, names = _by_spelling(spellings), []
    for entry in order:
        if entry == _SKIPPED:
            names.append(entry)
        elif _plain(entry) in joints and not set(entry) & set("*?["):
            names.append(joints[_plain(entry)])
        else:
            names += matching("`joints`", "joint", [entry], list(spellings))
    return names


def _by_joint(
    columns: Sequence[Column],
    rows: int,
    spellings: Mapping[str, Sequence[str]],
    order: list[str],
    ignored: Collection[str],
) -> dict[str, dict[str, np.ndarray]]:
    """Returns the positions and the targets by joint. Any other goes by the log's name for it."""
    joints, own_names = _by_spelling(spellings), _own_names(columns)
    roles = [(x, *parts) for x in columns if (parts := _role_of(x.name))]
    roles = [each for each in roles if not _DEGREES.search(each[0].name)]
    named = {role for _, role, label in roles if label in joints}
    if order and (own_names or named == set(_ROLES)):
        raise UsageError("`joints` has no effect, since the log names its joints")
    found: dict[str, dict[str, np.ndarray]] = {role: {} for role in _ROLES}
    titles: dict[tuple[str, str], str] = {}
    for column, role, label in roles:
        if label in joints:
            names = [label]
        elif label and not label.isdecimal():
            found[role][label] = np.zeros(0)
            continue
        elif role in named:  # so this is something else, such as a quaternion's q0
            continue
        else:
            names = _names_in(column, label, order or own_names)
        values = _values(column, rows)
        if values.shape[1] != len(names):
            raise UsageError(
                f"{column.name} has {values.shape[1]} values in a row, for the {len(names)} joints "
                f"{listing(names)}. In `joints`, {_SKIPPED} stands for a motor that the model lacks"
            )
        for name, series in zip(names, values.T, strict=True):
            joint = joints.get(_plain(name), name)
            if joint in ignored:
                continue
            if (role, joint) in titles:
                raise UsageError(
                    f"it has the {role} of {joint} twice, in {titles[role, joint]} and "
                    f"{column.name}"
                )
            titles[role, joint], found[role][joint] = column.name, series
    _refuse_degrees(columns, {role for role, _ in titles})
    return found


def _refuse_degrees(columns: Sequence[Column], in_radians: Collection[str]) -> None:
    """Refuses a title that says degrees, unless the log has that role in radians too."""
    for column in columns:
        role = _DEGREES.search(column.name) and _role_of(_DEGREES.sub("", column.name))
        if role and role[0] not in in_radians:
            raise UsageError(f"{column.name} is in degrees. Give the {role[0]}s in radians")


def _own_names(columns: Sequence[Column]) -> list[str]:
    """Returns the joints that an npz file lists, if it does."""
    for column in columns:
        if column.name.lower() in _NAMES:
            return column.load(None).astype(str).ravel().tolist()
    return []


def _names_in(column: Column, number: str, order: list[str]) -> list[str]:
    """Returns the joints of a column that has only a number, or of an array of all of them."""
    if not order:
        raise UsageError(
            f"{column.name} doesn't name its joints, and a wrong order would go unnoticed. Give "
            "their names in the log's order, by `joints`"
        )
    if not number:
        return order
    if int(number) >= len(order):
        raise UsageError(
            f"it has {column.name}, but `joints` are {len(order)}, numbered from 0. Give "
            f"{_SKIPPED} for each motor that the model lacks"
        )
    return [order[int(number)]]


def _complete(
    found: Mapping[str, Mapping[str, np.ndarray]],
    spellings: Mapping[str, Sequence[str]],
    needed: Sequence[str],
) -> list[str]:
    """Returns the log's joints. Each has a position and a target."""
    joints = [x for x in spellings if x in needed or any(x in each for each in found.values())]
    for role in ("position", "target"):
        missing = [joint for joint in joints if joint not in found[role]]
        if not missing:
            continue
        message = f"it has no {role} for {listing(missing)}: expected a column {role}.{missing[0]}"
        if strangers := [name for name in found[role] if name not in spellings]:
            message += (
                f"\n  It has one for {listing(strangers)}, but the robot has no such joint."
                f"{suggestion(strangers[0], missing)}"
            )
        raise UsageError(message)
    return joints
