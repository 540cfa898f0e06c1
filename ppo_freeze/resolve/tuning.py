"""Choosing the recipes of a run, and fitting what they say to what the user has chosen."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
from brax.envs.base import Env

from ppo_freeze.config.optimizers import AtLearningRate
from ppo_freeze.config.settings import Origin, Settings, overlay
from ppo_freeze.config.train import (
    ARCHITECTURE,
    OPTIONS,
    Task,
    gradient_steps,
    nearest_multiple,
    steps_per_iteration,
)
from ppo_freeze.networks.units import Units
from ppo_freeze.params.tree import BASE_MODULES
from ppo_freeze.resolve.envs import EnvObject, make_env, own_recipe, reports_success, shifts_inside
from ppo_freeze.resolve.recipe import Situation, lay_recipes, read_recipes
from ppo_freeze.sim.action_range import action_range
from ppo_freeze.sim.source import EnvKind, EnvSource
from ppo_freeze.store.policy import cloned_description

_DEFAULTS = {name: option.default for name, option in OPTIONS.items()}
_OWN_WAYS_TO_TRAIN = (
    *("post_update_fn", "num_updates_per_batch"),
    *("learning_rate", "learning_rate_schedule", "module_learning_rates"),
    *("unfreeze", "lora", "teacher", "sparsity", "memory", "network_factory", "wrap_env_fn"),
)
_IN_ACTION_UNITS = ("init_noise_std", "residual_scale")


def recipe_for(
    source: EnvSource | None,
    env_object: EnvObject | None,
    chosen: Settings,
    make: Callable[[Task], Env] = make_env,
) -> Settings:
    """Returns what the recipes say for this env, beneath the options that are `chosen`.

    `make` is called if they depend on more than the env's name.
    """
    kind = source.kind if source else EnvKind.CODE
    recipes, of_class = read_recipes(), Settings()
    if own := own_recipe(source, env_object):
        recipes.append(own)
        if kind is EnvKind.CODE:
            of_class = lay_recipes([own], Situation(), chosen)
    situation = _situation(source, env_object, of_class, chosen)
    unit = 1.0
    if situation.job != "scratch" and not chosen.get("resume"):
        units, succeeds = _units_of_clone(chosen), False
        if (
            kind is EnvKind.CODE or situation.suite == "manipulation"
        ) and not situation.own_wrapper:
            env = env_object.env if env_object else make(Task.pick(overlay(of_class, chosen)))
            succeeds = reports_success(env)
        if units:
            unit = units.widest
        elif succeeds:
            unit = _unit_within(env)
        situation = dataclasses.replace(situation, clone=units is not None, has_success=succeeds)
    recipe = lay_recipes(recipes, situation, chosen)
    for name in recipe.keys() & _IN_ACTION_UNITS:
        is_the_envs = own and recipe.settings[name].where == own.name  # so in its units already
        if unit != 1 and not is_the_envs:
            recipe = recipe.changed(name, _times(recipe[name], unit))
    return recipe.without(_overruled(kind, of_class, chosen))


def _unit_within(env: Env) -> float:
    """Returns 1, or half the widest range that the env leaves an action if that is less."""
    low, high = action_range(env)
    return min(float((high / 2 - low / 2).max()), 1.0)


def _units_of_clone(chosen: Settings) -> Units | None:
    """Returns the units of the run's starting policy, if `bc` has made it."""
    sources = [x for x in OPTIONS["init_from"].loaded(chosen.get("init_from")) if not x.modules]
    source = OPTIONS["base"].loaded(chosen.get("base")) or sources[-1]
    description = cloned_description(source)
    return Units.of_spec(description.base_spec) if description else None


def _times(value: Any, factor: float) -> Any:
    """Returns a number or a schedule's points, times a factor."""
    if isinstance(value, tuple):
        return tuple((step, _times(level, factor)) for step, level in value)
    return float(f"{value * factor:.3g}")


def _situation(
    source: EnvSource | None, env_object: EnvObject | None, of_class: Settings, chosen: Settings
) -> Situation:
    """Returns the facts that recipes ask about.

    The user wrote the recipe of the env's class, so that counts as `wanted` too. But weights that
    it loads, such as an encoder's, are part of the env's own start from scratch.
    """
    wanted = overlay(of_class, chosen)
    shifted = wanted.get("env_shift") or (env_object and shifts_inside(env_object.env))
    job = "scratch"
    if chosen.get("base") or _inits_whole(chosen):
        adapts = wanted.get("base") or wanted.get("lora")
        job = "repair" if adapts and shifted else "fine-tuning"
    # A base takes the place of the network that the env's class names.
    factory = (chosen if chosen.get("base") else wanted).get("network_factory")
    has_steps = wanted.get("num_timesteps") != 0
    return Situation(
        env=source.name if source else "",
        kind=source.kind if source else EnvKind.CODE,
        suite=(source and source.suite) or "",
        follows_velocity=bool(source and source.follows_velocity),
        job=job,
        device="cpu" if jax.default_backend() == "cpu" else "gpu",
        base=bool(chosen.get("base")),
        teacher=bool(chosen.get("teacher")),
        distills=bool(chosen.get("teacher")) and chosen.get("distill_steps", has_steps) != 0,
        rate_may_fall=has_steps and _leaves_the_rate(wanted),
        plain_residual=_is_plain_residual(wanted),
        env_has_network=bool(of_class.get("network_factory")),
        own_network=bool(factory),
        own_wrapper=bool(wanted.get("wrap_env_fn")) or not wanted.get("wrap_env", True),
        other_distribution=chosen.get("distribution_type", "normal") != "normal",
    )


