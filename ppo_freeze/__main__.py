"""`python -m ppo_freeze` is the `ppo-freeze` command."""

import sys

from ppo_freeze.cli.main import main

sys.exit(main())
