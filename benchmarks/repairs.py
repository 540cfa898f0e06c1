"""Whether the default repairs can be trusted, by what their exports do in plain C MuJoCo.

Each row of a repair has its `misses`: the ways in which it is not good enough.
"""

import argparse
import functools
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import stats

from benchmarks import joint_logs
from benchmarks.deployments import DEPLOYMENTS
from benchmarks.judge import Damage, Judge
from benchmarks.options import add_choice, add_places, add_runs, outside, use_menagerie
from benchmarks.processes import command, train
from benchmarks.results import Results, Row, kept
from benchmarks.robots import FOLDERS


class Case(NamedTuple):
    robot: str  # go1, or one of the deploy `FOLDERS`
    shift: str | None  # None if only a log of the robot tells it
    damage: Damage  # the same, for the judge


CASES = {
    "go1_calf": Case("go1", "strength:FR_calf=0.2", Damage(weak=("FR_calf", 0.2))),
    "go1_thigh": Case("go1", "strength:RL_thigh=0.1", Damage(weak=("RL_thigh", 0.1))),
    "himloco": Case("himloco", "payload:base_link=7", Damage(payload=("base_link", 7))),
    "robot_lab": Case("robot_lab", "delay=2", Damage(latency=0.04)),
    "robot_lab_logged": Case("robot_lab", None, Damage(latency=0.032, joint_friction=0.6)),
    "h1": Case("gym_h1", "delay=2", Damage(latency=0.04)),
    "g1_payload": Case("gym_g1", "payload:pelvis=20", Damage(payload=("pelvis", 20))),
    "g1_gains": Case("gym_g1", "kp=0.5", Damage(stiffness=0.5)),
}


def add_options(parser: argparse.ArgumentParser) -> None:
    add_places(parser, "models", "policies", "stacks")
    add_runs(parser)
    add_choice(parser, "--cases", CASES)


def run(options: argparse.Namespace, results: Results) -> None:
    outside(options, "models", "menagerie")
    use_menagerie(options)
    bases = {name: base_of(CASES[name], options) for name in options.cases}
    for name, policy in bases.items():
        case = CASES[name]
        judge = Judge(DEPLOYMENTS[case.robot], options.models)
        measure = functools.partial(figures, judge, policy, case.damage)
        base = kept(options.out / f"{name}-base.json", measure)
        results.add("base", name, base | {"felled": sum(base["felled"])})
        for seed in options.seeds:
            folder = options.out / f"{name}-{seed}"
            measure = functools.partial(repaired, case, folder, seed, base["push"], options)
            tuned = kept(folder.with_suffix(".json"), measure)
            summary = json.loads((folder / "summary.json").read_text())
            more = {
                "felled": sum(tuned["felled"]),
                "misses": misses(base, tuned),
                "env_steps": summary["env_steps"],
                "verdict": summary["check"]["verdict"],
                "reason": summary["check"]["reason"],
            }
            results.add("repaired", name, tuned | more, seed)


def base_of(case: Case, options: argparse.Namespace) -> Path:
    if case.robot == "go1":
        return outside(options, "policies", "go1_policy.onnx")
    return FOLDERS[case.robot].policy_path(options)


def flags_of(case: Case, options: argparse.Namespace) -> list[str]:
    if case.robot == "go1":
        flags = ["--env=Go1JoystickFlatTerrain", f"--base={base_of(case, options)}"]
        flags.append("--freeze=Encoder_0,BCModel_0")
    else:
        folder = FOLDERS[case.robot]
        flags = [f"--env={folder.config_path(options)}"]
        flags.append(f"--env-args=model={folder.scene_path(options)}")
    if case.shift:
        return [*flags, f"--env-shift={case.shift}"]
    return [f"--config={identified(case, flags, options)}"]


def identified(case: Case, flags: list[str], options: argparse.Namespace) -> Path:
    """Logs the damaged robot in the air, and returns the config that `identify` makes of that."""
    fitted, robot = options.out / "logged/fitted.toml", DEPLOYMENTS[case.robot]
    if not fitted.exists():
        servos, model = robot.servos(options.models), robot.load(options.models)
        dofs = [model.joint(name).dofadr[0] for name in servos.names]
        friction, latency = case.damage.joint_friction or 0, case.damage.latency
        hidden = joint_logs.Hidden(
            model.dof_damping[dofs], model.dof_armature[dofs], friction, latency
        )
        damaged = joint_logs.hidden_model(FOLDERS[case.robot].scene_path(options), servos, hidden)
        rows = joint_logs.record(damaged, servos, latency)
        fitted.parent.mkdir(exist_ok=True)
        log = joint_logs.write_log(fitted.with_name("log.csv"), servos.names, rows)
        command(["identify", log, *flags, "--out", fitted], fitted.with_suffix(".log"))
    return fitted


def repaired(case: Case, folder: Path, seed: int, push: float, options: argparse.Namespace) -> Row:
    """Trains, exports in the base's format, and returns the figures of that file."""
    exported = folder.with_suffix(base_of(case, options).suffix)
    if not exported.exists():
        train([*flags_of(case, options), "--seed", seed], folder)
        command(["export", folder, "--force", "--out", exported], folder.with_suffix(".log"))
    return figures(Judge(DEPLOYMENTS[case.robot], options.models), exported, case.damage, push)


def figures(judge: Judge, path: Path, damage: Damage, push: float | None = None) -> Row:
    policy = str(path)
    push = push or judge.push_that_fells_a_quarter(policy)
    shifted, healthy = judge.walks(policy, damage), judge.walks(policy)
    return {
        "shifted error": shifted.error.mean(),
        "shifted roughness": shifted.roughness.mean(),
        "shifted falls": int(shifted.fell.sum()),
        "error": healthy.error.mean(),
        "roughness": healthy.roughness.mean(),
        "falls": int(healthy.fell.sum()),
        "drift": judge.stands(policy).drift.mean(),
        "push": push,
        "felled": judge.pushed(policy, push).fell.tolist(),
    }


def misses(base: Row, tuned: Row) -> list[str]:
    """Returns the ways in which a repair is not good enough."""
    goal = min(max(1.25 * base["error"], base["shifted error"] / 2), base["shifted error"])
    only_tuned = np.sum(np.greater(tuned["felled"], base["felled"]))
    only_base = np.sum(np.less(tuned["felled"], base["felled"]))
    chance = stats.binom.sf(only_tuned - 1, only_tuned + only_base, 0.5)
    failed = {
        "shifted error": tuned["shifted error"] > goal,
        "shifted falls": tuned["shifted falls"] > 0,
        "error": tuned["error"] > 1.1 * base["error"],
        "roughness": tuned["roughness"] > 1.1 * base["roughness"],
        "falls": tuned["falls"] > base["falls"],
        "drift": tuned["drift"] > base["drift"] + 0.03,
        "pushes": chance < 0.05,
    }
    return [name for name, has_failed in failed.items() if has_failed]
