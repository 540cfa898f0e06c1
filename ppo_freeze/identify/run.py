"""From a log and a robot to the fitted values, and to the shifts that stand for them."""

import dataclasses
import math
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from ppo_freeze.bc.columns import listing
from ppo_freeze.config.commands import Logged
from ppo_freeze.errors import UsageError, warn
from ppo_freeze.identify import faults
from ppo_freeze.identify.fit import fit
from ppo_freeze.identify.log import Log, read_log
from ppo_freeze.identify.pieces import Piece, cut, gaps_of
from ppo_freeze.identify.plot import draw_fit
from ppo_freeze.identify.ranges import Ranges, ranges_of
from ppo_freeze.identify.replay import FIELDS, Replay
from ppo_freeze.identify.rig import Rig
from ppo_freeze.sim.legged.robot import Robot
from ppo_freeze.sim.shifts.kinds import JOINTS
from ppo_freeze.sim.shifts.value import Shift

_PLAIN_NAME = re.compile(r"[A-Za-z_][\w./-]*")  # which a shift can't take for anything else


class Estimate(NamedTuple):
    """A fitted value, the range that the log allows, and what the model had."""

    best: float
    low: float
    high: float
    before: float


@dataclasses.dataclass(frozen=True)
class Findings:
    """What a log says of a robot. Errors are root mean squares, on the pieces that are held out."""

    joints: dict[str, dict[str, Estimate]]
    latency: Estimate
    error_before: float
    error_after: float
    shifts: list[Shift]
    facts: dict[str, str]  # what was made of the log
    notes: list[str]  # what it leaves open


def identify(robot: Robot, logged: Logged) -> tuple[Findings, Figure]:
    """Returns what the log says, and a plot of it."""
    rig = Rig(robot, logged)
    path = Path(logged.log).expanduser()
    try:
        log = read_log(path, rig.spellings(), rig.moved, logged.joints, rig.wheels)
        faults.check_times(log)
        faults.check_angles(log, rig)
        pieces, held_out = cut(log)
        faults.check_gyro(log, pieces)
        replay = Replay(rig, log, faults.moving_joints(log, pieces))
        best = fit(replay, pieces)
        doubts = faults.check_fit(replay, pieces, best)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    if still := [name for name in rig.moved if name not in replay.fitted]:
        doubts.append(f"The log has no motion of {listing(still)}, so the model's values stay")
        warn(doubts[-1])

    ranges = ranges_of(best, rig.model.opt.timestep)
    *by_joint, latency = map(_estimate, best.values, ranges.low, ranges.high, replay.own)
    joints: dict[str, dict[str, Estimate]] = {name: {} for name in replay.fitted}
    for index, estimate in enumerate(by_joint):
        kind, joint = divmod(index, len(joints))
        joints[replay.fitted[joint]][list(FIELDS)[kind]] = estimate
    errors = replay.errors(np.stack([replay.own, best.values]), held_out)
    before, after = np.sqrt(np.mean(errors**2, axis=(1, 2))).tolist()
    facts = {"log": f"{path}: {_log_in_words(log, pieces, held_out)}"}
    facts |= _gains_in_words(rig, logged, replay.fitted)
    facts["gyro"] = listing(log.gyro) if log.gyro else "none, so a swaying base can go unnoticed"
    if log.order:
        facts["order"] = ", ".join(log.order)
    notes = [f"{doubt}." for doubt in doubts] + _notes(ranges, replay.fitted)
    if rig.wheels:
        notes.append(f"Wheels are not fitted, and keep the model's values: {listing(rig.wheels)}.")
    if logged.kd is None:
        notes.append("The kd is the robot's file's. If the log's was higher, damping is too high.")
    findings = Findings(joints, latency, before, after, _shifts(rig, joints, latency), facts, notes)
    return findings, draw_fit(replay, held_out, errors)


def _estimate(best: float, low: float, high: float, before: float) -> Estimate:
    """Rounds a range outward, to the second digit of its width."""
    digits = 1 - math.floor(math.log10(high - low))
    low, high = math.floor(low * 10**digits), math.ceil(high * 10**digits)
    return Estimate(round(float(best), digits), low / 10**digits, high / 10**digits, float(before))


def _shifts(rig: Rig, joints: dict[str, dict[str, Estimate]], latency: Estimate) -> list[Shift]:
    shifts = []
    if latency.high >= rig.model.opt.timestep / 2:
        shifts.append(Shift("latency", "", (latency.low, latency.high)))
    for kind in FIELDS:
        for name, values in joints.items():
            is_plain = _PLAIN_NAME.fullmatch(name)
            target = name if is_plain else str(JOINTS.names(rig.model).index(name))
            shifts.append(Shift(kind, target, (values[kind].low, values[kind].high)))
    return shifts


def _log_in_words(log: Log, pieces: list[Piece], held_out: list[Piece]) -> str:
    words = f"{len(log.times):,} rows in {log.times[-1]:.1f} s"
    if log.dropped:
        words += f", and {log.dropped:,} that lack a value or repeat a time"
    if gaps := len(gaps_of(log)):
        words += f", with {gaps:,} {'gap' if gaps == 1 else 'gaps'}"
    used = [sum(np.ptp(log.times[x.rows]) for x in part) for part in (pieces, held_out)]
    return f"{words}; {used[0]:.1f} s fitted, {used[1]:.1f} s held out"


def _gains_in_words(rig: Rig, logged: Logged, joints: list[str]) -> dict[str, str]:
    """Not every wrong gain shows in a log, so the user is told which were taken."""
    facts = {}
    for name, gains, given in ("kp", rig.kp, logged.kp), ("kd", rig.kd, logged.kd):
        values = sorted({gains[joint] for joint in joints})
        facts[name] = ", ".join(f"{value:g}" for value in values)
        if given is None:
            facts[name] += f", as in the robot's file. If the log had another, give `{name}`"
    return facts


def _notes(ranges: Ranges, joints: list[str]) -> list[str]:
    notes = []
    if ranges.alike:
        pairs = "; ".join(f"{first} and {second}" for first, second in ranges.alike)
        notes.append(f"The log can't tell these apart, so their ranges are wide: {pairs}.")
    for kind, wide in zip(FIELDS, np.split(ranges.wide[:-1], len(FIELDS)), strict=True):
        if wide.any() and not any(kind in pair for pair in ranges.alike):
            names = listing(np.array(joints)[wide])
            notes.append(f"The log says little of the {kind} of {names}.")
    if ranges.wide[-1] and not any("latency" in pair for pair in ranges.alike):
        notes.append("The log says little of the latency.")
    if notes:
        notes.append("Larger and faster motion, at a lower kd, narrows the ranges.")
    return notes
