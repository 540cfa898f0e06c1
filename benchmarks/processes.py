"""Commands as processes of their own, from this checkout or another commit, on one clock.

It imports no JAX, since a child's peak memory starts from its parent's.
"""

import compileall
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import psutil

from benchmarks import ROOT
from benchmarks.results import Row

Name = TypeVar("Name")
PYTHON = [sys.executable, "-P", "-m"]  # -P, or the working folder's ppo_freeze would win
TURNS, SECONDS_A_TURN, SECONDS_OF_TURNS = 7, 2.0, 30.0
WARM_UP = 3  # rows, since Brax compiles again for its second


class ProcessError(Exception):
    """A process failed, or ran out of time."""


def variables(checkout: Path = ROOT) -> dict[str, str]:
    """Returns the environment in which `ppo_freeze` is that checkout's, and `benchmarks` ours."""
    paths = [str(checkout), str(ROOT), os.environ.get("PYTHONPATH")]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))}


def command(words: Sequence[object], log: Path) -> None:
    """Runs a command of ours to its end, with the user's caches."""
    with log.open("a") as file:
        arguments = [*PYTHON, "ppo_freeze", *map(str, words)]
        subprocess.run(arguments, stdout=file, env=variables(), check=True)


def train(flags: Sequence[object], run: Path) -> tuple[Row, list[Row]]:
    """Returns the run's summary and its rows of metrics. Its log is beside its folder."""
    run.parent.mkdir(parents=True, exist_ok=True)
    log = run.with_name(f"{run.name}.log")
    command(["train", *flags, "--out", run, "--resume", run], log)
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return json.loads((run / "summary.json").read_text()), rows


def worker(name: str, **keywords: Any) -> list[str]:
    """Returns the words that run a function of `workers.py` as a `Process`."""
    return ["benchmarks.workers", name, json.dumps(keywords)]


class Checkout(NamedTuple):
    """A version of the product, and a temporary folder for its caches and runs."""

    commit: str | None  # None for the working tree
    source: Path
    scratch: Path


@contextlib.contextmanager
def checkouts(against: str | None) -> Iterator[dict[str, Checkout]]:
    """Yields `ours` and, if a commit is named, `against`. Both have their bytecode."""
    with tempfile.TemporaryDirectory() as folder:
        found = {"ours": Checkout(None, ROOT, Path(folder, "ours"))}
        if against:
            source = Path(folder, "source")
            source.mkdir()
            archive = ["git", "archive", "--end-of-options", against, "ppo_freeze"]
            done = subprocess.run(archive, cwd=ROOT, capture_output=True)
            if done.returncode:
                sys.exit(f"error: --against: {done.stderr.decode().strip()}")
            subprocess.run(["tar", "-x", "-C", source], input=done.stdout, check=True)
            found["against"] = Checkout(against, source, Path(folder, "against"))
        for checkout in found.values():
            checkout.scratch.mkdir()
            compileall.compile_dir(checkout.source / "ppo_freeze", quiet=1)
        yield found


