"""`check_policy`: the command `check`, and the check that ends a fine-tuning run."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from brax.envs.base import Env

from ppo_freeze.api.command import Result, command
from ppo_freeze.config.commands import Checking
from ppo_freeze.console import Console
from ppo_freeze.errors import RunError, UsageError, warn
from ppo_freeze.evaluation.base import base_of
from ppo_freeze.evaluation.check.compare import compare
from ppo_freeze.evaluation.check.trials import Candidate
from ppo_freeze.evaluation.playback import Playback
from ppo_freeze.report.check import show_check
from ppo_freeze.report.records import Records
from ppo_freeze.resolve.comparisons import in_scene, networks_in
from ppo_freeze.resolve.playback import Opened, resolve_playback
from ppo_freeze.store.migrations import FORMAT_VERSION
from ppo_freeze.store.policy import SavedPolicy, write_check
from ppo_freeze.store.run_folder import RunFolder


@dataclasses.dataclass(frozen=True, repr=False)
class Check(Result, Mapping[str, Any]):
    """How a policy compares with another. As a mapping, it is what summary.json has as `check`.

    Attributes:
        verdict: better, mixed, same or worse.
        rows: the table, as a dict for each row.
    """

    record: dict[str, Any]
    as_json: bool = False

    @property
    def verdict(self) -> str:
        return self.record["verdict"]

    @property
    def rows(self) -> list[dict[str, Any]]:
        return self.record["rows"]

    def __getitem__(self, key: str) -> Any:
        return self.record[key]

    def __iter__(self) -> Any:
        return iter(self.record)

    def __len__(self) -> int:
        return len(self.record)

    def show(self, console: Console) -> None:
        if self.as_json:
            console.say(json.dumps(self.record, indent=2))
        else:
            show_check(console, self.record)

    @property
    def failure(self) -> str | None:
        return (
            "the policy is worse than the one that it is compared with"
            if self.verdict == "worse"
            else None
        )


@command
def check_policy(run: Any, **options: Any) -> Check:
    """Compares a policy with the one that its run started from, as `ppo-freeze check` does.

    It takes a run, a path, or what `load_policy` returns, and `against` takes another to compare
    with. Given no option but `best` and `scene`, it keeps the result with the checkpoint, where
    `export` looks.

    A run with no folder needs `against`. Under `wrap_env_fn` only the first condition is run, and
    a run with `wrap_env=False` is not checked. `episode_length` sets the steps of the conditions
    with and without the shift.

    An early end is a fall if the robot has a free base or the env is Brax's, and the env reports no
    success. Elsewhere it may be a success, and is only shown. Episodes that end in a NaN have a row
    of their own, and their pairs are left out of the means. Short episodes may look calm, so where
    the tuned policy falls more no row of that condition is better, and where the base does,
    roughness and effort are not worse.

    The result is also a mapping, with the keys of `summary["check"]`:

    - `verdict` and `reason`: the word, and the sentences after it.
    - `repaired`: false for "It is not repaired", and None if no shift can be undone.
    - `rows`: each has `condition`, `measure`, `episodes`, the means `base` and `tuned`, their
      standard errors `base_error` and `tuned_error`, `is_share` if the means are shares of the
      episodes, and `result`, which is better, worse, same, or None if the row isn't judged.
    - `base`, `env` and `physics`: what it was compared with, and where.
    """
    checking = Checking.pick(options)
    if len({Path(scene).name for scene in checking.scene}) < len(checking.scene):
        raise UsageError("`scene`: two of the files have the same name, by which rows go")
    opened = Opened.read({"run": run, **options})
    other = None
    if checking.against:
        other = Opened.read({"run": checking.against, "assume": checking.against_assume}, "against")
    console = Console(not checking.json)
    record = checked(opened, other, console, checking.scene)
    unusual = sorted(options.keys() - {"best", "json", "scene"})
    if opened.saved.run and unusual:
        console.say(f"this check is not kept with the run, since it was given `{unusual[0]}`")
    elif opened.saved.run:
        keep(opened.saved, record)
    return Check(record, checking.json)


def checked(
    opened: Opened, other: Opened | None, console: Console, scenes: Sequence[str] = ()
) -> dict[str, Any]:
    """Returns the record of the policy's check against the `other`, or else against its base."""
    playback = resolve_playback(opened, for_the_check=True)
    simulation = dataclasses.replace(playback.simulation, announce=console.say)
    playback = dataclasses.replace(playback, simulation=simulation)
    if other:
        networks, variables = networks_in(playback, other, "against")
        base, name = Candidate(networks, (other.saved.weights.normalizer, variables)), other.name
    else:
        base, name = _own_base(playback)
    whole = "episode_length" in opened.given
    # By the files' names, since the record goes into the export.
    envs: dict[str, Env] = {Path(x).name: in_scene(opened, playback, x) for x in scenes}
    return compare(playback, base, envs, whole_episodes=whole) | {"base": name}


def keep(saved: SavedPolicy, record: dict[str, Any]) -> None:
    """Writes a check into the policy's checkpoint, and into the summary if that is of its step."""
    assert saved.run
    try:
        write_check(saved, record)
        summary = Records(saved.run).summary
        # An earlier release's summary stays as it is, so that the release still opens it.
        is_current = summary.get("format_version") == FORMAT_VERSION
        if is_current and summary.get("env_steps") == saved.step:
            with RunFolder(saved.run, new=False) as folder:
                folder.write_summary(summary | {"check": record})
    except (RunError, UsageError) as error:
        warn(f"the verdict is not kept: {error}")


def _own_base(playback: Playback) -> tuple[Candidate, str]:
    remedy = "Name the policy to compare it with, by `against`"
    try:
        base = base_of(playback.saved, playback.variables)
    except UsageError as error:
        raise UsageError(f"the policy's base can't be had: {error}. {remedy}") from None
    if not base:
        raise UsageError(f"the policy started from no other. {remedy}")
    return Candidate(playback.networks, (base.normalizer, base.policy)), base.origin
