"""The formats that a policy is read from. A new one is a row of `FORMATS` and its reader."""

import dataclasses
import re
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from ppo_freeze.errors import UsageError
from ppo_freeze.importers import brax
from ppo_freeze.importers.imported import TO_ONNX, Imported, from_graph, reading
from ppo_freeze.imports import require


@dataclasses.dataclass(frozen=True)
class Preview:
    """What a format is recognized by. Nothing in the file has been run to get it.

    Attributes:
        path: the file or folder.
        head: a file's first 1,024 bytes.
        members: the names in a zip file, such as an npz. None if it is no zip file, or is damaged.
    """

    path: Path
    head: bytes = b""
    members: list[str] | None = None

    @classmethod
    def of(cls, path: Path) -> Self:
        if path.is_dir():
            return cls(path)
        with path.open("rb") as file:
            head = file.read(1024)
        if not head.startswith(b"PK"):
            return cls(path, head)
        try:
            with zipfile.ZipFile(path) as archive:
                return cls(path, head, archive.namelist())
        except (zipfile.BadZipFile, NotImplementedError, ValueError):
            return cls(path, head)

    def starts_with(self, pattern: bytes) -> bool:
        """Returns whether a regular expression matches the start of the file."""
        return bool(re.match(pattern, self.head, re.DOTALL))

    def has_member(self, pattern: str) -> bool:
        """Returns whether a regular expression matches a whole name in a zip file."""
        return any(re.fullmatch(pattern, name) for name in self.members or ())


class Format(NamedTuple):
    """One format that we read.

    Attributes:
        name: how the list of formats in an error message names it.
        recognizes: tells it by its content, whatever the file is called.
        read: takes the path and the `assume` option, which is checked already.
    """

    name: str
    recognizes: Callable[[Preview], bool]
    read: Callable[[Path, Mapping[str, Any]], Imported]


# Each reader imports onnx or torch only when it is called, since both are slow to import.


def _is_onnx(file: Preview) -> bool:
    return file.starts_with(rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]")


def _read_onnx(path: Path, assume: Mapping[str, Any]) -> Imported:
    from ppo_freeze.onnx.to_jax.translate import read_file

    with reading(path, assume, takes=("output", "state", "policy_obs_key", "chunked")):
        spec, variables, assumed = read_file(path, assume)
    return from_graph(spec, variables, assume, assumed)


def _is_torchscript(file: Preview) -> bool:
    return file.has_member(r"(.*/)?constants\.pkl")


def _read_torchscript(path: Path, assume: Mapping[str, Any]) -> Imported:
    _require_torch(path, "a TorchScript module")
    from ppo_freeze.importers.pytorch import torchscript

    return torchscript.read(path, assume)


def _is_torch_checkpoint(file: Preview) -> bool:
    if file.starts_with(rb"\x80\x02\x8a\x0al\xfc\x9cF"):  # the format before PyTorch 1.6
        return True
    return file.has_member(r"(.*/)?data\.pkl") and not file.has_member(r"policy\.pth")


def _read_rsl_rl(path: Path, assume: Mapping[str, Any]) -> Imported:
    _require_torch(path, "a PyTorch checkpoint")
    from ppo_freeze.importers.pytorch import rsl_rl

    return rsl_rl.read(path, assume)


def _require_torch(path: Path, kind: str) -> None:
    try:
        require("torch", "torch")
    except UsageError as error:
        raise UsageError(f"{path} is {kind}, but {error}") from None


def _is_brax(file: Preview) -> bool:
    # A safetensors file may begin as a pickle does.
    return file.path.is_dir() or file.starts_with(rb"\x80[\x02-\x05](?!\x00{3}\x00{3}\{)")


# The first row that recognizes a file reads it. The last takes any folder and any pickle.
FORMATS = [
    Format("an ONNX file", _is_onnx, _read_onnx),
    Format("TorchScript", _is_torchscript, _read_torchscript),
    Format("rsl_rl's checkpoint", _is_torch_checkpoint, _read_rsl_rl),
    Format("Brax's checkpoint folder or pickle", _is_brax, brax.read),
]


