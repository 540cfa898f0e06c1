"""A saved policy: finding it from any path that a user may give, reading it and writing it."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from ppo_freeze.config.inputs import Inputs
from ppo_freeze.config.policy_source import PolicySource
from ppo_freeze.errors import UsageError, suggestion, warn
from ppo_freeze.importers.formats import READABLE, import_policy
from ppo_freeze.importers.imported import assumptions
from ppo_freeze.networks.chunks import queue_for
from ppo_freeze.networks.description import Description
from ppo_freeze.pretrained import BUNDLED, bundled
from ppo_freeze.store import arrays, inputs, migrations
from ppo_freeze.store.config_file import CHECKPOINTS, seed_folders
from ppo_freeze.store.files import write_whole
from ppo_freeze.store.weights import Weights, as_weights

T = TypeVar("T")
RECORD = "policy.json"
CHECK = "check.json"  # in a checkpoint, beside the policy's folder


@dataclasses.dataclass(frozen=True)
class SavedPolicy:
    weights: Weights
    description: Description
    task: dict[str, Any] = dataclasses.field(default_factory=dict)  # how to make its env again
    score: float | None = None  # its evaluation, if it had one
    path: Path | None = None
    assumed: dict[str, Any] = dataclasses.field(default_factory=dict)  # what no file recorded
    env_details: dict[str, Any] = dataclasses.field(default_factory=dict)  # beyond `task`
    inputs: Inputs = dataclasses.field(default_factory=dict)  # the files that its run was made from
    # Whether it is an imported graph as its file has it: with no noise, and for no one env.
    is_graph_file: bool = False
    check: dict[str, Any] | None = None  # how it compares with its base, if it has been checked
    success: float | None = None  # the share of its evaluation's episodes, if the env tells

    @property
    def run(self) -> Path | None:
        """The run folder that it lies in, if it lies in one."""
        if not (self.path and self.path.absolute().parent.parent.name == CHECKPOINTS):
            return None
        return self.path.absolute().parents[2]

    @property
    def step(self) -> int:
        """The step of the checkpoint that it lies in, or 0 if it lies in none."""
        if self.path and self.task:
            for name in (self.path.name, self.path.absolute().parent.name):
                if name.isdecimal():
                    return int(name)
        return 0

    def executing(self, steps: int | None) -> "SavedPolicy":
        """Returns the policy, made to use so many steps of each chunk. None leaves it as it is."""
        if steps is None:
            return self
        description = self.description
        queue = queue_for(description.base_spec.get("chunk", 1), steps, description.action_size)
        if queue.steps == description.options.get("execute_steps"):
            return self
        options = description.options | {"execute_steps": queue.steps}
        description = dataclasses.replace(description, options=options)
        # What was measured no longer holds, but a policy that was worse stays suspect.
        check = self.check if self.check and self.check["verdict"] == "worse" else None
        unmeasured = dataclasses.replace(self, check=check, score=None, success=None)
        return dataclasses.replace(unmeasured, description=description)

    def assumption_note(self, names: Iterable[str] = ()) -> str:
        listed = ",".join(f"{name}={self.assumed[name]}" for name in names or self.assumed)
        return f"{self.path} doesn't record everything; assumed {listed} (`assume` sets these)"


def write_policy(folder: Path, saved: SavedPolicy) -> None:
    record: dict[str, Any] = {"network": dataclasses.asdict(saved.description), "task": saved.task}
    parts = tuple(part for part in saved.weights if part is not None)
    record |= {"traits": saved.env_details, "return": saved.score, "success": saved.success}
    record |= {"inputs": inputs.to_record(saved.inputs), "graph_file": saved.is_graph_file}
    arrays.write_recorded(folder / RECORD, parts, record)


def write_check(saved: SavedPolicy, check: Mapping[str, Any]) -> None:
    """Keeps the result of a check in the policy's checkpoint."""
    assert saved.path
    text = json.dumps({**check, "format_version": migrations.FORMAT_VERSION}, indent=2)
    write_whole(saved.path.absolute().parent / CHECK, f"{text}\n".encode())


