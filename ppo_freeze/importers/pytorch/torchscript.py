"""A TorchScript module as a base policy."""

import base64
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ppo_freeze.errors import UsageError, refusing
from ppo_freeze.importers.imported import TO_ONNX, Imported, from_graph, reading
from ppo_freeze.importers.pytorch.convert import Carried, as_graph, check_against_torch, inference
from ppo_freeze.importers.pytorch.safe_loading import (
    block_branches,
    check_graph,
    check_not_blocked,
    extra_files,
    inlined,
    load_module,
)
from ppo_freeze.onnx.graph import RESETS, ScriptForm

_STEPS = 16  # of a trial, since an observation may pass through several attributes in turn
_WIDEST = 1024  # every width up to this is tried, if none of the module's own sizes fits

AttributePath = tuple[str, ...]  # the names that lead from a module to one of its attributes


def read(path: Path, assume: Mapping[str, Any]) -> Imported:
    """Returns the module's policy. The tensors that its `forward` changes become the state."""
    with reading(path, assume, takes=("observation_size", "output", "policy_obs_key", "chunked")):
        return _imported(load_module(path), extra_files(path), assume)


def _imported(
    module: torch.jit.ScriptModule, extra: Mapping[str, bytes], assume: Mapping[str, Any]
) -> Imported:
    _check_signature(module)
    with refusing("torch can't run it"), inference():
        resets = _resets_of(module)
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        # First, since torch keeps a copy of a method once another that calls it is inlined.
        block_branches(inlined(module.forward))
        for function in (module.forward, *resets, *hooks):
            check_graph(inlined(function))
        for reset in resets:  # it may have been saved in the middle of an episode
            reset()
        trial = _Trial(module)
        example, assumed = trial.find_input(assume.get("observation_size"))
        result = module(example.clone())
        output = _choose_output(result, assume.get("output"))
        changing = trial.changing_tensors(example)
    carried = [Carried("_".join(x), "_".join(["next", *x]), trial.start[x]) for x in changing]
    with refusing("its state can't be made an input"), inference():
        pure = _WithStateAsArguments(module, changing, output).eval()
    spec, variables = as_graph(pure, example, carried)

    def act(obs: torch.Tensor) -> torch.Tensor:
        return module(obs) if output is None else module(obs)[output]

    _restore(module, trial.start)
    check_against_torch(spec, variables, act, example)
    if output is not None:
        assumed["output"] = output
    script = ScriptForm(
        argument=module.forward.schema.arguments[1].name,
        results=None if output is None else len(result),
        place=output,
        buffers=[name.replace(".", "_") for name, _ in module.named_buffers()],
        extra_files={name: base64.b64encode(content).decode() for name, content in extra.items()},
    )
    return from_graph(dataclasses.replace(spec, script=script), variables, assume, assumed)


def _check_signature(module: torch.jit.ScriptModule) -> None:
    if not module._c._has_method("forward"):
        raise UsageError(f"it has no forward method. {TO_ONNX}")
    needed = [x for x in module.forward.schema.arguments[1:] if not x.has_default_value()]
    if [str(x.type) for x in needed] != ["Tensor"]:
        takes = ", ".join(f"{x.name}: {x.type}" for x in needed)
        raise UsageError(f"its forward takes ({takes:.200}), not one tensor. {TO_ONNX}")


def _resets_of(module: torch.jit.ScriptModule) -> list[torch.ScriptMethod]:
    """Returns the methods that reset the module's state."""
    methods = [module._c._get_method(name) for name in RESETS if module._c._has_method(name)]
    return [method for method in methods if len(method.schema.arguments) == 1]


def _choose_output(result: Any, chosen: str | None) -> int | None:
    """Returns the action's position in a tuple, or None if the result is the action itself."""
    if isinstance(result, torch.Tensor):
        return None
    parts = result if isinstance(result, tuple) else ()
    tensors = [str(i) for i, part in enumerate(parts) if isinstance(part, torch.Tensor)]
    if not tensors:
        raise UsageError(f"its forward returns a {type(result).__name__}, not a tensor. {TO_ONNX}")
    if chosen not in (None, *tensors):
        raise UsageError(f"`assume`: output must be one of {', '.join(tensors)}, got {chosen!r}")
    return int(chosen or tensors[0])


