"""The PD law, as position servos in the model.

A servo's force is `kp * (target - q) - kd * qd`, worked out at every physics step, as a deploy
script does for a torque motor. A wheel's is `kd * (target - qd)`. Being in the model, it is what
`--env-shift strength` scales.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import mujoco
import numpy as np

from ppo_freeze.errors import UsageError
from ppo_freeze.sim.legged.description import Joints, matching, spread
from ppo_freeze.sim.legged.parts import mimic_joints, movable_joints
from ppo_freeze.sim.shifts.kinds import ON_A_JOINT

_Disable = mujoco.mjtDisableBit


class _Law(NamedTuple):
    """What the model says of a joint's PD law. NaN is for what it doesn't say."""

    kp: float = math.nan
    kd: float = math.nan
    torques: tuple[float, float] = (-math.inf, math.inf)
    targets: tuple[float, float] | None = None


def actuators_of(model: mujoco.MjModel) -> dict[str, int]:
    """Returns each actuated joint's actuator, in the actuators' order.

    Of a position and a velocity actuator on one joint, that is the former.
    """
    return {joint: indices[0] for joint, indices in _all_actuators(model).items()}


def _all_actuators(model: mujoco.MjModel) -> dict[str, list[int]]:
    found: dict[str, list[int]] = {}
    movable = movable_joints(model)
    for i, transmission in enumerate(model.actuator_trntype):
        on_joint = transmission in ON_A_JOINT
        joint = model.joint(model.actuator_trnid[i, 0]).name if on_joint else ""
        indices = sorted([*found.get(joint, ()), i], key=lambda x: _law(model, x).kp == 0)
        gains = [_law(model, x).kp for x in indices]
        is_pair = len(gains) == 2 and gains[0] > 0 and gains[1] == 0
        if joint not in movable or (len(indices) > 1 and not is_pair):
            raise UsageError(
                f"model: the actuator {model.actuator(i).name or i!r} must be the only one of a "
                "hinge or a slide, or one of a position and a velocity actuator. Tendons and other "
                "transmissions are not supported"
            )
        if cause := _why_no_servo(model, i):
            raise UsageError(f"model: the actuator {model.actuator(i).name or i!r} {cause}")
        found[joint] = indices
    return found


def _named(model: mujoco.MjModel, key: str, listed: Sequence[str | int]) -> list[str]:
    """Returns the joints that are listed by name, by glob, or by their actuator's number."""
    known, actuated = movable_joints(model), list(actuators_of(model))
    names = []
    for entry in listed:
        if isinstance(entry, str):
            names += matching(key, "joint", [entry], known)
        elif entry < len(actuated):
            names.append(actuated[entry])
        else:
            raise UsageError(f"{key}: there is no motor {entry}, as the model has {len(actuated)}")
    return names


def wheels_of(model: mujoco.MjModel, joints: Joints, names: list[str]) -> list[str]:
    wheels = _named(model, "joints.wheels", joints.wheels)
    for wheel in wheels:
        if wheel not in names:
            raise UsageError(f"joints.wheels: {wheel!r} is not among the policy's joints")
    return wheels


def policy_joints(model: mujoco.MjModel, joints: Joints) -> list[str]:
    """Returns the joints in the policy's order. By default that is the actuators'."""
    known = movable_joints(model)
    names = _named(model, "joints.names", joints.names)
    for name in names:
        if names.count(name) > 1:
            raise UsageError(f"joints.names: {name!r} is listed twice")
    if not known:
        raise UsageError("model: the robot has no hinge or slide to move")
    independent = [name for name in known if name not in mimic_joints(model)]
    return names or list(actuators_of(model)) or independent


def install_servos(
    spec: mujoco.MjSpec, model: mujoco.MjModel, joints: Joints, names: list[str]
) -> list[str]:
    """Makes a servo of each actuator, and adds those that `names` lack. Returns what changed."""
    wheels = wheels_of(model, joints, names)
    laws, existing, merged = dict.fromkeys(names, _Law()), {}, []
    for name, (first, *others) in _all_actuators(model).items():
        law, existing[name] = _law(model, first), spec.actuators[first]
        laws[name] = law._replace(kd=law.kd + sum(_law(model, other).kd for other in others))
        merged += [spec.actuators[other] for other in others]
    own_kp = {k: x.kp or math.nan for k, x in laws.items()} | dict.fromkeys(wheels, 0.0)
    kp = spread("joints.kp", joints.kp, names, own_kp)
    kd = spread("joints.kd", joints.kd, names, {k: x.kd for k, x in laws.items()})
    limits = spread("joints.torque_limit", joints.torque_limit, names, dict.fromkeys(laws, 0.0))
    changed = []
    for name, law in laws.items():
        if math.isnan(kp[name]) or math.isnan(kd[name]):
            key = "kp" if math.isnan(kp[name]) else "kd"
            hint = (
                "" if name in names else ". It is held at home, so give it one in a table by name"
            )
            raise UsageError(
                f"joints.{key}: {name!r} needs one, since the model has no servo there{hint}"
            )
        if name in names and (kp[name] == 0) != (name in wheels):
            raise UsageError(
                f"joints.kp: it is {kp[name]:g} for {name!r}, but must be 0 for joints.wheels and "
                "above 0 for the policy's other joints"
            )
        actuator = existing[name] if name in existing else _added(spec, name)
        if limits[name]:
            law = law._replace(torques=(-limits[name], limits[name]))
            spec.joint(name).actfrclimited = mujoco.mjtLimited.mjLIMITED_FALSE
        if (law.kp, law.kd) != (kp[name], kd[name]):  # a deploy script doesn't clip its targets
            law = law._replace(kp=kp[name], kd=kd[name], targets=None)
            changed.append(name)
        _set_law(actuator, law, name in wheels)
    for actuator in merged:
        spec.delete(actuator)
    counts = {
        "{} velocity actuators made part of their joints' servos": len(merged),
        "PD servos with the file's gains on {} joints": len(changed),
        "the file's torque limits on {} joints": sum(bool(limits[name]) for name in laws),
        "{} other joints held at home": len(laws.keys() - set(names)),
    }
    return [change.format(count) for change, count in counts.items() if count]


