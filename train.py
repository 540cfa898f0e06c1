"""`python train.py FLAGS` is `ppo-freeze train FLAGS`."""

import sys

from ppo_freeze.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
