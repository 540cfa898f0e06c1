"""What a file seems to be, from its first bytes. Nothing in it is run."""

import re
import zipfile
from pathlib import Path

ONNX, PICKLE, FOLDER = "an ONNX model", "a pickle", "a folder"
TORCHSCRIPT, TORCH_CHECKPOINT = "a TorchScript module", "a PyTorch checkpoint"

TO_ONNX = "Export the policy to ONNX with torch.onnx.export."
_NO_NETWORK = "It may hold weights, but not the network: export the policy to ONNX."
_DEMONSTRATIONS = f"{_NO_NETWORK} Demonstrations go to the bc command."
_UNPACK = "Unpack it first."

# A pattern for the first bytes, what it means, and what to do. The first match counts.
_HEADS = [
    (rb"\Z", "empty", "Download or export it again."),
    (rb"\x80\x02\x8a\x0al\xfc\x9cF", TORCH_CHECKPOINT, ""),
    (rb"\x80[\x02-\x05](?!\x00{3}\x00{3}\{)", PICKLE, ""),
    (rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]", ONNX, ""),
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
_MEMBERS = [
    (r"(.*/)?constants\.pkl", TORCHSCRIPT, ""),
    (r"policy\.pth", "a Stable-Baselines3 model", TO_ONNX),
    (r"(.*/)?data\.pkl", TORCH_CHECKPOINT, ""),
    (r"(.*/)?archive_format", "a program from torch.export", TO_ONNX),
    (r"model\.weights\.h5", "a Keras model", "Export it to ONNX."),
    (r".*\.npy", "NumPy arrays (npz)", _DEMONSTRATIONS),
]


def identify(path: Path) -> tuple[str, str]:
    """Returns what the path seems to be, and advice in case we can't read that."""
    if path.is_dir():
        return FOLDER, ""
    with path.open("rb") as file:
        head = file.read(1024)
    if head.startswith(b"PK"):
        return _identify_zip(path)
    for pattern, kind, advice in _HEADS:
        if re.match(pattern, head, re.DOTALL):
            return kind, advice
    if path.name.endswith(".onnx.data"):
        return "the weights of an ONNX model", f"Give {path.stem} itself."
    return (ONNX, "") if path.suffix.lower() == ".onnx" else ("binary data of an unknown kind", "")


def _identify_zip(path: Path) -> tuple[str, str]:
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return "a zip file that is damaged or cut short", "Download it again."
    for pattern, kind, advice in _MEMBERS:
        if any(re.fullmatch(pattern, name) for name in names):
            return kind, advice
    return "a zip archive", _UNPACK
