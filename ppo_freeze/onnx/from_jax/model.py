"""An export as an ONNX file, which onnxruntime runs."""

import functools
from collections.abc import Mapping, Sequence

import onnx
import onnxruntime

from ppo_freeze.errors import UsageError, brief
from ppo_freeze.onnx.from_jax.exported import ExportedModel, Runner
from ppo_freeze.onnx.from_jax.translate import OTHER_ROUTE, TracedPolicy
from ppo_freeze.onnx.protos import opset_of
from ppo_freeze.onnx.spec import GraphSpec


class OnnxExport(ExportedModel):
    """The model itself as the file. Its inputs and outputs may get other names."""

    runtime = "onnxruntime"

    def __init__(
        self,
        controller: TracedPolicy,
        base: GraphSpec | None,
        input_names: Sequence[str] = (),
        output_names: Sequence[str] = (),
        any_batch: bool = False,
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(controller, base, any_batch, metadata or {})
        _rename(self._model.graph, input_names, output_names)

    @property
    def label(self) -> str:
        return f"ONNX, opset {opset_of(self._model)}"

    def serialize(self) -> bytes:
        return self._model.SerializeToString()

    def _runner(self, data: bytes) -> Runner:
        return functools.partial(_session_of(data).run, None)


def _rename(graph: onnx.GraphProto, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    new: dict[str, str] = {}
    sides = [("input", graph.input, inputs), ("output", graph.output, outputs)]
    for side, values, names in sides:
        old = [each.name for each in values]
        if names and len(names) != len(old):
            raise UsageError(
                f"`{side}_names`: expected a name for each of {', '.join(old)}, "
                f"got {', '.join(names)}"
            )
        new.update(zip(old, names, strict=False))
    tensors = {x.name for x in (*graph.input, *graph.initializer)}
    final = [new.get(x, x) for x in tensors.union(*(node.output for node in graph.node))]
    for name in new.values():
        if final.count(name) > 1:
            raise UsageError(f"`input_names`, `output_names`: two tensors would be named {name!r}")
    for value in (*graph.input, *graph.output):
        value.name = new.get(value.name, value.name)
    for node in graph.node:
        node.input[:] = [new.get(name, name) for name in node.input]
        node.output[:] = [new.get(name, name) for name in node.output]


def _session_of(data: bytes) -> onnxruntime.InferenceSession:
    """Returns the model as onnxruntime runs it."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # its pool ignores the cores that a job is confined to
    options.log_severity_level = 4  # what goes wrong is raised too
    try:
        onnx.checker.check_model(data, full_check=True)
        return onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors have no other base
        raise UsageError(
            f"onnxruntime cannot run this policy: {brief(error)}\n  {OTHER_ROUTE}"
        ) from error