def read_check(checkpoint: Path) -> dict[str, Any] | None:
    """Returns the result of the checkpoint's check. One that is damaged counts as none."""
    if not (checkpoint / CHECK).exists():
        return None
    try:
        record = arrays.read_record(checkpoint / CHECK)
    except arrays.DamagedError as error:
        warn(f"{error}. `ppo-freeze check` writes it anew")
        return None
    del record["format_version"]
    return record


def read_policy(given: Any, option: str, *, best: bool = False, assume: Any = None) -> SavedPolicy:
    """Returns the policy of a path, a run or any `PolicySource`. `option` is for messages."""
    assume = assumptions(assume)
    try:
        source = PolicySource.of(given)
        if isinstance(source.opened, SavedPolicy):
            return _as_opened(source.opened, best, assume)
        paths = _candidates(locate(source.name))
        if best:
            paths = _best_first(paths)
        return first_readable(paths, lambda path: read_one(path, assume))
    except OSError as error:
        raise UsageError(f"`{option}`: {error}") from error
    except UsageError as error:
        raise type(error)(f"`{option}`: {error}") from None


def cloned_description(source: PolicySource) -> Description | None:
    """Returns the network of a policy that `bc` has made. It reads no weights, and never fails."""
    if isinstance(source.opened, SavedPolicy):
        description = source.opened.description
    else:
        try:
            record = _read_record(_candidates(locate(source.name))[0])
        except (UsageError, OSError):  # it is another tool's, or reading it will say what is wrong
            return None
        description = Description(**record["network"])
    has_residual = description.options.get("policy_hidden_layer_sizes") is not None
    return description if "encoder_sizes" in description.base_spec and not has_residual else None


def _as_opened(saved: SavedPolicy, best: bool, assume: Mapping[str, Any]) -> SavedPolicy:
    if best:
        raise UsageError("`best` chooses among a run folder's checkpoints, and this is one policy")
    if assume:
        warn("`assume` has no effect on a policy that is loaded already. Give it to load_policy")
    return saved


def locate(source: str) -> Path:
    path, names = bundled(source) or Path(source).expanduser(), sorted(BUNDLED)
    if not source or not path.exists():
        near = [each.name for each in path.parent.glob("*")] + names
        raise UsageError(
            f"there is no file or folder {source!r}.{suggestion(path.name, near)}\n"
            f"  expected {READABLE}, or a bundled policy: {', '.join(names)}"
        )
    return path


def latest_inputs(run: Path) -> Inputs:
    """Returns the user's files as the run's latest checkpoint records them."""
    for step in step_folders(run / CHECKPOINTS):
        with contextlib.suppress(arrays.DamagedError):
            return inputs.from_record(_read_record(step / "policy")["inputs"])
    return {}


def policy_folder(run: Path, step: int) -> Path:
    return run / CHECKPOINTS / step_name(step) / "policy"


def step_name(step: int) -> str:
    """Returns the name of a step's folder, which is Brax's too."""
    return f"{step:012d}"


def step_folders(parent: Path) -> list[Path]:
    """Returns the folders that are named by a step, newest first."""
    folders = [path for path in parent.glob("*") if path.name.isdecimal() and path.is_dir()]
    return sorted(folders, key=lambda path: int(path.name), reverse=True)


def first_readable(paths: Iterable[Path], read: Callable[[Path], T]) -> T:
    """Returns what `read` makes of the first of `paths` that isn't damaged."""
    damage: list[arrays.DamagedError] = []
    for path in paths:
        try:
            result = read(path)
        except arrays.DamagedError as error:
            damage.append(error)
            continue
        if damage:
            warn(f"{damage[0]}. Falling back to {path}")
        return result
    raise damage[0]


