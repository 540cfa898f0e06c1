"""The formats that a policy is exported in. A new one is a row of `FORMATS` and its function."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from brax.training.agents.ppo.networks import PPONetworks

from ppo_freeze.config.commands import Exporting
from ppo_freeze.errors import UsageError, brief
from ppo_freeze.export.agreement import Step
from ppo_freeze.export.controller import Controller
from ppo_freeze.networks.base import taking_first
from ppo_freeze.networks.residual import residual_bound, residual_constants
from ppo_freeze.params.tree import Tree
from ppo_freeze.store.policy import SavedPolicy

_OF_THE_CHECK = "verdict", "reason", "repaired", "physics", "rows"
PLATFORMS = "cpu", "cuda", "rocm", "tpu"

Tensor = tuple[str, list[int | str], Any]  # a name, a shape whose batch may be a name, and a dtype


class ExportedFile(Protocol):
    """A controller in one format."""

    @property
    def label(self) -> str:
        """The format and its version, for the user."""

    def serialize(self) -> bytes:
        """Returns the content of the file."""

    def load(self, data: bytes) -> Step:
        """Returns what the format's own runtime makes of `data`, called as `Controller.step` is."""

    def tensors(self) -> dict[str, list[Tensor]]:
        """Returns the file's inputs and outputs, in named groups."""


class ExportFormat(NamedTuple):
    """One format.

    Attributes:
        convert: returns the policy in this format, and the controller that it must agree with.
        extra: the extra of this package that it needs.
        libraries: the modules that it needs of that extra.
        options: the options that only this format takes.
    """

    convert: Callable[[SavedPolicy, PPONetworks, Tree, Exporting], tuple[ExportedFile, Controller]]
    extra: str
    libraries: tuple[str, ...]
    options: tuple[str, ...] = ()


def format_for(path: Path, options: Exporting) -> ExportFormat:
    """Returns the format that the path's suffix names. Another format's options are refused."""
    if path.suffix not in FORMATS:
        raise UsageError(f"`out`: {path} must end in one of {', '.join(FORMATS)}")
    chosen = FORMATS[path.suffix]
    for suffix, other in FORMATS.items():
        for name in other.options:
            if getattr(options, name) and name not in chosen.options:
                raise UsageError(f"`{name}` is for {suffix} files, and `out` is {path}")
    return chosen


def _controller(saved: SavedPolicy, networks: PPONetworks, variables: Tree) -> Controller:
    shapes = saved.description.observation_size
    return Controller(networks, saved.weights.normalizer, variables, shapes)


def _to_onnx(
    saved: SavedPolicy, networks: PPONetworks, variables: Tree, options: Exporting
) -> tuple[ExportedFile, Controller]:
    # Only now, since onnx and torch are slow to import.
    from ppo_freeze.onnx.from_jax.model import OnnxExport

    controller = _deployed_controller(saved, networks, variables)
    names = options.input_names, options.output_names
    graph = saved.description.graph
    return OnnxExport(controller, graph, *names, options.any_batch, _metadata(saved)), controller


def _to_torchscript(
    saved: SavedPolicy, networks: PPONetworks, variables: Tree, options: Exporting
) -> tuple[ExportedFile, Controller]:
    from ppo_freeze.onnx.to_torch.module import TorchScriptExport

    controller = _deployed_controller(saved, networks, variables)
    return TorchScriptExport(controller, saved.description.graph, _metadata(saved)), controller


def _deployed_controller(saved: SavedPolicy, networks: PPONetworks, variables: Tree) -> Controller:
    """Returns the controller for a file that takes an imported file's place."""
    from ppo_freeze.onnx.from_jax.shell import can_lengthen

    graph = saved.description.graph
    columns = saved.description.options.get("columns")
    if graph and columns and not can_lengthen(graph):
        # The file's own inputs stay, and the new entries follow them.
        networks = taking_first(networks, graph.obs_key, columns)
    return _controller(saved, networks, variables)


