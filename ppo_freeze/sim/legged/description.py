"""What a robot's TOML file says: each key, with its default and the kind of value that it takes."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import numpy as np

from ppo_freeze.config import kinds
from ppo_freeze.config.kinds import Kind, choice, integer, real
from ppo_freeze.config.options import Options, option, options_of
from ppo_freeze.errors import UsageError, unknown

Range = tuple[float, float]
Each = float | tuple[float, ...] | dict[str, float]  # for all, in order, or by name
Clip = float | tuple[Range, ...]  # a size for all joints, or a range for each

any_number = real(-math.inf)
positive = real(above=True)
names = kinds.listed(kinds.text)
Section = TypeVar("Section", bound=Options)
ACTION_SCALE = 0.25
MOST_HISTORY, MOST_TERMS, MOST_DECIMATION = 100, 100, 1000


def interval(number: Kind = any_number) -> Kind:
    """Returns a reader of `[LOW, HIGH]`, of `LOW..HIGH`, or of one number for both."""

    def convert(value: Any) -> Range:
        given = value.split("..") if isinstance(value, str) else value
        if not isinstance(given, list | tuple):
            given = [given]
        ends = [number(x) for x in given]
        if len(ends) not in (1, 2) or ends[0] > ends[-1]:
            raise UsageError(f"expected [LOW, HIGH] or one number, got {kinds.shown(value)}")
        return ends[0], ends[-1]

    return convert


def each(number: Kind) -> Kind:
    """Returns a reader of one number, a list of them, or a table of them by name."""

    def convert(value: Any) -> Each:
        if isinstance(value, Mapping):
            return kinds.table(number)(value)
        return kinds.listed(number)(value) if isinstance(value, list | tuple) else number(value)

    return convert


def _clip(value: Any) -> Clip:
    if not isinstance(value, list | tuple):
        return positive(value)
    if not all(isinstance(each, list | tuple) for each in value):
        raise UsageError("expected one number, or a [LOW, HIGH] for each joint")
    return kinds.listed(interval())(value)


def _ends(value: Any) -> Range:
    """Reads `[LOW, HIGH]`, or one size for both directions."""
    if isinstance(value, list | tuple):
        return interval()(value)
    return -positive(value), positive(value)


def _joint(value: Any) -> str | int:
    """Reads a joint's name, a glob, or the number of the joint's actuator."""
    return integer(0)(value) if isinstance(value, int) else kinds.text(value)


def matching(key: str, what: str, patterns: Sequence[str], known: Sequence[str]) -> list[str]:
    """Returns the names that each name or glob matches, in the patterns' order."""
    found: list[str] = []
    for pattern in patterns:
        hits = [pattern] if pattern in known else [x for x in known if fnmatchcase(x, pattern)]
        if not hits:
            raise UsageError(f"{key}: {unknown(what, pattern, dict.fromkeys(known))}")
        found += hits
    return found


def spread(
    key: str, value: Each | None, listed: Sequence[str], defaults: Mapping[str, float]
) -> dict[str, float]:
    """Returns `defaults`, which has all the joints, with what `value` says of them.

    A number or a list is for the `listed` joints. In a table, later entries win.
    """
    result = dict(defaults)
    if isinstance(value, dict):
        for pattern, number in value.items():
            result |= dict.fromkeys(matching(key, "joint", [pattern], list(defaults)), number)
    elif value is not None:
        result |= zip(listed, sized(key, value, len(listed)).tolist(), strict=True)
    return result


def sized(key: str, value: float | Sequence[float], size: int) -> np.ndarray:
    """Returns a list of that size as an array, or one number as many times."""
    if isinstance(value, Sequence) and len(value) != size:
        raise UsageError(f"{key}: expected one number or a list of {size}, got {len(value)}")
    return np.full(size, value, float)


def _section(kind: type[Section], table: Any, prefix: str) -> Section:
    """Returns a table as a section. A message names the key with `prefix` in front."""
    if not isinstance(table, Mapping):
        raise UsageError(f"{prefix.rstrip('.: ')}: expected a table, got {kinds.shown(table)}")
    _check_keys(table, list(options_of([kind])), prefix)
    try:
        return kind(**table)
    except UsageError as error:
        raise UsageError(prefix + str(error).replace("`", "", 2)) from None


