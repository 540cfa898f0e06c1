"""From demonstrations to a reliable arm, judged by each export in plain C MuJoCo.

    MENAGERIE_ROOT=... python benchmarks/arms.py --out runs/arms [--cases NAME...] [--seeds N...]

Each case clones the same demonstrations under every seed, and then trains with the defaults for
the recipe's number of steps. What is already in --out is not run again.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import arm_judge
import numpy as np

import ppo_freeze

ENVS = Path(__file__).parent.parent / "envs"
EPISODES, STEPS = 512, 5_000_000


class Task(NamedTuple):
    name: str
    env: str
    recording: str  # the flags of `collect`
    judge: Callable[..., np.ndarray]


class Case(NamedTuple):
    task: Task
    training: str  # the flags of `train`, in which {} is the clone
    chunk: int = 1


pick = Task("panda", f"{ENVS}/panda.py:PickCube", "--episodes 40", arm_judge.pick_cube)
peg = Task("peg", f"{ENVS}/peg.py:Peg", "--episodes 25 --noise 0.001", arm_judge.insert_peg)
RESIDUAL, SCRATCH = "--base {} --freeze Encoder_0,BCModel_0", f"--num-timesteps {STEPS}"
CASES = {
    "pick": Case(pick, RESIDUAL),
    "pick_chunked": Case(pick, RESIDUAL, chunk=8),
    "pick_shaped": Case(pick, f"{RESIDUAL} --env PandaPickCube"),  # it has no metric of success
    "pick_full": Case(pick, "--init-from {}"),
    "pick_scratch": Case(pick, SCRATCH),
    "peg": Case(peg, RESIDUAL),
    "peg_full": Case(peg, "--init-from {}"),
    "peg_scratch": Case(peg, SCRATCH),
}


def command(words: str, log: Path) -> None:
    with log.open("a") as file:
        subprocess.run(
            [sys.executable, "-m", "ppo_freeze", *words.split()], stdout=file, check=True
        )


def judged(task: Task, run: Path) -> float:
    """Returns the share of fresh episodes in which the run's export succeeds."""
    exported = run.with_suffix(".onnx")
    if not exported.exists():
        ppo_freeze.export_policy(run, exported, force=True)
    model = ppo_freeze.load_env(task.env).mj_model
    return float(task.judge(model, arm_judge.from_onnx(exported, EPISODES), EPISODES, 0).mean())


def clone_for(case: Case, out: Path) -> Path:
    task = case.task
    demos, clone = out / f"{task.name}.npz", out / f"{task.name}-clone-{case.chunk}"
    log = clone.with_suffix(".log")
    if not demos.exists():
        expert = f"{ENVS / task.name}.py:expert"
        command(f"collect {expert} --env {task.env} {task.recording} --out {demos}", log)
    if not clone.exists():
        command(f"bc --demos {demos} --chunk {case.chunk} --out {clone}", log)
        clone.with_suffix(".json").write_text(json.dumps(judged(task, clone)))
    return clone


def result_of(case: Case, clone: Path, run: Path, seed: int) -> dict[str, Any]:
    if not run.with_suffix(".json").exists():
        began = time.monotonic()
        flags = f"--env {case.task.env} {case.training.format(clone)} --seed {seed} --out {run}"
        command(f"train {flags}", run.with_suffix(".log"))
        seconds = time.monotonic() - began
        rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        summary = json.loads((run / "summary.json").read_text())
        result = {
            "judged": judged(case.task, run),
            "evaluations": [x["eval/success_rate"] for x in rows if "eval/success_rate" in x],
            "verdict": summary.get("check", {}).get("verdict", "none"),
            "seconds": seconds,
        }
        run.with_suffix(".json").write_text(json.dumps(result))
    return json.loads(run.with_suffix(".json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=list(CASES))
    parser.add_argument("--seeds", nargs="*", type=int, default=[0, 1, 2])
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    for name in given.cases:
        clone = clone_for(CASES[name], given.out)
        print(f"{name}, the clone: {json.loads(clone.with_suffix('.json').read_text()):.1%}")
        for seed in given.seeds:
            result = result_of(CASES[name], clone, given.out / f"{name}-{seed}", seed)
            curve = " ".join(f"{x:.0%}" for x in result["evaluations"]) or "none"
            print(
                f"{name}, seed {seed}: {result['judged']:.1%} after {result['seconds']:.0f} s; "
                f"evaluations {curve}; verdict {result['verdict']}",
                flush=True,
            )


if __name__ == "__main__":
    main()
