"""A torch module as a graph: exported to ONNX, imported, and compared with torch."""

import contextlib
import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
import torch

from ppo_freeze.errors import refusing
from ppo_freeze.importers.pytorch.safe_loading import OPSET
from ppo_freeze.onnx.spec import GraphSpec
from ppo_freeze.onnx.to_jax.reference import HALF_TOLERANCE, TOLERANCE, check_close
from ppo_freeze.onnx.to_jax.translate import read_export
from ppo_freeze.params.tree import Tree

_SPREADS = np.geomspace(0.01, 1, 20)  # of the observations, at each step of the comparison


class Carried(NamedTuple):
    """A tensor of state: its names in the graph, and its value at the start of an episode."""

    input: str
    output: str
    initial: torch.Tensor


@contextlib.contextmanager
def inference() -> Iterator[None]:
    """Runs torch without gradients, without optimizing TorchScript, and without its output."""
    with torch.no_grad(), torch.jit.optimized_execution(False), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with contextlib.redirect_stdout(io.StringIO()):  # a module may print
            yield


def as_graph(
    module: torch.nn.Module, example: torch.Tensor, carried: Sequence[Carried]
) -> tuple[GraphSpec, Tree]:
    """Returns the graph of a module from `(obs, *state)` to `(actions, *state)`."""
    # A failed export logs the whole graph, and the exporter turns that log back on if it is off.
    no_log = mock.patch.object(torch._C, "_jit_onnx_log")
    buffer = io.BytesIO()
    with refusing("torch can't export it to ONNX"), inference(), no_log:
        # Only the older exporter takes TorchScript, and it needs no other package.
        torch.onnx.export(
            module,
            (example, *(each.initial.clone() for each in carried)),
            buffer,
            input_names=["obs", *(each.input for each in carried)],
            output_names=["actions", *(each.output for each in carried)],
            opset_version=OPSET,
            dynamo=False,
        )
    pairs = {each.input: each.output for each in carried}
    initial = {each.input: each.initial.detach().float().numpy() for each in carried}
    return read_export(buffer.getvalue(), pairs, initial)


def check_against_torch(
    spec: GraphSpec,
    variables: Tree,
    act: Callable[[torch.Tensor], torch.Tensor],
    example: torch.Tensor,
) -> None:
    """Raises unless the graph gives the actions of `act`, over the first steps of an episode."""
    draws = np.random.default_rng(0).standard_normal((len(_SPREADS), spec.observation_size))
    rows = (_SPREADS[:, None] * draws).astype(np.float32)
    step = jax.jit(spec.step)
    state = spec.initial_state()
    ours = []
    with jax.default_matmul_precision("highest"):
        for row in rows:
            action, state = step(variables, row, state)
            ours.append(action)
    with refusing("torch can't run it"), inference():
        observations = (torch.tensor(row).reshape(example.shape).to(example) for row in rows)
        theirs = np.array([act(obs).flatten().tolist() for obs in observations])
    tolerance = HALF_TOLERANCE if example.element_size() < 4 else TOLERANCE
    check_close(np.stack(ours), theirs, tolerance, "actions", "torch")