def install_rotors(
    model: mujoco.MjModel, original: mujoco.MjModel, joints: Joints, names: list[str]
) -> list[str]:
    """Gives each joint its actuator's armature and damping, which MJX would ignore there, or else
    the file's armature. Returns what changed.
    """
    for name, indices in _all_actuators(original).items():
        reflected = original.actuator_gear[indices, 0] ** 2
        model.joint(name).armature += reflected @ original.actuator_armature[indices]
        model.joint(name).damping += reflected @ original.actuator_damping[indices]
    model.actuator_armature = model.actuator_damping = 0
    own = {name: model.joint(name).armature[0] for name in movable_joints(model)}
    changed = 0
    for name, armature in spread("joints.armature", joints.armature, names, own).items():
        model.joint(name).armature = armature
        changed += armature != own[name]
    mujoco.mj_setConst(model, mujoco.MjData(model))
    return [f"the file's armature on {changed} joints"] if changed else []


def _law(model: mujoco.MjModel, index: int) -> _Law:
    each = model.actuator(index)
    gain, bias, gear = each.gainprm[0], each.biasprm, each.gear[0]
    has_bias = each.biastype[0] != mujoco.mjtBias.mjBIAS_NONE
    clamped = each.ctrllimited[0] and not model.opt.disableflags & int(_Disable.mjDSBL_CLAMPCTRL)
    low, high = each.forcerange if each.forcelimited[0] else (-math.inf, math.inf)
    if clamped and not has_bias:
        least, most = sorted(gain * each.ctrlrange)
        low, high = max(low, least), min(high, most)
    torques = min(gear * low, gear * high), max(gear * low, gear * high)
    is_of_velocity = bias[1] == 0 and bias[2] == -gain
    if not (has_bias and gain > 0 and (bias[1] == -gain or is_of_velocity)):
        return _Law(torques=torques)
    targets = tuple(sorted(each.ctrlrange / gear)) if clamped else None
    return _Law(-bias[1] * gear**2, -bias[2] * gear**2, torques, targets)


def _why_no_servo(model: mujoco.MjModel, index: int) -> str | None:
    """Returns what a servo in this actuator's place would lose."""
    each = model.actuator(index)
    group_off = model.opt.disableactuator >> int(each.group[0]) & 1
    if group_off or model.opt.disableflags & int(_Disable.mjDSBL_ACTUATION):
        return "is disabled in the model's options"
    if each.dyntype[0] != mujoco.mjtDyn.mjDYN_NONE:
        return "has dynamics of its own"
    if each.gaintype[0] != mujoco.mjtGain.mjGAIN_FIXED:
        return "has a gain that isn't fixed"
    if each.biastype[0] != mujoco.mjtBias.mjBIAS_NONE and each.biasprm[0]:
        return "has a constant bias"
    return None


def _added(spec: mujoco.MjSpec, joint: str) -> Any:
    return spec.add_actuator(name=joint, target=joint, trntype=mujoco.mjtTrn.mjTRN_JOINT)


def _set_law(actuator: Any, law: _Law, is_wheel: bool) -> None:
    actuator.gaintype, actuator.biastype = mujoco.mjtGain.mjGAIN_FIXED, mujoco.mjtBias.mjBIAS_AFFINE
    actuator.dyntype = mujoco.mjtDyn.mjDYN_NONE  # a new one has the model's defaults
    actuator.gear[0], actuator.inheritrange = 1, 0
    gain = law.kd if is_wheel else law.kp
    actuator.gainprm[:3], actuator.biasprm[:3] = (gain, 0, 0), (0, -law.kp, -law.kd)
    limited = bool(np.isfinite(law.torques).all())
    actuator.forcelimited, actuator.forcerange = limited, law.torques if limited else (0, 0)
    actuator.ctrllimited, actuator.ctrlrange = bool(law.targets), law.targets or (0, 0)
