"""How long the README's repair of the Go1 takes, and its check, beside another commit.

    MENAGERIE_ROOT=... python benchmarks/repair.py go1_policy.onnx [CHECKOUT]

They take turns, first from empty caches and then from warm ones. CHECKOUT is a folder with another
commit of this project. trust.py has what the repair achieves.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FLAGS = "--env Go1JoystickFlatTerrain --env-shift strength:FR_calf=0.2 --freeze Encoder_0,BCModel_0"


def repair(checkout: Path, run: Path, cache: Path, *flags: str) -> dict[str, float]:
    """Returns the run's summary, with its seconds in all and in the check, and its peak GB."""
    command = [sys.executable, checkout / "train.py", *FLAGS.split(), *flags, "--out", run]
    variables = {"XDG_CACHE_HOME": str(cache), "PYTHONPATH": str(checkout), "PYTHONUNBUFFERED": "1"}
    began, trained = time.perf_counter(), None
    process = subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | variables)
    for line in process.stdout:
        if line.startswith(b"checking the policy"):
            trained = time.perf_counter()
    _, status, usage = os.wait4(process.pid, 0)
    ended = time.perf_counter()
    assert status == 0
    figures = {"seconds": ended - began, "check": ended - (trained or ended)}
    figures["GB"] = usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)
    return json.loads((run / "summary.json").read_text()) | figures


if __name__ == "__main__":
    base, *others = sys.argv[1:]
    checkouts = [Path(__file__).resolve().parent.parent, *(Path(x).resolve() for x in others)]
    with tempfile.TemporaryDirectory() as folder:
        for seed, caches in enumerate(("cold", "warm")):
            times = []
            for number, checkout in enumerate(checkouts):
                run, cache = Path(folder, f"{number}-{seed}"), Path(folder, f"cache-{number}")
                row = repair(checkout, run, cache, "--base", base, "--seed", str(seed))
                times.append(row["seconds"])
                print(
                    f"{checkout.name}, {caches}: {row['seconds']:.0f} s, {row['GB']:.1f} GB, of "
                    f"which ours is {times[0] / times[-1]:.2f} times; the check adds "
                    f"{row['check'] / (row['seconds'] - row['check']):.0%}; return "
                    "{initial_return:.1f} to {final_return:.1f}, unshifted "
                    "{initial_unshifted_return:.1f} to {final_unshifted_return:.1f}".format(**row),
                    flush=True,
                )
