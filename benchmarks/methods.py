"""Residual, LoRA, full fine-tuning and training from scratch, on three damaged robots.

    python benchmarks/methods.py [ant] [humanoid] [go1_policy.onnx] [--tune] [--only METHOD...]

Each method runs its best learning rate on seeds 0, 1 and 2. With --tune, it finds that rate again,
on a seed of its own. Finished runs are kept in the folder --results, and not run again. Expect an
hour or two on one core.
"""

import argparse
import hashlib
import json
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from curves import REWARD_ALONE, Curve, Job
from matplotlib.figure import Figure
from peer import machine, use_cache

from ppo_freeze.console import amount
from ppo_freeze.resolve.run import TASKS

EPISODES, SEEDS, TUNING_SEED = 128, (0, 1, 2), 100
TARGETS = {"ant": 0.7, "humanoid": 0.7, "Go1": 0.85}  # of the base's return before the damage
GO1, GO1_SHIFT = "Go1JoystickFlatTerrain", "strength:FR_calf=0.2"
SHIFTS = {name: task["env_shift"] for name, task in TASKS.items()} | {"Go1": GO1_SHIFT}
BASE = "Encoder_0,BCModel_0"


class Method(NamedTuple):
    flags: str
    rates: tuple[float, ...]
    best: float  # what --tune found
    steps: int  # to tune on
    limit: int  # past the task's budget, a run ends when it reaches the target


BUDGETS = {"ant": 1_000_000, "humanoid": 500_000, "Go1": 750_000}


def methods(robot: str, base: str) -> dict[str, Method]:
    steps = BUDGETS[robot]
    high, middle, low = (3e-4, 1e-3, 3e-3), (1e-4, 3e-4, 1e-3), (3e-5, 1e-4, 3e-4)
    if robot == "Go1":
        env = f"--env {GO1} --env-shift {GO1_SHIFT} --unshifted-share 0.125"
        env += f" {REWARD_ALONE} --reward-scaling 10"
        lora = f"{env} --init-from {base} --lora {BASE} --init-noise-std 0.2"
        return {
            "residual": Method(f"{env} --base {base} --freeze {BASE}", (1e-3,), 1e-3, steps, steps),
            "LoRA": Method(lora, (1e-3, 3e-3), 1e-3, steps, steps),
            "full": Method(f"{env} --base {base}", (1e-4, 3e-4), 1e-4, steps, steps),
            "scratch": Method(env, (1e-3,), 1e-3, steps, steps),
        }
    full = f"--task {robot} --unshifted-share 0 --max-grad-norm none {REWARD_ALONE}"
    residual, scratch = (
        f"{full} --freeze {BASE}",
        f"--env {robot} --env-shift {SHIFTS[robot]} --max-grad-norm none",
    )
    staged = f"{full} --unfreeze {','.join(f'{name}@{steps // 2}' for name in BASE.split(','))}"
    if robot == "ant":
        return {
            "residual": Method(residual, high, 1e-3, steps, steps),
            "full": Method(full, middle, 1e-3, steps, steps),
            "staged": Method(staged, high, 1e-3, steps, steps),
            "scratch": Method(scratch, high, 1e-3, steps, 3 * steps),
        }
    scratch += " --discounting 0.98"  # the recipe that made the base
    return {
        "residual": Method(residual, middle, 3e-4, steps, steps),
        "full": Method(full, low, 3e-5, steps, steps),
        "staged": Method(staged, middle, 1e-4, steps, steps),
        "scratch": Method(scratch, (2e-4, 5e-4, 1e-3), 2e-4, 2_000_000, 12_000_000),
    }


def is_due(iteration: int) -> bool:
    """Often at first, where dips are, and then every 10 to 20%."""
    spacing = 3 * 2 ** max(iteration.bit_length() - 5, 0)
    return iteration % spacing == 0


