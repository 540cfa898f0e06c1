"""The attributes of a TorchScript module, and a module that takes some of them as arguments."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from ppo_freeze.importers.pytorch.vetting import inlined

Path = tuple[str, ...]  # the names that lead from a module to one of its attributes


def values_of(module: Any) -> dict[Path, Any]:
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


def restore(module: Any, values: Mapping[Path, Any]) -> None:
    """Sets the tensors among `values` again."""
    for (*owner, name), value in values.items():
        if isinstance(value, torch.Tensor):
            setattr(functools.reduce(getattr, owner, module), name, value.clone())


def same(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(same, one, other))
    if isinstance(one, torch.Tensor):
        return one.shape == other.shape and bool(one.isclose(other, 0, 0, equal_nan=True).all())
    return one == other


class WithStateAsArguments(torch.jit.ScriptModule):
    """A module from `(obs, *state)` to `(actions, *state)`, around one that keeps its state.

    It is TorchScript too, since a trace can't see an attribute being set.
    """

    def __init__(self, policy: Any, paths: Sequence[Path], output: int | None) -> None:
        super().__init__()
        self.policy = policy
        arguments, lines, places = ["self", "obs: Tensor"], [], []
        for i, (*owner, name) in enumerate(paths):
            place = functools.reduce(lambda x, y: f"getattr({x}, {y!r})", owner, "self.policy")
            arguments.append(f"state_{i}: Tensor")
            places.append(f"{place}.{name}")
            lines.append(f"{places[-1]} = state_{i}.clone()")
        lines.append("actions = self.policy(obs)" + ("" if output is None else f"[{output}]"))
        lines.append(f"return {', '.join(['actions', *places])}")
        self.define("\n    ".join([f"def forward({', '.join(arguments)}):", *lines]) + "\n")


def _paths(block: Any, known: dict[int, Path]) -> Iterator[Path]:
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