def _check_keys(table: Mapping[str, Any], choices: list[str], prefix: str) -> None:
    wrong = table.keys() - set(choices)
    if wrong:
        key = min(wrong)
        raise UsageError(f"{prefix}{key}: {_unknown_key(key, choices)}")


def _unknown_key(key: str, choices: list[str]) -> str:
    homes = [f"under [{name}]" for name, kind in _SECTIONS.items() if key in options_of([kind])]
    if key in options_of([Robot]):
        homes.append("at the top, before any [section]")
    return f"this key belongs {' or '.join(homes)}" if homes else unknown("key", key, choices)


def _numbers(value: Any) -> float | tuple[float, ...]:
    if isinstance(value, list | tuple):
        return kinds.listed(any_number)(value)
    return any_number(value)


@dataclasses.dataclass(frozen=True)
class Robot(Options):
    """The keys at the top of the file."""

    model: str | None = option(None, kinds.text, "the MJCF file, relative to this file")
    policy: str | None = option(None, kinds.text, "the policy's file, which becomes the base")
    feet: tuple[str, ...] = option((), names, "a body or a geom for each foot")


@dataclasses.dataclass(frozen=True)
class Joints(Options):
    """The joints that the policy moves, and their PD law. What isn't set is the model's."""

    names: tuple[str | int, ...] = option(
        (), kinds.listed(_joint), "the policy's joints in its order, by name or by actuator number"
    )
    wheels: tuple[str | int, ...] = option(
        (), kinds.listed(_joint), "the joints that get a target velocity, and have no kp"
    )
    home: Each | None = option(None, each(any_number), "the pose for an action of zero")
    kp: Each | None = option(None, each(real()), "each servo's stiffness")
    kd: Each | None = option(None, each(real()), "each servo's damping")
    torque_limit: Each | None = option(
        None, each(positive), "the largest torque, which replaces the model's limits"
    )
    armature: Each | None = option(None, each(real()), "the inertia of each motor's rotor")
    action_scale: Each = option(ACTION_SCALE, each(any_number), "radians for an action of one")
    action_clip: Clip | None = option(
        None, _clip, "the limits of the actions: one size, or a range for each joint"
    )
    action_filter: float = option(
        0.0,
        real(0, 0.999),
        "the servos get this share of their last action, and the rest of the new one",
    )
    relative_to: str = option("home", choice("home", "position"), "what an action is added to")
    target_clip: Clip | None = option(None, _clip, "the limits of the targets, likewise")


@dataclasses.dataclass(frozen=True)
class Physics(Options):
    """The time steps, and what is given up for speed."""

    timestep: float | None = option(None, real(1e-5, 0.1), "seconds; by default the model's")
    decimation: int | None = option(
        None, integer(1, MOST_DECIMATION), "physics steps for each action"
    )
    period: float | None = option(
        None,
        real(1e-4, 1),
        "seconds between actions; the model's time step is shortened to divide it",
    )
    contacts: str = option("feet", choice("feet", "model"), "which contacts are kept")
    meshes: str = option(
        "spheres", choice("spheres", "model"), "what collides, of a mesh foot with a flat sole"
    )
    solver: str = option("fast", choice("fast", "model"), "whose solver settings are used")
    iterations: int | None = option(None, integer(1, 1000), "the most that the solver takes")


@dataclasses.dataclass(frozen=True)
class Term(Options):
    """One part of the observation."""

    name: str = option("?", kinds.text, "what is observed")
    scale: float | tuple[float, ...] = option(1.0, _numbers, "a factor, or one for each entry")
    noise: float = option(0.0, real(), "the largest size of uniform noise, before scaling")
    history: int | None = option(
        None,
        integer(1, MOST_HISTORY),
        "how many steps of this term are seen, if not `observation.history`",
    )
    entries: tuple[int, ...] = option(
        (), kinds.listed(integer(0)), "which of the term's numbers are seen, if not all"
    )
    offset: float | tuple[float, ...] | None = option(None, _numbers, "added before the noise")
    clip: Range | None = option(None, _ends, "limits before scaling")
    scaled_clip: Range | None = option(None, _ends, "limits after scaling")

    def settings(self) -> dict[str, Any]:
        """Returns its keys, but for the rarer ones that are not set."""
        usual = "name", "scale", "noise", "history"
        return {key: x for key, x in vars(self).items() if key in usual or x not in (None, ())}


