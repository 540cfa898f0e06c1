"""Reading a `scan`: which operands are fixed, and whether it only repeats `mjx.step`."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from ppo_freeze.sim.c_mujoco.fields import CONTROLS, fields_by_path
from ppo_freeze.sim.fused.engines import engine_p


def fixed_operands(body: Any, inputs: Sequence[Any], outputs: Sequence[Any]) -> int:
    """Returns how many of a scan's first operands are the same in each round.

    JAX 0.10 has a parameter for that, and 0.12 doesn't.
    """
    # What is scanned over or stacked has one axis more outside the body than inside.
    scanned = sum(a.aval.ndim > b.ndim for a, b in zip(inputs, body.in_avals, strict=True))
    carried = sum(a.aval.ndim == b.ndim for a, b in zip(outputs, body.out_avals, strict=True))
    return len(inputs) - scanned - carried


def only_steps(eqn: Any) -> bool:
    """Returns whether it is a scan of one engine call, on the same model and controls throughout.

    C MuJoCo can then take all its substeps in one call, with no copying between them.
    """
    if eqn.primitive.name != "scan" or not eqn.params["length"]:
        return False
    body = eqn.params["jaxpr"].jaxpr
    if len(body.eqns) != 1 or not _same(body.outvars, body.eqns[0].outvars):
        return False
    fixed = fixed_operands(eqn.params["jaxpr"], eqn.invars, eqn.outvars)
    call, carry = _engine_call(body.eqns[0]), body.invars[fixed:]
    if call is None or [x.aval for x in carry] != [x.aval for x in eqn.outvars]:
        return False
    (model, data, *_), _ = call.arguments(body.eqns[0].invars)
    changing = set(map(id, carry))
    return changing.isdisjoint(map(id, jax.tree.leaves(model))) and all(
        field is carried or (path in CONTROLS and id(field) not in changing)
        for (path, field), carried in zip(fields_by_path(data).items(), carry, strict=True)
    )


def _engine_call(eqn: Any) -> Any:
    """Returns the engine's call that the equation is, or merely wraps, or else None."""
    if eqn.primitive is engine_p:
        return eqn.params["call"]
    if eqn.primitive.name != "custom_jvp_call":
        return None
    (inner,) = jaxprs_in_params(eqn.params)
    first, *others = inner.eqns
    wraps = _same(inner.invars, first.invars) and _same(inner.outvars, first.outvars)
    return _engine_call(first) if wraps and not others else None


def _same(ours: list[Any], theirs: list[Any]) -> bool:
    return list(map(id, ours)) == list(map(id, theirs))