def _metadata(saved: SavedPolicy) -> dict[str, str]:
    """Returns what a file says of its policy: the residual's limits and the check's verdict."""
    from ppo_freeze.onnx.from_jax.exported import OWN_METADATA

    facts = _residual_limits(saved)
    if saved.check:  # without the names of the env and the base, which may be the user's paths
        table = {name: saved.check[name] for name in _OF_THE_CHECK}
        facts |= {"verdict": saved.check["verdict"], "check": json.dumps(table)}
    return {OWN_METADATA + name: text for name, text in facts.items()}


def _residual_limits(saved: SavedPolicy) -> dict[str, str]:
    """Returns what a file can say of how far its action may be from the base's."""
    policy = saved.weights.policy
    bound = residual_bound(policy)
    if bound is None or saved.description.base_has_trained(policy):
        return {}
    limits = {"residual_bound": str(bound)}
    constants = residual_constants(policy)
    if "share" in constants:
        limits["residual_bounds"] = ",".join(f"{bound * x:.6g}" for x in constants["share"])
    for end in ("high", "low"):
        if end in constants:
            limits[f"base_{end}"] = ",".join(map(str, constants[end]))
    return limits


def _to_jax_export(
    saved: SavedPolicy, networks: PPONetworks, variables: Tree, options: Exporting
) -> tuple[ExportedFile, Controller]:
    controller = _controller(saved, networks, variables)
    return JaxExport(controller), controller


@dataclasses.dataclass(frozen=True)
class JaxExport:
    """A controller as `jax.export` serializes it, which takes any module but needs JAX to run."""

    controller: Controller
    label = f"jax.export, for {', '.join(PLATFORMS)}"

    def serialize(self) -> bytes:
        """Returns a function of the observations, an array or a dict, with the weights inside.

        With memory, it also takes a list of states, and returns `(action, states)`.
        """
        controller = self.controller

        def act(row: Any, states: Any = None) -> Any:
            given = dict(controller.as_named(row))
            given.update(zip(controller.states, states or [], strict=True))
            # Mapped over rows, a module sees only shapes that are numbers.
            outputs = controller.step(jax.tree.map(lambda x: x[None], given))
            action, *after = (x[0] for x in outputs)
            return (action, after) if states else action

        (batch,) = jax.export.symbolic_shape("batch")
        shapes = controller.inputs | controller.states
        given = {k: jax.ShapeDtypeStruct((batch, *x), jnp.float32) for k, x in shapes.items()}
        exporter = jax.export.export(jax.jit(jax.vmap(act)), platforms=PLATFORMS)
        try:
            return bytes(exporter(*self._arguments(given)).serialize())
        except (NotImplementedError, ValueError) as error:
            raise UsageError(f"jax.export cannot serialize this policy: {brief(error)}") from error

    def load(self, data: bytes) -> Step:
        """Returns the function as JAX reads it back, in the form of the controller's `step`."""
        exported = jax.export.deserialize(bytearray(data))
        return lambda given: jax.tree.leaves(exported.call(*self._arguments(given)))

    def tensors(self) -> dict[str, list[Tensor]]:
        """Returns the name, shape and type of each input and output."""
        controller = self.controller
        inputs = controller.inputs | controller.states
        results = controller.program.outputs
        action, *states = (
            (name, ["batch", *x.aval.shape[1:]], x.aval.dtype)
            for name, x in zip(controller.outputs, results, strict=True)
        )
        return {
            "inputs": [(key, ["batch", *shape], "float32") for key, shape in inputs.items()],
            "output": [action],
            "next states": states,
        }

    def _arguments(self, given: Mapping[str, Any]) -> list[Any]:
        obs = self.controller.as_argument({name: given[name] for name in self.controller.inputs})
        states = [given[name] for name in self.controller.states]
        return [obs, states] if states else [obs]


# By the suffix of the file.
FORMATS = {
    ".onnx": ExportFormat(
        _to_onnx, "export", ("onnx", "onnxruntime"), ("input_names", "output_names", "any_batch")
    ),
    ".pt": ExportFormat(_to_torchscript, "torch", ("torch",)),
    ".jaxexport": ExportFormat(_to_jax_export, "export", ("flatbuffers",)),
}
