"""Flags and their help, made from a command's options."""

import argparse
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from ppo_freeze.cli.commands import COMMANDS, Command
from ppo_freeze.config import kinds, references
from ppo_freeze.config.options import Option, options_of
from ppo_freeze.config.settings import checked_values
from ppo_freeze.errors import UsageError, suggestion

_ALL = "--help-all"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


def parse(name: str, arguments: Sequence[str]) -> dict[str, Any]:
    """Returns the options that were typed, and no others, each checked."""
    command, arguments = COMMANDS[name], [_dashed(each) for each in arguments]
    parser = _parser(name, command, short=bool(command.usual) and _ALL not in arguments)
    parsed, extra = parser.parse_known_args(arguments)
    if isinstance(getattr(parsed, "run", None), list):
        while extra and not extra[0].startswith("-"):  # runs on both sides of a flag
            parsed.run.append(extra.pop(0))
    if extra:
        word = extra[0].partition("=")[0]
        if not word.startswith("-"):
            parser.error(f"{word!r} belongs to no flag. Lists take commas and no spaces")
        parser.error(f"there is no flag {word}.{suggestion(word, parser._option_string_actions)}")
    return checked_values(vars(parsed), command.options)


def _parser(name: str, command: Command, short: bool) -> _Parser:
    """Returns a parser of all the command's flags. A `short` one's help shows the usual ones."""
    options, defaults = command.options, command.defaults()
    argument = ""
    if command.argument in options:
        is_list = options[command.argument].kind is kinds.repeated
        argument = command.argument.upper() + ("... " if is_list else " ")
    parser = _Parser(
        f"ppo-freeze {name}",
        usage=f"%(prog)s {argument}[options]",
        description=command.description,
        epilog=command.examples,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    flags = {name: x for name, x in options.items() if x.kind is not kinds.python_object}
    hint = f"show all {len(flags)} flags" if command.usual else argparse.SUPPRESS
    parser.add_argument(_ALL, action="help", help=hint)
    for title, names in _sections(command, short).items():
        section = parser.add_argument_group(title)
        for shown in names:
            if shown == command.argument:
                _add_argument(section, flags[shown], _help(flags.pop(shown), defaults[shown]))
            elif shown in flags:
                _add(section, flags[shown], _help(flags.pop(shown), defaults[shown]))
    for option in flags.values():
        _add(parser, option, argparse.SUPPRESS)
    return parser


def _sections(command: Command, short: bool) -> Mapping[str, list[str]]:
    if short and command.usual:
        return {title: names.split() for title, names in command.usual.items()}
    return {group.__doc__ or "": list(options_of([group])) for group in command.groups}


def _help(option: Option, default: Any) -> str:
    text = re.sub(r"`(\w+)`", lambda found: found[1].replace("_", "-"), option.help)
    if isinstance(default, tuple):
        default = ",".join(map(str, default)) or None
    if isinstance(default, bool):
        default = str(default).lower()
    if default not in (None, ""):
        text += f" (default: {default})"
    return text.replace("%", "%%")


def _add_argument(section: Any, option: Option, help: str) -> None:
    nargs = "+" if option.kind is kinds.repeated else None
    section.add_argument(option.name, metavar=option.name.upper(), nargs=nargs, help=help)


def _add(section: Any, option: Option, help: str) -> None:
    kind = option.kind
    flag = option.name.replace("_", "-")
    names = [f"--{flag}", option.alias] if option.alias else [f"--{flag}"]
    settings = {"dest": option.name, "help": help}
    if kind is kinds.switch:
        section.add_argument(*names, nargs="?", const=True, metavar="true|false", **settings)
        settings["help"] = argparse.SUPPRESS
        section.add_argument(f"--no-{flag}", action="store_false", **settings)
        return
    action: str | type[argparse.Action] = "store"
    if kind is references.policies:
        action = "append"
    elif getattr(getattr(kind, "check", kind), "adds", False):
        action = _Joined
    section.add_argument(*names, action=action, metavar=getattr(kind, "metavar", "X"), **settings)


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
