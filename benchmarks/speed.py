"""Us, Brax's PPO and rejax, if it is installed, side by side on a CPU or a GPU.

    python benchmarks/speed.py [--envs ant humanoid CheetahRun Go1] [--only start rate parts return]

Each trainer is a process of its own, on this script's clock, with the same compilation cache. The
cache is a new one, so the first start is cold.
"""

import argparse
import contextlib
import importlib.util
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from contests import CONTESTS, Contest, Recipe

HERE = Path(__file__).parent
Row = dict[str, float]  # of a run's metrics, with the `seconds` at which it appeared


def watch(trainer: str, flags: str, enough: Callable[[Row], Any]) -> tuple[list[Row], float]:
    """The rows up to one that is `enough`, and the peak memory in GB if the run ends by itself."""
    with tempfile.TemporaryDirectory() as parent, contextlib.ExitStack() as stack:
        run, rows = Path(parent, "run"), list[Row]()
        output = stack.enter_context(Path(parent, "output").open("w+"))
        command = [sys.executable, str(HERE / "trial.py"), trainer, str(run), *flags.split()]
        began = time.perf_counter()
        process = subprocess.Popen(command, stdout=output, stderr=output)
        stack.callback(process.wait)
        stack.callback(process.kill)
        while process.returncode is None:
            time.sleep(0.05)
            process.poll()
            text = "".join(path.read_text() for path in run.glob("metrics.jsonl"))
            for line in text.split("\n")[len(rows) : -1]:
                rows.append({"compiling": 0, **json.loads(line)})
                rows[-1]["seconds"] = time.perf_counter() - began
                if enough(rows[-1]):
                    return rows, 0
        if process.returncode:
            output.seek(0)
            sys.exit(f"{trainer} failed on {flags}:\n{output.read()}")
        return rows, int(Path(run, "peak_bytes").read_text()) / 1e9


def busy(first: Row, last: Row) -> float:
    """The seconds between two rows, without compiling."""
    return last["seconds"] - first["seconds"] - (last["compiling"] - first["compiling"])


def first_update(trainer: str, flags: str) -> float:
    """We evaluate before it, as a plain `train` does. The peers are spared that."""
    flags += " --num-timesteps 50k --num-evals 51" + " --no-run-evals" * (trainer != "ours")
    return watch(trainer, flags, lambda row: row["env_steps"])[0][-1]["seconds"]


def rate(trainer: str, recipe: Recipe, on_cpu: bool) -> tuple[float, float]:
    """Steps a second over whole iterations, after a first stretch of them, and the peak memory."""
    steps = (80_000 if on_cpu else 3_000_000) * (5 if trainer == "ours" else 1)
    stretch = max(steps // recipe.stride, 1) * recipe.stride
    flags = f"{recipe.flags} --num-timesteps {2 * stretch} --num-evals 3 --no-run-evals"
    rows, memory = watch(trainer, flags, lambda row: False)
    start = next(row for row in rows if row["env_steps"] == stretch)
    return stretch / busy(start, rows[-1]), memory


def to_return(trainer: str, flags: str, between: int, target: float, seconds: float) -> str:
    """With an evaluation every `between` steps, until one reaches the target or time is up."""

    def score(row: Row) -> float:
        return row.get("eval/episode_reward", -float("inf"))

    flags += f" --num-timesteps {100 * between} --num-evals 101"
    rows, _ = watch(trainer, flags, lambda row: score(row) >= target or row["seconds"] > seconds)
    scored = [row for row in rows if "eval/episode_reward" in row]
    first, best = scored[0], max(scored, key=score)
    evaluating = best["eval/walltime"] - first["eval/walltime"]
    short = f"stopped after {rows[-1]['seconds']:.0f} s; its best was " * (score(best) < target)
    return (
        f"{short}{score(best):,.0f} after {best['seconds']:.0f} s and {best['env_steps']:,} steps; "
        f"{busy(first, best) - evaluating:.1f} s training, {evaluating:.1f} s evaluating"
    )


def starts(contest: Contest, options: argparse.Namespace) -> Iterator[str]:
    for trainer in entrants(contest, options):
        cold, warm = (first_update(trainer, contest.small.flags) for _ in range(2))
        yield f"first update, {trainer}: {cold:.1f} s cold, {warm:.1f} s warm"


def rates(contest: Contest, options: argparse.Namespace) -> Iterator[str]:
    for recipe in contest.recipes(options.on_cpu):
        ours = None
        for trainer in entrants(contest, options):
            if trainer != "rejax" or recipe is contest.small:
                found, memory = rate(trainer, recipe, options.on_cpu)
                ratio = f"; ours is {ours / found:.1f} times that" if ours else ""
                yield f"{recipe.label}, {trainer}: {found:,.0f} steps/s, {memory:.2f} GB{ratio}"
                ours = found if trainer == "ours" else ours


def parts(contest: Contest, options: argparse.Namespace) -> Iterator[str]:
    name = next(name for name, each in CONTESTS.items() if each is contest)
    yield from output_of("parts.py", name).splitlines()


def returns(contest: Contest, options: argparse.Namespace) -> Iterator[str]:
    for trainer in (each for each in options.trainers if each != "rejax"):
        flags, between = contest.best(trainer, options.on_cpu)
        if trainer == "ours":
            first_update(trainer, flags)  # to warm the caches
        for seed in range(3):
            seeded, seconds = f"{flags} --seed {seed}", 60 * options.minutes
            found = to_return(trainer, seeded, between, contest.target, seconds)
            yield f"to a return of {contest.target:,}, {trainer}, seed {seed}: {found}"


def entrants(contest: Contest, options: argparse.Namespace) -> list[str]:
    return [each for each in options.trainers if each != "rejax" or contest.of_brax]


def output_of(script: str, *arguments: str) -> str:
    """This process imports no JAX, which would take the GPU's memory."""
    return subprocess.check_output([sys.executable, HERE / script, *arguments], text=True).strip()


if __name__ == "__main__":
    sections = {"start": starts, "rate": rates, "parts": parts, "return": returns}
    trainers = ["ours", "Brax", *(["rejax"] if importlib.util.find_spec("rejax") else [])]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--envs", nargs="+", choices=CONTESTS, default=list(CONTESTS))
    parser.add_argument("--only", nargs="+", choices=sections, default=list(sections))
    parser.add_argument("--trainers", nargs="+", choices=trainers, default=trainers)
    parser.add_argument("--minutes", type=float, default=20, help="for a seed to reach its return")
    options = parser.parse_args()
    machine = output_of("peer.py")
    options.on_cpu = "; cpu; " in machine
    print(machine, flush=True)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["XDG_CACHE_HOME"] = os.environ["JAX_COMPILATION_CACHE_DIR"] = cache
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        for name, section in itertools.product(options.envs, options.only):
            for line in sections[section](CONTESTS[name], options):
                print(f"{name}, {line}", flush=True)