class _Trial:
    """Runs a module from its starting attributes, to learn what TorchScript doesn't record."""

    def __init__(self, module: torch.jit.ScriptModule) -> None:
        self._module = module
        self.start = _attributes_of(module)
        constants = module.code_with_constants[1].const_mapping.values()  # of a frozen module
        every = (*module.parameters(), *self.start.values(), *constants)
        tensors = [x for x in every if isinstance(x, torch.Tensor) and x.is_floating_point()]
        self._sizes = sorted({size for x in tensors for size in x.shape} - {0, 1})
        self._dtype = tensors[0].dtype if tensors else torch.float32

    def find_input(self, shape: tuple[int, ...] | None) -> tuple[torch.Tensor, dict[str, Any]]:
        """Returns zeros that the module takes, and their size as assumed if others fit too."""
        if shape:
            for form in ((1, *shape), shape):
                if self._takes(form):
                    return self._zeros(form), {}
            raise UsageError(f"`assume`: it fails on observations of shape {shape}")
        # A width of one comes last, since it is broadcast against a normalizer of any width.
        candidates = [self._sizes, range(2, _WIDEST + 1), [1]]
        batch_axes = [(1,), ()]
        for widths, batch in itertools.product(candidates, batch_axes):
            width = next((n for n in widths if self._takes((*batch, n))), None)
            if width and width > 1 and not self._takes((*batch, width + 1)):
                return self._zeros((*batch, width)), {}
            if width:  # it may read only the first part of its input
                while width > 2 and self._takes((*batch, width - 1)):
                    width -= 1
                return self._zeros((*batch, width)), {"observation_size": width}
        raise UsageError(
            "it fails on a flat observation of each size that we tried. "
            "Give the shape with `assume` observation_size=N, or such as 10x45 for several axes"
        )

    def changing_tensors(self, example: torch.Tensor) -> list[AttributePath]:
        """Returns the attributes that differ from their start after some steps."""
        _restore(self._module, self.start)
        generator = torch.Generator().manual_seed(0)
        changed = set()
        for _ in range(_STEPS):
            self._module(torch.randn(example.shape, generator=generator).to(example))
            now = _attributes_of(self._module)
            changed |= {x for x in self.start if not _same(self.start[x], now.get(x))}
        _restore(self._module, self.start)
        for path in changed:
            if not isinstance(self.start[path], torch.Tensor):
                raise UsageError(
                    f"it keeps state in {'.'.join(path)}, which is no tensor. "
                    "Export it to ONNX, with its state as inputs and outputs"
                )
        return sorted(changed)

    def _takes(self, shape: tuple[int, ...]) -> bool:
        try:
            for _ in range(_STEPS):
                self._module(self._zeros(shape))
        except (RuntimeError, IndexError, torch.jit.Error) as error:
            check_not_blocked(error)
            return False
        finally:
            _restore(self._module, self.start)
        return True

    def _zeros(self, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.zeros(shape, dtype=self._dtype)


def _attributes_of(module: torch.jit.ScriptModule) -> dict[AttributePath, Any]:
    """Returns a copy of each attribute that `forward` uses, other than modules and parameters."""
    graph = inlined(module.forward)
    weights = {tuple(name.split(".")) for name, _ in module.named_parameters()}
    paths = set(_paths(graph, {next(graph.inputs()).unique(): ()})) - weights
    values = {path: functools.reduce(getattr, path, module) for path in sorted(paths)}
    return {
        path: value.clone() if isinstance(value, torch.Tensor) else value
        for path, value in values.items()
        if isinstance(value, torch.Tensor | bool | int | float | list | tuple | None)
    }


def _restore(module: torch.jit.ScriptModule, values: Mapping[AttributePath, Any]) -> None:
    """Sets the tensors among `values` again."""
    for (*owner, name), value in values.items():
        if isinstance(value, torch.Tensor):
            setattr(functools.reduce(getattr, owner, module), name, value.clone())


def _same(one: Any, other: Any) -> bool:
    """Returns whether two values of an attribute are equal, NaNs included."""
    if type(one) is not type(other):
        return False
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    if isinstance(one, torch.Tensor):
        return one.shape == other.shape and bool(one.isclose(other, 0, 0, equal_nan=True).all())
    return one == other


class _WithStateAsArguments(torch.jit.ScriptModule):
    """A module from `(obs, *state)` to `(actions, *state)`, around one that keeps its state.

    It is TorchScript too, since a trace can't see an attribute being set.
    """

    def __init__(
        self, policy: torch.jit.ScriptModule, paths: Sequence[AttributePath], output: int | None
    ) -> None:
        super().__init__()
        self.policy = policy
        arguments = ["self", "obs: Tensor"]
        lines, places = [], []
        for i, (*owner, name) in enumerate(paths):
            place = "self.policy"
            for child in owner:
                place = f"getattr({place}, {child!r})"
            arguments.append(f"state_{i}: Tensor")
            places.append(f"{place}.{name}")
            lines.append(f"{places[-1]} = state_{i}.clone()")
        lines.append("actions = self.policy(obs)" + ("" if output is None else f"[{output}]"))
        lines.append(f"return {', '.join(['actions', *places])}")
        self.define("\n    ".join([f"def forward({', '.join(arguments)}):", *lines]) + "\n")


def _paths(
    block: torch.Graph | torch.Block, known: dict[int, AttributePath]
) -> Iterator[AttributePath]:
    """Yields the path of each attribute that a block reads or sets, at any depth."""
    for node in block.nodes():
        if node.kind() in ("prim::GetAttr", "prim::SetAttr"):
            owner = known.get(node.inputsAt(0).unique())
            if owner is not None:
                path = (*owner, node.s("name"))
                known |= {value.unique(): path for value in node.outputs()}
                yield path
        for inner in node.blocks():
            yield from _paths(inner, known)
