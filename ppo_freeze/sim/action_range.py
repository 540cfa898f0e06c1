"""The range that an env clips its actions to, read from the jaxpr of its step."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from brax.envs.base import Env, State

from ppo_freeze._compat import scan_operands
from ppo_freeze.jaxprs import Equation, Program, Slot, trace
from ppo_freeze.sim.fused.opaque import EngineCall, engine_p, opaque_engines
from ppo_freeze.sim.shifts.episode import ShiftedEnv
from ppo_freeze.sim.wrappers import copied, with_wrappers_info


class Range(NamedTuple):
    """For each entry of an array, the values beyond which it makes no difference."""

    low: np.ndarray
    high: np.ndarray


_EVERYTHING = Range(np.array(-np.inf), np.array(np.inf))
_WITH_A_CONSTANT = ("max", "min", "add", "sub", "mul", "div")


def action_range(env: Env) -> Range:
    """Returns the range beyond which an action changes nothing but the reward and the metrics.

    The env may scale and shift its action, and then clip it or leave that to the actuators. If it
    does anything else with it, such as observing it, the range is everything.
    """
    while isinstance(env, ShiftedEnv):  # it passes each action on as it is
        env = env.env
    size = int(env.action_size)
    env = copied(env)

    def step(inputs: tuple[State, jax.Array]) -> list[jax.Array]:
        state, action = inputs
        after = env.step(with_wrappers_info(state), action)
        return jax.tree.leaves(after.replace(reward=None, metrics=None))

    with opaque_engines():
        state = jax.eval_shape(env.reset, jax.random.PRNGKey(0))
        program = trace(step, (state, jax.ShapeDtypeStruct((size,), jnp.result_type(float))))
    action = program.inputs[1]
    low, high = _range_of(action, program) if action else _EVERYTHING
    return Range(np.broadcast_to(low, size), np.broadcast_to(high, size))


def _range_of(slot: Slot, program: Program) -> Range:
    """Returns the smallest range that holds those of all its uses."""
    if slot in program.outputs:
        return _EVERYTHING
    low, high = _EVERYTHING.high, _EVERYTHING.low
    for equation in program.equations:
        for position, operand in enumerate(equation.inputs):
            if operand is slot:
                used = _range_in(equation, position, program)
                low, high = np.minimum(low, used.low), np.maximum(high, used.high)
    return Range(low, high)


def _range_in(equation: Equation, position: int, program: Program) -> Range:
    """Returns the range of one operand."""
    name = equation.primitive.name
    if equation.primitive is engine_p:
        return _control_range(equation.params["call"], equation.inputs, position)
    if name == "scan":
        return _range_in_loop(equation, position)
    if not equation.outputs or equation.result.shape != equation.inputs[position].aval.shape:
        return _EVERYTHING
    if name == "convert_element_type" and jnp.issubdtype(equation.result.dtype, jnp.floating):
        return _range_of(equation.outputs[0], program)
    if name not in _WITH_A_CONSTANT or (position == 1 and name in ("sub", "div")):
        return _EVERYTHING
    other = _constant(equation.inputs[1 - position], program)
    if other is None:
        return _EVERYTHING
    return _undone(name, other, _range_of(equation.outputs[0], program))


def _undone(name: str, other: np.ndarray, result: Range) -> Range:
    """Returns the range of `x`, given that of the operation `name` on `x` and `other`."""
    low, high = result
    if name == "max":
        return Range(np.maximum(low, other), high)
    if name == "min":
        return Range(low, np.minimum(high, other))
    if name in ("mul", "div") and not np.all(other):
        return _EVERYTHING
    inverse = {"add": np.subtract, "sub": np.add, "mul": np.divide, "div": np.multiply}[name]
    ends = inverse(low, other), inverse(high, other)
    return Range(np.minimum(*ends), np.maximum(*ends))


def _range_in_loop(equation: Equation, position: int) -> Range:
    body = equation.params["jaxpr"]
    fixed, _ = scan_operands(body, equation.inputs, equation.outputs)
    if position >= fixed:
        return _EVERYTHING
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in body.in_avals]
    program = trace(lambda inputs: jax.core.eval_jaxpr(body.jaxpr, body.consts, *inputs), shapes)
    slot = program.inputs[position]
    return _range_of(slot, program) if slot else _EVERYTHING


def _control_range(call: EngineCall, operands: list[Slot], position: int) -> Range:
    """Returns the actuators' range, if the operand is the engine's controls."""
    if call.mapped:
        return _EVERYTHING
    (model, data, *others), _ = call.arguments(operands)
    if others:  # Brax's own engines take the controls apart from the state
        controls, ends, limited = others[0], model.actuator.ctrl_range, True
    else:
        controls, ends, limited = data.ctrl, model.actuator_ctrlrange, model.actuator_ctrllimited
        if model.opt.disableflags & mujoco.mjtDisableBit.mjDSBL_CLAMPCTRL:
            return _EVERYTHING
    if controls is not operands[position] or isinstance(ends, Slot):
        return _EVERYTHING
    low, high = np.asarray(ends).T
    return Range(np.where(limited, low, -np.inf), np.where(limited, high, np.inf))


def _constant(slot: Slot, program: Program) -> np.ndarray | None:
    """Returns the slot's value, or None if it depends on the program's inputs."""
    needed = {slot}
    equations = []
    for equation in reversed(program.equations):
        if not needed.isdisjoint(equation.outputs):
            needed.update(equation.inputs)
            equations.append(equation)
    if not needed.isdisjoint(jax.tree.leaves(program.inputs)):
        return None
    values = {each: each.constant for each in needed}
    for equation in reversed(equations):
        results = equation.evaluate(*(values[each] for each in equation.inputs))
        values.update(zip(equation.outputs, results, strict=True))
    return np.asarray(values[slot])
