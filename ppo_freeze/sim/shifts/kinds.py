"""The kinds of shift: what each one targets, what it does to a model, and the table of them.

To add a kind, write its `change` and give it a row in `KINDS`. If its targets are a new type of
part, such as geoms, add a `Part` too. Parsing, ranges, schedules, sweeps and every engine then
work from the row. A `change` can't alter what MJX has compiled into the model's structure, such as
which joints have a friction loss. That is for the row's `prepare`, or else its `check` must refuse.

A `change` runs under `jit`, so it computes with `jnp` and never branches on the amount. That is one
number, or one for each of `targets.names`: `jnp.where(targets.chosen, amount, neutral)` takes both.
A Brax env's model is a `System`, which is an `mjx.Model` with more fields. Brax's own backends read
only those, such as `link.inertia.mass` for `body_mass`, so a `change` sets both.
"""

import copy
import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from brax.base import System
from brax.envs.base import Env
from jax.typing import ArrayLike
from mujoco import mjx

from ppo_freeze.config.kinds import integer, real
from ppo_freeze.errors import UsageError
from ppo_freeze.sim.wrappers import copied, model_of, mujoco_model_of, with_model

ON_A_JOINT = (int(mujoco.mjtTrn.mjTRN_JOINT), int(mujoco.mjtTrn.mjTRN_JOINTINPARENT))
_MUSCLE_FORCE, _MUSCLE_SCALE = 2, 3  # columns of a muscle's gain and bias parameters
_ICE = 0.05  # a coefficient of sliding friction
_STIFFEST, _LEAST_FRICTION = 0.2, 1e-4  # factors on friction. MuJoCo has a floor too
_LEAST_JOINT_FRICTION = 1e-10
_OWN = -1  # as the amount of a kind that sets a value: keep the model's own
_NO_DAMPERS = int(mujoco.mjtDisableBit.mjDSBL_DAMPER)
_NO_FRICTION_LOSS = int(mujoco.mjtDisableBit.mjDSBL_FRICTIONLOSS)
_KNOWN_GAINS = (mjx.GainType.FIXED, mjx.GainType.AFFINE, mjx.GainType.MUSCLE)


@dataclasses.dataclass(frozen=True)
class Part:
    """A type of part of a model, which a shift's targets can name."""

    noun: str  # for messages
    names: Callable[[mujoco.MjModel], list[str]]  # of all of them, in the model's order


@dataclasses.dataclass(frozen=True, eq=False)
class Targets:
    """What a shift acts on. A kind that takes no targets has one, which is the whole env."""

    mj_model: mujoco.MjModel | None  # the model as MuJoCo compiled it
    backend: str  # mjx, or one of Brax's own: positional, spring or generalized
    names: list[str]  # of all the parts of this type
    chosen: np.ndarray  # for each name, whether the shift applies to it
    # For each dof, what the env has added to the armature to integrate its damping implicitly.
    added_armature: np.ndarray | float = 0.0

    @property
    def compiled(self) -> mujoco.MjModel:
        """The compiled model, which every kind that takes targets has."""
        assert self.mj_model is not None
        return self.mj_model

    def listed(self, which: np.ndarray) -> str:
        """Returns the names that `which` marks, as a shift would spell them."""
        return "+".join(name for name, marked in zip(self.names, which, strict=True) if marked)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kind:
    """A kind of shift: one row of `KINDS`.

    Attributes:
        amount: reads one number, and refuses one that is out of range.
        neutral: the amount that changes nothing, at which unshifted envs run. A factor has 1. A
            kind that sets a value has no such amount, so it names `_OWN`, and
            its `change` keeps the model's own value there.
        part: what its targets name. With none, it applies to the whole env.
        change: returns the shifted model, given the model, an amount and the targets.
        check: refuses targets, or a backend, that it can't act on.
        prepare: returns the env with any structure that the change needs. It is called once.
        needs_targets: whether it is an error to name none, which otherwise means all.
        moves_inertia: whether it changes a field of `derived.INERTIAL`, so that the constants that
            MuJoCo derives from those must be computed again.
        signal: for a kind with no `change`, which of `ShiftedEnv`'s own effects it is.
        whole: whether its amounts are whole numbers.
        sign_hint: what to use instead, for a factor that was written with a sign.
    """

    amount: Callable[[Any], float]
    neutral: float
    part: Part | None = None
    change: Callable[[mjx.Model, ArrayLike, Targets], mjx.Model] | None = None
    check: Callable[[Targets], None] | None = None
    prepare: Callable[[Env, Targets], Env] | None = None
    needs_targets: bool = False
    moves_inertia: bool = False
    signal: str | None = None
    whole: bool = False
    sign_hint: str | None = None

    @property
    def is_factor(self) -> bool:
        return self.neutral == 1

    @property
    def sets(self) -> bool:
        """Whether it replaces a value, so that of two entries for one target the later holds."""
        return self.neutral == _OWN