def _in_words(formats: list[Format]) -> str:
    """Returns the formats as a phrase, with our own, which `store/policy.py` reads."""
    *names, last = [each.name for each in formats]
    return ", ".join([*names, "a run folder or checkpoint", f"or {last}"])


READABLE = _in_words(FORMATS)


def format_of(file: Preview) -> Format | None:
    """Returns the first format that recognizes the file."""
    for each in FORMATS:
        if each.recognizes(file):
            return each
    return None


def import_policy(path: Path, assume: Mapping[str, Any]) -> Imported:
    """Reads a path in whichever format it has. `assume` is checked already."""
    file = Preview.of(path)
    if found := format_of(file):
        return found.read(path, assume)
    kind, advice = _guess(file)
    if kind == _UNKNOWN and path.suffix.lower() == ".onnx":
        return _read_onnx(path, assume)  # which says what is wrong with it
    message = f"{path} seems to be {kind}. {advice}".strip()
    raise UsageError(f"{message}\n  We read {READABLE}")


# The rest is only for the error about a file that no format recognizes.

_UNKNOWN = "binary data of an unknown kind"
_NO_NETWORK = "It may hold weights, but not the network: export the policy to ONNX."
_DEMONSTRATIONS = f"{_NO_NETWORK} Demonstrations go to the bc command."
_UNPACK = "Unpack it first."

# A pattern for the first bytes, what it means, and what to do. The first match counts.
_OTHER_HEADS = [
    (rb"\Z", "empty", "Download or export it again."),
    (rb"PK", "a zip file that is damaged or cut short", "Download it again."),
    (rb"\x89HDF", "an HDF5 file", _DEMONSTRATIONS),
    (rb"\x93NUMPY", "a NumPy array", _NO_NETWORK),
    (rb'.{4}\x00{4}\{"', "a safetensors file", _NO_NETWORK),
    (rb".{4}TFL3", "a TensorFlow Lite model", "Convert it with tf2onnx."),
    (rb".{4}ORTM", "a model in onnxruntime's own format", "Use the ONNX file it was made from."),
    (rb"\x1f\x8b|\xfd7zXZ|BZh|\x28\xb5\x2f\xfd|.{257}ustar", "an archive", _UNPACK),
    (rb"version https://git-lfs", "a Git LFS pointer", "Fetch the file itself: git lfs pull"),
    (
        rb"(?i:(\xef\xbb\xbf)?\s*<(!doctype html|html))",
        "a web page saved in place of the download",
        "Download the raw file.",
    ),
    (rb'\s*(\{\s*["}]|\[)[^\x00-\x08]*\Z', "JSON text", ""),
    (rb"[^\x00-\x08\x0e-\x1a]*\Z", "text", ""),
]
# The same, for the name of any member of a zip file.
_OTHER_MEMBERS = [
    (r"policy\.pth", "a Stable-Baselines3 model", TO_ONNX),
    (r"(.*/)?archive_format", "a program from torch.export", TO_ONNX),
    (r"model\.weights\.h5", "a Keras model", "Export it to ONNX."),
    (r".*\.npy", "NumPy arrays (npz)", _DEMONSTRATIONS),
]


def _guess(file: Preview) -> tuple[str, str]:
    """Returns what the file seems to be, and advice."""
    if file.members is not None:
        for member, kind, advice in _OTHER_MEMBERS:
            if file.has_member(member):
                return kind, advice
        return "a zip archive", _UNPACK
    for head, kind, advice in _OTHER_HEADS:
        if file.starts_with(head):
            return kind, advice
    if file.path.name.endswith(".onnx.data"):
        return "the weights of an ONNX model", f"Give {file.path.stem} itself."
    return _UNKNOWN, ""
