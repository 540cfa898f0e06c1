"""Writes demonstrations in each of the formats that `bc` reads."""

import itertools
from pathlib import Path

import h5py
import numpy as np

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