def _actuator_names(model: mujoco.MjModel) -> list[str]:
    """Returns the actuators' names. One that has none goes by its joint's."""
    names = []
    for index in range(model.nu):
        name = model.actuator(index).name
        if not name and model.actuator_trntype[index] in ON_A_JOINT:
            name = model.joint(model.actuator_trnid[index, 0]).name
        names.append(name or str(index))
    return names


def _body_names(model: mujoco.MjModel) -> list[str]:
    """Returns the names of all bodies but the world."""
    return [model.body(index).name or str(index - 1) for index in range(1, model.nbody)]


def _joints(model: mujoco.MjModel) -> np.ndarray:
    """Returns the indices of all joints but the free ones."""
    return np.flatnonzero(model.jnt_type != mujoco.mjtJoint.mjJNT_FREE)


def _joint_names(model: mujoco.MjModel) -> list[str]:
    return [model.joint(joint).name or str(index) for index, joint in enumerate(_joints(model))]


ACTUATORS = Part("actuator", _actuator_names)
BODIES = Part("body", _body_names)
JOINTS = Part("joint", _joint_names)


def _scale_strength(model: mjx.Model, amount: ArrayLike, targets: Targets) -> mjx.Model:
    """Multiplies the actuators' force, and every limit on it.

    The gear stays as it is, since a position servo's target would move with it.
    """
    compiled = targets.compiled
    factors = jnp.where(targets.chosen, amount, 1)
    changes = {}
    for name, is_muscle in (
        ("actuator_gainprm", compiled.actuator_gaintype == mujoco.mjtGain.mjGAIN_MUSCLE),
        ("actuator_biasprm", compiled.actuator_biastype == mujoco.mjtBias.mjBIAS_MUSCLE),
    ):
        # A muscle's other parameters are lengths and speeds.
        parameters = getattr(model, name)
        is_force = np.ones(parameters.shape, bool)
        is_force[is_muscle] = False
        is_force[is_muscle, _MUSCLE_FORCE] = is_force[is_muscle, _MUSCLE_SCALE] = True
        changes[name] = jnp.where(is_force, parameters * factors[:, None], parameters)
    changes["actuator_forcerange"] = _scaled_range(model.actuator_forcerange, factors)
    for name, drives in _shared_limits(compiled).items():
        if drives[:, targets.chosen].any():
            shares = drives / np.maximum(drives.sum(axis=1, keepdims=True), 1)
            own_factors = jnp.where(drives.any(axis=1), (shares * factors).sum(axis=1), 1)
            changes[name] = _scaled_range(getattr(model, name), own_factors)
    model = model.replace(**changes)
    if isinstance(model, System):
        limits = _scaled_range(model.actuator.force_range, factors)
        model = _scaled(model, factors, "actuator.gain", "actuator.bias_q", "actuator.bias_qd")
        model = model.tree_replace({"actuator.force_range": limits})
    return model


def _check_strength(targets: Targets) -> None:
    compiled = targets.compiled
    others = targets.chosen & ~np.isin(compiled.actuator_gaintype, _KNOWN_GAINS)
    if others.any():
        raise UsageError(f"strength can't scale the type of gain of {targets.listed(others)}")
    for drives in _shared_limits(compiled).values():
        for sharing in drives:
            if (sharing & targets.chosen).any() and (sharing & ~targets.chosen).any():
                raise UsageError(
                    f"the actuators {targets.listed(sharing)} share one actuatorfrcrange, so "
                    "strength must name all of them or none"
                )


