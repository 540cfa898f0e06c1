"""Writes a saved policy as one file, for ONNX runtimes or for JAX alone.

Raw observations go in and deterministic actions come out, for any batch size.
A policy that came from an ONNX file gets that file's inputs, outputs and metadata.
A policy with memory also takes and returns its state, which is zeros at an episode's start.
The file is written only if it gives the policy's own actions.
"""

import dataclasses
from itertools import starmap
from pathlib import Path
from typing import Any

from ppo_freeze.cli.playback import PlaybackOptions, config_of, own_code
from ppo_freeze.cli.task import Saved
from ppo_freeze.config import kinds
from ppo_freeze.config.options import Options, fields_of, option, same_as
from ppo_freeze.console import Console
from ppo_freeze.errors import UsageError
from ppo_freeze.imports import quietly, require
from ppo_freeze.store.files import check_destination, write_whole
from ppo_freeze.store.inputs import check_code

_LIBRARIES = {".onnx": ["onnx", "onnxruntime"], ".jaxexport": ["flatbuffers"]}  # for each suffix
_ONLY_ONNX = ("input_names", "output_names", "any_batch")
_CODE = ("network_factory", "base")
_names = kinds.listed(kinds.text)


@dataclasses.dataclass(frozen=True)
class Exporting(Options):
    """The export"""

    out: str = option("policy.onnx", kinds.text, "a new file: .onnx, or .jaxexport for any module")
    tolerance: float = option(
        1e-5,
        kinds.real(above=True),
        "how far its actions may be from the policy's; relative, for actions larger than 1",
    )
    input_names: tuple[str, ...] = option((), _names, "other names for the ONNX inputs, in order")
    output_names: tuple[str, ...] = option((), _names, "other names for its outputs, in order")
    any_batch: bool = option(
        False, kinds.switch, "take any batch size, though the imported file fixed one"
    )
    network_factory: Any = same_as(fields_of([PlaybackOptions])["network_factory"])
    base: str | None = same_as(fields_of([PlaybackOptions])["base"])


GROUPS = [Saved, Exporting]


def run(flags: dict[str, Any]) -> None:
    options = Exporting.pick(flags | {"network_factory": None})
    out = Path(options.out).expanduser()
    if out.suffix not in _LIBRARIES:
        raise UsageError(f"`out`: {out} must end in {' or '.join(_LIBRARIES)}")
    for name in _ONLY_ONNX if out.suffix != ".onnx" else ():
        if getattr(options, name):
            raise UsageError(f"`{name}` is for .onnx files, and `out` is {out}")
    check_destination(out, "out")
    require("export", *_LIBRARIES[out.suffix])
    saved = Saved.pick(flags).read()
    controller = _controller_of(saved, flags, out.suffix)
    from ppo_freeze.export.check import BATCH_SIZES, largest_difference
    from ppo_freeze.networks.residual import residual_in_words

    form = _in_format(out.suffix, controller, saved, options)
    data = form.serialize()
    difference = largest_difference(form.load(data), controller, saved, options.tolerance)
    write_whole(out, data)
    tensors = {name: ", ".join(starmap(_tensor, x)) for name, x in form.tensors().items() if x}
    sizes = " and ".join(map(str, BATCH_SIZES))
    policy = saved.weights.policy
    residual = residual_in_words(policy, saved.description.base_has_trained(policy))
    Console().facts(
        {
            "file": f"{out} ({form.label}; {len(data) / 1000:,.0f} kB)",
            **tensors,
            **({"residual": residual} if residual else {}),
            "largest difference": f"{difference:.1e} from the policy, for batches of {sizes}",
        }
    )


def _in_format(suffix: str, controller: Any, saved: Any, options: Exporting) -> Any:
    """Returns an object with `serialize`, `load`, `tensors` and `label`."""
    if suffix == ".onnx":
        from ppo_freeze.export.deployment import Deployment

        settings = {name: getattr(options, name) for name in _ONLY_ONNX}
        return Deployment(
            controller, saved.description.graph, metadata=_metadata(saved), **settings
        )
    from ppo_freeze.export.jax_format import JaxExport

    return JaxExport(controller)


def _metadata(saved: Any) -> dict[str, str]:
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


def _controller_of(saved: Any, flags: dict[str, Any], suffix: str) -> Any:
    with quietly():
        from ppo_freeze.export.controller import Controller
        from ppo_freeze.policies import networks_of

    # A run's config may name Python files, which are imported only if there is no other way.
    values = (config_of(saved) if saved.description.needs_code else {}) | flags
    check_code(saved.inputs, {name: values.get(name) for name in _CODE}, flags)
    networks, policy = networks_of(saved, *own_code(values, flags))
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
