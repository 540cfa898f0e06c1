"""`ppo-freeze`: finds the command, and turns what goes wrong into a few lines and a status."""

import contextlib
import gc
import logging
import os
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import ppo_freeze
from ppo_freeze.cli.commands import COMMANDS
from ppo_freeze.cli.flags import parse
from ppo_freeze.console import FLAGS, Console, as_written
from ppo_freeze.errors import RunError, UsageError, UsageWarning, brief, refusing_bad_paths, unknown
from ppo_freeze.imports import without

_SECONDS_TO_STOP = 60
_SAVED_FLAGS = {"config", "resume"}  # these bring more flags from a file


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0, or 2 for a user's mistake, 1 for a run that failed and 130 after Ctrl-C."""
    name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help"):
        print("usage: ppo-freeze COMMAND [--help], or ppo-freeze --version\n")
        for key, command in COMMANDS.items():
            print(f"  {key:<8} {command.description.splitlines()[0]}")
        return 0
    if name == "--version":
        print(f"ppo-freeze {ppo_freeze.__version__}")
        return 0
    if name not in COMMANDS:
        print(f"error: {unknown('command', name, COMMANDS)}", file=sys.stderr)
        return 2
    token = FLAGS.set(COMMANDS[name].options.keys() - {COMMANDS[name].argument})
    try:
        with _own_warnings_only(), _leaving_a_cluster_at_once(), refusing_bad_paths():
            _run(name, arguments)
    except (UsageError, RunError) as error:
        return _report(error)
    except KeyboardInterrupt:
        return 130
    finally:
        FLAGS.reset(token)
    return 0


def _run(name: str, arguments: Sequence[str]) -> None:
    command, flags = COMMANDS[name], parse(name, arguments)
    gc.set_threshold(500_000)  # importing makes many objects, and few cycles
    # MJX loads Warp wherever it is installed, which takes as long as all of JAX does.
    unneeded = ["warp"] if name == "train" and not _may_ask_for_warp(flags) else []
    with without(*unneeded):
        function = getattr(ppo_freeze, command.function)
    result = function(**flags)
    if flags.get("dry_run") or not command.shows_itself:
        result.show(Console())
    if result.failure:
        raise RunError(result.failure)


def _may_ask_for_warp(flags: dict[str, Any]) -> bool:
    """Returns whether the env is the user's code, or gets arguments that could name Warp."""
    names_code = ":" in str(flags.get("env"))
    return names_code or "warp" in str(flags.get("env_args")) or bool(flags.keys() & _SAVED_FLAGS)


def _report(error: UsageError | RunError) -> int:
    print(f"error: {as_written(str(error)).removeprefix('`run`: ')}", file=sys.stderr)
    return 2 if isinstance(error, UsageError) else 1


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


@contextlib.contextmanager
def _leaving_a_cluster_at_once() -> Iterator[None]:
    """Ends the process on an error, if it has joined other hosts.

    An ordinary exit waits five minutes for them, and they may be gone, or waiting for this one.
    """
    try:
        yield
    except BaseException as error:
        jax = sys.modules.get("jax")
        if not (jax and jax.distributed.is_initialized()):
            raise
        if isinstance(error, UsageError | RunError):
            _exit(_report(error))
        if isinstance(error, jax.errors.JaxRuntimeError):
            print(f"error: another process may have died: {brief(error)}", file=sys.stderr)
            _exit(1)
        if isinstance(error, Exception):
            traceback.print_exc()
            _exit(1)
        # After a signal the hosts may be stopping together, and process 0 still saving.
        status = error.code if isinstance(error, SystemExit) else 130
        timer = threading.Timer(_SECONDS_TO_STOP, _exit, [status if isinstance(status, int) else 1])
        timer.daemon = True
        timer.start()
        raise


def _exit(status: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)
