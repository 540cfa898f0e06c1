"""Opening a PyTorch file, and refusing one whose code could do more than compute before it runs.

torch runs some of a file's code unasked: while loading, the default arguments, the constants and
`__setstate__`, and later other special methods. So `_safe_copy` reads those as text. The methods
that we call are read as graphs once they are loaded, by `check_graph`.
"""

import ast
import functools
import importlib
import io
import pickle
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.onnx._internal.torchscript_exporter.registration import registry

from ppo_freeze.errors import UsageError, refusing
from ppo_freeze.importers.imported import TO_ONNX
from ppo_freeze.onnx.limits import MAX_DEPTH, check_size

_DAMAGED = "it is damaged or cut short"

OPSET = 17  # of the export through which a module is translated
_MAX_CODE_BYTES = 2**22
_MAX_NODES = 30_000  # with its calls spelled out. Most are constants and checks.
_BLOCKED = "reached the untranslated operator "

# The members that make up a module. torch is not shown the others, such as its mobile formats.
_MEMBERS = (
    r"(data|constants)(\.pkl|/\d+)|(\.data/)?version|byteorder|code/.*\.py|\.data/[\w.]+\.storage"
)
# What torch's exporter resolves without a rule: objects, containers, checks and writes in place.
_RESOLVED = {
    *("prim::GetAttr", "prim::SetAttr", "prim::CreateObject", "prim::isinstance", "prim::abs"),
    *("prim::TupleUnpack", "prim::TupleSlice", "prim::DictConstruct", "prim::NumToTensor"),
    *("prim::RaiseException", "prim::Print", "aten::warn", "aten::copy_", "aten::copy"),
    *("aten::_set_item", "aten::extend", "aten::clear", "aten::reverse", "aten::dict"),
    *("aten::keys", "aten::values", "aten::items", "aten::update"),
    *("prim::Enter", "prim::Exit", "aten::set_grad_enabled"),
}
# The names that TorchScript's source calls, other than operators and the file's own functions.
_BUILT_INS = {"annotate", "unchecked_cast", "uninitialized", "bool", "int", "float", "range"}


