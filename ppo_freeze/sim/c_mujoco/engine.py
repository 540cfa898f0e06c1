"""The engine that finds the calls of MJX in an env's jaxpr, and makes each a call of C MuJoCo."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
from jax.extend.core import Literal, jaxpr_as_fun, jaxprs_in_params
from mujoco import mjx

from ppo_freeze._compat import scan_operands
from ppo_freeze.jaxprs import calling, known_constants, with_inner
from ppo_freeze.sim.c_mujoco.calls import (
    CONTROLS,
    STATE,
    Call,
    calls_in,
    check_results,
    fields_by_path,
    mujoco_p,
    with_callbacks,
)
from ppo_freeze.sim.c_mujoco.model import c_model, traced_fields
from ppo_freeze.sim.c_mujoco.simulator import Simulator
from ppo_freeze.sim.copying import reached
from ppo_freeze.sim.dynamics import Dynamics
from ppo_freeze.sim.engine import Envs, UnsupportedError
from ppo_freeze.sim.fused.digest import digest
from ppo_freeze.sim.fused.opaque import EngineCall, count_calls, engine_p, opaque_engines
from ppo_freeze.sim.wrappers import is_on_warp

_STEPS = {mjx.step: 1, mjx.forward: 0}
_MJX_FIELDS = frozenset(field.name for field in mjx.Data.fields())  # Brax's state has more


class CMujoco:
    """Steps an MJX env with C MuJoCo, on all cores."""

    name = "mujoco"
    title = "C MuJoCo"

    def dynamics(self, envs: Envs) -> Dynamics:
        if is_on_warp(envs.env):
            raise UnsupportedError("the env runs on Warp. Make it with impl=jax")
        batched = envs.plain
        rewriter = _Rewriter([x for x in reached(batched.env) if isinstance(x, mujoco.MjModel)])
        rewritten: Any = copy.copy(batched)
        rewritten.reset = rewriter.wrap(batched.reset)
        rewritten.step = rewriter.wrap(batched.step)
        dynamics = Dynamics(rewritten, envs.size)
        resets, steps = (list(calls_in(closed.jaxpr)) for closed in dynamics.jaxprs)
        if not any(call.steps for call in steps):
            raise UnsupportedError("the env's step never calls `mjx.step` by that name")
        check_results(resets + steps)
        dynamics.env = batched
        return dynamics.changed(lambda closed: closed.replace(jaxpr=with_callbacks(closed.jaxpr)))

    def note(self, reason: str) -> str:
        return f"C MuJoCo on all cores, {reason}"


class _Rewriter:
    """Rewrites one env's functions. Calls of the same function on a model share a simulator."""

    def __init__(self, held: Sequence[mujoco.MjModel]) -> None:
        self._held = held
        self._simulators: dict[str, Simulator] = {}

    def wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def rewritten(*args: Any) -> Any:
            with opaque_engines():
                closed, shapes = jax.make_jaxpr(lambda: function(*args), return_shape=True)()
            jaxpr = self._rewrite(closed.jaxpr, known_constants(closed))
            results = jax.core.eval_jaxpr(jaxpr, closed.consts)
            return jax.tree.unflatten(jax.tree.structure(shapes), results)

        return rewritten

    def _rewrite(self, jaxpr: Any, known: Mapping[Any, Any], times: int = 1) -> Any:
        """Returns the jaxpr with C MuJoCo's calls, each of which steps that many `times`.

        `known` has the value of each variable that is constant. A model that is passed to a
        jitted helper is traced there, but doesn't differ by env.
        """

        def rewritten(eqn: Any) -> Any:
            if not count_calls(eqn):
                return eqn
            values = [x.val if isinstance(x, Literal) else known.get(x) for x in eqn.invars]
            if eqn.primitive is engine_p:
                call = functools.partial(self._call, eqn.params["call"], values, times)
                return calling(call, eqn)
            inside = times
            if _only_steps(eqn):
                inside = eqn.params["length"]
                eqn = eqn.replace(params={**eqn.params, "length": 1})
            new = with_inner(eqn, lambda x: self._rewrite(x, _known(eqn, x, values), inside))
            if eqn.primitive.name == "custom_jvp_call":  # JAX prunes no results inside one
                return calling(jaxpr_as_fun(new.params["call_jaxpr"]), eqn)
            return new

        return jaxpr.replace(eqns=list(map(rewritten, jaxpr.eqns)))

    def _call(
        self, call: EngineCall, values: Sequence[Any], times: int, *operands: Any
    ) -> list[Any]:
        """Does what the engine's call does. `values` has None for each operand that varies."""
        if call.mapped:
            row, axes = call.mapped
            values = [x if axis is None else None for x, axis in zip(values, axes, strict=True)]
            return jax.vmap(functools.partial(self._call, row, values, times), axes)(*operands)
        if call.function not in _STEPS:
            backend = call.function.__module__.split(".")[1]
            raise UnsupportedError(f"the env runs on Brax's {backend} backend, not on mjx")
        given = [x if value is None else value for x, value in zip(operands, values, strict=True)]
        (model, data), _ = call.arguments(given)
        fields = fields_by_path(jax.tree.map(jnp.asarray, data))
        for name in STATE:
            if fields[name].dtype.kind != "f":
                raise UnsupportedError(f"the env's data.{name} holds integers, not floats")
        inputs = {name: fields[name] for name in (*STATE, *CONTROLS) if fields[name].size}
        results = {
            path: jax.ShapeDtypeStruct(x.shape, x.dtype)
            for path, x in fields.items()
            if x.size and path.partition(".")[0] in _MJX_FIELDS.difference(CONTROLS)
        }
        varying = traced_fields(model)
        key = digest(call.key, values)
        if key not in self._simulators:
            self._simulators[key] = Simulator(c_model(model, self._held), [*inputs], [*varying])
        ours = Call(self._simulators[key], times * _STEPS[call.function], tuple(results.items()))
        found = mujoco_p.bind(*inputs.values(), *varying.values(), call=ours)
        return list((fields | dict(zip(results, found, strict=True))).values())


