"""The two robots of envs/, as a user runs them, and their policies in plain C MuJoCo.

    python benchmarks/legged.py walk g1_description/scene.xml motion.pt
    python benchmarks/legged.py payload g1_description/scene.xml motion.pt --out runs/g1
    python benchmarks/legged.py scratch unitree_go1/scene.xml --out runs/go1

`walk` compares the velocity error of Unitree's G1 policy in the env with that in C MuJoCo.
`payload` repairs that policy for 20 kg on the pelvis, and `scratch` teaches a Go1 to walk. Each
result is exported, and run by onnxruntime on the unchanged model. The first seed starts from empty
caches. A run that is already in --out is only scored. `payload --picture FILE` draws the first.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from deploy import SECONDS, Walk, walk_g1, walk_go1

ENVS = Path(__file__).parent.parent / "envs"
PAYLOAD, FORWARD = 20, (0.5, 0, 0)
G1_COMMANDS = [FORWARD, (1, 0, 0), (-0.3, 0, 0), (0, 0.3, 0), (0.5, 0, 0.5), (0, 0, 0)]
GO1_COMMANDS = np.random.default_rng(0).uniform((-1, -0.5, -1), (1, 0.5, 1), (16, 3))


def ppo_freeze(*arguments: object) -> str:
    """Runs a command, and returns the time that it took."""

    def clocks() -> np.ndarray:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return np.array([time.perf_counter(), usage.ru_utime + usage.ru_stime])

    began = clocks()
    command = [sys.executable, "-m", "ppo_freeze", *map(str, arguments)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return "{:.0f} s, {:.0f} s of processor time".format(*clocks() - began)


def trained(run: Path, seed: int, *flags: str) -> str:
    """Trains and exports, unless that is done. Prints the run's figures, and returns the export."""
    took = (
        "not timed" if run.exists() else ppo_freeze("train", *flags, "--seed", seed, "--out", run)
    )
    if not (exported := run.with_suffix(".onnx")).exists():
        ppo_freeze("export", run, "--out", exported)
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    first, *_, last = (row for row in rows if "eval/episode_reward" in row)
    print(f"seed {seed}: {last['env_steps']:,} steps, {took}")
    for name in ("velocity_error_per_step", "turn_error_per_step", "falls"):
        key = f"eval/episode_{name}"
        print(f"  in the env, {name}: {first[key]:.3f} to {last[key]:.3f}", flush=True)
    return str(exported)


def told(walks: list[Walk]) -> str:
    falls = [f"{x.seconds:.1f} s" for x in walks if x.seconds < SECONDS]
    error, turn = np.mean([x[:2] for x in walks], axis=0)
    ending = f"{len(falls)} of {len(walks)} fell, after {', '.join(falls)}" if falls else "no fall"
    return f"off by {error:.3f} m/s and {turn:.3f} rad/s, {ending}"


def walk(model: str, base: str, seeds: list[int]) -> None:
    """In the env, 16 episodes for each command share one kernel, since each is set in `info`."""
    import jax

    from ppo_freeze import load_env, load_policy
    from ppo_freeze.sim.simulation import Simulation

    env = load_env(str(ENVS / "unitree_g1.toml"), model=model, commands={"seconds": 2 * SECONDS})
    commands, policy = np.repeat(np.float32(G1_COMMANDS), 16, axis=0), load_policy(base)
    simulation = Simulation(None, physics="fused")
    episodes = simulation.run(env, len(commands), jax.random.PRNGKey(0)).episodes
    start, step = jax.jit(episodes.start), jax.jit(episodes.step)
    for seed in seeds:
        envs = start(episodes.env.models, jax.random.PRNGKey(seed))
        envs.state.info["command"] = commands
        memory, errors, falls = policy.initial_state((len(commands),)), [], False
        action = np.zeros((len(commands), env.action_size), np.float32)
        for _ in range(round(SECONDS / env.dt)):
            envs, _ = step(envs, action)
            action, memory = policy.step(envs.state.obs["state"], memory)
            errors.append(envs.state.metrics["velocity_error_per_step"])
            falls |= np.asarray(envs.state.done) > 0
        means = np.mean(errors, axis=0).reshape(len(G1_COMMANDS), -1).mean(axis=1)
        listed = ", ".join(f"{x:.3f}" for x in means)
        print(f"seed {seed}, in the env: off by {listed} m/s, {np.sum(falls)} fell", flush=True)
    for command in G1_COMMANDS:
        print(f"{command} in C MuJoCo: {told([walk_g1(model, base, command)])}")


