"""An env's whole step on each engine, and how far the kernel's step is from XLA's.

  step       steps a second in 512 envs, under random actions. The engines take turns. `alone` is
             C MuJoCo's physics with no observation or reward, and --against adds the kernel of
             another commit
  agreement  the largest gap between the bodies' positions after one step from the same state

An engine that refuses an env, or is not ready within --minutes, is noted as failed.
"""

import argparse
import contextlib
from typing import Any, NamedTuple

from benchmarks.options import add_choice, add_places, use_menagerie
from benchmarks.processes import Checkout, Process, ProcessError, checkouts, rates_in_turn, worker
from benchmarks.results import Results, Row
from benchmarks.robots import FOLDERS


class Env(NamedTuple):
    name: str  # as `load_env` takes it, or one of the deploy `FOLDERS`
    engines: tuple[str, ...]  # that can step it
    backend: str | None = None


ENGINES = "fused", "mujoco", "alone", "xla"
ENVS = {
    "ant": Env("ant", ("fused", "xla"), "positional"),
    "ant_spring": Env("ant", ("fused", "xla"), "spring"),
    "ant_generalized": Env("ant", ("fused", "xla"), "generalized"),
    "humanoid": Env("humanoid", ("fused", "xla"), "positional"),
    "cartpole": Env("CartpoleBalance", ("fused", "mujoco", "xla")),
    "cheetah": Env("CheetahRun", ("fused", "mujoco", "xla")),
    "go1": Env("Go1JoystickFlatTerrain", ENGINES),
    "go1_rough": Env("Go1JoystickRoughTerrain", ("mujoco", "alone", "xla")),
    "g1": Env("G1JoystickFlatTerrain", ENGINES),
    "gym_g1": Env("gym_g1", ("fused", "mujoco", "xla")),
    "gym_h1": Env("gym_h1", ("fused", "mujoco", "xla")),
    "panda": Env("PandaPickCube", ("fused", "mujoco")),  # XLA stalls on two cores
    "leap": Env("LeapCubeReorient", ("mujoco", "xla")),
}


def add_options(parser: argparse.ArgumentParser) -> None:
    add_places(parser, "models", "stacks")
    add_choice(parser, "--only", ["step", "agreement"])
    add_choice(parser, "--envs", ENVS, ["ant", "go1", "g1", "gym_g1", "gym_h1", "panda"])
    add_choice(parser, "--engines", ENGINES)
    parser.add_argument("--against", metavar="COMMIT")
    parser.add_argument("--minutes", type=float, default=10, help="for an engine to get ready")
    text = "let all the envs take turns, to compare them with each other; 1 to 2 GB for each engine"
    parser.add_argument("--together", action="store_true", help=text)


def run(options: argparse.Namespace, results: Results) -> None:
    use_menagerie(options)
    envs = {name: keywords_of(ENVS[name], options) for name in options.envs}
    with checkouts(options.against) as sides:
        if "step" in options.only:
            groups = [envs] if options.together else [{name: envs[name]} for name in envs]
            for group in groups:
                for name, row in step_rates(group, sides, options).items():
                    results.add("step", name, row)
        if "agreement" in options.only:
            for name, keywords in envs.items():
                if {"fused", "xla"} <= set(ENVS[name].engines):
                    results.add("agreement", name, gaps(keywords, sides["ours"], options.minutes))


def keywords_of(env: Env, options: argparse.Namespace) -> dict[str, Any]:
    if folder := FOLDERS.get(env.name):
        return {"name": str(folder.config_path(options)), **folder.env_args(options)}
    return {"name": env.name, "backend": env.backend}


def step_rates(
    envs: dict[str, dict[str, Any]], sides: dict[str, Checkout], options: argparse.Namespace
) -> dict[str, Row]:
    """Returns a row for each env, with its steps a second by engine."""
    rows: dict[str, Row] = {name: {} for name in envs}
    ready = {}
    with contextlib.ExitStack() as stack:
        for name, keywords in envs.items():
            engines = [engine for engine in ENVS[name].engines if engine in options.engines]
            if options.against and "fused" in engines:
                engines.append("against")
                rows[name]["against_commit"] = options.against
            for engine in engines:
                process = stack.enter_context(started(engine, keywords, sides))
                try:
                    process.warm_up(options.minutes)
                    ready[name, engine] = process
                except ProcessError as error:
                    process.kill()
                    rows[name].setdefault("failed", {})[engine] = str(error)
        for (name, engine), rate in rates_in_turn(ready).items():
            rows[name][engine] = rate
    return {name: row for name, row in rows.items() if row}


def started(engine: str, env: dict[str, Any], sides: dict[str, Checkout]) -> Process:
    if engine == "alone":
        return Process(sides["ours"], worker("c_mujoco_alone", env=env))
    if engine == "against":
        return Process(sides["against"], worker("env_step", env=env, physics="fused"))
    return Process(sides["ours"], worker("env_step", env=env, physics=engine))


def gaps(env: dict[str, Any], checkout: Checkout, minutes: float) -> Row:
    with Process(checkout, worker("agreement", env=env)) as process:
        try:
            process.finish(minutes)
        except ProcessError as error:
            return {"failed": str(error)}
    return process.rows[0]
