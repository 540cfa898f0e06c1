"""A benchmark's file of results: its runs, each with its machine, versions, commit and rows.

A row that was taken from an earlier run's folder has its own `commit`, or None if that is unknown.
"""

import contextlib
import json
import os
import platform
import shutil
import subprocess
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks import ROOT

Row = dict[str, Any]
FOLDER = ROOT / "benchmarks/results"
PACKAGES = "jax", "mujoco", "brax", "playground", "optax", "torch", "onnxruntime", "rejax"


class Results:
    """Saves each row as it comes. It replaces any row of the same part, case and seed."""

    def __init__(self, path: Path, options: dict[str, Any]) -> None:
        self.path = path
        self.failed = False
        self._setting = {
            "machine": machine(),
            "versions": versions(),
            "commit": commit(),
            "options": {name: x for name, x in options.items() if not isinstance(x, Path | None)},
        }

    def add(self, part: str, case: str, figures: Row, seed: int | None = None) -> None:
        row = _rounded({"part": part, "case": case, "seed": seed, **figures})
        print(json.dumps(row), flush=True)
        self.failed |= bool(row.get("failed"))
        runs = read_runs(self.path)  # afresh, since another process may be adding other cases
        for run in runs:
            run["rows"] = [other for other in run["rows"] if _key(other) != _key(row)]
        if not runs or any(runs[-1][name] != x for name, x in self._setting.items()):
            runs.append({**self._setting, "rows": []})
        runs[-1]["rows"].append(row)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        partial = self.path.with_suffix(f".{os.getpid()}.partial")
        partial.write_text(json.dumps([run for run in runs if run["rows"]], indent=1) + "\n")
        partial.replace(self.path)


def read_runs(path: Path) -> list[dict[str, Any]]:
    return json.loads(path.read_text()) if path.exists() else []


def kept(path: Path, measure: Callable[[], Row]) -> Row:
    """Returns the figures in this file, and measures them only if there is none.

    Their `commit` is the one that measured them, or None if the file doesn't say.
    """
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"commit": commit(), **measure()}))
    return {"commit": None, **json.loads(path.read_text())}


def machine() -> dict[str, Any]:
    found: dict[str, Any] = {"processor": platform.machine(), "cores": cores()}
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else []:
        name, _, value = line.partition(":")
        if name.strip() == "model name":
            found["processor"] = value.strip()
        if name.strip() == "flags":
            wanted = {"avx2", "avx512f", "avx512_bf16", "amx_bf16"}
            found["extensions"] = sorted(wanted.intersection(value.split()))
    if gpus := _output("nvidia-smi", "--query-gpu=name", "--format=csv,noheader"):
        found["gpu"] = gpus.splitlines()[0]
    return found


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    if compiler := _output("c++", "--version"):
        found["c++"] = compiler.splitlines()[0]
    return found


def commit() -> str | None:
    """Returns this checkout's commit, and says if the product differs from it."""
    name = _output("git", "rev-parse", "--short", "HEAD")
    if name and _output("git", "status", "--porcelain", "ppo_freeze", "envs"):
        return f"{name} with changes"
    return name


def _output(*command: str) -> str | None:
    if not shutil.which(command[0]):
        return None
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    return None if done.returncode else done.stdout.strip()


def _key(row: Row) -> tuple[str, str, int | None]:
    return row["part"], row["case"], row["seed"]


def _rounded(row: Row) -> Row:
    """Returns it as JSON has it, with five digits of each float."""
    return json.loads(json.dumps(row), parse_float=lambda text: float(f"{float(text):.5g}"))