def payload(model: str, base: str, options: argparse.Namespace) -> None:
    def show(policy: str) -> None:
        for kilograms in (PAYLOAD, 0):
            walks = [walk_g1(model, policy, command, kilograms) for command in G1_COMMANDS]
            print(f"  in C MuJoCo with {kilograms} kg, at 0.5 m/s: {told(walks[:1])}")
            print(f"    over all commands: {told(walks)}", flush=True)

    print("the base")
    show(base)
    flags = f"--env={ENVS}/unitree_g1.toml", f"--env-args=model={model}", f"--base={base}"
    flags += "--freeze=Encoder_0,BCModel_0", f"--env-shift=payload:pelvis={PAYLOAD}"
    for seed in options.seeds:
        show(trained(options.out / f"seed{seed}", seed, *flags))
    if options.picture:
        policies = {
            "Unitree's policy": base,
            "fine-tuned": f"{options.out}/seed{options.seeds[0]}.onnx",
        }
        draw(
            model,
            {k: walk_g1(model, x, FORWARD, PAYLOAD) for k, x in policies.items()},
            options.picture,
        )


def scratch(model: str, options: argparse.Namespace) -> None:
    flags = f"--env={ENVS}/unitree_go1.toml", f"--env-args=model={model}"
    for seed in options.seeds:
        policy = trained(options.out / f"seed{seed}", seed, *flags)
        walks = [walk_go1(model, policy, command) for command in GO1_COMMANDS]
        print(f"  in C MuJoCo: {told(walks)}", flush=True)


def draw(model_path: str, walks: dict[str, Walk], path: str) -> None:
    """Draws a row of moments for each walk. One that fell stays as it ended."""
    import mujoco
    from PIL import Image, ImageDraw, ImageFont

    from ppo_freeze.evaluation.video import frames, working_gl

    size, moments = (200, 220), (0.5, 2, 3.5, 5, 10)
    shots, labels = [], []
    for name, each in walks.items():
        for moment in moments:
            pose = each.poses[round(min(moment / each.seconds, 1) * len(each.poses)) - 1]
            camera = {
                "lookat": (*pose[:2], 0.65),
                "distance": 2.2,
                "azimuth": 110,
                "elevation": -12,
            }
            shots.append(({"qpos": pose}, camera))
            when = f"{moment:g} s" if moment <= each.seconds else f"fell at {each.seconds:.1f} s"
            labels.append(f"{name}, {when}")
    model = mujoco.MjModel.from_xml_path(model_path)
    sheet = Image.new("RGB", (size[0] * len(moments), size[1] * len(walks)))
    for i, frame in enumerate(frames(working_gl(), model, size, shots)):
        panel = Image.frombytes("RGB", size, frame)
        ImageDraw.Draw(panel).text((6, 4), labels[i], "white", ImageFont.load_default(13))
        sheet.paste(panel, (i % len(moments) * size[0], i // len(moments) * size[1]))
    sheet.quantize(128).save(path, optimize=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    jobs = parser.add_subparsers(dest="job", required=True)
    for job in (jobs.add_parser(name) for name in ("walk", "payload", "scratch")):
        job.add_argument("model")
        job.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    for name in ("walk", "payload"):
        jobs.choices[name].add_argument("base")
    for name in ("payload", "scratch"):
        jobs.choices[name].add_argument("--out", type=Path, required=True)
    jobs.choices["payload"].add_argument("--picture")
    given = parser.parse_args()
    if given.job == "walk":
        walk(given.model, given.base, given.seeds)
    else:
        with tempfile.TemporaryDirectory() as cache:
            os.environ["XDG_CACHE_HOME"] = cache
            if given.job == "payload":
                payload(given.model, given.base, given)
            else:
                scratch(given.model, given)
