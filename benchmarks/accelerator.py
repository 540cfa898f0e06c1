"""What is to be known on first contact with a GPU, in under ten minutes.

    MENAGERIE_ROOT=... python benchmarks/accelerator.py go1_policy.onnx [--only PART ...]
    python benchmarks/accelerator.py --rehearse

Each part is a process of its own, so one that crashes or runs out of time leaves the rest. Several
compile side by side; then each that times something has the machine to itself. A result is
printed, and added to results.jsonl, as soon as it is known. A rehearsal runs the same code on a
CPU, with two pendulums for the robots and tiny sizes, so its figures mean nothing.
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
from typing import Any

import psutil
from contests import CONTESTS

HERE = Path(__file__).parent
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
    """Returns, for each part, a function of `accelerator_parts.py` and the flags of `train`."""
    ant, go1 = CONTESTS["ant"].published.flags, CONTESTS["Go1"].published.flags
    main_job = "--freeze Encoder_0,BCModel_0"
    repair = f"{main_job} --env {CONTESTS['Go1'].env} --env-shift strength:FR_calf=0.2"
    warp, kernel, xla = "--env-args impl=warp", "--physics fused", "--physics xla"
    if rehearse:
        main_job = ant = f"--env inverted_pendulum --backend spring {TINY}"
        go1 = f"--env CartpoleBalance {TINY}"
        repair = f"{go1} --freeze Encoder_0,BCModel_0 --env-shift strength=0.5"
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
        command = [sys.executable, str(HERE / "accelerator_parts.py"), str(folder), *arguments]
        with (folder / "log").open("w") as log:
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True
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

    def result(self) -> dict[str, Any]:
        """Ends it, and returns what it found or why it failed."""
        late = not self.is_over()
        self.end()
        with contextlib.suppress(OSError, ValueError):
            return json.loads((self._folder / "result").read_text())
        lines = (self._folder / "log").read_text(errors="replace").strip().splitlines() or [""]
        cause = "out of time" if late else f"status {self._process.returncode}"
        return {"failed": f"{cause}: {lines[-1][:200]}", "log": str(self._folder / "log")}


class Results:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.found: dict[str, dict[str, Any]] = {}

    def add(self, name: str, result: dict[str, Any]) -> None:
        self.found[name] = result
        with (self.folder / "results.jsonl").open("a") as file:
            print(json.dumps({"part": name, **result}), file=file)
        print(f"{name}: " + ", ".join(f"{key} {x}" for key, x in result.items()), flush=True)

    def add_ratios(self) -> None:
        rates = {name: x.get("steps_per_second") for name, x in self.found.items()}
        pairs = {k: (rates.get(k), rates.get(peer)) for k, peer in RATIOS.items()}
        self.add("over Brax", {k: round(a / b, 2) for k, (a, b) in pairs.items() if a and b})


def run_together(parts: dict[str, list[str]], seconds: float, results: Results) -> None:
    """Runs them until each is over or ready, then gives each that is ready its turn."""
    deadline = time.monotonic() + seconds
    turns_begin = deadline - min(SECONDS_A_TURN * len(parts), seconds / 3)
    with contextlib.ExitStack() as stack:
        waiting = []
        for name, arguments in parts.items():
            waiting.append(Part(results.folder / name, arguments))
            stack.callback(waiting[-1].end)
        while not all(part.is_ready() for part in waiting):
            time.sleep(0.1)
            late = time.monotonic() > turns_begin
            for part in [x for x in waiting if x.is_over() or (late and not x.is_ready())]:
                waiting.remove(part)
                results.add(part.name, part.result())
        for left, part in zip(range(len(waiting), 0, -1), waiting, strict=True):
            part.take_turn((deadline - time.monotonic()) / min(left, 2))
            results.add(part.name, part.result())


def run_all(parts: dict[str, list[str]], jobs: int, deadline: float, results: Results) -> None:
    """Runs them `jobs` at a time. Each group gets an equal share of the time that is left."""
    names = list(parts)
    groups = [names[start : start + jobs] for start in range(0, len(names), jobs)]
    for number, group in enumerate(groups):
        seconds = (deadline - time.monotonic()) / (len(groups) - number)
        run_together({name: parts[name] for name in group}, seconds, results)


def parse() -> argparse.Namespace:
    jobs = min(os.cpu_count() or 1, psutil.virtual_memory().total // (GB_A_PART * 10**9))
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("policy", nargs="?", help="Playground's go1_policy.onnx")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with stand-ins")
    parser.add_argument("--only", nargs="+", choices=parts_for("", False), metavar="PART")
    parser.add_argument("--minutes", type=float, default=9.5, help="for all parts together")
    parser.add_argument("--jobs", type=int, default=max(jobs, 1), help="parts that run at once")
    parser.add_argument("--out", type=Path, default=time.strftime("runs/accelerator-%y%m%d-%H%M%S"))
    options = parser.parse_args()
    options.only = options.only or list(parts_for("", False))
    if options.rehearse and options.policy:
        parser.error("a rehearsal makes a policy of its own")
    repairs = not options.rehearse and any("repair" in name for name in options.only)
    if repairs and not os.path.isfile(options.policy or ""):
        parser.error("the Go1's repair needs the path of go1_policy.onnx")
    if options.jobs < 1 or options.minutes <= 0:
        parser.error("--jobs and --minutes must be positive")
    if options.out.exists():
        parser.error(f"{options.out} exists; name a new folder")
    return options


def main() -> int:
    options = parse()
    deadline = time.monotonic() + 60 * options.minutes
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the parts share the GPU
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
    if options.rehearse:
        os.environ["JAX_PLATFORMS"] = "cpu"
    machine = subprocess.check_output([sys.executable, HERE / "peer.py"], text=True).strip()
    if "; cpu; " in machine and not options.rehearse:
        sys.exit(f"JAX finds no GPU ({machine}). On a CPU, there is only --rehearse")
    options.out.mkdir(parents=True)
    results = Results(options.out)
    results.add("machine", {"name": machine, "jobs": options.jobs, "rehearsal": options.rehearse})
    with tempfile.TemporaryDirectory() as cache:
        if options.rehearse:
            options.policy = write_stand_in(Path(cache, "policy.onnx"))
        else:  # so that every start is cold
            os.environ["XDG_CACHE_HOME"] = os.environ["JAX_COMPILATION_CACHE_DIR"] = cache
        parts = parts_for(options.policy or "", options.rehearse)
        run_all({name: parts[name] for name in options.only}, options.jobs, deadline, results)
    results.add_ratios()
    print(f"results and logs are in {options.out}")
    return int(any("failed" in result for result in results.found.values()))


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


if __name__ == "__main__":
    sys.exit(main())
