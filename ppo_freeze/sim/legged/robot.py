"""From an MJCF file and a description to the model that the env steps, and where its parts are."""

import dataclasses
import math
from pathlib import Path

import mujoco
import numpy as np

from ppo_freeze._compat import model_field
from ppo_freeze.errors import UsageError
from ppo_freeze.sim.legged import home, parts, servos, simplify
from ppo_freeze.sim.legged.description import (
    ACTION_SCALE,
    MOST_DECIMATION,
    Description,
    Physics,
    spread,
)
from ppo_freeze.sim.legged.geometry import Outline, Shape, floor_margins, outline_of
from ppo_freeze.sim.legged.ground import Ground
from ppo_freeze.sim.legged.soles import fit_spheres

_DIAGNOSTICS = int(mujoco.mjtEnableBit.mjENBL_ENERGY) | int(mujoco.mjtEnableBit.mjENBL_FWDINV)
_ACTIONS_A_SECOND, _LONGEST_ACTION = 50, 1.0  # by default; seconds
# MJX loads these and then steps as if they were zero: each field's element, and its attribute.
_IGNORED_BY_MJX = {
    "actuator_delay": ("actuator", "delay"),
    "actuator_dampingpoly": ("actuator", "nonlinear damping"),
    "dof_dampingpoly": ("joint", "nonlinear damping"),
    "jnt_stiffnesspoly": ("joint", "nonlinear stiffness"),
    "tendon_dampingpoly": ("tendon", "nonlinear damping"),
    "tendon_stiffnesspoly": ("tendon", "nonlinear stiffness"),
    "geom_adhesion": ("geom", "adhesion"),
    "pair_adhesion": ("pair", "adhesion"),
    "geom_surfacevel": ("geom", "surface velocity"),
}
_TRIAL_STEPS = 200
_BLOWN_UP = 1e3  # rad/s or m/s


@dataclasses.dataclass(frozen=True)
class Robot:
    """A model, and the indices that the env needs. Arrays by joint are in the policy's order."""

    model: mujoco.MjModel
    changes: list[str]  # how it differs from the file's
    has_spheres: bool  # in place of its feet's meshes
    added_armature: np.ndarray  # the time step times the damping that is integrated implicitly
    damping_in_armature: bool  # whether that is so for the joints' own
    kd_in_armature: bool  # and for the servos' kd
    decimation: int
    trunk: int  # the base, or the body that has its mass
    offset: np.ndarray  # from the free joint to the point whose height and velocity are read
    base_qpos: int  # where the free joint's numbers begin
    base_qvel: int
    ground: Ground
    floor: float  # the z of the lowest foot in the next pose
    standing: np.ndarray  # the whole qpos at home, with the feet on the ground
    names: list[str]  # by joint, as are the next six
    is_wheel: np.ndarray
    qpos: np.ndarray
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
        """The trunk's, at home."""
        return float(self.standing[self.base_qpos + 2] + self.offset[2] - self.floor)

    @property
    def targets(self) -> np.ndarray:
        """Each actuator's control for an action of zero."""
        targets = self.standing[self.model.jnt_qposadr[self.model.actuator_trnid[:, 0]]]
        targets[self.actuators[self.is_wheel]] = 0
        return targets


