"""What each recipe scores: the deterministic return that its run prints, before and after.

With --peer, Brax's trainer also learns Brax's envs from scratch, with the same options.
"""

import argparse
import functools
from pathlib import Path

from benchmarks import ROOT
from benchmarks.options import add_choice, add_places, add_runs, outside, use_menagerie
from benchmarks.processes import train
from benchmarks.results import Results, Row, kept

OF_BRAX = "ant", "humanoid", "halfcheetah", "hopper", "walker2d", "reacher", "inverted_pendulum"
_PENDULUM = ["--env", f"{ROOT}/envs/partial.py:PositionsOnly"]
CASES = {
    "main_job": ["--freeze", "Encoder_0,BCModel_0"],
    **{name: ["--env", name] for name in OF_BRAX},
    "go1": ["--env", f"{ROOT}/envs/unitree_go1.toml"],
    "blind_mlp": _PENDULUM,
    "blind_lstm": [*_PENDULUM, "--memory", "lstm", "--memory-size", "64"],
}
RETURNS = "initial_return", "final_return", "initial_unshifted_return", "final_unshifted_return"


def add_options(parser: argparse.ArgumentParser) -> None:
    add_places(parser, "models")
    add_runs(parser)
    add_choice(parser, "--cases", CASES)
    parser.add_argument("--peer", action="store_true")


def run(options: argparse.Namespace, results: Results) -> None:
    use_menagerie(options)
    cases = {name: CASES[name] for name in options.cases}
    if "go1" in cases:
        scene = outside(options, "models", "menagerie/unitree_go1/scene.xml")
        cases["go1"] = [*cases["go1"], "--env-args", f"model={scene}"]
    for name, flags in cases.items():
        for seed in options.seeds:
            seeded, folder = [*flags, "--seed", str(seed)], options.out / f"{name}-{seed}"
            row = kept(folder.with_suffix(".json"), functools.partial(ours, seeded, folder))
            results.add("ours", name, row, seed)
            if options.peer and name in OF_BRAX:
                row = kept(folder.with_suffix(".brax.json"), functools.partial(brax, seeded))
                results.add("brax", name, row, seed)


def ours(flags: list[str], folder: Path) -> Row:
    summary, rows = train([*flags, "--no-check"], folder)
    figures = {name: summary[name] for name in ("env_steps", *RETURNS)}
    key = "eval/episode_velocity_error_per_step"
    if errors := [row[key] for row in rows if key in row]:
        figures |= {"initial_error": errors[0], "final_error": errors[-1]}
    return figures


def brax(flags: list[str]) -> Row:
    from benchmarks.peers import brax_return

    return {"final_return": brax_return(flags)}
