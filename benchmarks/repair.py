"""Repairing Playground's published Go1 policy as a user would: time, memory, and what it recovers.

    MENAGERIE_ROOT=... python benchmarks/repair.py go1_policy.onnx [SHIFT ...]

Each shift is repaired for three seeds, the first from an empty cache. Each result is exported, and
run by onnxruntime on C MuJoCo, as a deploy script would run it. The velocity error there is the
mean distance from the command, in m/s, over ten seconds of each of a few commands.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import mujoco
import numpy as np
import onnxruntime
from main_job import timed

import ppo_freeze

ENV = "Go1JoystickFlatTerrain"
SHIFTS = ["strength:FR_calf=0.2", "strength:RR_calf=0.15", "strength:RL_thigh=0.1"]
COMMANDS = [(0.5, 0, 0), (1, 0, 0), (-0.5, 0, 0), (0, 0.4, 0), (0.5, 0, 0.5), (0.3, -0.3, -0.5)]


def velocity_error(policy: str, shift: str | None) -> float:
    """Only `strength:ACTUATOR=X` is understood. The model is Playground's, with no noise."""
    env = ppo_freeze.load_env(ENV)
    model, home, errors = env.mj_model, np.asarray(env._default_pose), []
    if shift:
        name, factor = shift.removeprefix("strength:").split("=")
        for field in ("gainprm", "biasprm", "forcerange"):
            getattr(model.actuator(name), field)[:] *= float(factor)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(policy, options)
    for command in COMMANDS:
        data, action = mujoco.MjData(model), np.zeros(model.nu)
        mujoco.mj_resetDataKeyframe(model, data, model.keyframe("home").id)
        mujoco.mj_forward(model, data)
        for _ in range(round(10 / env.dt)):
            velocity = data.sensor("local_linvel").data
            errors.append(np.linalg.norm(velocity[:2] - command[:2]))
            gravity = -data.site("imu").xmat[6:]
            joints = data.qpos[7:] - home, data.qvel[6:]
            obs = np.hstack([velocity, data.sensor("gyro").data, gravity, *joints, action, command])
            feed = {"obs": obs[None].astype(np.float32)}
            action = session.run(["continuous_actions"], feed)[0][0]
            data.ctrl = home + env._config.action_scale * action
            mujoco.mj_step(model, data, env.n_substeps)
    return float(np.mean(errors))


def repair(base: str, shift: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        for seed in range(3):
            run, exported = f"{folder}/seed{seed}", f"{folder}/seed{seed}.onnx"
            flags = f"--env {ENV} --env-shift {shift} --freeze Encoder_0,BCModel_0 --seed {seed}"
            seconds, memory = timed(*flags.split(), "--base", base, "--out", run)
            summary = json.loads(Path(run, "summary.json").read_text())
            export = [sys.executable, "-m", "ppo_freeze", "export", run, "--out", exported]
            subprocess.run(export, check=True, stdout=subprocess.DEVNULL)
            before, after = summary["initial_return"], summary["final_return"]
            healthy, kept = (summary[f"{x}_unshifted_return"] for x in ("initial", "final"))
            errors = [
                velocity_error(*x) for x in ((base, shift), (exported, shift), (exported, None))
            ]
            print(
                f"{shift}, seed {seed}, {'warm' if seed else 'cold'}: {seconds:.0f} s, "
                f"{memory:.1f} GB, return {before:.1f} to {after:.1f}, {after / healthy:.1%}; "
                f"unshifted {healthy:.1f} to {kept:.1f}, {kept / healthy:.1%}; "
                "velocity error {:.3f} to {:.3f}, and healthy {:.3f}".format(*errors),
                flush=True,
            )


if __name__ == "__main__":
    base, *shifts = sys.argv[1:]
    print(f"healthy: velocity error {velocity_error(base, None):.3f}", flush=True)
    for shift in shifts or SHIFTS:
        repair(base, shift)
