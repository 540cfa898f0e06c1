"""A traced function as an ONNX model, translated one primitive at a time."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import jax
import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper

from ppo_freeze.errors import UsageError
from ppo_freeze.jaxprs import Equation, Program, Slot, trace
from ppo_freeze.onnx.from_jax.builder import OnnxBuilder, Rows, UntranslatableError, Value
from ppo_freeze.onnx.from_jax.rules import RULES
from ppo_freeze.onnx.graph import Shape
from ppo_freeze.onnx.operators.basic import Array
from ppo_freeze.onnx.spec import GraphSpec
from ppo_freeze.params.tree import Tree

# Those of ONNX 1.8, since the runtime on a robot is often years old.
OPSET, IR_VERSION = 13, 7

_DTYPES = {"bool", "uint8", "int32", "int64", "float16", "float32", "float64"}
OTHER_ROUTE = "Export it in JAX's own format instead, with `out` policy.jaxexport"


class TracedPolicy(Protocol):
    """What exporting needs of a policy. `export.controller.Controller` describes each part."""

    inputs: dict[str, Shape]
    states: dict[str, Shape]
    base_states: dict[str, str]
    outputs: list[str]
    program: Program
    variables: Tree

    def keys_of(self, base: GraphSpec) -> list[str]: ...


def policy_to_model(controller: TracedPolicy) -> onnx.ModelProto:
    """Returns the model, with the weights inside."""
    inputs = controller.inputs | controller.states
    return program_to_model(controller.program, inputs, controller.outputs)


def function_to_model(act: Callable[[jax.Array], jax.Array], size: int) -> onnx.ModelProto:
    """Returns the model of a function from one flat observation of this size to an action."""
    one = {"obs": jax.ShapeDtypeStruct((1, size), np.float32)}
    program = trace(lambda given: [jax.vmap(act)(given["obs"])], one)
    return program_to_model(program, {"obs": (size,)}, ["action"])


def program_to_model(
    program: Program, inputs: Mapping[str, Shape], names: Sequence[str]
) -> onnx.ModelProto:
    """Returns a model with these `inputs`, each without its batch, and outputs of these `names`."""
    graph = OnnxBuilder(next(iter(inputs)))
    values: dict[Slot, Any] = {
        program.inputs[name]: Rows(name, shape, (1, *shape)) for name, shape in inputs.items()
    }
    for equation in program.equations:
        operands = [values.get(slot, slot.constant) for slot in equation.inputs]
        values.update(zip(equation.outputs, _results(graph, equation, operands), strict=True))
    outputs = []
    for name, slot in zip(names, program.outputs, strict=True):
        value = values.get(slot, slot.constant)
        result = graph.rows(_as_value(value), slot.aval.shape[1:])
        graph.name(result, name)
        outputs.append(_declared(name, slot.aval.shape[1:], slot.aval.dtype))
    declared = [_declared(name, shape, np.float32) for name, shape in inputs.items()]
    whole = helper.make_graph(graph.nodes, "policy", declared, outputs, graph.constants)
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model(
        whole, opset_imports=opsets, ir_version=IR_VERSION, producer_name="ppo-freeze"
    )


def _results(graph: OnnxBuilder, equation: Equation, operands: list[Any]) -> list[Any]:
    """Returns an equation's outputs: as constants if no observation changes them, or as nodes."""
    if not any(isinstance(x, Rows) for x in operands):
        return equation.evaluate(*operands)
    name = equation.primitive.name
    try:
        if name not in RULES:
            raise UntranslatableError
        for slot in equation.inputs + equation.outputs:
            if str(slot.aval.dtype) not in _DTYPES:
                raise UntranslatableError(f"in {slot.aval.dtype}")
        results: Any = RULES[name](graph, equation, *map(_as_value, operands))
    except UntranslatableError as error:
        use = f"{name!r} {error}".strip()
        raise UsageError(
            f"the policy uses JAX's primitive {use}, which has no translation to ONNX or "
            f"TorchScript.\n  {OTHER_ROUTE}"
        ) from None
    if not isinstance(results, list):
        results = [results]
    values: list[Value] = []
    for result, slot in zip(results, equation.outputs, strict=True):
        if slot.aval.size:
            values.append(Rows(result.name, result.held, slot.aval.shape))
        else:  # an empty tensor has no batch size to infer, so it counts as a constant
            values.append(np.zeros(slot.aval.shape, slot.aval.dtype))
    return values


def _as_value(x: Rows | Array) -> Value:
    return x if isinstance(x, Rows) else np.asarray(x)


def _declared(name: str, shape: Shape, dtype: DTypeLike) -> onnx.ValueInfoProto:
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, element, ["batch", *shape])
