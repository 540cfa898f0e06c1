"""The options that several benchmarks share, among them the places of other people's files."""

import argparse
import os
import sys
from collections.abc import Iterable
from pathlib import Path

PLACES = {
    "models": "a folder with menagerie, unitree_go2, unitree_h1, unitree_g1_12dof and iit_go2",
    "policies": "a folder with MuJoCo Playground's go1_policy.onnx and g1_policy.onnx",
    "stacks": "a folder with the repositories rl_sar, unitree_rl_gym and unitree_rl_lab",
}


def add_places(parser: argparse.ArgumentParser, *names: str) -> None:
    for name in names:
        parser.add_argument(f"--{name}", type=absolute, metavar="DIR", help=PLACES[name])


def add_choice(
    parser: argparse.ArgumentParser, flag: str, names: Iterable[str], default: Iterable[str] = ()
) -> None:
    """Adds a flag that takes some of these names. With no `default`, it has them all."""
    names = list(names)
    chosen = list(default) or names
    text = f"of {', '.join(names)}; by default {'all' if chosen == names else ', '.join(chosen)}"
    parser.add_argument(flag, nargs="+", choices=names, default=chosen, metavar="NAME", help=text)


def add_runs(parser: argparse.ArgumentParser) -> None:
    text = "the folder of the runs. Those in it are kept or resumed, so after a change take another"
    parser.add_argument("--out", type=absolute, required=True, metavar="DIR", help=text)
    parser.add_argument("--seeds", nargs="*", type=int, default=[0, 1, 2], metavar="N")


def absolute(text: str) -> Path:
    return Path(text).expanduser().absolute()


def outside(options: argparse.Namespace, place: str, name: str) -> Path:
    """Returns a file of one of the `PLACES`, or exits if it isn't there."""
    folder = getattr(options, place)
    if folder is None:
        sys.exit(f"error: {name} needs --{place}: {PLACES[place]}")
    if not (folder / name).exists():
        sys.exit(f"error: --{place}: there is no {folder / name}")
    return folder / name


def use_menagerie(options: argparse.Namespace) -> None:
    """Has Playground's envs take their robots from --models, if it is given."""
    if options.models:
        os.environ["MENAGERIE_ROOT"] = str(outside(options, "models", "menagerie"))
