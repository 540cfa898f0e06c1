"""Printing: tables, and progress that is a bar in a terminal or a notebook, else lines."""

import html
import math
import re
import time
from collections.abc import Collection, Iterable, Sequence
from contextvars import ContextVar
from datetime import timedelta
from typing import IO, Any, Self

import rich.box
import rich.console
import rich.progress
import rich.table

from ppo_freeze.errors import printable

_SECONDS_BETWEEN_LINES = 20
FLAGS: ContextVar[Collection[str]] = ContextVar("flags", default=())  # set by the command line


def as_written(message: str) -> str:
    """Returns the message with each `option_name` as --option-name, on the command line."""

    def flag(found: re.Match[str]) -> str:
        return f"--{found[1].replace('_', '-')}" if found[1] in FLAGS.get() else found[0]

    return re.sub(r"`(\w+)`", flag, printable(message))


def amount(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def with_error(mean: float, error: float) -> str:
    if math.isnan(mean):
        return "none"
    return f"{amount(mean)} ± {error:.2g}" if error < 10 else f"{amount(mean)} ± {error:,.0f}"


def interval_of(share: float, count: int) -> tuple[float, float]:
    """Returns Wilson's 95% interval for a share of `count` trials. It holds near 0 and 1 too."""
    prior = 1.96**2 / count
    middle = (share + prior / 2) / (1 + prior)
    half = math.sqrt(prior * share * (1 - share) + prior**2 / 4) / (1 + prior)
    return max(middle - half, 0.0), min(middle + half, 1.0)


def with_interval(share: float, interval: Sequence[float]) -> str:
    return f"{share:.1%} ({interval[0]:.1%} to {interval[1]:.1%})"


class Console:
    """Standard output, or nothing if not `verbose`. Text is never markup or an escape."""

    def __init__(self, verbose: bool = True, file: IO[str] | None = None) -> None:
        plain: dict[str, Any] = {"markup": False, "emoji": False, "highlight": False}
        self.in_notebook = verbose and not file and rich.console.Console().is_jupyter
        # In a notebook rich would make each line a picture of its own.
        plain |= {"force_jupyter": False, "force_terminal": False if self.in_notebook else None}
        self.rich = rich.console.Console(quiet=not verbose, file=file, **plain)
        if not self.rich.is_terminal:
            self.rich.width = 200  # a log has no edge to fold at

    def say(self, message: str = "") -> None:
        self.rich.print(printable(message), soft_wrap=True)

    def note(self, message: str) -> None:
        """Says a message that names options, as the caller would write them."""
        self.say(as_written(message))

    def table(
        self, header: Sequence[str], rows: Iterable[Sequence[str]], numbers: int | None = 1
    ) -> None:
        """Prints a table. The column at the index `numbers` is set to the right."""
        table = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False)
        for index, title in enumerate(header):
            table.add_column(
                printable(title), justify="right" if index == numbers else "left", overflow="fold"
            )
        for row in rows:
            table.add_row(*map(printable, row))
        self.rich.print(table)

    def facts(self, facts: dict[str, str]) -> None:
        """Prints names and values in two columns."""
        facts = {printable(name): value for name, value in facts.items()}
        width = max(map(len, facts))
        for name, value in facts.items():
            self.say(f" {name:<{width}}  {value}")


class Progress:
    """How far a job has come, with a status text and the time left."""

    def __init__(self, console: Console, total: int, done: int = 0) -> None:
        self._console, self._total, self._done_before = console, total, done
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=console.rich,
            disable=not console.rich.is_terminal,
            refresh_per_second=4,
        )
        self._task = self._bar.add_task("", total=total, completed=done)
        self._began = self._last_line = time.monotonic()
        self._output: Any = None  # of the notebook's cell

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def update(self, done: int, status: str, *, news: bool = False) -> None:
        """Moves the bar. Without one, prints a line if there is `news`, and every so often."""
        now = time.monotonic()
        line = f"{done / self._total if self._total else 1:4.0%}  {status}"
        if done > self._done_before:
            left = (now - self._began) * (self._total - done) / (done - self._done_before)
            line += f"  {timedelta(seconds=round(left))} left"
        self._bar.update(self._task, completed=done, description=printable(line))
        if self._console.in_notebook:
            self._draw_in_notebook(done, line)
        elif self._bar.disable and (news or now - self._last_line > _SECONDS_BETWEEN_LINES):
            self._console.say(line)
            self._last_line = now

    def _draw_in_notebook(self, done: int, line: str) -> None:
        """Draws the browser's own bar, since rich's needs widgets that many kernels lack."""
        from IPython.display import HTML, display

        bar = f'<progress value="{done}" max="{self._total}"></progress>'
        content = HTML(f"{bar} <code>{html.escape(printable(line))}</code>")
        if self._output:
            self._output.update(content)
        else:
            self._output = display(content, display_id=True)
