"""Residual, full fine-tuning, staged unfreezing and training from scratch, on the bundled tasks.

    python benchmarks/methods.py [ant] [humanoid] [--results DIR] [--plot FILE]

Each method tries three learning rates on a seed of its own, and runs the best on seeds 0, 1 and 2.
Finished runs are kept in DIR and not run again. It takes about two hours on one core.
"""

import argparse
import hashlib
import json
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from curves import Curve, Job
from matplotlib.figure import Figure
from peer import machine, use_cache

from ppo_freeze.cli.recipes import BUNDLED_TASKS

EPISODES, SEEDS, TUNING_SEED = 128, (0, 1, 2), 100
TARGET = 0.7  # of the base's return before the damage
BASE = "Encoder_0,BCModel_0"


class Method(NamedTuple):
    candidates: list[str]  # flags
    steps: int  # to tune on
    limit: int  # past the task's budget, a run ends when it reaches the target


BUDGETS = {"ant": 1_000_000, "humanoid": 500_000}
RATES = {"ant": (3e-4, 1e-3, 3e-3), "humanoid": (1e-4, 3e-4, 1e-3)}


def methods(task: str) -> dict[str, Method]:
    def at(flags: str, rates: Iterable[float] = RATES[task]) -> list[str]:
        return [f"{flags} --learning-rate {rate:.1g}" for rate in rates]

    steps, lower = BUDGETS[task], [rate / 3 for rate in RATES[task]]
    stages = ",".join(f"{name}@{steps // 2}" for name in BASE.split(","))
    fresh = f"--env {task} --env-shift {BUNDLED_TASKS[task]}"
    scratch = Method(at(fresh), steps, 3 * steps)
    if task == "humanoid":  # the recipe that made the base, and the one that fine-tuning uses
        recipes = "0.98", "0.99 --num-envs 128 --unroll-length 64 --batch-size 16"
        both = [x for y in recipes for x in at(f"{fresh} --discounting {y}", (2e-4, 5e-4, 1e-3))]
        scratch = Method(both, 2_000_000, 12_000_000)
    return {
        "residual": Method(at(f"--task {task} --freeze {BASE}"), steps, steps),
        "full": Method(at(f"--task {task}", lower), steps, steps),
        "staged": Method(at(f"--task {task} --unfreeze {stages}"), steps, steps),
        "scratch": scratch,
    }


def is_due(iteration: int) -> bool:
    """Often at first, where dips are, and then every 10% or so."""
    spacing = 3 * 2 ** max(iteration.bit_length() - 5, 0)
    return iteration % spacing == 0


def run(flags: str, results: Path, until: tuple[int, float] | None) -> dict[str, Any]:
    """With `until`, a whole curve, which ends once it is past that step and has met that return."""
    path = results / f"{hashlib.sha256(f'{flags} {bool(until)}'.encode()).hexdigest()[:16]}.json"
    if not path.exists():
        job = Job(flags)
        score = job.scorer(EPISODES, seed=1000 if until else 2000)
        if until:
            steps, target = until
            curve = job.curve(
                score, is_due, lambda c: c[-1][0] >= steps and steps_to(target, c) is not None
            )
        else:
            curve = job.curve(score, lambda _: False)
        original = job.scorer(EPISODES, seed=1000, env_shift=None)(job.last) if until else None
        path.write_text(json.dumps({"flags": flags, "curve": curve, "original": original}))
    return json.loads(path.read_text())


def steps_to(target: float, curve: Curve) -> int | None:
    return next((step for step, value in curve if value >= target), None)


def listed(values: list[Any], form: str = ",.0f") -> str:
    return "; ".join("never" if value is None else format(value, form) for value in values)


def compare(task: str, results: Path, axes: Any) -> None:
    base = run(f"--task {task} --num-timesteps 1", results, (0, 0))
    damaged, healthy = base["curve"][0][1], base["original"]
    target = TARGET * healthy
    print(f"\n{task}: the base scores {damaged:,.0f}, and {healthy:,.0f} before the damage")
    print(f"| Method | Return | Lowest | Steps to {target:,.0f} | On the original env |")
    budget = BUDGETS[task]
    for color, (name, method) in enumerate(methods(task).items()):
        tried = {
            flags: run(
                f"{flags} --num-timesteps {method.steps} --seed {TUNING_SEED}", results, None
            )
            for flags in method.candidates
        }
        scores = {flags: result["curve"][-1][1] for flags, result in tried.items()}
        flags = f"{max(scores, key=scores.__getitem__)} --num-timesteps {method.limit}"
        runs = [run(f"{flags} --seed {seed}", results, (budget, target)) for seed in SEEDS]
        curves = [each["curve"] for each in runs]
        cells = [
            listed([next(value for step, value in c if step >= budget) for c in curves]),
            listed([min(value for _, value in c) for c in curves]),
            listed([steps_to(target, c) for c in curves]),
            listed([each["original"] for each in runs]),
        ]
        print(f"| {name} | {' | '.join(cells)} |")
        print(f"  {flags}, the best of {listed(list(scores.values()))}", flush=True)
        for seed, curve in enumerate(curves):
            steps, values = zip(*curve[1:], strict=True)
            axes.plot(steps, values, f"C{color}", alpha=0.8, lw=1.2, label=None if seed else name)
        if reached := [steps for c in curves if (steps := steps_to(target, c))]:
            print(f"  mean steps of the {len(reached)} that did: {statistics.mean(reached):,.0f}")
    axes.axhline(damaged, color="black", linestyle="--", lw=1, label="base alone")
    axes.axhline(target, color="gray", linestyle=":", lw=1, label="target")
    title = f"{task}, {BUNDLED_TASKS[task]}"
    axes.set(xscale="log", xlabel="env steps", ylabel="return", title=title)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(BUNDLED_TASKS))
    parser.add_argument("--results", type=Path, default=Path("runs/methods"))
    parser.add_argument("--plot", type=Path, default=Path("runs/methods.png"))
    arguments = parser.parse_args()
    arguments.results.mkdir(parents=True, exist_ok=True)
    use_cache()
    print(machine())
    figure = Figure(figsize=(5 * len(arguments.tasks), 3.9), layout="constrained")
    for index, each in enumerate(arguments.tasks, 1):
        compare(each, arguments.results, figure.add_subplot(1, len(arguments.tasks), index))
    legend = figure.axes[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=6, frameon=False)
    figure.savefig(arguments.plot, dpi=110)
