"""Flags and their help, made from a command's groups of options."""

import argparse
import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from ppo_freeze.config import kinds
from ppo_freeze.config.options import checked, convert, empty_entries, fields_of, reference_of
from ppo_freeze.errors import UsageError, suggestion, warn
from ppo_freeze.store.config_file import is_resumable


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


def parse(name: str, command: Any, arguments: Sequence[str]) -> dict[str, Any]:
    """Returns the options that were typed, and no others, each checked. `run` is positional."""
    run = fields_of(command.GROUPS).get("run")
    several = run is not None and run.metadata["kind"] is kinds.repeated
    parser = _Parser(
        f"ppo-freeze {name}",
        usage=f"%(prog)s {'RUN... ' if several else 'RUN ' if run else ''}[options]",
        description=command.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    defaults = getattr(command, "DEFAULTS", {})
    for group in command.GROUPS:
        section = parser.add_argument_group(group.__doc__)
        for field in dataclasses.fields(group):
            if field.metadata["kind"] is not kinds.python_object:
                _add(section, field, defaults.get(field.name, field.default))
    parsed, extra = parser.parse_known_args([_dashed(each) for each in arguments])
    while several and extra and not extra[0].startswith("-"):  # runs on both sides of a flag
        parsed.run.append(extra.pop(0))
    if extra:
        word = extra[0].partition("=")[0]
        if not word.startswith("-"):
            parser.error(f"{word!r} belongs to no flag. Lists take commas and no spaces")
        parser.error(f"there is no flag {word}.{suggestion(word, parser._option_string_actions)}")
    refuse_empty_entries(vars(parsed), fields_of(command.GROUPS), vars(parsed).get("resume"))
    return checked_values(vars(parsed), fields_of(command.GROUPS))


def refuse_empty_entries(
    values: Mapping[str, Any], fields: Mapping[str, dataclasses.Field[Any]], resume: Any
) -> None:
    """Refuses an empty list or entry. It only warns if a run is resumed, which may have had one."""
    for message in empty_entries(values, fields):
        if not (isinstance(resume, str) and is_resumable(Path(os.path.expanduser(resume)))):
            raise UsageError(message)
        warn(message)


def checked_values(
    values: Mapping[str, Any], fields: Mapping[str, dataclasses.Field[Any]]
) -> dict[str, Any]:
    def check(field: dataclasses.Field[Any], value: Any) -> Any:
        if (reference := reference_of(field)) and reference.load:
            unset = value in (None, "none")
            return None if unset else checked(field.name, reference.check_text, value)
        return convert(field, value)

    return {name: check(fields[name], value) for name, value in values.items()}


def _add(section: Any, field: dataclasses.Field[Any], default: Any) -> None:
    kind, text = field.metadata["kind"], field.metadata["help"]
    if field.name == "run":
        nargs = "+" if kind is kinds.repeated else None
        section.add_argument("run", metavar="RUN", nargs=nargs, help=text)
        return
    flag = f"--{field.name.replace('_', '-')}"
    if isinstance(default, tuple):
        default = ",".join(map(str, default)) or None
    text = f"{text} (default: {str(default).lower()})".replace("`", "").replace("%", "%%")
    names, settings = (
        filter(None, [flag, field.metadata["alias"]]),
        {"help": text, "dest": field.name},
    )
    if kind is kinds.switch:
        section.add_argument(*names, nargs="?", const=True, metavar="true|false", **settings)
        section.add_argument(
            f"--no-{flag[2:]}", action="store_false", **{**settings, "help": argparse.SUPPRESS}
        )
    else:
        check = getattr(kind, "check", kind)
        action: str | type[argparse.Action] = "store"
        if check is kinds.repeated:
            action = "append"
        elif getattr(check, "adds", False):
            action = _Joined
        metavar = getattr(kind, "metavar", "X")
        section.add_argument(*names, action=action, metavar=metavar, **settings)


class _Joined(argparse.Action):
    """A second `--freeze` adds to the first, where dropping the first would go unnoticed.

    `none` drops what came before it.
    """

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        earlier = getattr(namespace, self.dest, None)
        if earlier not in (None, "none", "[]") and values != "none":
            values = f"{earlier},{values}"
        setattr(namespace, self.dest, values)


def _dashed(argument: str) -> str:
    """Brax's scripts spell flags with underscores."""
    flag, equals, value = argument.partition("=")
    return flag.replace("_", "-") + equals + value if flag.startswith("--") else argument
