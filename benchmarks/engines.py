"""Kernels, C MuJoCo and XLA on Playground's robots: which is fastest, and which `auto` takes.

    MENAGERIE_ROOT=... python benchmarks/engines.py step|train [--envs ...] [--on ...]

`step` times the env's step alone, in 256 envs under random actions. `train` runs each trainer as a
process of its own with empty caches, on two layers of 128, and times the first update, and ten
seconds or more of whole iterations after the second. Each figure is given by the clock,
and by processor time on all cores, which other jobs on the machine hardly change.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from contests import small

ROBOTS = (
    *("Go1JoystickFlatTerrain", "Go1JoystickRoughTerrain", "G1JoystickFlatTerrain"),
    *("PandaPickCube", "LeapCubeReorient"),
)
ENVS, STEPS, SECONDS = 256, 8, 3
ITERATIONS, TRAINING_SECONDS, IDLE_SECONDS, LONGEST_SECONDS = 200, 10, 30, 480
HERE = Path(__file__).parent


class Time(NamedTuple):
    clock: float
    processor: float

    def rate_since(self, start: "Time", steps: int) -> str:
        clock, processor = self.clock - start.clock, self.processor - start.processor
        return f"{steps / clock:,.0f} steps/s, {steps / processor:,.0f} a processor second"


def now(process: psutil.Process) -> Time:
    return Time(time.perf_counter(), sum(process.cpu_times()[:4]))  # with compilers that it ran


def step_rate(name: str, physics: str) -> str:
    import jax

    from ppo_freeze import load_env
    from ppo_freeze.sim.fused.engine import compiled_quickly
    from ppo_freeze.sim.simulation import Simulation

    key, process = jax.random.PRNGKey(0), psutil.Process()
    running = Simulation(1000, physics=physics).run(load_env(name), ENVS, key)
    dynamics, models = running.episodes.dynamics, running.episodes.env.models

    def step(state: Any, action: jax.Array) -> Any:
        return dynamics.step(state, models, action, jax.numpy.zeros(ENVS))[0], None

    actions = jax.random.uniform(key, (STEPS, *dynamics.action.shape), minval=-0.5, maxval=0.5)
    keys = jax.random.split(key, ENVS)
    start = jax.block_until_ready(compiled_quickly(dynamics.reset, models, keys)(models, keys))
    roll = jax.jit(lambda state: jax.lax.scan(step, state, actions)).lower(start).compile()
    began, steps = now(process), 0
    while now(process).processor < began.processor + SECONDS:
        jax.block_until_ready(roll(start))
        steps += ENVS * STEPS
    return f"{now(process).rate_since(began, steps)} ({running.physics})"


def train_rate(name: str, trainer: str) -> str:
    recipe = small(name)
    flags = f"{recipe.flags} --num-timesteps {ITERATIONS * recipe.stride} --no-run-evals"
    flags += f" --num-evals {ITERATIONS + 1}" * (trainer == "Brax")  # it reports only at those
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        run, output = Path(folder, "run"), stack.enter_context(Path(folder, "output").open("w+"))
        command = [HERE.parent / "train.py", f"--physics={trainer}", f"--out={run}"]
        command = [HERE / "trial.py", "Brax", run] if trainer == "Brax" else command
        caches = dict.fromkeys(["XDG_CACHE_HOME", "JAX_COMPILATION_CACHE_DIR"], folder)
        process = psutil.Popen(
            [sys.executable, *command, *flags.split()],
            stdout=output,
            stderr=subprocess.STDOUT,
            env=os.environ | caches,
        )
        stack.callback(process.wait)
        stack.callback(lambda: process.poll() is None and process.kill())
        began, times = now(process), dict[int, Time]()
        first, second = recipe.stride, 2 * recipe.stride  # Brax compiles again for the second

        def enough() -> bool:
            return second in times and (
                times[max(times)].clock >= times[second].clock + TRAINING_SECONDS
            )

        busy = began
        while not enough() and process.poll() is None:
            time.sleep(0.05)
            if (current := now(process)).processor > busy.processor + 1:
                busy = current
            if current.clock > busy.clock + IDLE_SECONDS:
                return f"stalled after {busy.clock - began.clock:.0f} s"
            if current.clock > began.clock + LONGEST_SECONDS:
                updates = [f"{x.clock - began.clock:.0f} s" for step, x in times.items() if step]
                return f"stopped after {LONGEST_SECONDS} s, with updates after {updates}"
            text = "".join(path.read_text() for path in run.glob("metrics.jsonl"))
            for line in text.split("\n")[:-1]:
                times.setdefault(json.loads(line)["env_steps"], now(process))
        output.seek(0)
        lines = output.read().strip().splitlines() or ["it printed nothing"]
    if not enough():
        return f"failed: {lines[-1][:200]}"
    last = max(times)
    chosen = "".join(f" ({' '.join(x.split()[1:])})" for x in lines if x.split()[:1] == ["physics"])
    return (
        f"first update after {times[first].clock - began.clock:.0f} s, "
        f"{times[first].processor:.0f} processor seconds; "
        f"{times[last].rate_since(times[second], last - second)}{chosen}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["step", "train"])
    parser.add_argument("--envs", nargs="+", default=ROBOTS)
    parser.add_argument("--on", nargs="+", choices=["auto", "fused", "mujoco", "xla", "Brax"])
    options = parser.parse_args()
    stepping = options.what == "step"
    if stepping and "Brax" in (options.on or ()):
        parser.error("Brax is a trainer, so it takes part only in `train`")
    print(subprocess.check_output([sys.executable, HERE / "peer.py"], text=True).strip())
    for name in options.envs:
        for each in options.on or (["fused", "mujoco", "xla"] if stepping else ["auto", "Brax"]):
            try:
                found = step_rate(name, each) if stepping else train_rate(name, each)
            except Exception as error:  # a refusal is a result, and the other rows still count
                found = f"failed: {type(error).__name__}: {error!s:.200}"
            print(f"{name}, {each}: {found}", flush=True)
