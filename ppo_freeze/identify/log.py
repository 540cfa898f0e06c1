"""Reading a log: which column is what, and which rows are whole."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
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
_GYRO = re.compile(r"(?:(?:imu|base)_)?(?:gyro|gyroscope|ang_vel|angular_velocity)(?:_?[xyz012])?")
_NAMES = ("joints", "joint_names")
_LARGEST = 1e30


@dataclasses.dataclass(frozen=True)
class Log:
    """A log's whole rows. Positions and targets are [row, joint]."""

    joints: list[str]  # in the model's order
    times: np.ndarray  # seconds from the first row, rising
    positions: np.ndarray
    targets: np.ndarray  # each holds from its row's time until the next row's
    gyro: np.ndarray | None  # [row, axis], if the base's angular velocity was logged
    dropped: int  # rows that lacked a value, or had the time of the next


def read_log(
    path: Path, spellings: Mapping[str, Sequence[str]], needed: Sequence[str], order: Sequence[str]
) -> Log:
    """Reads a CSV or npz file.

    Args:
        spellings: each joint that a log may have, with the names that it may go by there.
        needed: the joints that it must have.
        order: names or globs for the joints that the file only numbers.
    """
    if not path.is_file():
        raise UsageError("it is no file" if path.exists() else "there is no such file")
    with open_table(path, _known_titles, _EXAMPLE) as columns:
        clock, times = _times(columns)
        if not len(times):
            raise UsageError("it has no rows")
        found = _by_joint(columns, len(times), spellings, order)
        joints = _complete(found, spellings, needed)
        positions, targets = (_stacked(found[x], joints, x) for x in ("position", "target"))
        gyros = [_values(x, len(times)) for x in columns if _GYRO.fullmatch(_plain(x.name))]
        rows = np.flatnonzero(np.isfinite(np.column_stack([times, positions, targets])).all(axis=1))
        if len(rows) < 2:
            raise UsageError(f"{len(rows)} of its {len(times):,} rows have a value in each column")
        steps = np.diff(times[rows])
        if (steps < 0).any():
            place = clock.place([int(rows[1:][steps < 0][0])])
            raise UsageError(
                f"its time goes back at {place}. Sort the rows by time, or keep one recording"
            )
    rows = rows[np.append(steps > 0, True)]
    gyro = np.column_stack(gyros)[rows] if gyros else None
    dropped = len(times) - len(rows)
    return Log(joints, times[rows] - times[rows[0]], positions[rows], targets[rows], gyro, dropped)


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


def _by_joint(
    columns: Sequence[Column],
    rows: int,
    spellings: Mapping[str, Sequence[str]],
    order: Sequence[str],
) -> dict[str, dict[str, np.ndarray]]:
    """Returns the positions and the targets by joint. Any other goes by the log's name for it."""
    joints = {_plain(name): joint for joint, names in spellings.items() for name in names}
    joints |= {_plain(joint): joint for joint in spellings}
    numbered = matching("`joints`", "joint", order, list(spellings)) or _own_names(columns)
    found: dict[str, dict[str, np.ndarray]] = {role: {} for role in _ROLES}
    titles: dict[tuple[str, str], str] = {}
    uses_order = False
    for column in columns:
        role, label = _role_of(column.name) or ("", "")
        if not role:
            continue
        if label in joints:
            names = [label]
        elif label and not label.isdecimal():
            found[role][label] = np.zeros(0)
            continue
        else:
            names, uses_order = _names_in(column, label, numbered), True
        values = _values(column, rows)
        if values.shape[1] != len(names):
            raise UsageError(
                f"{column.name} has {values.shape[1]} values in a row, for the {len(names)} joints "
                f"{listing(names)}"
            )
        for name, series in zip(names, values.T, strict=True):
            joint = joints.get(_plain(name), name)
            if (role, joint) in titles:
                raise UsageError(
                    f"it has the {role} of {joint} twice, in {titles[role, joint]} and "
                    f"{column.name}"
                )
            titles[role, joint], found[role][joint] = column.name, series
    if order and not uses_order:
        raise UsageError("`joints` has no effect, since the log names its joints")
    return found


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
        raise UsageError(f"it has {column.name}, but `joints` are {len(order)}, numbered from 0")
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
