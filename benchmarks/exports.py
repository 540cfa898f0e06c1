"""Each policy's TorchScript export, against its ONNX export and against the original file.

    python benchmarks/exports.py POLICY...

A policy is a TorchScript file or a run. All take the same 200 standard normal observations, one at
a time as deploy scripts give them, and carry their own state. Exits with 1 if an export differs
from its original by more than 1e-5, or from ONNX by more than 1e-5 of its largest action.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from deploy import controller

import ppo_freeze
from ppo_freeze.store.policy import read_policy

STEPS, TOLERANCE = 200, 1e-5


def compare(policy: str, folder: Path) -> bool:
    size = read_policy(policy, "policy").description.graph.observation_size
    rows = np.random.default_rng(1).standard_normal((STEPS, size), np.float32)

    def episode(path: Path | str) -> np.ndarray:
        act = controller(str(path))
        return np.array([act(row) for row in rows])

    ours = episode(ppo_freeze.export_policy(policy, folder / "policy.pt").path)
    in_onnx = episode(ppo_freeze.export_policy(policy, folder / "policy.onnx").path)
    largest, from_onnx = np.abs(ours).max(), np.abs(ours - in_onnx).max()
    line = f"{policy}: largest action {largest:.1f}, {from_onnx:.1e} from ONNX"
    agrees = from_onnx <= TOLERANCE * max(largest, 1)
    if policy.endswith(".pt"):
        from_original = np.abs(ours - episode(policy)).max()
        line += f", {from_original:.1e} from the original"
        agrees &= from_original <= TOLERANCE
    print(line)
    return bool(agrees)


def main() -> int:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    results = []
    for policy in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as folder:
            results.append(compare(policy, Path(folder)))
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
