"""A run's record of the user's files: a digest of each, and a copy of those that are small.

A command that names a file again takes it as it is now. Otherwise a robot's files come from the
copies, and code that has changed is refused: a copy would miss whatever else lay beside it.
"""

import contextlib
import dataclasses
import hashlib
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from ppo_freeze.config.inputs import File, Inputs, digest_of, model_files
from ppo_freeze.errors import UsageError, warn
from ppo_freeze.store.files import write_whole

INPUTS = "inputs"  # in a run folder


def to_record(inputs: Inputs) -> dict[str, dict[str, str]]:
    """Returns each option's digests by path, as policy.json holds them."""
    return {option: {str(x.path): x.sha256 for x in files} for option, files in inputs.items()}


def from_record(record: Mapping[str, Mapping[str, str]]) -> Inputs:
    inputs = {}
    for option, digests in record.items():
        inputs[option] = [File(Path(os.path.abspath(path)), x) for path, x in digests.items()]
    return inputs


def write_copies(run: Path, inputs: Inputs) -> None:
    """Writes each small file into the run folder, unless it is there."""
    for files in inputs.values():
        for file in files:
            if file.content is not None and not _copy_of(file, run).exists():
                write_whole(_copy_of(file, run), file.content, file.mode)


def joint_digest(files: list[File]) -> str:
    """Returns a short digest of the files' contents, wherever they lie."""
    return hashlib.sha256("".join(file.sha256 for file in files).encode()).hexdigest()[:8]


def check_code(inputs: Inputs, values: Mapping[str, Any], named: Collection[str]) -> None:
    """Refuses code that has changed since the run, or only warns if the command names it again.

    Args:
        inputs: what the run recorded.
        values: the options in force.
        named: those that this command was given.
    """
    used = {k: x for k, x in inputs.items() if values.get(k) and x[0].path.suffix == ".py"}
    accepted = {file.path for option in used.keys() & named for file in used[option]}
    for option, files in used.items():
        changed = _changed(files)
        for file in changed:
            if file.path not in accepted:
                raise UsageError(
                    f"`{option}`: {_change(file)} since the run.\n  To go on with the code as it "
                    f"is now, give `{option}` again"
                )
        _warn_of_edit(option, changed)


@dataclasses.dataclass(frozen=True)
class RobotFiles:
    """Those of a robot's files that must be as the run had them: under `env`, and `model`."""

    inputs: Inputs
    run: Path

    @classmethod
    def to_restore(cls, inputs: Inputs, run: Path, given: Mapping[str, Any]) -> "RobotFiles | None":
        """Returns the files that the `given` options don't name again, if any has changed."""
        if "model" not in inputs:
            return None
        if given.get("env"):
            _warn_of_edit("env", _changed(inputs["env"] + inputs["model"]))
            return None
        held = {"env": inputs["env"]}
        if "model" in (given.get("env_args") or {}):
            _warn_of_edit("env_args", _changed(inputs["model"]))
        else:
            held["model"] = inputs["model"]
        return cls(held, run) if any(map(_changed, held.values())) else None

    @contextlib.contextmanager
    def restored(self, args: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
        """Lays the files out as they were, in a temporary folder. Yields an env's name and args."""
        changed = [file for files in self.inputs.values() for file in _changed(files)]
        with tempfile.TemporaryDirectory() as folder:
            paths = {k: [self._lay(x, Path(folder)) for x in xs] for k, xs in self.inputs.items()}
            name, args = str(paths["env"][0]), dict(args)
            if "model" in paths:
                args["model"] = str(paths["model"][0])
                read = set(map(digest_of, model_files(paths["model"][0])))
                if read != {file.sha256 for file in self.inputs["model"]}:
                    raise self._refusal(changed[0], "the model names files by absolute paths")
            warn(
                f"`env`: {_change(changed[0])} since the run, whose own copy is used.\n  "
                f"{self._remedy}"
            )
            yield name, args

    def _lay(self, file: File, folder: Path) -> Path:
        """Returns the file's place beneath `folder`, where it has been put."""
        path = folder / file.path.relative_to(file.path.anchor)
        path.parent.mkdir(parents=True, exist_ok=True)
        for source in (_copy_of(file, self.run), file.path):
            if digest_of(source) == file.sha256:
                return Path(shutil.copyfile(source, path))
        raise self._refusal(file, "the run has no copy of it")

    def _refusal(self, file: File, cause: str) -> UsageError:
        return UsageError(f"`env`: {_change(file)} since the run, and {cause}.\n  {self._remedy}")

    @property
    def _remedy(self) -> str:
        file = self.inputs["env"][0].path
        if os.path.exists(file):
            return f"To use the robot's files as they are now, give `env` {file}"
        return "If the robot's files have moved, name them with `env` and `env_args` model=PATH"


def _copy_of(file: File, run: Path) -> Path:
    return run / INPUTS / f"{file.sha256[:12]}-{file.path.name[-100:]}"


def _changed(files: list[File]) -> list[File]:
    return [file for file in files if digest_of(file.path) != file.sha256]


def _warn_of_edit(option: str, changed: list[File]) -> None:
    """Warns of a file that is named again. One that has gone has only moved."""
    if changed and os.path.exists(changed[0].path):
        warn(f"`{option}`: {_change(changed[0])} since the run")


def _change(file: File) -> str:
    # Path.exists raises where a shared run names a folder that only its owner may enter.
    return f"{file.path} has {'changed' if os.path.exists(file.path) else 'gone'}"
