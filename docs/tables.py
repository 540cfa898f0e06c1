"""Writes flags.md and robot-keys.md from the options' declarations: `python docs/tables.py`.

The pages are committed so that they can be read without the site. A test keeps them current.
"""

import dataclasses
import re
from collections.abc import Iterable
from pathlib import Path

from ppo_freeze.cli.commands import COMMANDS
from ppo_freeze.config import kinds
from ppo_freeze.config.options import Option, Options, options_of
from ppo_freeze.sim.legged.description import Description, Robot, Term

_NOTICE = "<!-- Written by docs/tables.py. Change the declarations, and run that. -->"
_FLAGS = """\
# Flags

This is what `ppo-freeze COMMAND --help` prints, and `train --help-all`. In Python and in a config
file, the flag `--num-envs` is `num_envs`. A switch is turned off as in `--no-check`.
"""
_KEYS = """\
# A robot's keys

These are the keys of [a legged robot's TOML file](your-robot.md#the-toml-file), which explains the
defaults that come from the model. A name may be a glob. A range is `[LOW, HIGH]`, `LOW..HIGH` or
one number, and a clip is a size or a range.
"""


def flags_page() -> str:
    lines = [_FLAGS]
    for name, command in COMMANDS.items():
        lines += [f"## {name}\n", command.description.strip() + "\n"]
        defaults = command.defaults()
        for group in command.groups:
            rows = []
            for option in options_of([group]).values():
                flag = _flag(option, command.argument)
                rows.append(_row(flag, defaults[option.name], option))
            lines += _table(group, "Flag", rows)
    return "\n".join(lines)


def keys_page() -> str:
    sections: dict[str, type[Options]] = {"The top of the file": Robot}
    for field in dataclasses.fields(Description):
        if field.name not in ("robot", "given"):
            sections[field.name] = field.type
    sections["A table in observation.terms"] = Term
    lines = [_KEYS]
    for title, group in sections.items():
        prefix = "" if group in (Robot, Term) else f"{title}."
        options = options_of([group]).values()
        rows = [_row(f"`{prefix}{x.name}`", x.default, x) for x in options]
        lines += [f"## {title}\n", *_table(group, "Key", rows)]
    return "\n".join(lines)


def pages() -> dict[Path, str]:
    """Returns the text that each page should have."""
    texts = {"flags.md": flags_page(), "robot-keys.md": keys_page()}
    return {Path(__file__).with_name(name): f"{text}\n{_NOTICE}\n" for name, text in texts.items()}


def _flag(option: Option, argument: str) -> str:
    if option.name == argument:
        return f"`{argument.upper()}`"
    if option.kind is kinds.python_object:
        return f"`{option.name}`, in Python only"
    flag = f"`--{option.name.replace('_', '-')}`"
    return f"{flag}, `{option.alias}`" if option.alias else flag


def _row(name: str, default: object, option: Option) -> str:
    meaning, choices = option.help, getattr(option.kind, "choices", ())
    if not all(choice in meaning for choice in choices):
        meaning += ": " + " or ".join(f"`{choice}`" for choice in choices)
    if default in (None, (), "", "?"):
        default = ""
    elif isinstance(default, bool):
        default = str(default).lower()
    elif isinstance(default, tuple):
        default = ",".join(map(str, default))
    return f"| {name} | {_text(str(default).replace(',', ', '))} | {_text(meaning)} |"


def _table(group: type[Options], heading: str, rows: Iterable[str]) -> list[str]:
    caption = _text((group.__doc__ or "").rstrip("."))
    return [f"{caption}.\n", f"| {heading} | Default | Meaning |", "|---|---|---|", *rows, ""]


def _text(text: str) -> str:
    """Returns help with the characters escaped that Markdown would take for its own."""
    return re.sub(r"[*|]", r"\\\g<0>", text)


if __name__ == "__main__":
    for path, page in pages().items():
        path.write_text(page)
