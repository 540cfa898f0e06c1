"""The run folder: one process's config, metrics, checkpoints and summary."""

import contextlib
import json
import math
import os
import shutil
import tomllib
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import filelock

from ppo_freeze.errors import RunError, UsageError, refusing_bad_paths, warn
from ppo_freeze.store import arrays, files
from ppo_freeze.store.config_file import (
    CHECKPOINTS,
    CONFIG,
    PYTHON_OBJECTS,
    SETTLED,
    config_text,
    is_resumable,
    loads_weights,
    read_config,
    seed_folders,
)
from ppo_freeze.store.inputs import INPUTS, write_copies
from ppo_freeze.store.migrations import FORMAT_VERSION
from ppo_freeze.store.policy import SavedPolicy, rankings, step_folders, step_name, write_policy
from ppo_freeze.store.resume import ResumeState, write_resume

METRICS, SUMMARY, CURVE = "metrics.jsonl", "summary.json", "curve.png"
UNSHIFTED = "eval/unshifted_episode_reward"  # the metric of the return with the shift undone
SUCCESS = "eval/success_rate"  # the metric of the share of episodes that succeed
TEACHER = Path(INPUTS, "teacher")
_LOCK = ".lock"


@refusing_bad_paths()
def check_unused(path: Path, *, can_resume: bool = False) -> None:
    """Refuses a folder that holds anything, so that a run never overwrites another."""
    if path.is_file():
        raise UsageError(f"`out`: {path} is a file, not a folder")
    if any(each.name != _LOCK and each.suffix != ".partial" for each in path.glob("*")):
        hint = ""
        if can_resume and is_resumable(path):
            hint = ", or go on with that run by `resume`"
        raise UsageError(f"`out`: {path} is not empty. Choose a new folder{hint}.")


def check_unstarted(path: Path) -> None:
    """Refuses to start a run without checkpoints again, unless it never had one."""
    last = max((_step_of(line) or 0 for line in _lines(path)), default=0)
    if last and not any((path / CHECKPOINTS).glob(f".{step_name(0)}.*.partial")):
        raise UsageError(
            f"`resume`: {path} has metrics up to step {last:,}, but no checkpoint in "
            f"{path / CHECKPOINTS}. Put them back, or start a new run from its {CONFIG}."
        )


def discard_unstarted(path: Path) -> None:
    """Removes what a run writes before its first checkpoint, and the folder if that was all."""
    for folder in [*seed_folders(path), path]:
        for name in (CONFIG, _LOCK, "tensorboard"):
            files.remove(folder / name)
        with contextlib.suppress(OSError):
            folder.rmdir()


