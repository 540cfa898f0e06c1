"""The resume state: a tree of any containers, saved by its leaves' paths."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from ppo_freeze.errors import UsageError
from ppo_freeze.params.tree import is_key, path_name
from ppo_freeze.store import arrays, migrations

RECORD = "resume.json"


class ResumeState(NamedTuple):
    parts: dict[str, dict[str, np.ndarray]]  # each part's leaves, by path
    record: dict[str, Any]

    def restore(self, part: str, like: Any) -> Any:
        """Returns the part in the containers of `like`, which must have the same leaves."""
        saved, wanted = self.parts.get(part, {}), flatten(like)
        for name in sorted(saved.keys() | wanted.keys()):
            then, now = _form(saved.get(name)), _form(wanted.get(name))
            if then != now:
                raise UsageError(f"{name} is {then} in the checkpoint, but {now} in this run")

        def leaf(path: Any, x: Any) -> Any:
            value: Any = saved.get(path_name(path), x)
            if not is_key(x):
                return value
            return jax.random.wrap_key_data(value, impl=jax.random.key_impl(x))

        return jax.tree.map_with_path(leaf, like)


def flatten(tree: Any) -> dict[str, np.ndarray]:
    """Copies of the leaves on the host. Empty arrays, which Orbax refuses, are left out."""
    return {
        path_name(path): np.array(jax.random.key_data(x) if is_key(x) else x)
        for path, x in jax.tree.leaves_with_path(tree)
        if np.size(x)
    }


def write_resume(folder: Path, state: ResumeState) -> None:
    names = {part: list(leaves) for part, leaves in state.parts.items()}
    values = [x for leaves in state.parts.values() for x in leaves.values()]
    arrays.write_recorded(folder / RECORD, values, {**state.record, "leaves": names})


def read_resume(folder: Path, options: Mapping[str, Any]) -> ResumeState:
    """Returns the state in a folder. `options` are those that its run saved."""
    saved, record = arrays.read_recorded(folder / RECORD)
    values = iter(saved)
    parts = {}
    for part, names in record["leaves"].items():
        parts[part] = {name: next(values) for name in names}
    return ResumeState(*migrations.resume_state(parts, record, options))


def _form(x: np.ndarray | None) -> str:
    return "absent" if x is None else f"{x.dtype.name}{list(x.shape)}"
