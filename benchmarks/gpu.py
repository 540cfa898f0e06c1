"""What is to be known on first contact with a GPU, in under ten minutes.

Each part is a process of its own, so one that crashes or runs out of time leaves the rest. Several
compile side by side; then each that times something has the machine to itself. A result is
printed and saved as soon as it is known. A rehearsal runs the same code on a CPU, with two
pendulums for the robots and tiny sizes. Its figures mean nothing, so they stay in --out.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.options import absolute, add_choice, add_places, use_menagerie
from benchmarks.processes import PYTHON, variables
from benchmarks.results import Results, Row, cores
from benchmarks.speed import BRAX_NETWORKS, FROZEN, GO1, JOBS

PART = [*PYTHON, "benchmarks.gpu_parts"]
BRAX_ANT = (
    f"--env ant {BRAX_NETWORKS} --learning-rate 3e-4 --discounting 0.97 --clipping-epsilon 0.3 "
    "--num-envs 4096 --batch-size 2048 --num-minibatches 32 --unroll-length 5 "
    "--num-updates-per-batch 4 --entropy-cost 1e-2 --reward-scaling 10"
)
GB_A_PART, SECONDS_A_TURN = 5, 15
TINY = (
    "--num-envs 4 --batch-size 4 --num-minibatches 1 --unroll-length 4 --num-timesteps 32 "
    "--num-updates-per-batch 1 --episode-length 8 --num-eval-envs 4 --num-resets-per-eval 0 "
    "--policy-hidden-layer-sizes 8 --value-hidden-layer-sizes 8"
)
# Each pair of ours and Brax's trainer has the same recipe.
RATIOS = {
    "ant-xla": "ant-brax",
    "ant-kernel": "ant-brax",
    "go1-xla": "go1-brax-warp",
    "go1-kernel": "go1-brax-warp",
    "go1-warp": "go1-brax-warp",
}


def parts_for(policy: str, rehearse: bool) -> dict[str, list[str]]:
    """Returns, for each part, a function of `gpu_parts.py` and the flags of `train`."""
    ant, go1 = BRAX_ANT, f"--env {GO1} --num-resets-per-eval 0"  # each with its published recipe
    main_job, repair = JOBS["ant"].flags, JOBS["go1"].flags
    warp, kernel, xla = "--env-args impl=warp", "--physics fused", "--physics xla"
    if rehearse:
        main_job = ant = f"--env inverted_pendulum --backend spring {TINY}"
        go1 = f"--env CartpoleBalance {TINY}"
        repair = f"{go1} {FROZEN} --env-shift strength=0.5"
    parts = {
        "main-job": f"job {main_job}",
        "ant-agreement": f"physics {ant}",
        "ant-xla": f"ours {ant} {xla}",
        "ant-kernel": f"ours {ant} {kernel}",
        "ant-brax": f"brax {ant}",
        "kill-and-resume": f"kill {main_job}",
        "go1-repair": f"job {repair}",
        "go1-repair-warp": f"job {repair} {warp}",
        "go1-agreement": f"physics {go1}",
        "go1-xla": f"ours {go1} {xla}",
        "go1-kernel": f"ours {go1} {kernel}",
        "go1-warp": f"ours {go1} {warp}",
        "go1-brax-warp": f"brax {go1} {warp}",
    }
    return {k: x.split() + ["--base", policy] * ("repair" in k) for k, x in parts.items()}


class Part:
    """A running part. Its folder gets its log, `ready` when it waits for its turn, and `result`."""

    def __init__(self, folder: Path, arguments: list[str]) -> None:
        folder.mkdir()
        self.name, self._folder = folder.name, folder
        command = [*PART, str(folder), *arguments]
        with (folder / "log").open("w") as log:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=variables(),
                start_new_session=True,
            )

    def is_over(self) -> bool:
        return self._process.poll() is not None

    def is_ready(self) -> bool:
        return (self._folder / "ready").exists()

    def take_turn(self, seconds: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.communicate(b"\n", timeout=max(seconds, 0))

    def end(self) -> None:
        """Kills it, if it still runs, with the trainers and compilers that it started."""
        if not self.is_over():
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def result(self) -> Row:
        """Ends it, and returns what it found or why it failed."""
        late = not self.is_over()
        self.end()
        with contextlib.suppress(OSError, ValueError):
            return json.loads((self._folder / "result").read_text())
        lines = (self._folder / "log").read_text(errors="replace").strip().splitlines() or [""]
        cause = "out of time" if late else f"status {self._process.returncode}"
        print(f"{self._folder / 'log'} ends: {lines[-1][:200]}", flush=True)
        return {"failed": cause}


class Findings:
    """What the parts have found, and the folder that they run in."""

    def __init__(self, folder: Path, results: Results) -> None:
        self.folder, self._results = folder, results
        self._rates: dict[str, float] = {}

    def add(self, name: str, result: Row) -> None:
        self._rates[name] = result.get("steps_per_second", 0)
        self._results.add("gpu", name, result)

    def add_ratios(self) -> None:
        ratios = {}
        for name, peer in RATIOS.items():
            if self._rates.get(name) and self._rates.get(peer):
                ratios[name] = round(self._rates[name] / self._rates[peer], 2)
        if ratios:
            self.add("over Brax", ratios)


def run_together(parts: dict[str, list[str]], seconds: float, found: Findings) -> None:
    """Runs them until each is over or ready, then gives each that is ready its turn."""
    deadline = time.monotonic() + seconds
    turns_begin = deadline - min(SECONDS_A_TURN * len(parts), seconds / 3)
    with contextlib.ExitStack() as stack:
        waiting = []
        for name, arguments in parts.items():
            waiting.append(Part(found.folder / name, arguments))
            stack.callback(waiting[-1].end)
        while not all(part.is_ready() for part in waiting):
            time.sleep(0.1)
            late = time.monotonic() > turns_begin
            for part in [x for x in waiting if x.is_over() or (late and not x.is_ready())]:
                waiting.remove(part)
                found.add(part.name, part.result())
        for left, part in zip(range(len(waiting), 0, -1), waiting, strict=True):
            part.take_turn((deadline - time.monotonic()) / min(left, 2))
            found.add(part.name, part.result())


def run_all(parts: dict[str, list[str]], jobs: int, deadline: float, found: Findings) -> None:
    """Runs them `jobs` at a time. Each group gets an equal share of the time that is left."""
    names = list(parts)
    groups = [names[start : start + jobs] for start in range(0, len(names), jobs)]
    for number, group in enumerate(groups):
        seconds = (deadline - time.monotonic()) / (len(groups) - number)
        run_together({name: parts[name] for name in group}, seconds, found)


def add_options(parser: argparse.ArgumentParser) -> None:
    jobs = min(cores(), psutil.virtual_memory().total // (GB_A_PART * 10**9))
    parser.add_argument("policy", nargs="?", type=absolute, help="Playground's go1_policy.onnx")
    add_places(parser, "models")
    add_choice(parser, "--only", parts_for("", False))
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with stand-ins")
    parser.add_argument("--minutes", type=float, default=9.5, help="for all parts together")
    parser.add_argument("--jobs", type=int, default=max(jobs, 1), help="parts that run at once")
    out = time.strftime("runs/gpu-%y%m%d-%H%M%S")
    parser.add_argument("--out", type=absolute, default=out, help="a new folder for the logs")


def run(options: argparse.Namespace, results: Results) -> None:
    deadline = time.monotonic() + 60 * options.minutes
    if options.jobs < 1 or options.minutes <= 0:
        sys.exit("error: --jobs and --minutes must be positive")
    if options.rehearse and options.policy:
        sys.exit("error: a rehearsal makes a policy of its own")
    repairs = not options.rehearse and any("repair" in name for name in options.only)
    if repairs and not os.path.isfile(options.policy or ""):
        sys.exit("error: the Go1's repair needs the path of go1_policy.onnx")
    if options.out.exists():
        sys.exit(f"error: {options.out} exists; name a new folder")
    use_menagerie(options)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the parts share the GPU
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
    with tempfile.TemporaryDirectory() as cache:
        policy = str(options.policy)
        if options.rehearse:
            os.environ["JAX_PLATFORMS"] = "cpu"
            policy = write_stand_in(Path(cache, "policy.onnx"))
            results.path = options.out / results.path.name
        else:
            require_gpu()
            # So that every start is cold.
            os.environ["XDG_CACHE_HOME"] = os.environ["JAX_COMPILATION_CACHE_DIR"] = cache
        options.out.mkdir(parents=True)
        parts, found = parts_for(policy, options.rehearse), Findings(options.out, results)
        run_all({name: parts[name] for name in options.only}, options.jobs, deadline, found)
    found.add_ratios()
    print(f"the results are in {results.path}, and the logs in {options.out}")


def require_gpu() -> None:
    """Asks in another process, since JAX would take the GPU's memory in this one."""
    question = [sys.executable, "-c", "import jax; print(jax.default_backend())"]
    if subprocess.check_output(question, text=True).strip() == "cpu":
        sys.exit("error: JAX finds no GPU. On a CPU, there is only --rehearse")


def write_stand_in(path: Path) -> str:
    """Writes a policy for the cart and pole with random weights, and returns its path."""
    import numpy as np
    import onnx

    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 13]> policy (float[1, 5] obs) => (float[1, 1] action) '
        "{ a = MatMul(obs, first) b = Tanh(a) c = MatMul(b, last) action = Tanh(c) }"
    )
    for name, shape in (("first", (5, 8)), ("last", (8, 1))):
        weights = np.random.default_rng(0).normal(0, 0.3, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    onnx.save(model, path)
    return str(path)
