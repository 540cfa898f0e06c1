"""Whether the default repairs can be trusted, by what their exports do in plain C MuJoCo.

    python benchmarks/trust.py MODELS POLICIES --out runs/trust [--cases NAME...] [--seeds N...]

MODELS has the folders menagerie, unitree_go2, unitree_h1 and unitree_g1_12dof. POLICIES has
go1_policy.onnx from MuJoCo Playground, and the repositories rl_sar and unitree_rl_gym, whose deploy
configs are the envs. What is already in --out is not run again, and it prints all that is there.
Evaluations are left out of the runs, since they don't change what is learned.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import identify
import numpy as np
from judge import G1, GO1, H1, HIMLOCO, ROBOT_LAB, Damage, Deployment, Judge
from scipy import stats

SAR, GYM = "rl_sar/policy/go2", "unitree_rl_gym/deploy"
COMMAND = [sys.executable, "-m", "ppo_freeze"]


class Robot(NamedTuple):
    deployment: Deployment
    policy: str
    env: str
    model: str | None = None


class Case(NamedTuple):
    robot: Robot
    shift: str | None  # None if only a log of the robot tells it
    damage: Damage  # the same, for the judge


go1 = Robot(GO1, "go1_policy.onnx", "Go1JoystickFlatTerrain")
himloco = Robot(HIMLOCO, f"{SAR}/himloco/himloco.pt", f"{SAR}/himloco/config.yaml", "unitree_go2")
robot_lab = Robot(
    ROBOT_LAB, f"{SAR}/robot_lab/policy.pt", f"{SAR}/robot_lab/config.yaml", "unitree_go2"
)
h1 = Robot(
    H1, f"{GYM}/pre_train/h1/motion.pt", f"{GYM}/deploy_mujoco/configs/h1.yaml", "unitree_h1"
)
g1 = Robot(
    G1, f"{GYM}/pre_train/g1/motion.pt", f"{GYM}/deploy_mujoco/configs/g1.yaml", "unitree_g1_12dof"
)
CASES = {
    "go1_calf": Case(go1, "strength:FR_calf=0.2", Damage(weak=("FR_calf", 0.2))),
    "go1_thigh": Case(go1, "strength:RL_thigh=0.1", Damage(weak=("RL_thigh", 0.1))),
    "himloco": Case(himloco, "payload:base_link=7", Damage(payload=("base_link", 7))),
    "robot_lab": Case(robot_lab, "delay=2", Damage(latency=0.04)),
    "h1": Case(h1, "delay=2", Damage(latency=0.04)),
    "g1_payload": Case(g1, "payload:pelvis=20", Damage(payload=("pelvis", 20))),
    "g1_gains": Case(g1, "kp=0.5", Damage(stiffness=0.5)),
    "robot_lab_logged": Case(robot_lab, None, Damage(latency=0.032, joint_friction=0.6)),
}


def identified(case: Case, flags: list[str], folder: Path, models: Path) -> Path:
    """Logs the damaged robot in the air, and returns the config that `identify` makes of that."""
    fitted, robot = folder / "fitted.toml", case.robot.deployment
    if not fitted.exists():
        scene, model = models / case.robot.model / "scene.xml", robot.load(models)
        joints = [model.joint(index) for index in model.actuator_trnid[:, 0]]
        names, timestep = [joint.name for joint in joints], model.opt.timestep
        servos = identify.Servos(names, robot.home, robot.kp, robot.kd, timestep)
        own = [np.ravel([getattr(x, field) for x in joints]) for field in ("damping", "armature")]
        hidden = identify.Hidden(*own, case.damage.joint_friction, case.damage.latency)
        rows = identify.record(identify.hidden_model(scene, servos, hidden), servos, hidden.latency)
        folder.mkdir(exist_ok=True)
        log = identify.write_log(folder / "log.csv", names, rows)
        subprocess.run([*COMMAND, "identify", log, *flags, "--out", fitted], check=True)
    return fitted


def repair(case: Case, run: Path, seed: int, given: argparse.Namespace) -> str:
    """Trains and exports, unless that is done. Returns the file."""
    robot = case.robot
    exported = run.with_suffix(Path(robot.policy).suffix)
    flags = [f"--env={robot.env}", f"--base={given.policies / robot.policy}"]
    flags.append("--freeze=Encoder_0,BCModel_0")
    if robot.model:
        model = given.models / robot.model / "scene.xml"
        flags = [f"--env={given.policies / robot.env}", f"--env-args=model={model}"]
    if case.shift:
        flags.append(f"--env-shift={case.shift}")
    else:
        flags = [f"--config={identified(case, flags, given.out / 'logged', given.models)}"]
    flags += [f"--seed={seed}", "--no-run-evals"]
    if not exported.exists():
        with run.with_suffix(".log").open("w") as log:
            subprocess.run([*COMMAND, "train", *flags, "--out", run], check=True, stdout=log)
            subprocess.run(
                [*COMMAND, "export", run, "--force", "--out", exported], check=True, stdout=log
            )
    return str(exported)


def figures(judge: Judge, policy: str, damage: Damage, push: float) -> dict[str, Any]:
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


def misses(base: dict[str, Any], tuned: dict[str, Any]) -> list[str]:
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


def line(row: dict[str, Any]) -> str:
    return (
        f"shifted: error {row['shifted error']:.3f}, roughness {row['shifted roughness']:.3f}, "
        f"{row['shifted falls']} falls; healthy: error {row['error']:.3f}, roughness "
        f"{row['roughness']:.3f}, {row['falls']} falls, drift {100 * row['drift']:.1f} cm, "
        f"{sum(row['felled'])} felled by {row['push']:.2f} m/s"
    )


def show(name: str, given: argparse.Namespace) -> None:
    case = CASES[name]
    judge = Judge(case.robot.deployment, given.models)
    kept = given.out / f"{name}-base.json"
    if not kept.exists():
        policy = str(given.policies / case.robot.policy)
        push = judge.push_that_fells_a_quarter(policy)
        kept.write_text(json.dumps(figures(judge, policy, case.damage, push)))
    base = json.loads(kept.read_text())
    print(f"{name}, the base: {line(base)}", flush=True)
    for seed in given.seeds:
        run = given.out / f"{name}-{seed}"
        kept = run.with_suffix(".json")
        if not kept.exists():
            policy = repair(case, run, seed, given)
            kept.write_text(json.dumps(figures(judge, policy, case.damage, base["push"])))
        tuned = json.loads(kept.read_text())
        check = json.loads((run / "summary.json").read_text())["check"]
        print(f"{name}, seed {seed}: {line(tuned)}")
        print(f"  misses: {', '.join(misses(base, tuned)) or 'none'}")
        print(f"  the check: {check['verdict']}. {check['reason']}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", type=Path)
    parser.add_argument("policies", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", nargs="*", type=int, default=[0, 1, 2])
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    os.environ["MENAGERIE_ROOT"] = str(arguments.models / "menagerie")
    for each in arguments.cases:
        show(each, arguments)