def _term(value: Any) -> Term:
    table = {"name": value} if isinstance(value, str) else value
    if not isinstance(table, Mapping) or "name" not in table:
        raise UsageError(f"expected a name, or a table with a name, got {kinds.shown(value)}")
    return _section(Term, table, f"{table['name']}.")


_TERMS = "angular_velocity,gravity,command,joint_positions,joint_velocities,last_action,clock"


@dataclasses.dataclass(frozen=True)
class Observation(Options):
    """What the policy sees."""

    terms: tuple[Term, ...] = option(
        _TERMS, kinds.listed(_term), "names or tables, in the policy's order"
    )
    size: int | None = option(None, integer(), "the width that the terms must add up to")
    noise: float = option(1.0, real(), "a factor on each term's noise")
    history: int = option(1, integer(1, MOST_HISTORY), "how many steps are seen")
    order: str = option(
        "oldest_first", choice("oldest_first", "newest_first"), "the order of the history"
    )
    layout: str = option(
        "by_step",
        choice("by_step", "by_term"),
        "whether each step or each term's history is kept together",
    )
    start: str = option(
        "repeated", choice("repeated", "zeros"), "what the history holds before the first step"
    )
    clip: float | None = option(None, positive, "the largest size of an entry, after scaling")
    imu: str | None = option(
        None, kinds.text, "the body or site whose rotation the policy sees, if not the base"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.terms) > MOST_TERMS:
            raise UsageError(f"`terms`: {len(self.terms):,} are past the limit of {MOST_TERMS}")


@dataclasses.dataclass(frozen=True)
class Commands(Options):
    """The velocities that the robot is told to follow, in its base's frame."""

    forward: Range = option((-1, 1), interval(), "m/s")
    sideways: Range = option((-0.5, 0.5), interval(), "m/s, to the left")
    turn: Range = option((-1, 1), interval(), "rad/s, to the left")
    seconds: float = option(5.0, positive, "between new commands")
    standing: float = option(0.0, real(0, 1), "the share of commands that are zero")


@dataclasses.dataclass(frozen=True)
class Gait(Options):
    """The clock, and when each foot should be in the air."""

    period: float = option(0.5, positive, "of the clock, in seconds")
    phases: tuple[float, ...] = option(
        (), kinds.listed(real(0, 1)), "each foot's lead on the clock, as a share of the period"
    )
    stance: float = option(0.55, real(0, 0.99), "the share of the period on the ground")
    lift: float | None = option(None, positive, "a swinging foot's height, in metres")
    rest: float = option(0.0, real(), "the size of command below which the clock stops")
    rest_phase: float | None = option(
        None,
        real(0, 1),
        "the share of the period that a stopped clock shows; by default it gives zeros",
    )


@dataclasses.dataclass(frozen=True)
class Rewards(Options):
    """Each term's weight. `rewards.py` has the terms."""

    velocity: float = option(2.0, any_number, "following the forward and sideways command")
    turn: float = option(1.0, any_number, "following the command to turn")
    alive: float = option(0.5, any_number, "not having fallen")
    gait: float | None = option(None, any_number, "feet at the heights that the clock asks for")
    air_time: float | None = option(None, any_number, "long steps")
    vertical_velocity: float = option(-1.0, any_number, "bouncing")
    rocking: float = option(-0.05, any_number, "rolling and pitching")
    tilt: float = option(-5.0, any_number, "leaning")
    height: float = option(-10.0, any_number, "crouching or stretching")
    pose: float = option(-0.2, any_number, "being far from home")
    joint_limits: float = option(-5.0, any_number, "being near a joint's limit")
    joint_velocity: float = option(0.0, any_number, "fast joints")
    torque: float = option(-0.0001, any_number, "effort")
    action_rate: float = option(-0.01, any_number, "jerky actions")
    slip: float = option(-0.1, any_number, "sliding feet")
    velocity_width: float = option(0.4, positive, "the error, in m/s, that earns 1/e")
    turn_width: float = option(0.5, positive, "the error, in rad/s, that earns 1/e")
    own: dict[str, float] | None = option(
        None, kinds.table(any_number), "your own rewards: a weight for each file.py:function"
    )


