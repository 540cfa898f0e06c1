"""How long a user waits, and how fast the trainer is. Each side gets the same flags.

  go1      the README's repair of the Go1, with its check, from empty caches and then warm ones
  g1       the same for Playground's G1 with a weak knee, up to its first iterations
  ant      the main job, likewise whole
  trainer  the Go1's whole trainer, beside C MuJoCo's physics alone
  brax     our trainer beside Brax's PPO, and beside rejax if it is installed
  profile  where a step's time goes, and the least that the learner's matrix products could take

The first four run unless --only says otherwise. --against adds another commit to them.
"""

import argparse
import collections
import contextlib
import importlib.util
import json
import subprocess
import sys
from typing import Any, NamedTuple

from benchmarks.options import add_choice, add_places, outside, use_menagerie
from benchmarks.processes import (
    Checkout,
    Process,
    checkouts,
    rates_in_turn,
    variables,
    worker,
)
from benchmarks.results import Results, Row

FROZEN = "--freeze Encoder_0,BCModel_0"
GO1, G1 = "Go1JoystickFlatTerrain", "G1JoystickFlatTerrain"
EPOCHS = 4
SIZES = "--num-envs 512 --batch-size 64 --num-minibatches 8 --unroll-length 16"
SMALL = "--policy-hidden-layer-sizes 128,128 --value-hidden-layer-sizes 128,128"
BRAX_NETWORKS = (
    "--policy-hidden-layer-sizes 32,32,32,32 --value-hidden-layer-sizes 256,256,256,256,256"
)
STAGES = {  # by the words that each begins with
    "tracing the physics": "tracing",
    "compiling the kernels": "building",
    "compiling the training": "trainer",
}


class Job(NamedTuple):
    flags: str
    policy: str | None = None
    iterations: int | None = None  # after which it is killed


class Trainer(NamedTuple):
    env: str
    backend: str | None = None  # None for Playground's envs
    networks: str = SMALL

    def flags(self, epochs: int = EPOCHS) -> list[str]:
        backend = f"--backend {self.backend}" if self.backend else ""
        return (
            f"--env {self.env} {backend} {self.networks} {SIZES} --num-updates-per-batch {epochs} "
            "--num-resets-per-eval 0 --num-timesteps 1000000000 --no-run-evals"
        ).split()

    def command(self, epochs: int = EPOCHS) -> list[str]:
        return ["ppo_freeze", "train", *self.flags(epochs)]

    def env_keywords(self) -> dict[str, Any]:
        return {"name": self.env, "backend": self.backend}


JOBS = {
    "go1": Job(f"--env {GO1} --env-shift strength:FR_calf=0.2 {FROZEN}", "go1_policy.onnx"),
    "g1": Job(f"--env {G1} --env-shift strength:left_knee_joint=0.3 {FROZEN}", "g1_policy.onnx", 5),
    "ant": Job(FROZEN),
}
TRAINERS = {
    "go1": Trainer(GO1),
    "g1": Trainer(G1),
    "ant": Trainer("ant", "positional"),
    "ant_wide": Trainer("ant", "positional", BRAX_NETWORKS),
    "humanoid": Trainer("humanoid", "positional"),
}
USUAL_TRAINERS = {"trainer": ["go1"], "brax": ["go1", "ant", "ant_wide"], "profile": ["go1"]}


def add_options(parser: argparse.ArgumentParser) -> None:
    add_places(parser, "models", "policies")
    add_choice(parser, "--only", [*JOBS, *USUAL_TRAINERS], [*JOBS, "trainer"])
    text = "for the last three parts, in place of their usual ones"
    parser.add_argument("--trainers", nargs="+", choices=TRAINERS, help=text)
    parser.add_argument("--against", metavar="COMMIT")


def run(options: argparse.Namespace, results: Results) -> None:
    use_menagerie(options)
    commands = {name: command_of(JOBS[name], options) for name in options.only if name in JOBS}
    # So that the first to start doesn't also pay for reading the libraries from the disk.
    libraries = "import benchmarks.peers, matplotlib.pyplot, mujoco_playground"
    subprocess.run([sys.executable, "-c", libraries], env=variables(), capture_output=True)
    with checkouts(options.against) as sides:
        for name, words in commands.items():
            for seed, caches in enumerate(("cold", "warm")):
                row = {}
                for side, checkout in sides.items():
                    process = Process(checkout, [*words, "--seed", str(seed)], cache=name)
                    row[side] = watch(process, JOBS[name].iterations)
                results.add(caches, name, row | compared(row, options.against))
        parts = {"trainer": beside_physics, "brax": beside_peers, "profile": profile}
        for part, measure in parts.items():
            if part in options.only:
                for name in options.trainers or USUAL_TRAINERS[part]:
                    results.add(part, name, measure(name, sides))


def command_of(job: Job, options: argparse.Namespace) -> list[str]:
    words = ["ppo_freeze", "train", *job.flags.split()]
    if job.policy:
        words += ["--base", str(outside(options, "policies", job.policy))]
    return words