def _shared_limits(model: mujoco.MjModel) -> dict[str, np.ndarray]:
    """Returns which actuators drive each joint, and each tendon, that limits their force."""
    data = mujoco.MjData(model)
    mujoco.mj_fwdPosition(model, data)
    joints = np.zeros((model.njnt, model.nu), bool)
    tendons = np.zeros((model.ntendon, model.nu), bool)
    for actuator in range(model.nu):
        dofs = data.moment_colind[data.moment_rowadr[actuator] :][: data.moment_rownnz[actuator]]
        joints[model.dof_jntid[dofs], actuator] = True
        if model.actuator_trntype[actuator] == mujoco.mjtTrn.mjTRN_TENDON:
            tendons[model.actuator_trnid[actuator, 0], actuator] = True
    return {
        "jnt_actfrcrange": joints & model.jnt_actfrclimited[:, None].astype(bool),
        "tendon_actfrcrange": tendons & model.tendon_actfrclimited[:, None].astype(bool),
    }


def _scale_kp(model: mjx.Model, amount: ArrayLike, targets: Targets) -> mjx.Model:
    """Multiplies the servos' gain on the error in position."""
    factors = jnp.where(targets.chosen & is_servo(targets.compiled), amount, 1)
    model = model.replace(
        actuator_gainprm=jnp.asarray(model.actuator_gainprm).at[:, 0].multiply(factors),
        actuator_biasprm=jnp.asarray(model.actuator_biasprm).at[:, 1].multiply(factors),
    )
    if isinstance(model, System):
        model = _scaled(model, factors, "actuator.gain", "actuator.bias_q")
    return model


def _scale_kd(model: mjx.Model, amount: ArrayLike, targets: Targets) -> mjx.Model:
    """Multiplies the servos' gain on the velocity."""
    factors = jnp.where(targets.chosen & is_servo(targets.compiled), amount, 1)
    biases = jnp.asarray(model.actuator_biasprm).at[:, 2].multiply(factors)
    model = model.replace(actuator_biasprm=biases)
    if isinstance(model, System):
        model = _scaled(model, factors, "actuator.bias_qd")
    return model


def is_servo(model: mujoco.MjModel) -> np.ndarray:
    """Returns which actuators give `kp * (target - position) - kd * velocity`."""
    is_fixed = model.actuator_gaintype == mujoco.mjtGain.mjGAIN_FIXED
    is_affine = model.actuator_biastype == mujoco.mjtBias.mjBIAS_AFFINE
    gains = model.actuator_gainprm[:, 0]
    return is_fixed & is_affine & (gains > 0) & (model.actuator_biasprm[:, 1] == -gains)


def _check_kp(targets: Targets) -> None:
    if not (targets.chosen & is_servo(targets.compiled)).any():
        raise UsageError(
            f"none of {targets.listed(targets.chosen)} is a position servo in the model, so there "
            "is no gain to change. strength scales any actuator's force"
        )


def _check_kd(targets: Targets) -> None:
    _check_kp(targets)
    if not targets.compiled.actuator_biasprm[targets.chosen & is_servo(targets.compiled), 2].any():
        raise UsageError(
            f"{targets.listed(targets.chosen)} has no kd of its own. Where the joints' damping "
            "stands for that, as in Playground's robots, use damping"
        )


def _set_damping(model: mjx.Model, amount: ArrayLike, targets: Targets) -> mjx.Model:
    model = model.replace(dof_damping=_by_dof(model.dof_damping, amount, targets))
    if isinstance(model, System):
        model = model.tree_replace({"dof.damping": _by_dof(model.dof.damping, amount, targets)})
    return model


def _set_armature(model: mjx.Model, amount: ArrayLike, targets: Targets) -> mjx.Model:
    model = _ready_for_new_masses(model, targets)
    armature = _by_dof(model.dof_armature, amount, targets, targets.added_armature)
    model = model.replace(dof_armature=armature)
    if isinstance(model, System):
        model = model.tree_replace({"dof.armature": _by_dof(model.dof.armature, amount, targets)})
    return model