def task_changes(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Returns a phrase for each way in which two envs, each a `task` with its details, differ.

    What only one of them records is no difference, and nor is the place of an env's file.
    """

    def plain(name: str, value: Any) -> Any:
        if name == "env":
            return Path(value).name.rpartition(":")[2]  # a robot's file, or a class
        if name == "env_args" and value and isinstance(value.get("model"), str):
            value = value | {"model": Path(value["model"]).name}
        return None if value in ("", {}) else json.loads(json.dumps(value), parse_constant=str)

    pairs = {
        name: (plain(name, then[name]), plain(name, x)) for name, x in now.items() if name in then
    }
    return [f"{name} was {old} and is {new}" for name, (old, new) in pairs.items() if old != new]


def rankings(policies: Iterable[Path]) -> list[list[Path]]:
    """Returns, for each task in the order met, its policies that have a return, the best first.

    The best is the one that succeeds most often, and of equals the one with the highest return.
    Where some were saved without their success, the return alone counts.
    """
    groups: list[tuple[dict[str, Any], dict[Path, dict[str, Any]]]] = []
    for path in policies:
        try:
            record = _read_record(path)
        except arrays.DamagedError:
            continue
        task = record["task"] | record["traits"]
        group = next((each for each in groups if not task_changes(each[0], task)), None)
        if not group:
            groups.append(group := (task, {}))
        if record.get("return") is not None:
            group[1][path] = record
    return [_ranked(records) for _, records in groups]


def _ranked(records: dict[Path, dict[str, Any]]) -> list[Path]:
    tells_success = all(record["success"] is not None for record in records.values())
    keys = ["success", "return"] if tells_success else ["return"]
    return sorted(records, key=lambda path: [records[path][key] for key in keys], reverse=True)


def _read_record(policy: Path) -> dict[str, Any]:
    return migrations.policy(arrays.read_record(policy / RECORD))


def _candidates(path: Path) -> list[Path]:
    """Returns the policies at or beneath `path`, newest first."""
    marks = (RECORD, "_METADATA", "_CHECKPOINT_METADATA")
    if path.is_file() or any((path / mark).exists() for mark in marks):
        return [path]
    for name in ("policy", "checkpoints", "checkpoint"):
        if (path / name).is_dir():
            return [path / name] if name == "policy" else _candidates(path / name)
    if seeds := seed_folders(path):
        raise UsageError(f"{path} holds {len(seeds)} seeds. Choose one, such as {seeds[0]}")
    steps = step_folders(path)
    if not steps:
        raise UsageError(f"{path} holds no checkpoint")
    return [step / "policy" if (step / "policy").is_dir() else step for step in steps]


def _best_first(paths: list[Path]) -> list[Path]:
    ranked = [each for each in rankings(paths) if each]
    if not ranked:
        raise UsageError("no checkpoint there records a return, so none is the best")
    if len(ranked) > 1:
        warn("`best`: the run's env changed on the way, so this is the best in its last env")
    return ranked[0]


def read_one(path: Path, assume: Mapping[str, Any] | None = None) -> SavedPolicy:
    if (path / RECORD).exists() or (path.name == "policy" and path.parent.name.isdecimal()):
        tree, record = arrays.read_recorded(path / RECORD)
        record = migrations.policy(record)
        if assume:
            warn(f"`assume`: {path} records its whole network, so nothing is assumed of it")
        return SavedPolicy(
            weights=as_weights(tree),
            description=Description(**record["network"]),
            task=record["task"],
            score=record["return"],
            success=record["success"],
            path=path,
            env_details=record["traits"],
            inputs=inputs.from_record(record["inputs"]),
            is_graph_file=record["graph_file"],
            check=read_check(path.absolute().parent) if path.name == "policy" else None,
        )
    weights, description, assumed = import_policy(path, assume or {})
    graph_file = bool(description.graph) and path.is_file()
    return SavedPolicy(weights, description, path=path, assumed=assumed, is_graph_file=graph_file)