class RunFolder:
    """A context in which this process alone may write the folder."""

    def __init__(self, path: Path, *, new: bool, keep: int = 3) -> None:
        self.path, self._new, self._keep = path, new, keep
        self._lock = filelock.FileLock(path / _LOCK, blocking=False)
        self._writer = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None
        self._loads_weights = False

    def __enter__(self) -> Self:
        option = "out" if self._new else "resume"
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except filelock.Timeout:
            raise UsageError(f"`{option}`: another process is writing to {self.path}") from None
        except OSError as error:
            raise UsageError(f"`{option}`: cannot write to {self.path}: {error.strerror}") from None
        if self._new:
            try:
                check_unused(self.path)
            except UsageError:
                self._lock.release()
                raise
        self._identity = self.path.stat()  # to notice if the folder is moved
        # While it is open, no new folder can get the same identity.
        self._descriptor = None if files.ON_WINDOWS else os.open(self.path, os.O_RDONLY)
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.wait()
        finally:
            self._writer.shutdown()
            if self._descriptor is not None:
                os.close(self._descriptor)
            self._lock.release()

    def write_config(self, values: Mapping[str, Any]) -> None:
        """A resumed run goes on listing the objects that it started from, though it lacks them."""
        objects = []
        if not self._new and (self.path / CONFIG).is_file():
            earlier = read_config(self.path / CONFIG, "resume").get(PYTHON_OBJECTS, ())
            objects = [name for name in earlier if name in SETTLED and not values.get(name)]
        text = config_text(values, objects)
        self._loads_weights = loads_weights(tomllib.loads(text))
        self._write(CONFIG, text)

    def write_teacher(self, teacher: SavedPolicy) -> None:
        """Keeps the teacher as it was read, in place of any earlier one."""
        folder = self.path / TEACHER
        if teacher.path and teacher.path.resolve() == folder.resolve():
            return
        with self._writing(folder), files.arriving(folder) as partial:
            write_policy(partial, teacher)
            files.remove(folder)

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        self.wait()
        self._write(SUMMARY, json.dumps(summary_record(summary), indent=2) + "\n")

    def log(self, row: Mapping[str, Any]) -> None:
        with self._writing(self.path / METRICS), (self.path / METRICS).open("a") as file:
            file.write(json.dumps(_finite(row)) + "\n")

    def save(self, step: int, policy: SavedPolicy, state: ResumeState | None = None) -> None:
        """Writes a checkpoint in the background. A failure is raised by the next call."""
        self.wait()
        self._saving = self._writer.submit(self._save, step, policy, state)

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def rewind(self, step: int, *, finished: bool = False) -> dict[str, Any]:
        """Takes the folder back to its checkpoint at `step`, or with -1 to before the first.

        If the run is `finished` and has a summary of that step, this stays and is returned.
        """
        checkpoints, lines = self.path / CHECKPOINTS, _lines(self.path)
        rows = [(line, _step_of(line)) for line in lines]
        kept = [line.rstrip(b"\n") + b"\n" for line, at in rows if at is not None and at <= step]
        # A last line without an end was cut short by a kill, which is not worth a warning.
        if damaged := sum(at is None and line.endswith(b"\n") for line, at in rows):
            warn(f"{self.path / METRICS}: dropped {damaged:,} damaged lines, and kept the rest")
        with self._writing(self.path):
            if kept != lines:
                files.write_whole(self.path / METRICS, b"".join(kept))
            for partial in [*self.path.glob(".*.partial"), *checkpoints.glob(".*.partial")]:
                files.remove(partial)
            for later in (each for each in step_folders(checkpoints) if int(each.name) > step):
                shutil.rmtree(later.with_suffix(".damaged"), ignore_errors=True)
                later.rename(later.with_suffix(".damaged"))
            summary = self.path / SUMMARY
            if finished and summary.exists() and _step_of(text := summary.read_bytes()) == step:
                return json.loads(text)
            summary.unlink(missing_ok=True)
        return {}

    def _save(self, step: int, policy: SavedPolicy, state: ResumeState | None) -> None:
        folder = self.path / CHECKPOINTS / step_name(step)
        with self._writing(folder):
            folder.parent.mkdir(exist_ok=True)
            write_copies(self.path, policy.inputs)
            with files.arriving(folder) as partial:
                partial.mkdir()
                write_policy(partial / "policy", policy)
                if state:
                    write_resume(partial / "resume", state)
                for part in partial.iterdir():  # no older one is deleted for one that won't open
                    arrays.read_arrays(part)
            saved = step_folders(folder.parent)
            best = {each[0].parent for each in rankings(x / "policy" for x in saved) if each}
            # The files that a run started from may change, and then only step 0 has their weights.
            pretrained = self._loads_weights or policy.description.kind == "base"
            first = folder.with_name(step_name(0)) if pretrained and state else None
            for old in set(saved[self._keep :]) - {*best, first}:
                # Renamed first, so that half a checkpoint is never seen under a step's name.
                shutil.rmtree(old.rename(old.with_name(f".{old.name}.partial")))

    def _write(self, name: str, text: str) -> None:
        with self._writing(self.path / name), files.arriving(self.path / name) as partial:
            partial.write_text(text, encoding="utf-8")

    @contextlib.contextmanager
    def _writing(self, path: Path) -> Iterator[None]:
        """Stops the run if its folder has moved, so that no part of it lands in another."""
        self._check_in_place()
        try:
            with files.writing(path):
                yield
        finally:
            self._check_in_place()

    def _check_in_place(self) -> None:
        with contextlib.suppress(OSError):
            if os.path.samestat(self._identity, self.path.stat()):
                return
        raise RunError(
            f"{self.path} was moved or deleted during the run. "
            "If it was moved, what was saved before is whole in its new place."
        )


def summary_record(summary: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a summary as summary.json holds it."""
    return {**_finite(summary), "format_version": FORMAT_VERSION}


def _lines(run: Path) -> list[bytes]:
    return (run / METRICS).read_bytes().splitlines(True) if (run / METRICS).is_file() else []


def _step_of(text: bytes) -> int | None:
    """Returns the `env_steps` of a row or a summary, or None if it is damaged."""
    try:
        return int(json.loads(text)["env_steps"])
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        return None


def _finite(row: Mapping[str, Any]) -> dict[str, Any]:
    """Replaces what isn't finite, since JSON has no NaN."""
    return {k: None if isinstance(x, float) and not math.isfinite(x) else x for k, x in row.items()}
