"""Finding the calls of MJX in an env's jaxpr, and making each a call of C MuJoCo."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
from jax.extend.core import Literal, jaxpr_as_fun
from mujoco import mjx

from ppo_freeze.sim.batched import Vectorized, Wrapped
from ppo_freeze.sim.c_mujoco.calls import Call, calls_in, check_results, mujoco_p, with_callbacks
from ppo_freeze.sim.c_mujoco.errors import UnsupportedError
from ppo_freeze.sim.c_mujoco.fields import CONTROLS, STATE, fields_by_path
from ppo_freeze.sim.c_mujoco.loops import fixed_operands, only_steps
from ppo_freeze.sim.c_mujoco.model import c_model, traced_fields
from ppo_freeze.sim.c_mujoco.simulator import Simulator
from ppo_freeze.sim.copying import reached
from ppo_freeze.sim.dynamics import Dynamics
from ppo_freeze.sim.fused.digest import digest
from ppo_freeze.sim.fused.engines import EngineCall, count_calls, engine_p, opaque_engines
from ppo_freeze.sim.fused.regions import calling, with_inner

_STEPS = {mjx.step: 1, mjx.forward: 0}
_MJX_FIELDS = frozenset(field.name for field in mjx.Data.fields())  # Brax's state has more


def on_mujoco(batched: Vectorized | Wrapped, size: int) -> Dynamics:
    """Returns the batch's dynamics on C MuJoCo, or raises `UnsupportedError`."""
    rewriter = _Rewriter([x for x in reached(batched.env) if isinstance(x, mujoco.MjModel)])
    ours: Any = copy.copy(batched)
    ours.reset, ours.step = rewriter.wrap(batched.reset), rewriter.wrap(batched.step)
    dynamics = Dynamics(ours, size)
    resets, steps = (list(calls_in(closed.jaxpr)) for closed in dynamics.jaxprs)
    if not any(call.steps for call in steps):
        raise UnsupportedError("the env's step never calls `mjx.step` by that name")
    check_results(resets + steps)
    dynamics.env = batched
    return dynamics.changed(lambda closed: closed.replace(jaxpr=with_callbacks(closed.jaxpr)))


class _Rewriter:
    """Rewrites one env's functions. Calls of the same function on a model share a simulator."""

    def __init__(self, held: Sequence[mujoco.MjModel]) -> None:
        self._held = held
        self._simulators: dict[str, Simulator] = {}

    def wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def rewritten(*args: Any) -> Any:
            with opaque_engines():
                closed, shapes = jax.make_jaxpr(lambda: function(*args), return_shape=True)()
            jaxpr = self._rewrite(closed.jaxpr, _constants(closed))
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
            if only_steps(eqn):
                inside, eqn = eqn.params["length"], eqn.replace(params={**eqn.params, "length": 1})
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
        if whole := [name for name in STATE if fields[name].dtype.kind != "f"]:
            raise UnsupportedError(f"the env's data.{whole[0]} holds integers, not floats")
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


def _constants(closed: Any) -> dict[Any, Any]:
    pairs = zip(closed.jaxpr.constvars, closed.consts, strict=True)
    return {var: x for var, x in pairs if not isinstance(x, jax.core.Tracer)}


def _known(eqn: Any, inner: Any, values: Sequence[Any]) -> dict[Any, Any]:
    """Returns the constants of a jaxpr that the equation calls with these values."""
    known: dict[Any, Any] = {}
    for param in eqn.params.values():
        if getattr(param, "jaxpr", None) is inner:
            known |= _constants(param)
    if eqn.primitive.name == "scan":
        values = values[: fixed_operands(eqn.params["jaxpr"], eqn.invars, eqn.outvars)]
    elif eqn.primitive.name == "cond":
        values = values[1:]
    elif eqn.primitive.name not in ("jit", "closed_call", "custom_jvp_call"):
        values = []
    return known | dict(zip(inner.invars, values, strict=False))