@dataclasses.dataclass(frozen=True)
class Termination(Options):
    """What counts as a fall."""

    tilt: float = option(1.0, positive, "radians from upright")
    height: float | None = option(None, real(), "of the base; by default half of that at home")
    touching: tuple[str, ...] | None = option(
        None,
        names,
        "bodies or geoms that must stay off the floor; on a level plane, by default the base",
    )


@dataclasses.dataclass(frozen=True)
class Start(Options):
    """How an episode's start differs from standing at home."""

    joints: float = option(0.1, real(), "radians at most, for each joint")
    velocity: float = option(0.0, real(), "m/s at most, forward and sideways")
    anywhere: bool = option(
        True,
        kinds.switch,
        "on uneven ground, start at its obstacles and not where the model has the robot",
    )


@dataclasses.dataclass(frozen=True)
class Pushes(Options):
    """Sudden changes of the base's velocity."""

    velocity: float = option(0.0, real(), "m/s at most, along each axis of the floor")
    seconds: float = option(5.0, positive, "between pushes, on average")


@dataclasses.dataclass(frozen=True)
class Randomization(Options):
    """What is drawn for each episode."""

    friction: Range | None = option(None, interval(positive), "a factor on all friction")
    payload: Range | None = option(None, interval(), "kilograms added to the base")
    strength: Range | None = option(None, interval(real()), "a factor for each actuator")


@dataclasses.dataclass(frozen=True)
class Description:
    """The whole file."""

    robot: Robot
    joints: Joints
    physics: Physics
    observation: Observation
    commands: Commands
    gait: Gait
    rewards: Rewards
    termination: Termination
    start: Start
    pushes: Pushes
    randomization: Randomization
    given: frozenset[str]  # the keys that were set in sections, as `gait.period`

    @property
    def widest_scale(self) -> float:
        """The most radians that an action of one stands for, at any joint."""
        scale = self.joints.action_scale
        scales = list(scale.values()) if isinstance(scale, dict) else scale
        joints = self.joints
        if isinstance(scale, tuple) and len(scale) == len(joints.names):  # a wheel's is in rad/s
            scales = [
                x for x, name in zip(scale, joints.names, strict=True) if name not in joints.wheels
            ]
        return float(np.max(np.abs(scales), initial=0)) or ACTION_SCALE

    @property
    def functions(self) -> list[str]:
        """The user's own terms and rewards, each as `file.py:function`."""
        terms = [term.name for term in self.observation.terms if ":" in term.name]
        return [*terms, *(self.rewards.own or ())]

    def settings(self) -> dict[str, Any]:
        """Returns each key's value in plain types, but for the model's and the policy's paths."""
        values: dict[str, Any] = {"feet": self.robot.feet}
        for name in _SECTIONS:
            values |= {f"{name}.{k}": x for k, x in dataclasses.asdict(getattr(self, name)).items()}
        return values | {"observation.terms": [term.settings() for term in self.observation.terms]}

    def refuse_given(self, keys: str, reason: str) -> None:
        """Refuses any of `keys`, which are separated by spaces, since it could have no effect."""
        for key in sorted(keys.split()):
            if key in self.given:
                raise UsageError(f"{key} has no effect, since {reason}")


_SECTIONS: dict[str, Any] = {
    field.name: field.type for field in dataclasses.fields(Description)[1:-1]
}


def overridden(table: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a file's table under `overrides`, which have names such as `commands.forward`."""
    table = dict(table)
    for name, value in overrides.items():
        section, dot, key = name.partition(".")
        if dot:
            value = {key: value}
        if isinstance(table.get(section), dict) and isinstance(value, Mapping):
            value = {**table[section], **value}
        table[section] = value
    return table


def describe(table: Mapping[str, Any], overrides: Mapping[str, Any]) -> Description:
    """Returns a file's table under the `overrides`, checked."""
    table = overridden(table, overrides)
    top = list(options_of([Robot]))
    _check_keys(table, [*top, *_SECTIONS], "")
    sections = {k: _section(kind, table.get(k, {}), f"{k}.") for k, kind in _SECTIONS.items()}
    given = frozenset(f"{name}.{key}" for name in _SECTIONS for key in table.get(name, ()))
    robot = _section(Robot, {key: table[key] for key in top if key in table}, "")
    return Description(robot, **sections, given=given)
