"""From demonstrations to a reliable arm, judged by each export in plain C MuJoCo.

Each case clones the same demonstrations under every seed, and then trains with the defaults for
the recipe's number of steps.
"""

import argparse
import functools
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import ppo_freeze
from benchmarks import ROOT, arm_judge
from benchmarks.options import add_choice, add_places, add_runs, use_menagerie
from benchmarks.processes import command, train
from benchmarks.results import Results, Row, kept

ENVS = ROOT / "envs"
EPISODES, STEPS = 512, 5_000_000


class Task(NamedTuple):
    name: str
    env: str
    recording: str  # the flags of `collect`
    judge: Callable[..., np.ndarray]


class Case(NamedTuple):
    task: Task
    line: str  # of the table
    method: str = "residual"
    chunk: int = 1
    env: str | None = None  # to train in, if it isn't the task's


pick = Task("panda", f"{ENVS}/panda.py:PickCube", "--episodes 40", arm_judge.pick_cube)
peg = Task("peg", f"{ENVS}/peg.py:Peg", "--episodes 25 --noise 0.001", arm_judge.insert_peg)
CASES = {
    "pick": Case(pick, "pick"),
    "pick_chunked": Case(pick, "pick_chunked", chunk=8),
    "pick_shaped": Case(pick, "pick_shaped", env="PandaPickCube"),  # it has no metric of success
    "pick_full": Case(pick, "pick", "full"),
    "pick_scratch": Case(pick, "pick", "scratch"),
    "peg": Case(peg, "peg"),
    "peg_full": Case(peg, "peg", "full"),
    "peg_scratch": Case(peg, "peg", "scratch"),
}


def add_options(parser: argparse.ArgumentParser) -> None:
    add_places(parser, "models")
    add_runs(parser)
    add_choice(parser, "--cases", CASES)
    text = "take only the runs that have finished in --out, and start none"
    parser.add_argument("--finished", action="store_true", help=text)


def run(options: argparse.Namespace, results: Results) -> None:
    use_menagerie(options)
    for name in options.cases:
        case = CASES[name]
        folders = {seed: options.out / f"{name}-{seed}" for seed in options.seeds}
        if options.finished:
            folders = {seed: x for seed, x in folders.items() if x.with_suffix(".json").exists()}
            if not folders:
                continue
        clone = clone_for(case, options.out)
        share = json.loads(clone.with_suffix(".json").read_text())
        results.add("clone", case.line, {"commit": None, "judged": share})
        for seed, folder in folders.items():
            measure = functools.partial(trained, case, clone, folder, seed)
            results.add(case.method, case.line, kept(folder.with_suffix(".json"), measure), seed)


def judged(task: Task, run: Path) -> float:
    """Returns the share of fresh episodes in which the run's export succeeds."""
    exported = run.with_suffix(".onnx")
    if not exported.exists():
        ppo_freeze.export_policy(run, exported, force=True)
    env: Any = ppo_freeze.load_env(task.env)
    act = arm_judge.from_onnx(exported, EPISODES)
    return float(task.judge(env.mj_model, act, EPISODES, 0).mean())


def clone_for(case: Case, out: Path) -> Path:
    """Returns the clone's folder. Its share of successes is in a JSON file beside that."""
    task = case.task
    demos, clone = out / f"{task.name}.npz", out / f"{task.name}-clone-{case.chunk}"
    if clone.with_suffix(".json").exists():
        return clone
    out.mkdir(parents=True, exist_ok=True)
    log = clone.with_suffix(".log")
    if not demos.exists():
        flags = ["--env", task.env, *task.recording.split(), "--out", demos]
        command(["collect", f"{ENVS / task.name}.py:expert", *flags], log)
    if not clone.exists():
        command(["bc", "--demos", demos, "--chunk", case.chunk, "--out", clone], log)
    clone.with_suffix(".json").write_text(json.dumps(judged(task, clone)))
    return clone


def trained(case: Case, clone: Path, folder: Path, seed: int) -> Row:
    methods: dict[str, list[object]] = {
        "residual": ["--base", clone, "--freeze", "Encoder_0,BCModel_0"],
        "full": ["--init-from", clone],
        "scratch": ["--num-timesteps", STEPS],
    }
    flags = ["--env", case.env or case.task.env, *methods[case.method], "--seed", seed]
    began = time.monotonic()
    summary, rows = train(flags, folder)
    seconds = time.monotonic() - began
    return {
        "judged": judged(case.task, folder),
        "evaluations": [x["eval/success_rate"] for x in rows if "eval/success_rate" in x],
        "verdict": summary.get("check", {}).get("verdict", "none"),
        "seconds": seconds,
    }
