"""The version of the stored format, and all that is known of earlier ones.

Each reader passes what it has read through one function here, and the rest of the code sees only
today's format, which docs/architecture.md describes. The files on disk don't change. Three facts,
at the end, need the resumed run's own networks or envs, so resuming applies those.
"""

import math
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ppo_freeze.config.kinds import is_url
from ppo_freeze.errors import UsageError, warn

FORMAT_VERSION = 3

Record = dict[str, Any]
Parts = dict[str, dict[str, np.ndarray]]  # of a resume state: each part's leaves, by path

# Options that format 1 or 2 didn't have. They were off, so no recipe may fill them in.
_OFF_IN_EARLIER_FORMATS: Record = {
    "critic_warmup_iterations": 0,
    "pretrained_kl_cost": 0.0,
    "unshifted_share": 0.0,
    "max_kl": "none",
    "disturbances": False,
    "change_cost": 0.0,
    "hold_cost": 0.0,
    "roughness_cost": 0.0,
    "tracking_bonus": 0.0,
    "reward_share": "none",
}
_PARTS_OF_FORMAT_1 = {"fleets": "env_state", "anchor": "terms/pretrained_kl"}
_WRAPPERS_OF_FORMAT_2 = ("ActionDelay", "DrawnModel")  # it took these for the env's own class


def check_version(version: Any, path: Path) -> None:
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise UsageError(
            f"{path} has format version {version}, and this release of ppo_freeze reads up to "
            f"{FORMAT_VERSION}. Install a newer one."
        )


def config(values: Record, version: int) -> Record:
    """Returns the options of a run's config.toml, as they are spelt today."""
    values = dict(values)
    # There was a second option for two of the engines.
    engine = {"on": "fused", "off": "xla"}.get(str(values.pop("fused_physics", "auto")))
    if engine:
        values["physics"] = engine
    if version < 2:
        _order_rate_limits(values)
    if version < 3:
        _mend_text(values)
        if "demos" not in values:
            values = _OFF_IN_EARLIER_FORMATS | values
    return values


def _mend_text(values: Record) -> None:
    """Formats 1 and 2 took text that is now refused as a likely mistake."""
    if isinstance(values.get("env_shift"), str):
        values["env_shift"] = _shifts(values["env_shift"]) or "none"
    if isinstance(values.get("init_from"), list):
        values["init_from"] = [_without_empty_modules(str(x)) for x in values["init_from"]]
    for name, value in values.items():
        if isinstance(value, str) and is_url(value):
            values[name] = os.path.abspath(value)
            warn(f"`{name}`: the run took a URL for the local path {values[name]}, which is kept")


def _shifts(text: str) -> str:
    """Returns a list of shifts with no empty entries, no empty targets and no signs."""
    entries = []
    for entry in text.split(","):
        entry = re.sub(r"[:+]\s*=", "=", entry)
        entry = re.sub(r"=\s*(\+|-(?=0))", "=", entry)
        if entry.strip():
            entries.append(entry)
    return ",".join(entries)


def _without_empty_modules(source: str) -> str:
    path, colon, modules = source.rpartition(":")
    if not colon or os.path.exists(source):
        return source
    names = [name.strip().removesuffix("=") for name in modules.split(",") if name.strip()]
    return f"{path}:{','.join(names)}" if names else path


def _order_rate_limits(values: Record) -> None:
    """Format 1 took a floor of the adaptive rate that was above its ceiling."""
    floor, ceiling = "learning_rate_schedule_min_lr", "learning_rate_schedule_max_lr"
    low, high = values.get(floor), values.get(ceiling)
    if isinstance(low, float) and isinstance(high, float) and low > high:
        warn(f"the run's `{floor}` was above its `{ceiling}`, so the two are swapped")
        values[floor], values[ceiling] = high, low


