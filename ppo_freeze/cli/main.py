"""`ppo-freeze`: finds the command, and turns what goes wrong into a few lines and a status."""

import contextlib
import gc
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from ppo_freeze.cli.commands import bc, collect, evaluate, export, inspect, report, train
from ppo_freeze.cli.compilations import cached_compilations
from ppo_freeze.cli.flags import parse
from ppo_freeze.config.options import fields_of
from ppo_freeze.console import FLAGS, as_written
from ppo_freeze.errors import RunError, UsageError, UsageWarning, refusing_bad_paths, unknown

COMMANDS: dict[str, Any] = {
    "train": train,
    "eval": evaluate,
    "inspect": inspect,
    "collect": collect,
    "bc": bc,
    "report": report,
    "export": export,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0, or 2 for a user's mistake, 1 for a run that failed and 130 after Ctrl-C."""
    name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help"):
        print("usage: ppo-freeze COMMAND [--help]\n")
        print(
            "\n".join(
                f"  {key:<8} {each.__doc__.splitlines()[0]}" for key, each in COMMANDS.items()
            )
        )
        return 0
    if name not in COMMANDS:
        print(f"error: {unknown('command', name, COMMANDS)}", file=sys.stderr)
        return 2
    command = COMMANDS[name]
    token = FLAGS.set(fields_of(command.GROUPS).keys() - {"run"})
    try:
        with _own_warnings_only(), refusing_bad_paths():
            flags = parse(name, command, arguments)
            gc.set_threshold(500_000)  # importing and tracing make many objects, and few cycles
            with cached_compilations():
                command.run(flags)
    except (UsageError, RunError) as error:
        print(f"error: {as_written(str(error)).removeprefix('`run`: ')}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130
    finally:
        FLAGS.reset(token)
    return 0


@contextlib.contextmanager
def _own_warnings_only() -> Iterator[None]:
    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        print(f"warning: {as_written(str(message))}", file=sys.stderr)

    logging.getLogger("absl").setLevel(logging.ERROR)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"(brax|flax|jax|jaxopt|mujoco|optax|orbax)\b")
        warnings.simplefilter("default", UsageWarning)
        warnings.showwarning = show
        yield