class Process:
    """A module that takes `--out RUN` and writes RUN/metrics.jsonl. Leaving its `with` kills it.

    Processes of one checkout share their caches if they name the same `cache`, so the first starts
    cold. Each row gets the `seconds` since the start at which it appeared.
    """

    def __init__(self, checkout: Checkout, words: Sequence[str], cache: str = "shared") -> None:
        folder = Path(tempfile.mkdtemp(dir=checkout.scratch))
        self.run, self._log = folder / "run", folder / "log"
        self.rows: list[Row] = []
        self.seconds = self.processor_seconds = self.gb = self.gb_with_compilers = 0.0
        self.lines: list[tuple[float, str]] = []  # that it has printed, each with its seconds
        self._bytes_read, self._weighed_at = 0, 0.0
        env = variables(checkout.source)
        env.pop("JAX_COMPILATION_CACHE_DIR", None)
        env["XDG_CACHE_HOME"] = str(checkout.scratch / f"cache-{cache}")
        env["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # several may share a GPU
        self._began = time.perf_counter()
        with self._log.open("w") as log:
            arguments = [*PYTHON, *words, "--out", str(self.run)]
            self._child = subprocess.Popen(arguments, stdout=log, stderr=log, env=env)
        self._handle = psutil.Process(self._child.pid)

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def kill(self) -> None:
        if self._child.returncode is None:
            for each in self._family():
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
            self._reap(0)

    def wait_for(self, done: Callable[[], bool], minutes: float = 30) -> None:
        deadline = time.perf_counter() + 60 * minutes
        while not done():
            if self._child.returncode is not None:
                raise self._error(f"ended with status {self._child.returncode}")
            if time.perf_counter() > deadline:
                raise self._error(f"took over {minutes:g} minutes")
            time.sleep(0.01)
            self._look()

    def finish(self, minutes: float = 30) -> None:
        self.wait_for(lambda: self._child.returncode == 0, minutes)

    def warm_up(self, minutes: float = 30) -> None:
        """Lets it run until it has compiled, and pauses it."""
        self.wait_for(lambda: len(self.iterations) >= WARM_UP, minutes)
        self._handle.suspend()

    @property
    def iterations(self) -> list[Row]:
        return [row for row in self.rows if row["env_steps"]]

    def take_turn(self) -> tuple[int, float]:
        """Lets it go on, and pauses it. Returns the steps and the seconds of whole iterations."""
        self._look()
        before = len(self.rows)
        self._handle.resume()
        self.wait_for(lambda: len(self.rows) > before)
        first = self.rows[-1]
        self.wait_for(lambda: self.rows[-1]["seconds"] >= first["seconds"] + SECONDS_A_TURN)
        self._handle.suspend()
        last = self.rows[-1]
        return last["env_steps"] - first["env_steps"], last["seconds"] - first["seconds"]

    def _look(self) -> None:
        self._reap(os.WNOHANG)
        with contextlib.suppress(FileNotFoundError), open(self.run / "metrics.jsonl", "rb") as file:
            file.seek(self._bytes_read)
            for line in file.read().split(b"\n")[:-1]:
                self._bytes_read += len(line) + 1
                self.rows.append(json.loads(line) | {"seconds": self.seconds})
        printed = self._log.read_text(errors="replace").split("\n")[len(self.lines) : -1]
        self.lines += [(self.seconds, line) for line in printed]
        if self._child.returncode is None and self.seconds > self._weighed_at + 0.5:
            self._weighed_at = self.seconds
            with contextlib.suppress(psutil.NoSuchProcess):
                together = sum(each.memory_info().rss for each in self._family()) / 1e9
                self.gb_with_compilers = max(self.gb_with_compilers, together)

    def _reap(self, flags: int) -> None:
        pid, status, usage = os.wait4(self._child.pid, flags)
        self.seconds = time.perf_counter() - self._began
        if pid:
            self._child.returncode = os.waitstatus_to_exitcode(status)
            self.processor_seconds = usage.ru_utime + usage.ru_stime
            self.gb = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
            self.gb_with_compilers = max(self.gb_with_compilers, self.gb)

    def _family(self) -> list[psutil.Process]:
        return [self._handle, *self._handle.children(recursive=True)]

    def _error(self, cause: str) -> ProcessError:
        print(self._log.read_text(errors="replace")[-3000:], file=sys.stderr)
        return ProcessError(cause)


def rates_in_turn(processes: Mapping[Name, Process]) -> dict[Name, float]:
    """Returns the steps a second of processes that are warmed up, each the median of its turns.

    One runs while the rest are paused, so all meet the same load on the machine. One whose
    iterations are long takes fewer turns.
    """
    rates: dict[Name, list[float]] = {name: [] for name in processes}
    spent = dict.fromkeys(processes, 0.0)
    for _ in range(TURNS):
        for name, process in processes.items():
            if spent[name] < SECONDS_OF_TURNS:
                steps, seconds = process.take_turn()
                rates[name].append(steps / seconds)
                spent[name] += seconds
    return {name: statistics.median(each) for name, each in rates.items()}
