"""`export_policy`: the command `export`."""

import dataclasses
from itertools import starmap
from pathlib import Path
from typing import Any

from ppo_freeze.api.command import FileResult, command
from ppo_freeze.config.commands import Exporting
from ppo_freeze.console import Console
from ppo_freeze.errors import UsageError
from ppo_freeze.export.check import BATCH_SIZES, largest_difference
from ppo_freeze.export.controller import Controller
from ppo_freeze.imports import require
from ppo_freeze.networks.residual import residual_in_words
from ppo_freeze.resolve.playback import Opened
from ppo_freeze.store.files import check_destination, write_whole
from ppo_freeze.store.policy import SavedPolicy

_LIBRARIES = {".onnx": ["onnx", "onnxruntime"], ".jaxexport": ["flatbuffers"]}  # for each suffix
_ONLY_ONNX = ("input_names", "output_names", "any_batch")


@dataclasses.dataclass(frozen=True, repr=False)
class Export(FileResult):
    """An exported policy.

    Attributes:
        path: the file.
        difference: the largest between the file's actions and the policy's.
    """

    path: Path
    difference: float
    facts: dict[str, str]

    def show(self, console: Console) -> None:
        console.facts(self.facts)


@command
def export_policy(run: Any, out: Any = "policy.onnx", **options: Any) -> Export:
    """Writes a policy as one file, as `ppo-freeze export` does.

    It takes a run, a path, or what `load_policy` returns. The file is written only if it gives the
    policy's own actions.
    """
    exporting = Exporting.pick({"out": out, **options})
    path = Path(exporting.out).expanduser()
    if path.suffix not in _LIBRARIES:
        raise UsageError(f"`out`: {path} must end in {' or '.join(_LIBRARIES)}")
    for name in _ONLY_ONNX:
        if getattr(exporting, name) and path.suffix != ".onnx":
            raise UsageError(f"`{name}` is for .onnx files, and `out` is {path}")
    check_destination(path, "out")
    require("export", *_LIBRARIES[path.suffix])
    opened = Opened.read({"run": run, **options})
    saved, controller = opened.saved, _controller_of(opened, path.suffix)
    form = _in_format(path.suffix, controller, saved, exporting)
    data = form.serialize()
    difference = largest_difference(form.load(data), controller, saved, exporting.tolerance)
    write_whole(path, data)

    facts = {"file": f"{path} ({form.label}; {len(data) / 1000:,.0f} kB)"}
    for name, tensors in form.tensors().items():
        if tensors:
            facts[name] = ", ".join(starmap(_tensor, tensors))
    policy = saved.weights.policy
    if residual := residual_in_words(policy, saved.description.base_has_trained(policy)):
        facts["residual"] = residual
    sizes = " and ".join(map(str, BATCH_SIZES))
    facts["largest difference"] = f"{difference:.1e} from the policy, for batches of {sizes}"
    return Export(path, difference, facts)


def _in_format(suffix: str, controller: Controller, saved: SavedPolicy, options: Exporting) -> Any:
    """Returns an object with `serialize`, `load`, `tensors` and `label`."""
    if suffix == ".onnx":
        from ppo_freeze.export.deployment import Deployment

        settings = {name: getattr(options, name) for name in _ONLY_ONNX}
        return Deployment(
            controller, saved.description.graph, metadata=_metadata(saved), **settings
        )
    from ppo_freeze.export.jax_format import JaxExport

    return JaxExport(controller)


def _metadata(saved: SavedPolicy) -> dict[str, str]:
    """Returns what the ONNX file says of how far its action can be from the base's."""
    from ppo_freeze.export.deployment import OWN_METADATA
    from ppo_freeze.networks.residual import residual_bound, residual_constants

    constants = residual_constants(saved.weights.policy)
    bound = residual_bound(saved.weights.policy)
    if bound is None or saved.description.base_has_trained(saved.weights.policy):
        return {}
    metadata = {f"{OWN_METADATA}residual_bound": str(bound)}
    for end in sorted(constants.keys() & {"low", "high"}):
        metadata[f"{OWN_METADATA}base_{end}"] = ",".join(map(str, constants[end]))
    return metadata


def _controller_of(opened: Opened, suffix: str) -> Controller:
    saved, (networks, policy) = opened.saved, opened.networks()
    graph, columns = saved.description.graph, saved.description.options.get("columns")
    if graph and columns and suffix == ".onnx":
        from ppo_freeze.export.shell import can_lengthen
        from ppo_freeze.networks.wider import taking_first

        if not can_lengthen(graph):  # the file's own inputs stay, and the new entries follow
            networks = taking_first(networks, graph.obs_key, columns)
    shapes = saved.description.observation_size
    return Controller(networks, saved.weights.normalizer, policy, shapes)


def _tensor(name: str, shape: list[Any], dtype: Any) -> str:
    return f"{name} {dtype}[{', '.join(map(str, shape))}]"
