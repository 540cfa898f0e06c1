"""`identify_robot`: the command `identify`."""

import dataclasses
import io
import shlex
from pathlib import Path
from typing import Any

import tomli_w

from ppo_freeze.api.command import FileResult, command
from ppo_freeze.config import references
from ppo_freeze.config.commands import Identifying, Logged
from ppo_freeze.console import Console, as_written
from ppo_freeze.errors import UsageError
from ppo_freeze.identify.replay import FIELDS
from ppo_freeze.identify.run import Estimate, Findings, identify
from ppo_freeze.params.tree import BASE_MODULES
from ppo_freeze.report.plots import missing_glyphs_ignored, printable
from ppo_freeze.resolve.envs import policy_of
from ppo_freeze.sim.source import EnvSource, source_of
from ppo_freeze.sim.wrappers import core_of
from ppo_freeze.store.files import check_destination, write_whole


@dataclasses.dataclass(frozen=True, repr=False)
class Identification(FileResult, Findings):
    """A robot's fitted values. Each has its `best`, `low` and `high`, and the model's `before`.

    Attributes:
        path: the config file.
        plot: the picture of the log and its replays.
        joints: by joint, its `damping`, `armature` and `joint_friction`.
        latency: in seconds.
        error_before, error_after: of a replay on the held-out part of the log, in radians.
    """

    path: Path
    plot: Path
    has_base: bool

    @property
    def pictures(self) -> list[Path]:
        return [self.plot]

    def show(self, console: Console) -> None:
        console.facts({name: as_written(words) for name, words in self.facts.items()})
        rows = [[name, *map(_in_words, x.values())] for name, x in self.joints.items()]
        console.table(["", *FIELDS], rows, numbers=None)
        base = "" if self.has_base else f" --base POLICY --freeze {','.join(BASE_MODULES)}"
        console.facts(
            {
                "latency": f"{_in_words(self.latency, 1e3)} ms",
                "held-out error": _errors_in_words(self),
                "plot": str(self.plot),
                "next": f"ppo-freeze train --config {shlex.quote(str(self.path))}{base}",
            }
        )
        for note in self.notes:
            console.say(note)


@command
def identify_robot(log: Any, **options: Any) -> Identification:
    """Fits a robot's joints and latency to a log of it, as `ppo-freeze identify` does.

    It writes a config file, which `finetune` takes as `config` to repair a policy for that robot.

    The result has that `path`, the `plot`, `error_before` and `error_after`, and a `best`, `low`
    and `high` for `latency` and for each of `joints[name]["damping"]` and the like.

    **Columns** may be spelt in any letter case and punctuation, with the joint first or last, and
    with or without `_joint`. Other columns are ignored. These names are also read:

    - For the time: `t`, `timestamp`, and `time_ms`, `time_us` or `time_ns` in those units.
    - For a position: `q`, `pos` and `dof_pos`.
    - For a target: `q_des`, `des_dof_pos`, `cmd_pos` and `ctrl`.
    - For the gyro: `gyroscope[0]`, `base_ang_vel_0`, and `gyro_x (deg/s)` in that unit.

    An npz file may instead have `time`, `position` and `target` with a row for each time, and
    `joints` with their names. Times may be uneven, and rows with an empty cell are left out. After
    a gap of over 25 ms and 3.5 usual steps, the replay starts again.

    **Refused** are degrees, a missing joint, a position far outside its range, under 4 s of usable
    log, no motion, a latency past 0.2 s and a moving base. So is a `kp` that the limbs' weight and
    inertia show to be over 15% off at the median joint or 50% at any, and a `kd` so high that the
    damping would be negative. So is a fit whose error stays over a quarter of the distance between
    targets and positions. A joint that stays still keeps the model's values, with a warning.

    **The fit** cuts the log into pieces of up to 1.5 s, uses at most 24, and holds out every
    fourth. Each is replayed in C MuJoCo, on the model and at the time step that training uses, and
    least squares finds the values. A range is 3.5 standard deviations of the linearized fit on each
    side, and what half a physics step of latency would change. Under an implicit integrator `kd`
    acts as a little inertia, so the armature comes out lower by up to the time step times `kd`.
    """
    logged, identifying = Logged.pick({"log": log, **options}), Identifying.pick(options)
    path, plot = _destinations(identifying)
    base = {}
    if identifying.base:
        policy = references.path.anchored(identifying.base, Path())
        if not Path(policy).exists():
            raise UsageError(f"`base`: there is no {identifying.base}")
        base = {"base": policy, "freeze": list(BASE_MODULES)}
    assert identifying.env
    env = EnvSource(identifying.env, args=identifying.env_args or {}).make()
    source = source_of(env)
    if not source:
        raise UsageError("`env_args`: a config file can hold only numbers, text, lists and tables")
    has_base = bool(base or policy_of(source.name, source.args))

    findings, figure = identify(core_of(env).robot, logged)
    image = io.BytesIO()
    with missing_glyphs_ignored():
        figure.savefig(image, format=plot.suffix[1:].lower(), dpi=100)
    write_whole(path, _config(findings, source, base).encode())
    write_whole(plot, image.getvalue())
    return Identification(**vars(findings), path=path, plot=plot, has_base=has_base)


def _destinations(identifying: Identifying) -> tuple[Path, Path]:
    path = Path(identifying.out).expanduser()
    if path.suffix.lower() != ".toml":
        raise UsageError(f"`out`: expected a name that ends in .toml, got {identifying.out!r}")
    plot = Path(identifying.plot).expanduser() if identifying.plot else path.with_suffix(".png")
    if plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError(f"`plot`: expected a name that ends in .png, .svg or .pdf, got {plot}")
    check_destination(path, "out")
    check_destination(plot, "plot")
    return path, plot


def _config(findings: Findings, source: EnvSource, base: dict[str, Any]) -> str:
    """Returns the config file's text. Its paths are absolute, and each shift has a line."""
    comments = [f"From `ppo-freeze identify`. Held-out error: {_errors_in_words(findings)}."]
    comments += [f"{name}: {words}" for name, words in findings.facts.items()]
    comments += findings.notes
    values = {"env": source.name, **base, "env_shift": ",\n".join(map(str, findings.shifts))}
    if source.args:
        values["env_args"] = source.args
    head = "".join(f"# {printable(comment)}\n" for comment in comments)
    return head + tomli_w.dumps(values, multiline_strings=True)


def _in_words(estimate: Estimate, factor: float = 1) -> str:
    return "{:g} ({:g} to {:g})".format(*(factor * x for x in estimate[:3]))


def _errors_in_words(findings: Findings) -> str:
    before, after = 1e3 * findings.error_before, 1e3 * findings.error_after
    change = f"{1 - after / before:.0%} less" if after < before else "no less"
    return f"{before:.3g} mrad before, {after:.3g} after, which is {change}"