def _set_joint_friction(model: mjx.Model, amount: ArrayLike, targets: Targets) -> mjx.Model:
    """Sets the joints' friction loss.

    At zero, MJX's constraint would lock the joint. Just above, it holds a joint that is at rest
    for the solver's first iteration. So a constraint with no friction is also made limp, until
    another entry or an episode's draw gives it some.
    """
    friction = _by_dof(model.dof_frictionloss, amount, targets)
    if model.impl != mjx.Impl.JAX:
        return model.replace(dof_frictionloss=friction)
    is_idle = model._impl.dof_hasfrictionloss & (friction <= _LEAST_JOINT_FRICTION)
    impedances = jnp.asarray(model.dof_solimp)
    limp = impedances.at[:, :2].set(mujoco.mjMINIMP)
    was_limp = impedances[:, 1:2] == limp[:, 1:2]
    impedances = jnp.where(was_limp, targets.compiled.dof_solimp, impedances)
    return model.replace(
        dof_frictionloss=jnp.where(is_idle, _LEAST_JOINT_FRICTION, friction),
        dof_solimp=jnp.where(is_idle[:, None], limp, impedances),
    )


def _by_dof(
    own: jax.Array, amount: ArrayLike, targets: Targets, added: np.ndarray | float = 0.0
) -> jax.Array:
    """Returns a field of the dofs, with those of the chosen joints at the amount plus `added`."""
    compiled = targets.compiled
    by_joint = jnp.full(compiled.njnt, _OWN, float)
    by_joint = by_joint.at[_joints(compiled)].set(jnp.where(targets.chosen, amount, _OWN))
    amounts = by_joint[compiled.dof_jntid]
    return jnp.where(amounts < 0, own, amounts + added)


def _with_friction_rows(env: Env, targets: Targets) -> Env:
    """Returns the env with a constraint for each chosen joint's friction, which may yet be zero.

    MJX makes one only where the compiled model has friction, and an env may size its data by
    either form of the model.
    """
    model, compiled = model_of(env, "env_shift"), copy.copy(targets.compiled)
    if model.impl != mjx.Impl.JAX:
        return env
    wanted = np.isin(compiled.dof_jntid, _joints(compiled)[targets.chosen])
    missing = wanted & ~model._impl.dof_hasfrictionloss
    if not missing.any():
        return env
    has_friction = model._impl.dof_hasfrictionloss | wanted
    compiled.dof_frictionloss = np.maximum(
        compiled.dof_frictionloss, _LEAST_JOINT_FRICTION * has_friction
    )
    env = copied(env, (mujoco_model_of(env), compiled))
    model = model_of(env, "env_shift")
    return with_model(env, model.tree_replace({"_impl.dof_hasfrictionloss": has_friction}))


def _check_backend(kind: str, backends: tuple[str, ...], targets: Targets) -> None:
    if targets.backend not in backends:
        raise UsageError(
            f"the backend {targets.backend} has no {kind}. Use `backend` {' or '.join(backends)}"
        )


def _check_damping(targets: Targets) -> None:
    _check_backend("damping of joints", ("generalized", "mjx"), targets)
    if targets.backend == "mjx" and targets.compiled.opt.disableflags & _NO_DAMPERS:
        raise UsageError("the model's options disable all damping")


def _check_joint_friction(targets: Targets) -> None:
    _check_backend("friction in joints", ("mjx",), targets)
    if targets.compiled.opt.disableflags & _NO_FRICTION_LOSS:
        raise UsageError("the model's options disable friction in joints")


def _scale_mass(model: mjx.Model, amount: ArrayLike, targets: Targets) -> mjx.Model:
    """Multiplies the bodies' mass and inertia."""
    model = _ready_for_new_masses(model, targets)
    factors = jnp.where(targets.chosen, amount, 1)
    with_world = jnp.pad(factors, (1, 0), constant_values=1)
    model = _scaled(model, with_world, "body_mass", "body_inertia")
    if isinstance(model, System):
        model = _scaled(model, factors, "link.inertia.mass", "link.inertia.i")
    return model


def _check_mass(targets: Targets) -> None:
    _check_movable(targets)
    if not targets.compiled.body_mass[1:][targets.chosen].any():
        raise UsageError(f"{targets.listed(targets.chosen)} has no mass to multiply or to move")


