"""One part of `accelerator.py`, as a process.

    python benchmarks/accelerator_parts.py FOLDER job|kill|physics|ours|brax FLAGS...

The flags are those of `train`. What the part finds is written to FOLDER/result, as JSON.
"""

import gc
import json
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Result = dict[str, Any]
TRAIN = [sys.executable, "-m", "ppo_freeze", "train"]
ITERATIONS = 10  # that are timed
MEDIAN_GAP, RARE_GAP = 1e-5, 1e-3  # metres


def job(folder: Path, flags: list[str]) -> Result:
    """Runs the command as a user would. Its times are those beside the other parts."""
    began = time.perf_counter()
    if status := subprocess.call([*TRAIN, *flags, "--out", folder / "run"]):
        sys.exit(status)
    summary = json.loads((folder / "run/summary.json").read_text())
    kept = "initial_return", "final_return", "env_steps", "broken_episodes"
    seconds = round(time.perf_counter() - began)
    return {name: round(summary[name], 1) for name in kept} | {"seconds_beside_others": seconds}


def kill(folder: Path, flags: list[str]) -> Result:
    """Kills a run past its first checkpoint, and checks that resuming logs each iteration once."""
    run = folder / "run"
    endless = "--num-timesteps", "1B", "--checkpoint-seconds", "0", "--no-run-evals"
    process = subprocess.Popen([*TRAIN, *flags, *endless, "--out", run])
    while not any(int(each.name[:12]) for each in run.glob("checkpoints/0*")):
        if process.poll() is not None:
            sys.exit(process.returncode or 1)
        time.sleep(0.05)
    process.kill()
    process.wait()
    before = _steps(run)
    stride = min(filter(None, before))
    last = max(before) + 2 * stride
    if status := subprocess.call([*TRAIN, "--resume", run, "--num-timesteps", str(last)]):
        sys.exit(status)
    whole = list(filter(None, _steps(run))) == list(range(stride, last + 1, stride))
    found = {"killed_at": max(before), "ended_at": max(_steps(run))}
    return found if whole else found | {"failed": "iterations are missing or repeated"}


def physics(folder: Path, flags: list[str]) -> Result:
    """Compares the kernel's step with XLA's, for speed and for the positions of the bodies."""
    from curves import Job
    from physics import compare

    found = compare(Job(" ".join(flags)).env, compiled=lambda: _wait_for_turn(folder))
    result = {
        "kernel_steps_per_second": round(found["fused"]),
        "xla_steps_per_second": round(found["xla"]),
        "median_gap": float(f"{found['median']:.1e}"),
        "p99_gap": float(f"{found['p99']:.1e}"),
        "seconds_to_build": round(found["built"]),
    }
    agrees = found["median"] <= MEDIAN_GAP and found["p99"] <= RARE_GAP
    return result if agrees else result | {"failed": "the kernel differs from XLA"}


def ours(folder: Path, flags: list[str]) -> Result:
    import ppo_freeze

    return _rate(ppo_freeze.train, folder, flags)


def brax(folder: Path, flags: list[str]) -> Result:
    from peer import brax_train, wrapper_for

    return _rate(brax_train, folder, flags, **wrapper_for(flags[flags.index("--env") + 1]))


def _rate(train: Callable[..., Any], folder: Path, flags: list[str], **own: Any) -> Result:
    """Times the third of three stretches of training, since Brax may compile in the first two."""
    from curves import Job

    task = Job(" ".join(flags))
    stretch, times = ITERATIONS * task.config.steps_per_iteration, {}

    def note(step: int, *_: Any) -> None:
        if step == 2 * stretch:
            _wait_for_turn(folder)
        times[int(step)] = time.perf_counter()

    own |= {"num_timesteps": 3 * stretch, "num_evals": 4, "run_evals": False}
    train(task.env, policy_params_fn=note, **task.train_keywords() | own)
    return {"steps_per_second": round(stretch / (times[3 * stretch] - times[2 * stretch]))}


def _wait_for_turn(folder: Path) -> None:
    """Returns once no other part is computing."""
    (folder / "ready").touch()
    sys.stdin.readline()


def _steps(run: Path) -> list[int]:
    """Returns the step of each whole row of metrics."""
    lines = (run / "metrics.jsonl").read_text().split("\n")[:-1]
    return [json.loads(line)["env_steps"] for line in lines]


if __name__ == "__main__":
    gc.set_threshold(500_000)  # as on the command line
    place, name, *given = sys.argv[1:]
    part = {each.__name__: each for each in (job, kill, physics, ours, brax)}[name]
    Path(place, "result").write_text(json.dumps(part(Path(place), given)))
