"""`export_policy`: the command `export`."""

import dataclasses
from itertools import starmap
from pathlib import Path
from typing import Any

from ppo_freeze.api.command import FileResult, command
from ppo_freeze.config.commands import Exporting
from ppo_freeze.console import Console
from ppo_freeze.errors import UsageError
from ppo_freeze.export.agreement import BATCH_SIZES, largest_difference
from ppo_freeze.export.formats import format_for
from ppo_freeze.imports import require
from ppo_freeze.networks.residual import residual_in_words
from ppo_freeze.report.check import verdict_line
from ppo_freeze.report.records import Records
from ppo_freeze.resolve.playback import Opened
from ppo_freeze.store.files import check_destination, write_whole
from ppo_freeze.store.policy import SavedPolicy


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
    policy's own actions, and its check didn't say `worse`.

    The result has the file's `path`, and the largest `difference` between its actions and the
    policy's. Those are compared in batches of 1 and 64, and with a memory over 50 steps, on
    observations of one to three deviations around the normalizer's mean. A network that computes in
    float16 needs a wider `tolerance`.

    **ONNX** is opset 13 and IR version 7. From an ONNX base, the inputs and outputs keep their
    names, order, shapes and types, and a fixed batch stays fixed unless you give `any_batch`.
    Outputs that are computed from the action follow the new one, and the export is refused if one
    can't. Other outputs, such as a value, keep the original's weights, and may raise the opset to
    the original's. A chunked policy drops them. If the residual reads a key that the base doesn't,
    that is one more input.

    **TorchScript** has `reset()` and `reset_memory()`, which do the same. `forward` takes any
    leading axes, or with a memory one observation a call. From a TorchScript base, a tuple has the
    action in the same place and None elsewhere, a buffer `memory.h` becomes `memory_h`, and extra
    files are copied. From an ONNX base, `forward` takes that file's inputs other than its state.

    **JAX's format** is made for CPUs, GPUs and TPUs. `call` takes one array or a dict of the
    inputs, and with a memory `call(obs, states)` returns the action and the next states.

    **Your own network** is translated from the JAX primitives that its action depends on, and one
    with no translation is refused by name. Transposed convolutions, FFTs, matrix decompositions,
    bfloat16 and `.at[].add` have none. Inputs are float32, so cast any integers inside the module.
    The run's Python files are imported only for such a network, or for a function as the base.

    **Metadata.** An ONNX file has these keys, and a TorchScript file has them in its extra file
    `ppo_freeze.json`. Those of the bound are left out if the base has trained too.

    - `ppo_freeze.residual_bound`: the most by which any action differs from the base's.
    - `ppo_freeze.residual_bounds`: on a clone with units of its own, the bound for each entry.
    - `ppo_freeze.base_low` and `ppo_freeze.base_high`: where the base's action is clipped first.
    - `ppo_freeze.verdict` and `ppo_freeze.check`: the check's verdict, and its record as JSON.
    """
    exporting = Exporting.pick({"out": out, **options})
    path = Path(exporting.out).expanduser()
    file_format = format_for(path, exporting)
    check_destination(path, "out")
    require(file_format.extra, *file_format.libraries)
    opened = Opened.read({"run": run, **options})
    saved = opened.saved
    _check_verdict(saved, exporting.force, bool(options.get("best")))
    networks, variables = opened.networks()
    file, controller = file_format.convert(saved, networks, variables, exporting)
    data = file.serialize()
    difference = largest_difference(file.load(data), controller, saved, exporting.tolerance)
    write_whole(path, data)

    facts = {"file": f"{path} ({file.label}; {len(data) / 1000:,.0f} kB)"}
    for name, tensors in file.tensors().items():
        if tensors:
            facts[name] = ", ".join(starmap(_tensor, tensors))
    policy = saved.weights.policy
    if residual := residual_in_words(policy, saved.description.base_has_trained(policy)):
        facts["residual"] = residual
    if saved.check:
        facts["check"] = verdict_line(saved.check)
    elif saved.run and Records(saved.run).pretrained:
        facts["check"] = "none yet. `ppo-freeze check` compares the policy with its base"
        if not saved.step:
            facts["check"] = "none. This is step 0, which is the base itself"
    sizes = " and ".join(map(str, BATCH_SIZES))
    facts["largest difference"] = f"{difference:.1e} from the policy, for batches of {sizes}"
    return Export(path, difference, facts)


def _check_verdict(saved: SavedPolicy, force: bool, is_best: bool) -> None:
    if saved.check and saved.check["verdict"] == "worse" and not force:
        other = "" if is_best else "`best` exports the run's best checkpoint, and "
        raise UsageError(
            f"the policy's check says that it is worse than its base. {saved.check['reason']}\n"
            f"  {other}`force` exports this one all the same"
        )


def _tensor(name: str, shape: list[int | str], dtype: Any) -> str:
    return f"{name} {dtype}[{', '.join(map(str, shape))}]"