def load_module(path: Path) -> torch.jit.ScriptModule:
    """Returns a TorchScript module in evaluation mode. Its methods are yet to be checked."""
    _check_archive(path)
    with refusing(_DAMAGED):
        archive = _safe_copy(path)
    with refusing("it is damaged, or needs operators that torch lacks"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.jit.load(archive, map_location="cpu").eval()


def extra_files(path: Path) -> dict[str, bytes]:
    """Returns what was saved beside a module as `_extra_files`, once `load_module` has taken it."""
    files = {}
    with refusing(_DAMAGED), zipfile.ZipFile(path) as archive:
        for member in archive.namelist():
            if found := re.fullmatch(r"[^/]*/extra/(.*[^/])", member):
                files[found[1]] = archive.read(member)
    return files


def load_checkpoint(path: Path) -> Any:
    """Returns what `torch.save` wrote, if that is only tensors and plain containers."""
    _check_archive(path)
    with refusing(_DAMAGED), warnings.catch_warnings(), path.open("rb") as file:
        warnings.simplefilter("ignore")
        try:
            return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            named = re.search(r"GLOBAL (\S{1,100})", str(error))
            if not named:
                raise UsageError(f"{_DAMAGED}, or holds more than tensors. {TO_ONNX}") from None
            raise UsageError(
                f"it names {named[1]}, and only tensors and plain containers are read. {TO_ONNX}"
            ) from None


def _check_archive(path: Path) -> None:
    """Compares the checksums, since torch doesn't, and would read damaged weights silently."""
    check_size(path.stat().st_size, "reading it")
    if not zipfile.is_zipfile(path):  # the format before PyTorch 1.6
        return
    with refusing(_DAMAGED), zipfile.ZipFile(path) as archive:
        check_size(sum(member.file_size for member in archive.infolist()), "its contents")
        has_checksums = all(member.CRC or not member.file_size for member in archive.infolist())
        if has_checksums and (name := archive.testzip()):
            raise UsageError(f"it is damaged: {name} fails its checksum. Download it again")


def _safe_copy(path: Path) -> io.BytesIO:
    """Returns a copy of the file that is safe to load. torch so reads just what we have read."""
    copy = io.BytesIO()
    code_bytes = 0
    with zipfile.ZipFile(path) as archive, zipfile.ZipFile(copy, "w") as safe:
        members = {name.partition("/")[2]: name for name in archive.namelist()}
        for name in members:
            if not re.fullmatch(_MEMBERS, name):
                continue
            content = archive.read(members[name])
            is_code = name.endswith(".py")
            if (is_code or name.endswith(".pkl")) and b"torch.classes" in content:
                raise _refusal("a C++ class of torch's, as quantized layers do")
            if is_code:
                code_bytes += len(content)
                if code_bytes > _MAX_CODE_BYTES:
                    raise UsageError(f"its code is past the limit of {_MAX_CODE_BYTES >> 20} MiB")
                _check_source(content.decode())
            safe.writestr(f"module/{name}", content)
    copy.seek(0)
    return copy


def inlined(function: torch.ScriptMethod | torch.jit.ScriptFunction) -> torch.Graph:
    """Returns a function's own graph, after spelling out its calls one level at a time."""
    graph = function.graph
    for _ in range(MAX_DEPTH):
        if not any(graph.findAllNodes(kind) for kind in ("prim::CallMethod", "prim::CallFunction")):
            break
        with torch.jit.optimized_execution(False):  # or torch would run what is constant
            torch._C._jit_pass_inline(graph)
        if _size_of(graph) > _MAX_NODES:
            raise UsageError(f"its code has more than the limit of {_MAX_NODES:,} operations")
    return graph


def check_graph(block: torch.Graph | torch.Block) -> None:
    """Raises unless each operator of an inlined graph is one that we translate."""
    for node in block.nodes():
        if not _is_translated(node.kind()):
            raise _refusal(f"the operator {node.kind()}")
        for inner in node.blocks():
            check_graph(inner)


def block_branches(graph: torch.Graph) -> None:
    """Puts an error in the place of each operator in a branch that we don't translate.

    torch's own layers have branches that a policy never takes, such as those for training. An
    operator that does more than give a result stays, so that `check_graph` refuses it.
    """
    branches = [block for node in graph.findAllNodes("prim::If") for block in node.blocks()]
    for node in [node for block in branches for node in block.nodes()]:
        if _is_translated(node.kind()) or not _only_computes(node):
            continue
        with graph.insert_point_guard(node):
            message = graph.insertConstant(_BLOCKED + node.kind())
            error_class = graph.insertConstant(None)
            graph.insertNode(graph.create("prim::RaiseException", [message, error_class], 0))
            for result in node.outputs():
                stand_in = graph.insertNode(graph.create("prim::Uninitialized")).output()
                result.replaceAllUsesWith(stand_in.setType(result.type()))
        node.destroy()


def check_not_blocked(error: Exception) -> None:
    """Raises the refusal of an operator if `error` is the one that stands in its place."""
    if found := re.search(rf"{_BLOCKED}(aten::\w+)\s*$", str(error)):
        raise _refusal(f"the operator {found[1]}") from None


def _size_of(block: torch.Graph | torch.Block) -> int:
    return sum(1 + sum(map(_size_of, node.blocks())) for node in block.nodes())


def _check_source(text: str) -> None:
    # torch never writes these, and it would end a line or a comment elsewhere than Python does.
    if re.search(r"[\x00-\x09\x0b-\x1f]", text):
        raise UsageError("it is damaged: its code has control characters")
    tree = ast.parse(text)
    # An operator with constant arguments may be run when its function is compiled.
    attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    usual = {id(node.value) for node in attributes if node.attr in ("prim", "aten")}
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and node.id == "ops" and id(node) not in usual:
            raise _refusal("an operator from outside torch's core")
    for name, code in _unasked_code(tree):
        for node in ast.walk(code):
            if isinstance(node, ast.Call) and not _is_harmless(node.func):
                raise _refusal(f"{ast.unparse(node.func):.80} in {name:.80}")
            if _bound_name(node) in (*_BUILT_INS, "torch", "ops"):
                raise _refusal(f"{_bound_name(node)} as a variable in {name:.80}")


def _unasked_code(scope: ast.Module | ast.ClassDef) -> Iterator[tuple[str, ast.AST]]:
    """Yields all the code but the bodies of ordinary functions, each part with a name for it."""
    for statement in scope.body:
        if isinstance(statement, ast.ClassDef):
            yield from _unasked_code(statement)
        elif not isinstance(statement, ast.FunctionDef):
            yield "a constant", statement
        elif statement.decorator_list or re.fullmatch(r"__(?!init__)\w+__", statement.name):
            yield statement.name, statement
        else:
            for default in filter(None, (*statement.args.defaults, *statement.args.kw_defaults)):
                yield f"a default argument of {statement.name}", default


def _is_harmless(function: ast.expr) -> bool:
    name = ast.unparse(function)
    operator = re.fullmatch(r"(?:torch|ops\.(prim|aten))\.(\w+)", name)
    if operator:
        return _is_translated(f"{operator[1] or 'aten'}::{operator[2]}")
    return name in _BUILT_INS


def _bound_name(node: ast.AST) -> str | None:
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return node.id
    if isinstance(node, ast.FunctionDef):
        return node.name
    return node.arg if isinstance(node, ast.arg) else None


@functools.cache
def _is_translated(kind: str) -> bool:
    """Returns whether torch exports the operator to ONNX, or works it out while it exports."""
    for opset in range(9, OPSET + 1):  # importing an opset's rules registers them
        importlib.import_module(f"torch.onnx.symbolic_opset{opset}")
    if kind in _RESOLVED or registry.is_registered_op(kind.removesuffix("_"), OPSET):
        return kind.startswith(("aten::", "prim::"))
    results = [[str(x.type) for x in schema.returns] for schema in _schemas(kind)]
    # Python's own operations, which give a number, a text or an item of a container.
    return bool(results) and all(types and "Tensor" not in str(types) for types in results)


def _only_computes(node: torch.Node) -> bool:
    """Returns whether the node gives a result, and leaves its operands as they are."""
    if not node.kind().startswith("aten::") or not node.outputsSize():
        return False
    return not torch._C.parse_schema(node.schema()).is_mutable


def _schemas(kind: str) -> list[torch.FunctionSchema]:
    core = kind.startswith(("aten::", "prim::"))
    return torch._C._jit_get_schemas_for_operator(kind) if core else []


def _refusal(use: str) -> UsageError:
    return UsageError(f"it uses {use}, which we don't translate, so it was not run. {TO_ONNX}")
