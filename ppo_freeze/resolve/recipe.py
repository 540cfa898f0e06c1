"""Laying recipes over each other. This file imports nothing slow, because `--help` reads it.

A recipe is a file in `recipes/`: a config file with a `when` table, which says what must be true of
the `Situation` for it to apply. Of those that apply, the one whose name sorts last wins.
docs/architecture.md describes the format.
"""

import dataclasses
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ppo_freeze.config.settings import Origin, Setting, Settings, checked_file, overlay
from ppo_freeze.errors import UsageError, unknown

FOLDER = Path(__file__).with_name("recipes")
_CHOICES = {
    "kind": ("brax", "playground", "robot", "code"),
    "suite": ("locomotion", "manipulation", "dm_control_suite"),
    "job": ("scratch", "fine-tuning", "repair"),
    "device": ("cpu", "gpu"),
}


@dataclasses.dataclass(frozen=True)
class Situation:
    """What a recipe's `when` may ask about."""

    env: str = ""  # its name
    kind: str = "code"  # of env: a robot is a TOML file, and code is the user's own
    suite: str = ""  # Playground's
    follows_velocity: bool = False  # as a robot does, and Playground's joysticks
    job: str = "scratch"  # fine-tuning starts from a trained policy; a repair, under a shift too
    device: str = "cpu"  # any accelerator counts as a gpu
    base: bool = False  # whether a residual goes on a base
    clone: bool = False  # whether the run starts from a policy that `bc` has made
    has_success: bool = False  # whether the env has that metric; not asked of a run from scratch
    teacher: bool = False
    distills: bool = False  # whether there are steps in which only the teacher counts
    rate_may_fall: bool = True  # not if the user's optimizer or an adaptive rate decides it
    plain_residual: bool = False  # whether only that and a critic train, as the recipe sees fit
    env_has_network: bool = False  # whether the env's class names a `network_factory`
    own_network: bool = False  # whether the run has one, that or the user's
    own_wrapper: bool = False  # whether the user's wrappers batch the env
    other_distribution: bool = False  # whether the user has chosen one that isn't `normal`

    def meets(self, when: Mapping[str, Any] | list[Mapping[str, Any]]) -> bool:
        """Returns whether all of a table's conditions hold. In any list, one entry is enough."""
        if isinstance(when, list):
            return any(self.meets(table) for table in when)
        facts = vars(self)
        holds = True
        for name, wanted in when.items():
            if name not in facts:
                raise UsageError(unknown("condition", name, facts))
            values = wanted if isinstance(wanted, list) else [wanted]
            for value in values:
                if value not in _CHOICES.get(name, [value]):
                    raise UsageError(unknown(name, str(value), _CHOICES[name]))
            holds &= facts[name] in values
        return holds


class Recipe(NamedTuple):
    name: str  # which decides its place among the others
    table: Mapping[str, Any]
    folder: Path = FOLDER  # that paths in it are relative to


class Share(NamedTuple):
    """A number of steps, or a schedule's steps, as shares of another option's value."""

    share_of: str
    share: float | None = None
    points: list[list[float]] | None = None  # each a share and a value

    def of(self, total: int) -> Any:
        if self.share is not None:
            return int(self.share * total)
        by_step = {int(share * total): value for share, value in self.points or ()}
        return tuple(by_step.items())


def read_recipes() -> list[Recipe]:
    paths = sorted(FOLDER.glob("*.toml"))
    return [Recipe(path.stem, tomllib.loads(path.read_text("utf-8"))) for path in paths]


def lay_recipes(recipes: Iterable[Recipe], situation: Situation, chosen: Settings) -> Settings:
    """Returns what the recipes that apply add up to, beneath the options that are `chosen`."""
    laid = Settings()
    for recipe in sorted(recipes, key=lambda recipe: recipe.name):
        try:
            for section in _sections(recipe.table, situation):
                factors = section.pop("times", {})
                laid = overlay(laid, _settings(section, recipe))
                laid = overlay(laid, _scaled(laid, factors, chosen, recipe.name))
        except UsageError as error:
            raise UsageError(f"the recipe {recipe.name}: {error}") from None
    return _with_shares_worked_out(laid, chosen)


def _sections(table: Mapping[str, Any], situation: Situation) -> list[dict[str, Any]]:
    """Returns the table's own values if it applies, and then those of each `also` that does."""
    values = dict(table)
    if not situation.meets(values.pop("when", {})):
        return []
    sections = [values]
    for also in values.pop("also", ()):
        sections += _sections(also, situation)
    return sections


def _settings(section: Mapping[str, Any], recipe: Recipe) -> Settings:
    shares = {}
    for name, value in section.items():
        if isinstance(value, Mapping) and "share_of" in value:
            shares[name] = Share(**value)
    plain = {name: value for name, value in section.items() if name not in shares}
    return Settings.of(checked_file(plain, recipe.folder) | shares, Origin.RECIPE, recipe.name)


def _scaled(laid: Settings, factors: Mapping[str, int], chosen: Settings, name: str) -> Settings:
    """Returns the sizes times their factors.

    It returns nothing if the user has chosen a batch, or fewer envs or steps than that would give.
    """
    if not factors or chosen.keys() & {"batch_size", "num_minibatches", "unroll_length"}:
        return Settings()
    sizes = {option: factor * laid[option] for option, factor in factors.items()}
    for option in ("num_envs", "num_timesteps"):
        if option in sizes and chosen.get(option, sizes[option]) < sizes[option]:
            return Settings()
    if {"num_envs", "num_minibatches"} <= sizes.keys() and "num_envs" in chosen:
        # Still more envs make more minibatches, since larger ones would mean fewer gradient steps.
        sizes["num_minibatches"] *= chosen["num_envs"] // sizes["num_envs"]
    return Settings.of(sizes, Origin.RECIPE, name)


def _with_shares_worked_out(laid: Settings, chosen: Settings) -> Settings:
    """Comes last, so that a share is of the value that the run ends up with."""

    def in_force(name: str) -> Any:
        return chosen[name] if name in chosen else worked_out(laid.settings[name]).value

    def worked_out(setting: Setting) -> Setting:
        if not isinstance(setting.value, Share):
            return setting
        return setting._replace(value=setting.value.of(in_force(setting.value.share_of)))

    return Settings({name: worked_out(setting) for name, setting in laid.settings.items()})