def _known(eqn: Any, inner: Any, values: Sequence[Any]) -> dict[Any, Any]:
    """Returns the constants of a jaxpr that the equation calls with these values."""
    known: dict[Any, Any] = {}
    for param in eqn.params.values():
        if getattr(param, "jaxpr", None) is inner:
            known |= known_constants(param)
    if eqn.primitive.name == "scan":
        fixed, _ = scan_operands(eqn.params["jaxpr"], eqn.invars, eqn.outvars)
        values = values[:fixed]
    elif eqn.primitive.name == "cond":
        values = values[1:]
    elif eqn.primitive.name not in ("jit", "closed_call", "custom_jvp_call"):
        values = []
    return known | dict(zip(inner.invars, values, strict=False))


def _only_steps(eqn: Any) -> bool:
    """Returns whether it is a scan of one engine call, on the same model and controls throughout.

    C MuJoCo can then take all its substeps in one call, with no copying between them.
    """
    if eqn.primitive.name != "scan" or not eqn.params["length"]:
        return False
    body = eqn.params["jaxpr"].jaxpr
    if len(body.eqns) != 1 or not _same(body.outvars, body.eqns[0].outvars):
        return False
    fixed, _ = scan_operands(eqn.params["jaxpr"], eqn.invars, eqn.outvars)
    call = _engine_call(body.eqns[0])
    carry = body.invars[fixed:]
    if call is None or [x.aval for x in carry] != [x.aval for x in eqn.outvars]:
        return False
    (model, data, *_), _ = call.arguments(body.eqns[0].invars)
    changing = set(map(id, carry))
    if not changing.isdisjoint(map(id, jax.tree.leaves(model))):
        return False
    for (path, field), carried in zip(fields_by_path(data).items(), carry, strict=True):
        is_fixed_control = path in CONTROLS and id(field) not in changing
        if field is not carried and not is_fixed_control:
            return False
    return True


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