def watch(process: Process, iterations: int | None) -> Row:
    """Returns the times and the memory of a whole command, or of its first iterations."""
    with process:
        if iterations:
            process.wait_for(lambda: len(process.iterations) >= iterations)
        else:
            process.finish()
    first, last = process.iterations[0], process.iterations[-1]
    figures = {
        "first_iteration": first["seconds"],
        "gb": process.gb,
        "gb_with_compilers": process.gb_with_compilers,
        "stages": stages_of(process, first["seconds"]),
    }
    if iterations:
        return figures
    summary = json.loads((process.run / "summary.json").read_text())
    return figures | {
        "last_iteration": last["seconds"],
        "seconds": process.seconds,
        "processor_seconds": process.processor_seconds,
        "env_steps": last["env_steps"],
        "initial_return": summary["initial_return"],
        "final_return": summary["final_return"],
        "verdict": summary.get("check", {}).get("verdict"),
    }


def stages_of(process: Process, end: float) -> dict[str, float]:
    """Returns the seconds of each stage of the start, as the lines that it prints tell them."""
    stages: dict[str, float] = collections.defaultdict(float)
    stage, began = "loading", 0.0
    for seconds, line in process.lines:
        following = next((name for words, name in STAGES.items() if line.startswith(words)), None)
        if following and seconds < end:
            stages[stage] += seconds - began
            stage, began = following, seconds
    stages[stage] += end - began
    return stages


def compared(row: dict[str, Row], commit: str | None) -> Row:
    """Returns our times and memory over those of the other commit, if there is one."""
    if not commit:
        return {}
    ratios = {}
    for name in ("first_iteration", "seconds", "gb", "gb_with_compilers"):
        if name in row["ours"]:
            ratios[name] = row["ours"][name] / row["against"][name]
    return {"against_commit": commit, "ratios": ratios}


def race(
    entrants: dict[str, tuple[Checkout, list[str]]], cache: str
) -> tuple[dict[str, float], dict[str, Process]]:
    """Starts them one after another, and lets them take turns. Returns their rates, and them."""
    processes = {}
    with contextlib.ExitStack() as stack:
        for name, (checkout, words) in entrants.items():
            processes[name] = stack.enter_context(Process(checkout, words, cache))
            processes[name].warm_up()
        return rates_in_turn(processes), processes


def beside_physics(name: str, sides: dict[str, Checkout]) -> Row:
    trainer = TRAINERS[name]
    entrants = {side: (checkout, trainer.command()) for side, checkout in sides.items()}
    if not trainer.backend:
        entrants["alone"] = sides["ours"], worker("c_mujoco_alone", env=trainer.env_keywords())
    row = figures_of(*race(entrants, f"trainer-{name}"))
    if "against" in sides:
        row["against_commit"] = sides["against"].commit
    return row


def beside_peers(name: str, sides: dict[str, Checkout]) -> Row:
    trainer, ours = TRAINERS[name], sides["ours"]
    entrants = {"ours": (ours, trainer.command())}
    entrants["brax"] = ours, worker("brax", flags=trainer.flags())
    if trainer.backend and trainer.networks == SMALL and importlib.util.find_spec("rejax"):
        entrants["rejax"] = ours, worker("rejax", flags=trainer.flags())
    return figures_of(*race(entrants, f"peers-{name}"))


def figures_of(rates: dict[str, float], processes: dict[str, Process]) -> Row:
    row: Row = {}
    for name, process in processes.items():
        first = process.iterations[0]["seconds"]
        row[name] = {"steps_per_second": rates[name], "first_iteration": first, "gb": process.gb}
    row["ratios"] = {name: rates["ours"] / rate for name, rate in rates.items() if name != "ours"}
    return row


def profile(name: str, sides: dict[str, Checkout]) -> Row:
    """Returns microseconds for one env step.

    Learning is told apart by what the trainer saves with one epoch, and acting is all the rest.
    """
    trainer, ours = TRAINERS[name], sides["ours"]
    entrants = {
        "whole": (ours, trainer.command()),
        "one_epoch": (ours, trainer.command(epochs=1)),
        "env": (ours, worker("env_step", env=trainer.env_keywords(), physics="auto")),
    }
    rates, processes = race(entrants, f"trainer-{name}")
    whole, one_epoch, env = (1e6 / rates[each] for each in entrants)
    learning = (whole - one_epoch) * EPOCHS / (EPOCHS - 1)
    with Process(ours, worker("products", run=str(processes["whole"].run))) as counting:
        counting.finish()
    (products,) = counting.rows
    return {
        "env": env,
        "acting": whole - learning - env,
        "learning": learning,
        "whole": whole,
        "products": 1e6 * EPOCHS * products["flops"] / products["flops_a_second"],
        "mflop": EPOCHS * products["flops"] / 1e6,
        "gflop_a_second": products["flops_a_second"] / 1e9,
    }