def _add_payload(model: mjx.Model, amount: ArrayLike, targets: Targets) -> mjx.Model:
    """Adds a point mass at each body's centre of mass."""
    model = _ready_for_new_masses(model, targets)
    added = jnp.where(targets.chosen, amount, 0)
    masses = model.body_mass + jnp.pad(added, (1, 0))
    changes = {"body_mass": masses}
    if targets.compiled.body_gravcomp[1:][targets.chosen].any():
        # The robot compensates for its own weight, and knows nothing of the load's.
        own_share = model.body_mass / jnp.where(masses > 0, masses, 1)
        changes["body_gravcomp"] = model.body_gravcomp * own_share
    if isinstance(model, System):
        changes["link.inertia.mass"] = model.link.inertia.mass + added
    return model.tree_replace(changes)


def _move_com(axis: int, model: mjx.Model, amount: ArrayLike, targets: Targets) -> mjx.Model:
    """Moves the bodies' centres of mass along one of their own axes, and their inertia with it."""
    model = _ready_for_new_masses(model, targets)
    moves = jnp.where(targets.chosen, amount, 0)
    changes = {"body_ipos": jnp.asarray(model.body_ipos).at[1:, axis].add(moves)}
    if isinstance(model, System):
        places = jnp.asarray(model.link.inertia.transform.pos)
        changes["link.inertia.transform.pos"] = places.at[:, axis].add(moves)
    return model.tree_replace(changes)


def _com_kind(axis: int) -> Kind:
    return Kind(
        amount=real(-10, 10),
        neutral=0,
        part=BODIES,
        change=functools.partial(_move_com, axis),
        check=_check_mass,
        needs_targets=True,
        moves_inertia=True,
    )


def _payload_place_kind(signal: str) -> Kind:
    return Kind(
        amount=real(-10, 10),
        neutral=0,
        part=BODIES,
        check=functools.partial(_check_backend, "place for a payload", ("mjx",)),
        needs_targets=True,
        moves_inertia=True,
        signal=signal,
    )


def _check_movable(targets: Targets) -> None:
    if not targets.compiled.body_weldid[1:][targets.chosen].any():
        raise UsageError(f"{targets.listed(targets.chosen)} is fixed, so its mass has no effect")


def _scale_friction(model: mjx.Model, amount: ArrayLike, targets: Targets) -> mjx.Model:
    """Multiplies the sliding, torsional and rolling friction of all contacts."""
    new = _scaled(model, jnp.maximum(amount, _LEAST_FRICTION), "geom_friction", "pair_friction")
    on_mjx = targets.backend == "mjx" and model.impl == mjx.Impl.JAX
    if not on_mjx or model.opt.cone != mjx.ConeType.PYRAMIDAL or targets.mj_model is None:
        return new
    softening = _softening(new, targets.mj_model) / _softening(model, targets.mj_model)
    return new.tree_replace({"opt.impratio": model.opt.impratio * softening})


def _softening(model: mjx.Model, compiled: mujoco.MjModel) -> jax.Array:
    """Returns the factor on `impratio` that keeps contacts on ice solvable, or else 1.

    A pyramidal contact's stiffness is `impratio` over the square of its friction. On ice, that is
    too much for float32 and for a solver that stops early. Those contacts are kept as stiff as at
    a fifth of the model's friction, which is still 25 times its own stiffness.
    """
    (geoms,) = np.nonzero(compiled.geom_contype | compiled.geom_conaffinity)
    own = np.concatenate([compiled.geom_friction[geoms, 0], compiled.pair_friction[:, 0]])
    if not own.any():
        return jnp.ones(())
    now = jnp.concatenate([model.geom_friction[geoms, 0], model.pair_friction[:, 0]])
    factor = now.sum() / own.sum()
    on_ice = (factor * own[own > 0].min() < _ICE) & (factor < _STIFFEST)
    return jnp.where(on_ice, (factor / _STIFFEST) ** 2, 1)


