"""Reading demonstrations: a row for each step, with the episode that it belongs to."""

import zipfile
import zlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ppo_freeze.errors import UsageError, brief

MAX_BYTES = 2**34
_OBSERVATIONS = ("observations", "observation", "obs", "states", "state")
_ACTIONS = ("actions", "action", "acts", "act")
_EPISODES = ("episode", "episodes", "episode_id", "episode_ids", "episode_index")
_ENDS = (
    "terminals",
    "terminations",
    "terminated",
    "dones",
    "done",
    "timeouts",
    "truncations",
    "truncated",
)


class Demos(NamedTuple):
    observations: np.ndarray  # [step, observation]
    actions: np.ndarray  # [step, action]
    episodes: np.ndarray  # [step]: numbered from 0


def read_demos(source: str, obs_key: str) -> Demos:
    path = Path(source).expanduser()
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size > MAX_BYTES:
            raise UsageError(f"it holds {size / 2**30:,.0f} GiB; the limit is {MAX_BYTES >> 30}")
        with np.load(path, allow_pickle=False) as file:
            return _demos(file, obs_key)
    except UsageError as error:
        cause = str(error)
    except OSError as error:
        cause = error.strerror or brief(error)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        cause = f"expected an npz file, as numpy.savez writes: {brief(error)}"
    raise UsageError(f"`demos`: {path}: {cause}")


def _demos(file: Mapping[str, Any], obs_key: str) -> Demos:
    """Arrays are [step, ...], or all [episode, time, ...]."""
    keyed = [f"{name}{joint}{obs_key.lower()}" for name in _OBSERVATIONS for joint in "/_"]
    plain = _OBSERVATIONS if obs_key == "state" else (obs_key.lower(),)
    obs = _array(file, _one_of(file, keyed) or _needed(file, plain))
    actions = _array(file, _needed(file, _ACTIONS))
    if (
        obs.ndim not in (2, 3)
        or actions.shape[: obs.ndim - 1] != obs.shape[:-1]
        or actions.ndim > obs.ndim
    ):
        raise UsageError(
            "expected observations and actions with a row for each step, "
            f"got shapes {obs.shape} and {actions.shape}"
        )
    rows = obs.shape[:-1]
    if not (obs.size and actions.size):
        raise UsageError("it holds no steps")

    def column(name: str) -> np.ndarray:
        values = _array(file, name, float)
        if values.size != np.prod(rows):
            raise UsageError(
                f"{name} has shape {values.shape}, but there are {np.prod(rows)} steps"
            )
        return values.ravel()

    ends = np.arange(1, np.prod(rows) + 1) % rows[-1] == 0
    for name in (name for name in file if name.lower() in _ENDS):
        ends |= column(name) != 0
    episodes = np.cumsum(ends) - ends
    if numbers := _one_of(file, _EPISODES):
        episodes = np.unique(column(numbers), return_inverse=True)[1]
    return Demos(obs.reshape(len(ends), -1), actions.reshape(len(ends), -1), episodes)


def _one_of(file: Mapping[str, Any], spellings: Collection[str]) -> str | None:
    found = [name for name in file if name.lower() in spellings]
    if len(found) > 1:
        raise UsageError(f"it has both {found[0]} and {found[1]}, and either could be meant")
    return found[0] if found else None


def _needed(file: Mapping[str, Any], spellings: Sequence[str]) -> str:
    name = _one_of(file, spellings)
    if not name:
        raise UsageError(
            f"it has none of the arrays {', '.join(dict.fromkeys(spellings))}. "
            f"It has: {', '.join(file) or 'nothing'}"
        )
    return name


def _array(file: Mapping[str, Any], name: str, dtype: Any = np.float32) -> np.ndarray:
    try:
        values = np.asarray(file[name]).astype(dtype, casting="same_kind", copy=False)
    except (ValueError, TypeError):
        raise UsageError(f"{name} is no array of numbers; its rows may differ in length") from None
    if not np.isfinite(values).all():
        place = np.argwhere(~np.isfinite(values))[0].tolist()
        raise UsageError(f"{name}{place} is {values[tuple(place)]}")
    return values
