"""Peak memory and time of `bc` in each format, on 100,000 and on a million steps.

    python benchmarks/cloning.py [FORMAT ...]

Each figure is of a whole command, two epochs long, compiling afresh. It fails if a command takes
2 GB, or if ten times the steps take more than ten times as long.
"""

import concurrent.futures
import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np

SIZES, EPISODE_LENGTH = (100_000, 1_000_000), 500
MAX_GB, MAX_RATIO = 2, 10
FILES = {
    "npz": "demos.npz",
    "d4rl": "d4rl.hdf5",
    "minari": "minari.hdf5",
    "robomimic": "robomimic.hdf5",
    "csv": "demos.csv",
}


def save(layout: str, path: Path, obs: np.ndarray, actions: np.ndarray, ends: np.ndarray) -> None:
    """Writes steps as that format's own tools lay them out. `ends` marks episodes' last steps."""
    if layout == "npz":
        np.savez(path, observations=obs, actions=actions, dones=ends)
    elif layout == "csv":
        names = [f"obs_{i}" for i in range(obs.shape[1])]
        names += [f"action_{i}" for i in range(actions.shape[1])]
        table, header = np.c_[obs, actions, ends], ",".join([*names, "done"])
        np.savetxt(path, table, "%.9g", ",", header=header, comments="")
    else:
        with h5py.File(path, "w") as file:
            file.update(datasets(layout, obs, actions, ends))


def datasets(
    layout: str, obs: np.ndarray, actions: np.ndarray, ends: np.ndarray
) -> dict[str, np.ndarray]:
    if layout == "d4rl":
        early = np.cumsum(ends) % 2 == 0
        marks = {"terminals": ends & early, "timeouts": ends & ~early}
        extras = {"infos/qpos": obs[:, :2], "metadata/policy/fc0/weight": np.eye(3)}
        return {"observations": obs, "actions": actions, **marks, **extras}
    found = {}
    for number, (start, stop) in enumerate(itertools.pairwise([0, *np.flatnonzero(ends) + 1])):
        seen, done = obs[start:stop], ends[start:stop]
        if layout == "minari":
            group = f"episode_{number}"
            arrays = {"observations": np.r_[seen, seen[-1:] + 1], "truncations": done}
        else:
            group, half = f"data/demo_{number}", obs.shape[1] // 2
            arrays = {"obs/robot": seen[:, :half], "obs/object": seen[:, half:]}
            arrays |= {"states": seen[:, :2], "dones": np.ones_like(done)}
        arrays["actions"] = actions[start:stop]
        found |= {f"{group}/{name}": values for name, values in arrays.items()}
    return found


def obs_key(layout: str) -> str:
    return "robot,object" if layout == "robomimic" else "state"


def make(layout: str, path: Path, steps: int) -> None:
    chance = np.random.default_rng(0)
    obs = chance.standard_normal((steps, 27), np.float32)
    actions = np.tanh(obs @ chance.standard_normal((27, 8), np.float32) / 5)
    save(layout, path, obs, actions, np.arange(1, steps + 1) % EPISODE_LENGTH == 0)


def measure(layout: str, steps: int) -> tuple[float, float]:
    """Seconds, and the peak resident memory in GB."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, FILES[layout])
        # Elsewhere, since a child's peak memory starts from its parent's.
        with concurrent.futures.ProcessPoolExecutor(1) as pool:
            pool.submit(make, layout, path, steps).result()
        command = [sys.executable, "-m", "ppo_freeze", "bc", "--demos", str(path), "--epochs", "2"]
        command += ["--obs-key", obs_key(layout), "--out", f"{folder}/clone"]
        env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_COMPILATION_CACHE_DIR": f"{folder}/cache"}
        began = time.monotonic()
        _, status, usage = os.wait4(
            subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL).pid, 0
        )
        if status:
            sys.exit(f"bc failed on {steps:,} steps of {layout}")
        unit = 1 if sys.platform == "darwin" else 1024
        return time.monotonic() - began, usage.ru_maxrss * unit / 1e9


def main(layouts: list[str]) -> int:
    if not set(layouts) <= FILES.keys():
        sys.exit(f"the formats are {', '.join(FILES)}")
    print("| Format | 100k steps | 1M steps | Ratio of times |\n|---|---|---|---|")
    failed = False
    for layout in layouts:
        few, many = (measure(layout, steps) for steps in SIZES)
        cells = " | ".join(f"{seconds:.1f} s, {memory:.2f} GB" for seconds, memory in (few, many))
        print(f"| {layout} | {cells} | {many[0] / few[0]:.1f} |", flush=True)
        failed |= many[1] >= MAX_GB or many[0] > MAX_RATIO * few[0]
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(FILES)))
