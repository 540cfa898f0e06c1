"""Putting off Ctrl-C and SIGTERM until the state can be saved."""

import signal
import threading
from typing import Any, NoReturn, Self


class StopRequest:
    """A context in which the first signal is only noted. A second acts at once."""

    def __init__(self, wanted: bool) -> None:
        # Python delivers signals to the main thread alone.
        self._wanted = wanted and threading.current_thread() is threading.main_thread()
        self._previous: dict[int, Any] = {}
        self.number = 0

    def __enter__(self) -> Self:
        for number in (signal.SIGINT, signal.SIGTERM) if self._wanted else ():
            self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        while self._previous:
            number, handler = self._previous.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _: object) -> None:
        self.number = number
        self.__exit__()


def stop(number: int) -> NoReturn:
    """Ends the program as the signal would have."""
    if number == signal.SIGINT:
        raise KeyboardInterrupt
    raise SystemExit(128 + number)
