"""What a sweep of five values costs beside one value, each as a whole command with warm caches.

python benchmarks/sweep.py RUN strength:FR_calf [REPEATS]
"""

import subprocess
import sys
import tempfile
import time


def seconds(run: str, *flags: str) -> float:
    began = time.perf_counter()
    command = [sys.executable, "-m", "ppo_freeze", "eval", run, *flags]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


if __name__ == "__main__":
    run, shift = sys.argv[1:3]
    with tempfile.TemporaryDirectory() as folder:

        def swept(values: str) -> float:
            return seconds(run, f"--sweep={shift}={values}", f"--plot={folder}/{time.time()}.png")

        swept("0.9")  # fills the caches
        for _ in range(int(sys.argv[3]) if sys.argv[3:] else 3):
            one, five = swept("0.2"), swept("1/0.8/0.6/0.4/0.2")
            plain = seconds(run, f"--env-shift={shift}=0.2")
            print(
                f"five values {five:.1f} s, one {one:.1f} s ({five / one:.2f}), "
                f"the policy alone with no plot {plain:.1f} s ({five / plain:.2f})",
                flush=True,
            )
