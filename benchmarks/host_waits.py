"""Where a program that XLA has compiled for a GPU makes the host wait for the device.

The host runs loops and branches itself. It reads a flag back at each branch, and at each pass of a
loop whose length it doesn't know.
"""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.-]+) [^\n]*\{\n(.*?)^\}", re.M | re.S)
_CALLED = re.compile(
    r"(?:calls|to_apply|body|condition|true_computation|false_computation)=([%\w.-]+)"
    r"|(?:branch|called)_computations=\{([^}]*)\}"
)
_WAITING = re.compile(
    r" (while|conditional|infeed|outfeed|send|recv)\(|custom_call_target=\"\w*python\w*(callback)"
)
_TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')
_GRADIENT = "transpose(jvp("  # in the name of each operation of a backward pass


class Wait(NamedTuple):
    kind: str
    times: int  # in one run of the program; a loop of unknown length counts as one pass
    in_update: bool  # it is, or is inside, a loop that computes gradients
    source: str


def waits_in(text: str) -> list[Wait]:
    """Returns the waits in the text of a compiled program."""
    found = _COMPUTATION.findall(text)
    lines = {name: body.splitlines() for _, name, body in found}

    def called(line: str) -> list[str]:
        return re.findall(r"[\w.-]+", " ".join(map("".join, _CALLED.findall(line))))

    @functools.cache
    def learns(name: str) -> bool:
        return any(_GRADIENT in x or any(map(learns, called(x))) for x in lines[name])

    def walk(name: str, times: int, in_update: bool) -> Iterator[Wait]:
        for line in lines[name]:
            waiting, trips = _WAITING.search(line), _TRIPS.search(line)
            kind = waiting and (waiting[1] or waiting[2])
            inside = in_update or (kind == "while" and any(map(learns, called(line))))
            if kind and not trips:
                source = re.search(r'op_name="([^"]*)"', line)
                yield Wait(kind, times, inside, source[1] if source else "")
            for inner in called(line):
                yield from walk(inner, times * (int(trips[1]) if trips else 1), inside)

    (entry,) = (name for is_entry, name, _ in found if is_entry)
    if not learns(entry):
        raise ValueError("no gradient was found in the program, so its update can't be told apart")
    return list(walk(entry, 1, False))