KINDS = {
    "strength": Kind(
        amount=real(0, 1e3),
        neutral=1,
        part=ACTUATORS,
        change=_scale_strength,
        check=_check_strength,
    ),
    "mass": Kind(
        amount=real(0, 1e3, above=True),
        neutral=1,
        part=BODIES,
        change=_scale_mass,
        check=_check_mass,
        moves_inertia=True,
        sign_hint="payload:BODY=KG adds mass",
    ),
    "payload": Kind(
        amount=real(0, 1e6),
        neutral=0,
        part=BODIES,
        change=_add_payload,
        check=_check_movable,
        needs_targets=True,
        moves_inertia=True,
    ),
    "payload_x": _payload_place_kind("payload_x"),
    "payload_y": _payload_place_kind("payload_y"),
    "payload_z": _payload_place_kind("payload_z"),
    "friction": Kind(amount=real(0, 1e3), neutral=1, change=_scale_friction),
    "com_x": _com_kind(0),
    "com_y": _com_kind(1),
    "com_z": _com_kind(2),
    "kp": Kind(amount=real(0, 1e3), neutral=1, part=ACTUATORS, change=_scale_kp, check=_check_kp),
    "kd": Kind(amount=real(0, 1e3), neutral=1, part=ACTUATORS, change=_scale_kd, check=_check_kd),
    "damping": Kind(
        amount=real(0, 1e6), neutral=_OWN, part=JOINTS, change=_set_damping, check=_check_damping
    ),
    "armature": Kind(
        amount=real(0, 1e6),
        neutral=_OWN,
        part=JOINTS,
        change=_set_armature,
        check=functools.partial(_check_backend, "armature", ("generalized", "mjx")),
        moves_inertia=True,
    ),
    "joint_friction": Kind(
        amount=real(0, 1e6),
        neutral=_OWN,
        part=JOINTS,
        change=_set_joint_friction,
        check=_check_joint_friction,
        prepare=_with_friction_rows,
    ),
    "delay": Kind(amount=integer(0, 1000), neutral=0, signal="delay", whole=True),
    "latency": Kind(amount=real(0, 1), neutral=0, signal="latency"),
    "push": Kind(amount=real(0, 100), neutral=0, signal="push"),
    "noise": Kind(amount=real(0, 1e3), neutral=0, signal="noise"),
    "standing": Kind(amount=real(0, 1), neutral=0, signal="standing"),
    "empty_history": Kind(amount=real(0, 1), neutral=0, signal="empty_history"),
}


def _scaled(model: mjx.Model, factors: ArrayLike, *paths: str) -> mjx.Model:
    """Returns the model with each field at `paths` multiplied along its first axis."""
    changes = {path: (operator.attrgetter(path)(model).T * factors).T for path in paths}
    return model.tree_replace(changes)


def _scaled_range(ranges: jax.Array, factors: jax.Array) -> jax.Array:
    """Brax writes an infinity for no limit, which a factor of zero would make NaN."""
    return jnp.where(jnp.isinf(ranges), ranges, ranges * factors[:, None])


def _ready_for_new_masses(model: mjx.Model, targets: Targets) -> mjx.Model:
    """Returns the same physics, in a form in which a change of mass changes nothing else."""
    with jax.ensure_compile_time_eval():  # so that what is not randomized stays a constant
        if isinstance(model, System) and targets.backend in ("positional", "spring"):
            return _with_literal_masses(model)
        return _with_explicit_muscles(model, targets.compiled)


def _with_literal_masses(model: System) -> System:
    """Two of Brax's backends raise masses and inertias to a power, which for the ant is 0."""
    inertia = model.link.inertia
    diagonal = jnp.diagonal(inertia.i, axis1=1, axis2=2) ** (1 - model.spring_inertia_scale)
    return model.tree_replace(
        {
            "link.inertia.mass": inertia.mass ** (1 - model.spring_mass_scale),
            "link.inertia.i": diagonal[:, None] * np.eye(3, dtype=np.float32),
            "spring_mass_scale": jnp.zeros(()),
            "spring_inertia_scale": jnp.zeros(()),
        }
    )


def _with_explicit_muscles(model: mjx.Model, compiled: mujoco.MjModel) -> mjx.Model:
    """MuJoCo sizes a muscle that has no `force` to the mass that it moves, load included."""
    is_muscle = compiled.actuator_gaintype == mujoco.mjtGain.mjGAIN_MUSCLE
    (sized,) = np.nonzero(is_muscle & (compiled.actuator_gainprm[:, _MUSCLE_FORCE] < 0))
    if not len(sized):
        return model
    changes = {}
    for name in ("actuator_gainprm", "actuator_biasprm"):
        parameters = jnp.asarray(getattr(model, name))
        forces = parameters[sized, _MUSCLE_SCALE] / compiled.actuator_acc0[sized]
        changes[name] = parameters.at[sized, _MUSCLE_FORCE].set(forces)
    return model.replace(**changes)
