"""One part of `gpu.py`, as a process.

    python -m benchmarks.gpu_parts FOLDER job|kill|physics|ours|brax FLAGS...

The flags are those of `train`. What the part finds is written to FOLDER/result, as JSON.
"""

import gc
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.processes import PYTHON
from benchmarks.results import Row

TRAIN = [*PYTHON, "ppo_freeze", "train"]
ITERATIONS = 10  # that are timed


def job(folder: Path, flags: list[str]) -> Row:
    """Runs the command as a user would. Its times are those beside the other parts."""
    began = time.perf_counter()
    if status := subprocess.call([*TRAIN, *flags, "--out", folder / "run"]):
        sys.exit(status)
    summary = json.loads((folder / "run/summary.json").read_text())
    kept = "initial_return", "final_return", "env_steps", "broken_episodes"
    seconds = round(time.perf_counter() - began)
    return {name: round(summary[name], 1) for name in kept} | {"seconds_beside_others": seconds}


def kill(folder: Path, flags: list[str]) -> Row:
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


def physics(folder: Path, flags: list[str]) -> Row:
    """Compares the kernel's step with XLA's, for speed and for the positions of the bodies."""
    import jax
    import numpy as np

    from benchmarks.agreement import MEDIAN, WORST, WithPositions, gap_between, step_on_xla
    from benchmarks.peers import Job
    from ppo_freeze.sim.batched import Vectorized
    from ppo_freeze.sim.simulation import Simulation

    def timed(step: Callable[..., Any], action: np.ndarray, seconds: list[float]) -> Any:
        began = time.perf_counter()
        following, _ = jax.block_until_ready(step(state, [], action, np.zeros(size, np.float32)))
        seconds.append(time.perf_counter() - began)
        return following

    key, size = jax.random.PRNGKey(0), 512 if jax.default_backend() == "cpu" else 4096
    env: Any = WithPositions(Job(flags).env)
    began = time.perf_counter()
    fused = Simulation(1000, physics="fused").run(env, size, key).episodes.dynamics
    built = time.perf_counter() - began
    kernel = jax.jit(fused.step)
    xla = jax.jit(step_on_xla(Vectorized(env, None, jax.random.split(key, size)), size))
    state = jax.jit(fused.reset)([], jax.random.split(key, size))
    actions = np.random.default_rng(0).uniform(-1, 1, (40, size, env.action_size))
    kernel_seconds, xla_seconds, gaps = list[float](), list[float](), []
    for number, action in enumerate(actions.astype(np.float32)):
        following = timed(kernel, action, kernel_seconds)
        if number % 5 == 4:
            gaps.append(gap_between(following, timed(xla, action, xla_seconds)))
        if number == 4:
            _wait_for_turn(folder)
        state = following
    median, rare = np.quantile(gaps, [0.5, 0.99])
    result: Row = {
        "kernel_steps_per_second": round(size / statistics.median(kernel_seconds[5:])),
        "xla_steps_per_second": round(size / statistics.median(xla_seconds[1:])),
        "median_gap": float(f"{median:.1e}"),
        "p99_gap": float(f"{rare:.1e}"),
        "seconds_to_build": round(built),
    }
    agrees = median <= MEDIAN and rare <= WORST
    return result if agrees else result | {"failed": "the kernel differs from XLA"}


def ours(folder: Path, flags: list[str]) -> Row:
    from benchmarks.peers import Job

    job = Job(flags)
    return _rate(job.train_ours, job.steps_per_iteration, folder)


def brax(folder: Path, flags: list[str]) -> Row:
    from benchmarks.peers import Job

    job = Job(flags)
    return _rate(job.train_with_brax, job.steps_per_iteration, folder)


def _rate(train: Callable[..., Any], steps_per_iteration: int, folder: Path) -> Row:
    """Times the third of three stretches of training, since Brax may compile in the first two."""
    stretch, times = ITERATIONS * steps_per_iteration, {}

    def note(step: int, *_: Any) -> None:
        if step == 2 * stretch:
            _wait_for_turn(folder)
        times[int(step)] = time.perf_counter()

    train(policy_params_fn=note, num_timesteps=3 * stretch, num_evals=4, run_evals=False)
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
