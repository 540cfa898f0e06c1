"""A residual, LoRA, full fine-tuning and training from scratch, on three damaged robots.

All get the same steps, the env's reward alone, and the same search for a constant learning rate.
That search has a seed of its own. It tries three rates, and goes on outwards until the best has a
worse one on each side.
"""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.options import add_choice, add_places, add_runs, outside, use_menagerie
from benchmarks.processes import train
from benchmarks.results import Results, Row, kept

RATES = 3e-6, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2
FIRST_RATES, TUNING_SEED = (1e-4, 3e-4, 1e-3), 100
SHARED = (
    "--hold-cost 0 --change-cost 0 --roughness-cost 0 --tracking-bonus 0 --no-disturbances "
    "--unshifted-share 0.125 --num-evals 5 --no-check --optimizer adam"
)
METHODS = {  # the last flag of each takes the base
    "residual": "--freeze Encoder_0,BCModel_0 --base",
    "lora": "--lora Encoder_0,BCModel_0 --init-from",
    "full": "--base",
    "scratch": "",
}


class Task(NamedTuple):
    flags: str
    base: str  # a bundled name, or a file in --policies


TASKS = {
    "go1": Task(
        "--env Go1JoystickFlatTerrain --env-shift strength:FR_calf=0.2 --reward-scaling 10 "
        "--num-timesteps 750k",
        "go1_policy.onnx",
    ),
    "ant": Task("--env ant --env-shift strength:hip_1+ankle_1=0.2 --num-timesteps 1M", "ant"),
    "humanoid": Task(
        "--env humanoid --env-shift strength:right_knee=0.3 --num-timesteps 500k", "humanoid"
    ),
}


def add_options(parser: argparse.ArgumentParser) -> None:
    add_places(parser, "models", "policies")
    add_runs(parser)
    add_choice(parser, "--tasks", TASKS)
    add_choice(parser, "--methods", METHODS)


def run(options: argparse.Namespace, results: Results) -> None:
    use_menagerie(options)
    for task in options.tasks:
        for method in options.methods:
            compare(task, method, options, results)


def flags_of(task: str, method: str, options: argparse.Namespace) -> list[str]:
    flags, base = f"{TASKS[task].flags} {SHARED} {METHODS[method]}".split(), TASKS[task].base
    if base.endswith(".onnx"):
        base = str(outside(options, "policies", base))
        if method == "lora":  # the file has no noise of its own, so it gets the residual's
            flags = ["--init-noise-std", "0.2", *flags]
    return [*flags, base] if METHODS[method] else flags


def compare(task: str, method: str, options: argparse.Namespace, results: Results) -> None:
    flags = flags_of(task, method, options)

    def figures(rate: float, seed: int) -> Row:
        folder = options.out / f"{task}-{method}-{rate:.0e}-{seed}"
        chosen = [*flags, "--learning-rate", str(rate), "--seed", str(seed)]
        return kept(folder.with_suffix(".json"), functools.partial(trained, chosen, folder))

    scores = search(lambda rate: figures(rate, TUNING_SEED)["final_return"])
    rate = max(scores, key=scores.__getitem__)
    results.add(f"search on {task}", method, {"returns": sorted(scores.items())}, TUNING_SEED)
    for seed in options.seeds:
        results.add(task, method, {"rate": rate, **figures(rate, seed)}, seed)


def search(score: Callable[[float], float]) -> dict[float, float]:
    """Returns the score of each rate that it tried."""
    scores = {rate: score(rate) for rate in FIRST_RATES}
    while True:
        best = RATES.index(max(scores, key=scores.__getitem__))
        untried = [rate for rate in RATES[max(best - 1, 0) : best + 2] if rate not in scores]
        if not untried:
            return scores
        scores[untried[0]] = score(untried[0])


def trained(flags: list[str], folder: Path) -> Row:
    summary, rows = train(flags, folder)
    key = "eval/episode_reward"
    names = "final_return", "initial_unshifted_return", "final_unshifted_return"
    curve = [(row["env_steps"], row[key]) for row in rows if key in row]
    return {name: summary[name] for name in names} | {"curve": curve}
