"""The user's files that an option stands for: the one that it names, and those that this reads."""

import ast
import dataclasses
import hashlib
import html
import itertools
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ppo_freeze.imports import located, names_code

MAX_KEPT_BYTES = 4 * 2**20  # of one option's files, together
_COMMENT = re.compile(r"<!--.*?(?:-->|\Z)", re.DOTALL)
_TAG = re.compile(r"<(\w+)\s([^<]*)")
_ATTRIBUTE = re.compile(r"""\b(file\w*|\w+dir)\s*=\s*("[^"]*"|'[^']*')""")


@dataclasses.dataclass(frozen=True)
class File:
    """A file as it was when it was read."""

    path: Path  # absolute
    sha256: str
    content: bytes | None = None  # if it is small enough to keep
    mode: int = 0o666  # who may read and write it, and so its copy


# By option. The file that the option names comes first. A robot's MJCF files are under `model`.
Inputs = dict[str, list[File]]


def code_inputs(values: Mapping[str, Any]) -> Inputs:
    """Returns the files of each option that is a `file.py:name`, or a table of those.

    Only the files that are named have their content, since one that they import may hold secrets.
    """
    inputs = {}
    for option, value in values.items():
        specs = value.values() if isinstance(value, Mapping) else [value]
        scripts = [_script(spec) for spec in filter(names_code, specs)]
        if scripts:
            files = read_files(path for script in scripts for path in _code_files(script))
            inputs[option] = [
                file if file.path in scripts else File(file.path, file.sha256) for file in files
            ]
    return inputs


def digest_of(path: Path) -> str | None:
    """Returns the file's SHA-256, or None if there is no such file."""
    if not os.path.isfile(path):
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_files(paths: Iterable[Path]) -> list[File]:
    """Returns those of the files that exist, with the content of as many as there is room for."""
    files, room = [], MAX_KEPT_BYTES
    for path in dict.fromkeys(map(_absolute, paths)):
        digest, content = digest_of(path), None
        if digest is None:
            continue
        status = path.stat()
        if status.st_size <= room:
            content = path.read_bytes()
            room -= len(content)
        files.append(File(path, digest, content, status.st_mode & 0o666))
    return files


def _script(spec: str) -> Path:
    return _absolute(located(spec.rpartition(".py:")[0] + ".py"))


def _code_files(script: Path) -> list[Path]:
    """Returns the script, the neighbours that it imports, and the models that these name."""
    scripts, models = [script], []
    for path in scripts:  # it grows on the way
        for node in ast.walk(_parsed(path)):
            for module in _imported(node, path.parent, script.parent):
                if module not in scripts and os.path.isfile(module):
                    scripts.append(module)
            text = node.value if isinstance(node, ast.Constant) else None
            if isinstance(text, str) and text.endswith((".xml", ".urdf")):
                models += model_files(path.parent / text)
    return scripts + models


def _parsed(path: Path) -> ast.AST:
    try:
        return ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError):  # whatever imports it says what is wrong
        return ast.Pass()


def _imported(node: ast.AST, folder: Path, top: Path) -> list[Path]:
    """Returns the files that a statement in `folder` may import, with `top` on the module path."""
    if isinstance(node, ast.Import):
        start, names = top, [alias.name for alias in node.names]
    elif isinstance(node, ast.ImportFrom):
        start = _absolute(folder / ("../" * (node.level - 1))) if node.level else top
        names = [f"{node.module or ''}.{alias.name}" for alias in node.names]
    else:
        return []
    files = []
    for name in names:
        if name.partition(".")[0] == "ppo_freeze":  # a script in our clone has us as a neighbour
            continue
        module = start
        for part in filter(None, name.split(".")):
            files += [module / f"{part}.py", module / part / "__init__.py"]
            module /= part
    return files


def model_files(model: Path) -> list[Path]:
    """Returns an MJCF or URDF file, its includes, and then its assets.

    MuJoCo doesn't say which files it opened, so each place where it may look for one is tried.
    """
    documents = [_absolute(model)] if os.path.isfile(model) else []
    assets, asset_folders = [], [""]
    for document in documents:  # it grows on the way
        for tag, attribute, value in _paths_in(document):
            if attribute.endswith("dir"):
                asset_folders.append(value)
            elif tag in ("include", "model"):
                documents += [x for x in _places(documents, [""], value) if x not in documents]
            else:
                assets.append(value)
    files = list(documents)
    for value in dict.fromkeys(assets):
        files += _places(documents, asset_folders, value)
        files += _places(documents, asset_folders, os.path.basename(value))  # under `strippath`
    return files


def _paths_in(document: Path) -> list[tuple[str, str, str]]:
    """Returns each tag, attribute and value that names a file or a folder.

    Python's XML parsers refuse much that MuJoCo's takes, such as two hyphens in a comment.
    """
    text = _COMMENT.sub("", document.read_text("utf-8", errors="replace"))
    paths = []
    for tag, attributes in _TAG.findall(text):
        for attribute, quoted in _ATTRIBUTE.findall(attributes):
            paths.append((tag, attribute, html.unescape(quoted[1:-1]).replace("\\", "/")))
    return paths


def _places(documents: list[Path], subfolders: list[str], name: str) -> list[Path]:
    """Returns the files of that name that lie beside any document, or in a subfolder there."""
    folders = dict.fromkeys(document.parent for document in documents)
    paths = [_absolute(a / b / name) for a, b in itertools.product(folders, subfolders)]
    return [path for path in dict.fromkeys(paths) if os.path.isfile(path)]


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # links stay, as in a run's config