def _is_plain_residual(chosen: Settings) -> bool:
    """Returns whether a residual trains on a frozen base, with no way of the user's own."""
    frozen = {name.removeprefix("policy/") for name in chosen.get("freeze") or ()}
    has_own_way = any(chosen.get(name) is not None for name in _OWN_WAYS_TO_TRAIN)
    has_own_way |= "optimizer" in chosen  # None asks for Adam
    return bool(chosen.get("base")) and frozen == set(BASE_MODULES) and not has_own_way


def _leaves_the_rate(chosen: Settings) -> bool:
    """Returns whether `learning_rate` alone sets the rate, as it does for the default Adam."""
    optimizer = OPTIONS["optimizer"].loaded(chosen.get("optimizer"))
    takes_it = optimizer is None or isinstance(optimizer, AtLearningRate)
    return takes_it and not chosen.get("learning_rate_schedule")


def _overruled(kind: EnvKind, of_class: Settings, chosen: Settings) -> set[str]:
    """Returns the recipe's options that describe another network than the user brings."""
    if chosen.get("base"):
        names = {"network_factory", "distribution_type", "init_from", "freeze"}
        if kind is not EnvKind.CODE:  # the base and the env say what is read
            names |= {"policy_obs_key", "value_obs_key"}
        if chosen.get("init_from") or chosen.get("restore_checkpoint_path"):
            names.add("residual_scale")  # a residual that is loaded keeps its own
        return names
    if chosen.get("network_factory") not in (None, of_class.get("network_factory")):
        return {*ARCHITECTURE, "init_from", "freeze"}
    if not loads_whole(chosen) or of_class.get("network_factory"):
        return set()
    if chosen.get("init_from"):
        return {*ARCHITECTURE, "normalize_observations"}
    return set(ARCHITECTURE)


def _inits_whole(chosen: Settings) -> bool:
    sources = OPTIONS["init_from"].loaded(chosen.get("init_from"))
    return any(not source.modules for source in sources)


def loads_whole(chosen: Settings) -> bool:
    """Returns whether the run starts from a whole policy, whose network it then has."""
    return _inits_whole(chosen) or bool(chosen.get("restore_checkpoint_path"))


def fitted(settings: Settings) -> tuple[Settings, list[str]]:
    """Fits those values that the user never chose to the rest. Returns notes on that too."""
    values, notes = _DEFAULTS | dict(settings), []
    changes: dict[str, float] = {}

    def is_free(name: str) -> bool:
        return settings.origin(name) in (Origin.DEFAULT, Origin.RECIPE)

    envs, minibatches = values["num_envs"], values["num_minibatches"]
    size = nearest_multiple(values["batch_size"], envs // math.gcd(envs, minibatches))
    if is_free("batch_size") and size != values["batch_size"]:
        changes["batch_size"] = size
        notes.append(
            f"`batch_size` is {size}, to fit `num_envs` {envs} and `num_minibatches` {minibatches}"
            f"{_lost_updates(values, values | changes)}"
        )
    tenth = values["num_timesteps"] // steps_per_iteration(values | changes) // 10
    if is_free("critic_warmup_iterations") and values["critic_warmup_iterations"] > tenth:
        changes["critic_warmup_iterations"] = tenth
    share = values["unshifted_share"]
    if is_free("unshifted_share") and share and not round(share * envs / _devices(values)):
        changes["unshifted_share"] = 0.0  # there is no env to spare
    return overlay(settings, Settings.of(changes, Origin.DERIVED)), notes


def _devices(values: Mapping[str, Any]) -> int:
    local = jax.local_device_count()
    return min(local, values["max_devices_per_host"] or local) * jax.process_count()


def _lost_updates(before: Mapping[str, Any], after: Mapping[str, Any]) -> str:
    """Returns the end of a note, if a change costs a fifth or more of the gradient steps."""
    had, left = gradient_steps(before), gradient_steps(after)
    if left >= 0.8 * had:
        return ""
    return (
        f". That leaves {left:,} gradient steps of {had:,}: "
        "for more, raise `num_timesteps` or `num_minibatches`"
    )