def policy(record: Record) -> Record:
    """Returns a policy.json with every key of today's."""
    record = {"task": {}, "traits": {}, "inputs": {}, "graph_file": False, **record}
    record.setdefault("success", None)
    record["traits"] = {k: x for k, x in record["traits"].items() if x not in _WRAPPERS_OF_FORMAT_2}
    if "physics.solver" in record["traits"]:  # a robot, whose feet kept their meshes in format 2
        record["traits"].setdefault("physics.meshes", "model")
    spec = record["network"]["options"].get("spec", {})
    if "nodes" in spec:  # an imported graph, which had two fields fewer in format 2
        spec.setdefault("start_flags", [])
        spec.setdefault("trained_keys", None)
    if shifts := record["task"].get("env_shift"):
        record["task"] = record["task"] | {"env_shift": _shifts(shifts) or None}
    return record


def resume_state(parts: Parts, record: Record, options: Mapping[str, Any]) -> tuple[Parts, Record]:
    """Returns a resume state's arrays and its resume.json. `options` are those of its run."""
    parts = {_PARTS_OF_FORMAT_1.get(name, name): leaves for name, leaves in parts.items()}
    if "observation_counts" not in parts:
        parts["observation_counts"] = _counts_of(parts["normalizer"])
    if "first_params" not in parts:  # so how far the weights have moved is counted from here
        parts["first_params"] = _beneath("params", parts["learner"])
    if "memory" in parts:
        parts["memory"] = _with_teacher_among_terms(parts["memory"])
    setting = dict(record["setting"])
    if "physics" not in setting:
        setting["physics"] = "fused" if setting["fused physics"] else "xla"
    arguments = options.get("env_args")
    if isinstance(arguments, dict) and arguments.get("impl") == "warp":
        setting["physics"] = "warp"  # it was recorded as XLA
    record = {"unshifted": None} | record | {"setting": setting}
    if record["format_version"] < 3 and (share := options.get("unshifted_share")):
        size = record["num_envs"] // setting["device count"]
        record["unshifted"] = {"share": share, "size": size, "count": math.ceil(size * share)}
    return parts, record


def _with_teacher_among_terms(memory: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns the networks' memory with a teacher's under its loss term. Format 2 kept it apart."""
    return {re.sub("^teacher", "terms/teacher", path): leaf for path, leaf in memory.items()}


def _counts_of(normalizer: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns a count for each of the normalizer's arrays. Format 1 had one for them all."""
    high, low = (np.float32(normalizer[f"count/{half}"]) for half in ("hi", "lo"))
    count = np.asarray(high * np.float32(2**32) + low)
    return dict.fromkeys(_beneath("mean", normalizer), count)


def _beneath(name: str, leaves: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    found = {}
    for path, leaf in leaves.items():
        first, _, rest = path.partition("/")
        if first == name:
            found[rest] = leaf
    return found


# What follows needs more than the files say, so resuming uses it once it knows the run.

# Leaves of the envs' state that format 1 lacks. Zeros of this run's shapes do for them.
LATER_LEAVES_OF_ENVS = ("head_start", "totals/metrics/", "carries")


def without_moments_of_statistics(
    learner: Mapping[str, np.ndarray], statistics: Collection[str], wanted: Collection[str]
) -> dict[str, np.ndarray]:
    """Drops what an optimizer kept for nnx statistics, which format 1 trained as weights.

    Args:
        learner: the saved leaves.
        statistics: the paths of the statistics within their networks.
        wanted: the paths of the leaves that this run has.
    """
    stale = {name for name in learner if name.endswith(tuple(statistics))} - set(wanted)
    if stale:
        warn("`resume`: this run trained its nnx statistics as weights. From now on they stay put")
    return {name: leaf for name, leaf in learner.items() if name not in stale}


def teachers_assumptions(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what `assume` said of a teacher that its run has no copy of, as in format 2.

    There, in a run that loaded weights, it was for those alone.
    """
    if any(options.get(name) for name in ("base", "init_from", "restore_checkpoint_path")):
        return {}
    return options.get("assume") or {}