def build_robot(path: Path, description: Description) -> Robot:
    spec, original, changes = _opened(path)
    joints, physics = description.joints, description.physics
    free = parts.free_joint(original)
    names = servos.policy_joints(original, joints)
    base = int(original.jnt_bodyid[free])
    base_qpos = int(original.jnt_qposadr[free])
    trunk = parts.trunk_of(original, base)
    data = home.at_home(original, joints, names, [*names, *servos.actuators_of(original)])
    ground = Ground(original, data)
    feet = _feet(original, data, trunk, description)
    for name, geoms in feet.items():
        if not any(simplify.reaches_floor(original, geom, ground.geoms) for geom in geoms):
            raise UsageError(f"feet: in the model, {name!r} doesn't collide with the floor")
    margins = floor_margins(original, ground.geoms, base_qpos + 2)
    outlines = {name: outline_of(original, geoms, margins) for name, geoms in feet.items()}
    places = np.array([foot.places(data).mean(axis=0) for foot in outlines.values()])
    home.check_feet_below(data, base, places)
    standing = data.qpos.copy()
    lowest = min(foot.bottom(data) for foot in outlines.values())
    gap = min(ground.gap(foot, data, np) for foot in outlines.values())
    standing[base_qpos + 2] -= gap
    soles = sorted({geom for geoms in feet.values() for geom in geoms})
    # On uneven ground, shins and the nose bump into steps, and that is no fall.
    bumps = ground.level is None
    if "physics.contacts" in description.given:
        bumps &= physics.contacts == "model"
    fragile = _fragile(original, None if bumps else base, soles, description)

    has_spheres = False
    if physics.contacts == "feet" and not bumps:
        sole_specs = {geom.id: geom for geom in spec.geoms if geom.id in soles}  # edits reset ids
        changes += simplify.keep_feet(spec, original, soles, ground.geoms)
        wanted = physics.meshes == "spheres" and physics.solver == "fast"
        if wanted and ground.level is not None and not joints.wheels:
            has_spheres = fit_spheres(sole_specs, original, data)
    if has_spheres:
        changes.append("spheres at the corners of the feet's meshes")
    changes += servos.install_servos(spec, original, joints, names)
    changes += simplify.set_options(spec, physics)
    # MJX lacks some sensors and flags, a key's sizes may be off, and numerics can drop contacts.
    for unused in (*spec.sensors, *spec.keys, *spec.numerics):
        spec.delete(unused)
    spec.option.enableflags &= ~_DIAGNOSTICS
    spec.compiler.fusestatic = False  # or a body that only a sensor needed would go, and ids move
    model = spec.compile()
    _check_supported(model)
    changes += servos.install_rotors(model, original, joints, names)
    kd_in_armature = physics.solver == "fast" and simplify.damps_servos_implicitly(model)
    damping_in_armature = physics.solver == "fast" and simplify.damps_joints_implicitly(model)
    armature = model.dof_armature.copy()
    if damping_in_armature:
        changes += simplify.damp_by_armature(model)

    ids = [model.joint(name).id for name in names]
    actuators = servos.actuators_of(model)
    scales = spread(
        "joints.action_scale", joints.action_scale, names, dict.fromkeys(names, ACTION_SCALE)
    )
    return Robot(
        model=model,
        changes=changes,
        has_spheres=has_spheres,
        added_armature=model.dof_armature - armature,
        damping_in_armature=damping_in_armature,
        kd_in_armature=kd_in_armature,
        decimation=_decimation(physics, model.opt.timestep),
        trunk=trunk,
        offset=parts.trunk_point(data, trunk, lowest) - data.xpos[base],
        base_qpos=base_qpos,
        base_qvel=int(model.jnt_dofadr[free]),
        ground=ground,
        floor=float(lowest - gap),
        standing=standing,
        names=names,
        is_wheel=np.isin(names, servos.wheels_of(original, joints, names)),
        qpos=model.jnt_qposadr[ids],
        qvel=model.jnt_dofadr[ids],
        actuators=np.array([actuators[name] for name in names]),
        action_scale=np.array([scales[name] for name in names]),
        ranges=np.where(model.jnt_limited[ids, None], model.jnt_range[ids], [-np.inf, np.inf]),
        feet=outlines,
        footprint=places[:, :2],
        fragile=outline_of(original, fragile, margins) if fragile else None,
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
        if parts.colliding(model, moving=False):
            return spec, model, []
        floor = spec.worldbody.add_geom(type=Shape.mjGEOM_PLANE, size=(0, 0, 0.05))
        floor.contype, floor.conaffinity, floor.condim = 2**31 - 1, 2**31 - 1, 3
        return spec, spec.compile(), ["a floor added"]
    except ValueError as error:
        cause = " ".join(str(error).split())
        raise UsageError(f"model: MuJoCo cannot load {path}: {cause:.300}") from None


def _decimation(physics: Physics, timestep: float) -> int:
    period = physics.period or 1 / _ACTIONS_A_SECOND
    count = physics.decimation or max(round(period / timestep), 1)
    if physics.period and not math.isclose(count * timestep, period, rel_tol=1e-6):
        raise UsageError(f"physics.period: {period:g} s are not {count} steps of {timestep:g} s")
    if count > MOST_DECIMATION:
        raise UsageError(
            f"physics.timestep: at {timestep:g} s, an action takes {count:,} physics steps, past "
            f"the limit of {MOST_DECIMATION:,}"
        )
    if count * timestep > _LONGEST_ACTION:
        raise UsageError(
            f"physics.decimation: {count} steps of {timestep:g} s are past the limit of "
            f"{_LONGEST_ACTION:g} s for an action"
        )
    return count


def _feet(
    model: mujoco.MjModel, data: mujoco.MjData, trunk: int, description: Description
) -> dict[str, list[int]]:
    if description.robot.feet:
        return parts.geoms_of(model, "feet", description.robot.feet)
    return parts.lowest_parts(model, data, trunk)


def _fragile(
    model: mujoco.MjModel, base: int | None, soles: list[int], description: Description
) -> list[int]:
    """Returns the geoms that the file names, or else those that are fixed to any `base`."""
    welds = model.body_weldid[model.geom_bodyid]
    geoms = [i for i in parts.colliding(model, moving=True) if welds[i] == base]
    if (patterns := description.termination.touching) is not None:
        named = parts.geoms_of(model, "termination.touching", patterns)
        geoms = [geom for each in named.values() for geom in each]
    return sorted(set(geoms).difference(soles))


def _check_supported(model: mujoco.MjModel) -> None:
    """Refuses a model that MJX would not step as its file says."""
    for field, (element, attribute) in _IGNORED_BY_MJX.items():
        rows = np.nonzero(model_field(model, field))[0]
        if not len(rows):
            continue
        index = int(model.dof_jntid[rows[0]] if field.startswith("dof") else rows[0])
        name = getattr(model, element)(index).name or index
        hint = ". Remove it, and give the shift latency=SECONDS" if attribute == "delay" else ""
        raise UsageError(f"model: the {attribute} of the {element} {name!r} is not supported{hint}")
    if model.opt.noslip_iterations:
        raise UsageError('model: noslip_iterations needs physics.solver "fast", which drops it')
    if mujoco.mjtIntegrator(model.opt.integrator).name == "mjINT_DISCRETE":
        raise UsageError("model: the discrete integrator is not supported")
    if model.nplugin:
        raise UsageError("model: plugins are not supported")


def check_stable(model: mujoco.MjModel, start: np.ndarray, targets: np.ndarray) -> None:
    """Refuses a robot that blows up while its servos only hold it at home."""
    data = mujoco.MjData(model)
    data.qpos, data.ctrl = start, targets
    for _ in range(_TRIAL_STEPS):
        fastest = int(np.abs(data.qvel).argmax())
        mujoco.mj_step(model, data)
        restarted = data.warning[mujoco.mjtWarning.mjWARN_BADQACC].number
        if restarted or np.abs(data.qvel).max() > _BLOWN_UP:
            dof = fastest if restarted else int(np.abs(data.qvel).argmax())
            raise UsageError(
                f"model: standing at home, the robot blows up at the joint "
                f"{model.joint(model.dof_jntid[dof]).name!r}. Its gains are too high for its "
                "inertia at this time step. Give joints.armature, such as 0.01 for a geared "
                "motor, or a shorter physics.timestep"
            )
