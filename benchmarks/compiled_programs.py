"""What a compiled iteration would waste on a GPU: waits of the host, and state that isn't donated.

The host runs loops and branches itself. It reads a flag back at each branch, and at each pass of a
loop whose length it doesn't know.
"""

import functools
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import jax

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


def not_donated(compiled: jax.stages.Compiled) -> list[str]:
    """Returns the arrays of the state, its first argument, whose buffers no result takes over.

    Those that it never reads are left out, since JAX doesn't pass them in.
    """
    state, placed = compiled.args_info[0][0], compiled.input_shardings[0][0]
    read = {path for path, _ in jax.tree.leaves_with_path(placed)}
    results = jax.tree.leaves(compiled.out_info)
    header = (compiled.as_text() or "").partition("\n")[0]
    reused = [results[int(index)] for index in re.findall(r"\{(\d+)\}: \(\d+, \{\}", header)]
    spare = Counter((x.shape, x.dtype) for x in reused)  # XLA pairs any two that are alike
    names = []
    for path, x in jax.tree.leaves_with_path(state):
        if path in read:
            spare[x.shape, x.dtype] -= 1
            if not x.donated or spare[x.shape, x.dtype] < 0:
                names.append(jax.tree_util.keystr(path))
    return names