def run(flags: str, results: Path, until: tuple[int, float] | None) -> dict[str, Any]:
    """With `until`, a whole curve, which ends once it is past that step and has met that return."""
    path = results / f"{hashlib.sha256(f'{flags} {bool(until)}'.encode()).hexdigest()[:16]}.json"
    if not path.exists():
        job = Job(flags)
        costly = GO1 in flags  # an evaluation there takes as long as several iterations
        score = job.scorer(EPISODES // 2 if costly else EPISODES, seed=1000 if until else 2000)
        due = (lambda iteration: iteration % 12 == 0) if costly else is_due
        if until:
            steps, target = until
            curve = job.curve(
                score, due, lambda c: c[-1][0] >= steps and steps_to(target, c) is not None
            )
        else:
            curve = job.curve(score, lambda _: False)
        original = score(job.last, unshifted=True) if until else None
        path.write_text(json.dumps({"flags": flags, "curve": curve, "original": original}))
    return json.loads(path.read_text())


def steps_to(target: float, curve: Curve) -> int | None:
    return next((step for step, value in curve if value >= target), None)


def listed(values: list[Any]) -> str:
    return "; ".join("never" if value is None else amount(value) for value in values)


def best_rate(method: Method, results: Path) -> float:
    if len(method.rates) == 1:  # the recipe's
        return method.rates[0]
    flags = f"{method.flags} --num-timesteps {method.steps} --seed {TUNING_SEED}"
    runs = {rate: run(f"{flags} --learning-rate {rate}", results, None) for rate in method.rates}
    print({rate: amount(each["curve"][-1][1]) for rate, each in runs.items()}, flush=True)
    return max(runs, key=lambda rate: runs[rate]["curve"][-1][1])


def compare(name: str, results: Path, tune: bool, only: list[str] | None, axes: Any) -> None:
    """`name` is a bundled task's, or the path of the Go1's policy."""
    task = name if name in TASKS else "Go1"
    every = methods(task, name)
    base = run(f"{every['residual'].flags} --num-timesteps 1", results, (0, 0))
    damaged, healthy = base["curve"][0][1], base["original"]
    target = TARGETS[task] * healthy
    print(f"\n{task}: the base scores {amount(damaged)}, and {amount(healthy)} before the damage")
    print(f"| Method | Rate | Return | Lowest | Steps to {amount(target)} | On the original env |")
    budget = BUDGETS[task]
    for color, (name, method) in enumerate(every.items()):
        if only and name not in only:
            continue
        rate = best_rate(method, results) if tune else method.best
        flags = f"{method.flags} --learning-rate {rate} --num-timesteps {method.limit}"
        runs = [run(f"{flags} --seed {seed}", results, (budget, target)) for seed in SEEDS]
        curves = [each["curve"] for each in runs]
        cells = [
            listed([next(value for step, value in c if step >= budget) for c in curves]),
            listed([min(value for _, value in c) for c in curves]),
            listed([steps_to(target, c) for c in curves]),
            listed([each["original"] for each in runs]),
        ]
        print(f"| {name} | {rate} | {' | '.join(cells)} |", flush=True)
        for seed, curve in enumerate(curves):
            steps, values = zip(*curve[1:], strict=True)
            axes.plot(steps, values, f"C{color}", alpha=0.8, lw=1.2, label=None if seed else name)
        if reached := [steps for c in curves if (steps := steps_to(target, c))]:
            print(f"  mean steps of the {len(reached)} that did: {statistics.mean(reached):,.0f}")
    axes.axhline(damaged, color="black", linestyle="--", lw=1, label="base alone")
    axes.axhline(target, color="gray", linestyle=":", lw=1, label="target")
    title = f"{task}, {SHIFTS[task]}"
    axes.set(xscale="log", xlabel="env steps", ylabel="return", title=title)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--only", nargs="+")
    parser.add_argument("--results", type=Path, default=Path("runs/methods"))
    parser.add_argument("--plot", type=Path, default=Path("runs/methods.png"))
    arguments = parser.parse_args()
    arguments.results.mkdir(parents=True, exist_ok=True)
    use_cache()
    print(machine())
    figure = Figure(figsize=(5 * len(arguments.tasks), 3.9), layout="constrained")
    for index, each in enumerate(arguments.tasks, 1):
        axes = figure.add_subplot(1, len(arguments.tasks), index)
        compare(each, arguments.results, arguments.tune, arguments.only, axes)
    legend = figure.axes[0].get_legend_handles_labels()
    figure.legend(
        *legend, loc="outside lower center", ncols=3 * len(arguments.tasks), frameon=False
    )
    figure.savefig(arguments.plot, dpi=110)
