"""Making a model quick to step. Each function returns what it changed, in words."""

import math
from collections.abc import Sequence

import mujoco

from ppo_freeze.sim.legged.description import Physics
from ppo_freeze.sim.legged.parts import colliding

_ITERATIONS, _LINE_SEARCHES = 2, 5
_Integrator = mujoco.mjtIntegrator
_EULER_DAMPING = int(mujoco.mjtDisableBit.mjDSBL_EULERDAMP)


def keep_feet(
    spec: mujoco.MjSpec, model: mujoco.MjModel, feet: Sequence[int], ground: Sequence[int]
) -> list[str]:
    """Leaves only the contacts between the geoms of `feet` and the ground."""
    dropped = [pair for pair in spec.pairs if not _on_floor(model, pair.id, feet, ground)]
    for geom in spec.geoms:
        by_bits = geom.id in feet and _bits_meet(model, geom.id, ground)
        geom.contype, geom.conaffinity = int(geom.id in ground), int(by_bits)
    for pair in dropped:
        spec.delete(pair)
    return [
        f"{len(feet)} of {len(colliding(model, moving=True))} geoms collide, with the floor only"
    ]


def reaches_floor(model: mujoco.MjModel, geom: int, ground: Sequence[int]) -> bool:
    """Returns whether the model has a contact between the geom and any of the ground."""
    paired = any(_on_floor(model, pair, [geom], ground) for pair in range(model.npair))
    return paired or _bits_meet(model, geom, ground)


def _bits_meet(model: mujoco.MjModel, geom: int, others: Sequence[int]) -> bool:
    types, affinities = model.geom_contype, model.geom_conaffinity
    return any(types[geom] & affinities[x] or types[x] & affinities[geom] for x in others)


def _on_floor(model: mujoco.MjModel, pair: int, feet: Sequence[int], ground: Sequence[int]) -> bool:
    ends = {model.pair_geom1[pair], model.pair_geom2[pair]}
    return not (ends.isdisjoint(feet) or ends.isdisjoint(ground))


def set_options(spec: mujoco.MjSpec, physics: Physics) -> list[str]:
    """Sets the time step and the solver."""
    option = spec.option
    changes = []
    timestep = physics.timestep
    if physics.period and not timestep:  # the model's, or the next shorter that divides the period
        count = physics.decimation or math.ceil(physics.period / option.timestep - 1e-6)
        timestep = round(physics.period / max(count, 1), 12)
    wanted = {"timestep": timestep, "iterations": physics.iterations}
    if physics.solver == "fast":
        wanted |= {
            "iterations": physics.iterations or min(option.iterations, _ITERATIONS),
            "ls_iterations": min(option.ls_iterations, _LINE_SEARCHES),
            "solver": mujoco.mjtSolver.mjSOL_NEWTON,
            "cone": mujoco.mjtCone.mjCONE_PYRAMIDAL,
            "impratio": 1.0,
            "noslip_iterations": 0,
        }
        rolling = [x for x in spec.geoms if x.contype or x.conaffinity] + list(spec.pairs)
        rolling = [x for x in rolling if x.condim > 3]
        for each in rolling:
            each.condim = 3
        if rolling:
            changes.append("no torsional or rolling friction")
    for name, new in wanted.items():
        if new is None:
            continue
        old = type(new)(getattr(option, name))
        if old != new:
            changes.append(f"{name} {_word(old)} to {_word(new)}")
            setattr(option, name, new)
    return changes


def damps_servos_implicitly(model: mujoco.MjModel) -> bool:
    return model.opt.integrator in (_Integrator.mjINT_IMPLICIT, _Integrator.mjINT_IMPLICITFAST)


def damps_joints_implicitly(model: mujoco.MjModel) -> bool:
    option = model.opt
    if option.integrator == _Integrator.mjINT_EULER:
        return not option.disableflags & _EULER_DAMPING
    return damps_servos_implicitly(model)


def damp_by_armature(model: mujoco.MjModel) -> list[str]:
    """Integrates damping implicitly by adding the time step times it to each joint's armature.

    MuJoCo's own implicit steps use the solver's forces, which are huge if it stops early, and then
    the robot blows up. Explicit Euler uses the solver's accelerations, which stay bounded.
    It is for a model that `damps_joints_implicitly`.
    """
    option, damping = model.opt, model.dof_damping.copy()
    if option.disableflags & int(mujoco.mjtDisableBit.mjDSBL_DAMPER):
        damping[:] = 0
    if damps_servos_implicitly(model):
        damping[model.jnt_dofadr[model.actuator_trnid[:, 0]]] -= model.actuator_biasprm[:, 2]
    option.integrator = _Integrator.mjINT_EULER
    option.disableflags |= _EULER_DAMPING
    model.dof_armature += option.timestep * damping
    mujoco.mj_setConst(model, mujoco.MjData(model))
    return ["implicit damping as armature"] if damping.any() else []


def _word(value: float) -> str:
    name = getattr(value, "name", None)
    return name.partition("_")[2].lower() if name else f"{value:g}"
