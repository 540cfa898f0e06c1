"""Choosing demos by robomimic's filter keys: the lists of demo names under `mask`.

Its split_train_val.py writes `train` and `valid`, or from the key NAME, `NAME_train` and
`NAME_valid`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import h5py

from ppo_freeze.bc.columns import in_order, listing
from ppo_freeze.errors import UsageError, suggestion

_WITHOUT = "To use every demo: `mask` none"


class Choice(NamedTuple):
    demos: list[str]  # the groups to read, in order
    held_out: tuple[int, ...] | None = None  # as positions in `demos`
    note: str = ""


def refuse_named(mask: str) -> None:
    """Refuses a mask's name, for data that has no masks."""
    if mask not in ("auto", "none"):
        raise UsageError(f"`mask` is {mask!r}, but it has no masks, as a robomimic file may")


def choose(file: h5py.File, demos: Sequence[str], mask: str) -> Choice:
    """Returns which of the file's groups, such as /data/demo_0, to read and to hold out."""
    names = _mask_names(file)
    if mask == "none" or not names:
        refuse_named(mask)
        return Choice(list(demos))
    train, valid = ("train", "valid") if mask == "auto" else (f"{mask}_train", f"{mask}_valid")
    if train in names and valid in names:
        return _split(file, demos, train, valid)
    if mask == "auto":
        return Choice(list(demos), note=f"every demo is used; `mask` can choose: {listing(names)}")
    if mask not in names:
        raise UsageError(
            f"it has no mask named {mask!r}.{suggestion(mask, names)}\n  masks: {listing(names)}"
        )
    members = _members(file, demos, mask)
    if not members:
        raise UsageError(f"mask/{mask} is empty")
    kept = [demo for demo in demos if demo in members]
    return Choice(kept, note=f"mask/{mask}: {len(kept):,} of {len(demos):,} demos are used")


def _split(file: h5py.File, demos: Sequence[str], train: str, valid: str) -> Choice:
    validation = _members(file, demos, valid)
    listed = _members(file, demos, train)
    training = listed - validation
    if not training:
        raise UsageError(f"mask/{train} has no demo that isn't in mask/{valid}. {_WITHOUT}")
    kept = [demo for demo in demos if demo in training or demo in validation]
    held_out = tuple(number for number, demo in enumerate(kept) if demo in validation)
    note = f"demos: {len(training):,} in mask/{train}, {len(validation):,} held out in mask/{valid}"
    if both := len(listed & validation):
        note += f"; {both:,} in both are held out"
    if neither := len(demos) - len(kept):
        note += f"; {neither:,} in neither are left out"
    # robomimic's script leaves `valid` empty for fewer than 10 demos, which is no split.
    return Choice(kept, held_out or None, note)


def _mask_names(file: h5py.File) -> list[str]:
    group = file.get("mask")
    if not isinstance(group, h5py.Group):
        return []
    return in_order(name for name in group if isinstance(group.get(name), h5py.Dataset))


def _members(file: h5py.File, demos: Sequence[str], name: str) -> set[str]:
    """Returns the groups that a mask lists."""
    data = file["mask"][name]
    if not data.size:
        return set()
    # No list of the file's demos is much longer than they are many, even with repeats.
    if not h5py.check_string_dtype(data.dtype) or data.ndim != 1 or data.size > 100 * len(demos):
        raise UsageError(f"mask/{name} is no list of the demos' names. {_WITHOUT}")
    members = {f"/data/{demo}" for demo in data.asstr(errors="replace")[()]}
    if absent := in_order(members.difference(demos)):
        raise UsageError(f"mask/{name} lists {absent[0]:.60}, which the file lacks. {_WITHOUT}")
    return members
