"""From an MJCF file and a description to the model that the env steps, and where its parts are."""

import dataclasses
from pathlib import Path

import mujoco
import numpy as np

from ppo_freeze.errors import UsageError
from ppo_freeze.sim.legged import anatomy, servos, simplify
from ppo_freeze.sim.legged.description import Description
from ppo_freeze.sim.legged.outlines import Outline, Shape, outline_of
from ppo_freeze.sim.legged.values import spread

_ACTIONS_A_SECOND = 50


@dataclasses.dataclass(frozen=True)
class Robot:
    """A model, and the indices that the env needs. Arrays by joint are in the policy's order."""

    model: mujoco.MjModel
    changes: list[str]  # how it differs from the file's
    decimation: int
    base: int
    base_qpos: int  # where the free joint's numbers begin
    base_qvel: int
    floor: float  # its z
    standing: np.ndarray  # the whole qpos at home, with the feet on the floor
    qpos: np.ndarray  # by joint, as are the next four
    qvel: np.ndarray
    actuators: np.ndarray
    action_scale: np.ndarray
    ranges: np.ndarray
    feet: dict[str, Outline]
    footprint: np.ndarray  # [foot, 2], where they are at home
    fragile: Outline | None  # what must not touch the floor

    @property
    def dt(self) -> float:
        return float(self.model.opt.timestep * self.decimation)

    @property
    def home(self) -> np.ndarray:
        return self.standing[self.qpos]

    @property
    def height(self) -> float:
        """The base's, at home."""
        return float(self.standing[self.base_qpos + 2] - self.floor)


def build_robot(path: Path, description: Description) -> Robot:
    spec, original, changes = _opened(path)
    joints, physics = description.joints, description.physics
    free, names = anatomy.free_joint(original), servos.policy_joints(original, joints)
    base, base_qpos = int(original.jnt_bodyid[free]), int(original.jnt_qposadr[free])
    data = _at_home(original, description, names)
    floor, feet = anatomy.floor_of(original, data), _feet(original, data, base, description)
    for name, geoms in feet.items():
        if not any(simplify.reaches_floor(original, geom, floor) for geom in geoms):
            raise UsageError(f"feet: in the model, {name!r} doesn't collide with the floor")
    outlines = {name: outline_of(original, geoms) for name, geoms in feet.items()}
    standing, level = data.qpos.copy(), float(data.geom_xpos[floor, 2])
    standing[base_qpos + 2] += level - min(foot.bottom(data) for foot in outlines.values())
    soles = sorted({geom for geoms in feet.values() for geom in geoms})
    fragile = _fragile(original, base, soles, description)

    if physics.contacts == "feet":
        changes += simplify.keep_feet(spec, original, soles, floor)
    changes += servos.install_servos(spec, original, joints, names)
    changes += simplify.set_options(spec, physics)
    # MJX lacks some sensors, and a key's sizes may be off.
    for unused in (*spec.sensors, *spec.keys):
        spec.delete(unused)
    model = spec.compile()
    if physics.solver == "fast":
        changes += simplify.damp_by_armature(model)

    ids, actuators = [model.joint(name).id for name in names], servos.actuators_of(model)
    scales = spread("joints.action_scale", joints.action_scale, names, dict.fromkeys(names, 0.25))
    return Robot(
        model=model,
        changes=changes,
        decimation=physics.decimation or max(round(1 / _ACTIONS_A_SECOND / model.opt.timestep), 1),
        base=base,
        base_qpos=base_qpos,
        base_qvel=int(model.jnt_dofadr[free]),
        floor=level,
        standing=standing,
        qpos=model.jnt_qposadr[ids],
        qvel=model.jnt_dofadr[ids],
        actuators=np.array([actuators[name] for name in names]),
        action_scale=np.array([scales[name] for name in names]),
        ranges=np.where(model.jnt_limited[ids, None], model.jnt_range[ids], [-np.inf, np.inf]),
        feet=outlines,
        footprint=np.array([foot.places(data)[:, :2].mean(axis=0) for foot in outlines.values()]),
        fragile=fragile,
    )


def _opened(path: Path) -> tuple[mujoco.MjSpec, mujoco.MjModel, list[str]]:
    """Returns the file with a floor, as a spec and compiled, and a note if it had no floor."""
    if not path.is_file():
        raise UsageError(f"model: there is no file {path}")
    try:
        spec = mujoco.MjSpec.from_file(str(path))
        spec.compiler.discardvisual = False  # or geoms that stop colliding would go
        for number, joint in enumerate(spec.joints):
            joint.name = joint.name or f"joint_{number}"
        model = spec.compile()
        if anatomy.colliding(model, moving=False):
            return spec, model, []
        floor = spec.worldbody.add_geom(type=Shape.mjGEOM_PLANE, size=(0, 0, 0.05))
        floor.contype, floor.conaffinity, floor.condim = 2**31 - 1, 2**31 - 1, 3
        return spec, spec.compile(), ["a floor added"]
    except ValueError as error:
        cause = " ".join(str(error).split())
        raise UsageError(f"model: MuJoCo cannot load {path}: {cause:.300}") from None


def _at_home(model: mujoco.MjModel, description: Description, names: list[str]) -> mujoco.MjData:
    """Returns the robot upright in its home pose. The model's keyframe has what the file lacks."""
    data, keys = mujoco.MjData(model), [model.key(i).name for i in range(model.nkey)]
    if keys:
        data.qpos = model.key_qpos[keys.index("home") if "home" in keys else 0]
    defaults = {name: data.joint(name).qpos[0] for name in anatomy.movable_joints(model)}
    for name, angle in spread("joints.home", description.joints.home, names, defaults).items():
        data.joint(name).qpos = angle
    data.joint(anatomy.free_joint(model)).qpos[3:] = 1, 0, 0, 0
    mujoco.mj_kinematics(model, data)
    return data


def _feet(
    model: mujoco.MjModel, data: mujoco.MjData, base: int, description: Description
) -> dict[str, list[int]]:
    if description.robot.feet:
        return anatomy.geoms_of(model, "feet", description.robot.feet)
    return anatomy.lowest_parts(model, data, base)


def _fragile(
    model: mujoco.MjModel, base: int, soles: list[int], description: Description
) -> Outline | None:
    geoms = [i for i in anatomy.colliding(model, moving=True) if model.geom_bodyid[i] == base]
    if (patterns := description.termination.touching) is not None:
        named = anatomy.geoms_of(model, "termination.touching", patterns)
        geoms = [geom for each in named.values() for geom in each]
    geoms = sorted(set(geoms).difference(soles))
    return outline_of(model, geoms) if geoms else None
