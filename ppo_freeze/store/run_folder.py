"""The run folder: one process's config, metrics, checkpoints and summary."""

import json
import math
import shutil
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import filelock

from ppo_freeze.errors import UsageError
from ppo_freeze.store import files
from ppo_freeze.store.config_file import CHECKPOINTS, CONFIG, config_text
from ppo_freeze.store.policy import SavedPolicy, score_of, step_folders, write_policy
from ppo_freeze.store.resume import ResumeState, write_resume
from ppo_freeze.store.version import FORMAT_VERSION

METRICS, SUMMARY = "metrics.jsonl", "summary.json"
_LOCK = ".lock"


def check_unused(path: Path) -> None:
    """Refuses a folder that holds anything, so that a run never overwrites another."""
    if path.is_file():
        raise UsageError(f"`out`: {path} is a file, not a folder")
    if any(each.name != _LOCK and each.suffix != ".partial" for each in path.glob("*")):
        hint = ", or go on with that run by `resume`" if (path / CONFIG).exists() else ""
        raise UsageError(f"`out`: {path} is not empty. Choose a new folder{hint}.")


class RunFolder:
    """A context in which this process alone may write the folder."""

    def __init__(self, path: Path, *, new: bool, keep: int = 3) -> None:
        self.path, self._new, self._keep = path, new, keep
        self._lock = filelock.FileLock(path / _LOCK, blocking=False)
        self._writer = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None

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
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.wait()
        finally:
            self._writer.shutdown()
            self._lock.release()

    def write_config(self, values: Mapping[str, Any]) -> None:
        self._write(CONFIG, config_text(values))

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        self.wait()
        whole = {**_finite(summary), "format_version": FORMAT_VERSION}
        self._write(SUMMARY, json.dumps(whole, indent=2) + "\n")

    def log(self, row: Mapping[str, Any]) -> None:
        with files.writing(self.path / METRICS), (self.path / METRICS).open("a") as file:
            file.write(json.dumps(_finite(row)) + "\n")

    def save(self, step: int, policy: SavedPolicy, state: ResumeState | None = None) -> None:
        """Writes a checkpoint in the background. A failure is raised by the next call."""
        self.wait()
        self._saving = self._writer.submit(self._save, step, policy, state)

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def rewind(self, step: int) -> None:
        """Takes the folder back to its checkpoint at `step`, or with -1 to before the first."""
        checkpoints, metrics = self.path / CHECKPOINTS, self.path / METRICS
        with files.writing(self.path):
            for partial in [*self.path.glob(".*.partial"), *checkpoints.glob(".*.partial")]:
                files.remove(partial)
            for later in (each for each in step_folders(checkpoints) if int(each.name) > step):
                shutil.rmtree(later.with_suffix(".damaged"), ignore_errors=True)
                later.rename(later.with_suffix(".damaged"))
            (self.path / SUMMARY).unlink(missing_ok=True)
            with metrics.open("a+b") as file:
                file.seek(0)
                size = 0
                for line in file:
                    if not _logged_by(line, step):
                        break
                    size += len(line)
                file.truncate(size)

    def _save(self, step: int, policy: SavedPolicy, state: ResumeState | None) -> None:
        folder = self.path / CHECKPOINTS / f"{step:012d}"
        with files.writing(folder):
            with files.arriving(folder) as partial:
                partial.mkdir(parents=True)
                write_policy(partial / "policy", policy)
                if state:
                    write_resume(partial / "resume", state)
            saved = step_folders(folder.parent)
            scores = {each: x for each in saved if (x := score_of(each / "policy")) is not None}
            best = max(scores, key=scores.__getitem__, default=None)
            # An imported policy's file may go, and then only step 0 has its weights.
            first = folder.with_name(f"{0:012d}") if policy.description.graph else None
            for old in set(saved[self._keep :]) - {best, first}:
                # Renamed first, so that half a checkpoint is never seen under a step's name.
                shutil.rmtree(old.rename(old.with_name(f".{old.name}.partial")))

    def _write(self, name: str, text: str) -> None:
        with files.writing(self.path / name), files.arriving(self.path / name) as partial:
            partial.write_text(text, encoding="utf-8")


def _logged_by(line: bytes, step: int) -> bool:
    try:
        return line.endswith(b"\n") and json.loads(line)["env_steps"] <= step
    except (ValueError, KeyError):  # cut short when the process was killed
        return False


def _finite(row: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN."""
    return {k: None if isinstance(x, float) and not math.isfinite(x) else x for k, x in row.items()}
