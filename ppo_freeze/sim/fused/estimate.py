"""Deciding from an MJX model alone, before any tracing, whether to build its kernels."""

from typing import Any

from mujoco import mjx
from mujoco.mjx._src import collision_driver

from ppo_freeze.sim.fused.graph import MOST_NODES, FusionError
from ppo_freeze.sim.fused.indexing import MOST_CASES

_BEARABLE = 250_000  # operations in a substep: two cores then build the kernels in a few minutes
_FEW_FREEDOMS = 3  # degrees of freedom
# Operations for a pair of geoms, by the first of these that it has, as counted on Playground's.
_PAIR_COSTS = {
    ("PLANE",): 500,
    ("BOX", "BOX"): 12_000,
    ("BOX",): 2_500,
    ("CYLINDER",): 5_000,
    ("ELLIPSOID",): 5_000,
    (): 300,
}


class SmallModelError(FusionError):
    """The model is so small that XLA is nearly as fast as a kernel, and faster than C MuJoCo."""


def check_model(model: mjx.Model, worthwhile: bool) -> None:
    """Raises `FusionError` if its kernels can't be built or, with `worthwhile`, wouldn't pay."""
    groups = _colliding(model)
    shapes = {name for names, _ in groups for name in names}
    if "HFIELD" in shapes and (worthwhile or model.hfield_data.size > MOST_CASES):
        raise FusionError("the model collides with a height field, which kernels can't index")
    operations = _operations(model, groups)
    size = f"a step of this model takes about {round(operations, -4):,} operations"
    if operations > 2 * MOST_NODES:
        raise FusionError(f"{size}, too many for a kernel")
    if not worthwhile:
        return
    if "MESH" in shapes:
        raise FusionError("the model collides meshes, whose kernel needs `physics` fused")
    if operations > _BEARABLE:
        raise FusionError(f"{size}, so its kernel is slow to build, and needs `physics` fused")
    if model.nv <= _FEW_FREEDOMS:  # XLA steps these in a few microseconds
        raise SmallModelError(
            "a model this small gains little, so its kernel needs `physics` fused"
        )


def has_round_contacts(model: mjx.Model) -> bool:
    """Returns whether only planes, spheres and capsules collide. For any other shape, MJX and C
    MuJoCo choose different points of contact.
    """
    return all(set(names) <= {"PLANE", "SPHERE", "CAPSULE"} for names, _ in _colliding(model))


def _colliding(model: Any) -> list[tuple[list[str], int]]:
    """Returns the shapes of each kind of pair that MJX tests for contact, and how many pairs."""
    if model.opt.disableflags & mjx.DisableBit.CONTACT:
        return []
    groups = collision_driver._geom_groups(model).items()
    return [([mjx.GeomType(x).name for x in key.types], len(pairs)) for key, pairs in groups]


def _operations(model: Any, groups: list[tuple[list[str], int]]) -> int:
    """Returns of one substep. It is rough, and too low for dozens of boxes."""
    most_pairs = collision_driver._numeric(model, "max_geom_pairs")
    total = 0
    for names, count in groups:
        if 0 <= most_pairs < count and "PLANE" not in names:  # they are ranked by distance first
            total, count = total + 4 * count**2, most_pairs
        fitting = (x for x in _PAIR_COSTS if all(names.count(n) >= x.count(n) for n in x))
        total += count * _PAIR_COSTS[next(fitting)]
    rows = collision_driver.make_condim(model).sum() + model.nv  # of the constraints
    return int(total + 25 * model.nv * rows + 500 * model.nbody)
