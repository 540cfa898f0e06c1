"""Writes a saved policy as one file, for ONNX runtimes or for JAX alone.

Raw observations go in and deterministic actions come out, for any batch size.
The file is written only if it gives the policy's own actions.
"""

import dataclasses
import importlib
from pathlib import Path
from typing import Any

from ppo_freeze import kinds
from ppo_freeze.cli.architecture import network_factory
from ppo_freeze.cli.scene import Playing, config_of
from ppo_freeze.cli.task import Saved
from ppo_freeze.console import Console
from ppo_freeze.errors import UsageError
from ppo_freeze.imports import quietly, require
from ppo_freeze.options import Options, fields_of, option, same_as
from ppo_freeze.store.files import check_destination, write_whole

# For each suffix: the module that has `serialize`, `load` and `LABEL`, and what it needs.
_FORMATS = {
    ".onnx": ("ppo_freeze.export.onnx_format", ["onnx", "onnxruntime"]),
    ".jaxexport": ("ppo_freeze.export.jax_format", ["flatbuffers"]),
}


@dataclasses.dataclass(frozen=True)
class Exporting(Options):
    """The export"""

    out: str = option("policy.onnx", kinds.text, "a new file: .onnx, or .jaxexport for any module")
    tolerance: float = option(
        1e-5,
        kinds.real(above=True),
        "how far its actions may be from the policy's; relative, for actions larger than 1",
    )
    network_factory: Any = same_as(fields_of([Playing])["network_factory"])


GROUPS = [Saved, Exporting]


def run(flags: dict[str, Any]) -> None:
    options = Exporting.pick(flags | {"network_factory": None})
    out = Path(options.out).expanduser()
    if out.suffix not in _FORMATS:
        raise UsageError(f"`out`: {out} must end in {' or '.join(_FORMATS)}")
    check_destination(out, "out")
    module, libraries = _FORMATS[out.suffix]
    require("export", *libraries)
    saved = Saved.pick(flags).read()
    controller = _controller_of(saved, flags)
    from ppo_freeze.export.check import BATCH_SIZES, largest_difference

    form = importlib.import_module(module)
    data = form.serialize(controller)
    exported = form.load(data, controller)
    difference = largest_difference(exported, controller, saved, options.tolerance)
    write_whole(out, data)
    action, sizes = controller.program.output.aval, " and ".join(map(str, BATCH_SIZES))
    Console().facts(
        {
            "file": f"{out} ({form.LABEL}; {len(data) / 1000:,.0f} kB)",
            "inputs": ", ".join(_tensor(*each) for each in controller.inputs.items()),
            "output": _tensor(controller.output, action.shape[1:], action.dtype),
            "largest difference": f"{difference:.1e} from the policy, for batches of {sizes}",
        }
    )


def _controller_of(saved: Any, flags: dict[str, Any]) -> Any:
    with quietly():
        from ppo_freeze.export.controller import Controller
        from ppo_freeze.policies import networks_of

    values = config_of(saved) | flags
    factory = network_factory(values) if values.get("network_factory") else None
    networks, policy = networks_of(saved, factory)
    shapes = saved.description.observation_size
    return Controller(networks, saved.weights.normalizer, policy, shapes)


def _tensor(name: str, shape: tuple[int, ...], dtype: Any = "float32") -> str:
    return f"{name} {dtype}[{', '.join(map(str, ['batch', *shape]))}]"
