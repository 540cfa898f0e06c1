"""`python -m benchmarks NAME` runs a benchmark.

Each is a module with `add_options(parser)` and `run(options, results)`. It exits with 1 if a row
that it added has `failed`.
"""

import argparse
import importlib
import sys
from pathlib import Path

from benchmarks.results import FOLDER, Results

BENCHMARKS = {
    "speed": "start-up, whole commands and the trainer, beside another commit and Brax's PPO",
    "physics": "an env's step on each engine, and how closely the kernels agree with XLA",
    "repairs": "what the default repairs achieve, in plain C MuJoCo",
    "arms": "from demonstrations to a reliable arm, beside full fine-tuning and PPO from scratch",
    "folders": "how well published policies walk from their deploy folders",
    "identify": "how well `identify` finds a robot's values",
    "files": "imports and exports, against torch's own actions",
    "learning": "what the recipes score",
    "methods": "a residual, LoRA, full fine-tuning and training from scratch, each tuned alike",
    "kills": "whether a run that is killed resumes exactly",
    "gpu": "all that is to be known on first contact with a GPU, in under ten minutes",
    "gpu-compile": "compiles the iteration for an H100, with no GPU",
    "pictures": "makes the docs' pictures",
    "tables": "writes the results into docs/performance.md",
}


def main(arguments: list[str]) -> int:
    name = arguments[0] if arguments else "--help"
    if name not in BENCHMARKS:
        print("usage: python -m benchmarks NAME [--help]\n")
        for key, description in BENCHMARKS.items():
            print(f"  {key:<12} {description}")
        if name in ("-h", "--help"):
            return 0
        sys.exit(f"\nerror: no benchmark is named {name!r}")
    module = importlib.import_module(f"benchmarks.{name.replace('-', '_')}")
    parser = argparse.ArgumentParser(
        f"python -m benchmarks {name}",
        description=module.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    module.add_options(parser)
    parser.add_argument("--results", type=Path, default=FOLDER, help="the folder of NAME.json")
    options = parser.parse_args(arguments[1:])
    results = Results(options.results / f"{name}.json", vars(options))
    module.run(options, results)
    return int(results.failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
