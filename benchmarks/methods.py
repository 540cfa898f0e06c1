"""A residual, LoRA, full fine-tuning and training from scratch, on a Go1 with a weak calf.

All get the same steps, the env's reward alone, and the same search for a constant learning rate.
That search has a seed of its own. It tries four rates, and goes on outwards until the best has a
worse one on each side. One seed ranks close rates by chance, so the best two both get all seeds.
"""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path

from benchmarks.options import add_choice, add_places, add_runs, outside, use_menagerie
from benchmarks.processes import train
from benchmarks.results import Results, Row, kept

RATES = 3e-6, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2
FIRST_RATES, TUNING_SEED = (3e-5, 1e-4, 3e-4, 1e-3), 100
SHARED = (
    "--env Go1JoystickFlatTerrain --env-shift strength:FR_calf=0.2 --num-timesteps 750k "
    "--reward-scaling 10 --hold-cost 0 --change-cost 0 --roughness-cost 0 --tracking-bonus 0 "
    "--no-disturbances --unshifted-share 0.125 --optimizer adam "
    "--num-evals 3 --num-eval-envs 64 --no-check"
)
FROM_THE_BASE = (
    "--init-noise-std 0.2 --critic-warmup-iterations 3 --pretrained-kl-cost 0 --max-kl none"
)
METHODS = {  # the last flag of each takes the base
    "residual": f"{FROM_THE_BASE} --freeze Encoder_0,BCModel_0 --base",
    "lora": f"{FROM_THE_BASE} --lora Encoder_0,BCModel_0 --init-from",
    "full": f"{FROM_THE_BASE} --init-from",
    "scratch": "",
}


def add_options(parser: argparse.ArgumentParser) -> None:
    add_places(parser, "models", "policies")
    add_runs(parser)
    add_choice(parser, "--methods", METHODS)


def run(options: argparse.Namespace, results: Results) -> None:
    use_menagerie(options)
    for method in options.methods:
        compare(method, options, results)


def compare(method: str, options: argparse.Namespace, results: Results) -> None:
    flags = f"{SHARED} {METHODS[method]}".split()
    if METHODS[method]:
        flags.append(str(outside(options, "policies", "go1_policy.onnx")))

    def figures(rate: float, seed: int) -> Row:
        folder = options.out / f"{method}-{rate:.0e}-{seed}"
        chosen = [*flags, "--learning-rate", str(rate), "--seed", str(seed)]
        return kept(folder.with_suffix(".json"), functools.partial(trained, chosen, folder))

    scores = search(lambda rate: figures(rate, TUNING_SEED)["final_return"])
    ranked = sorted(scores, key=scores.__getitem__, reverse=True)
    results.add("search", method, {"returns": sorted(scores.items())}, TUNING_SEED)
    for part, rate in {"trained": ranked[0], "second": ranked[1]}.items():
        for seed in options.seeds:
            results.add(part, method, {"rate": rate, **figures(rate, seed)}, seed)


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
