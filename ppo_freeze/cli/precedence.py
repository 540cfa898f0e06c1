"""From flags to all of a run's options. Flags win over a file, and a file over the recipe."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ppo_freeze.cli import recipes
from ppo_freeze.cli.architecture import ARCHITECTURE, Architecture
from ppo_freeze.cli.cluster import Cluster
from ppo_freeze.cli.flags import checked_values, refuse_empty_entries
from ppo_freeze.cli.task import Task, laid_over
from ppo_freeze.config.kinds import python_object, split_modules
from ppo_freeze.config.options import fields_of, reference_of
from ppo_freeze.config.references import anchored_arguments, names_robot
from ppo_freeze.config.train import GROUPS, nearest_multiple, steps_per_iteration, with_both_physics
from ppo_freeze.errors import UsageError, suggestion
from ppo_freeze.pretrained import BUNDLED, bundled
from ppo_freeze.sim.legged.recipe import robot_recipe
from ppo_freeze.store.config_file import PYTHON_OBJECTS, read_config, resumed_options

Values = dict[str, Any]
_FIELDS = fields_of([Task, Architecture, *GROUPS])
_ONLY_FLAGS = {"task", "config", *fields_of([Cluster])}
_WARM_UP = "critic_warmup_iterations"


def resolve(flags: Mapping[str, Any], config_file: str | None) -> tuple[Values, list[str]]:
    """Returns the options, and notes on what was adjusted."""
    layers = _named_layers(flags, config_file)
    chosen = _merged(layers)
    if saved := resumed_options(chosen.get("resume"), chosen.get("out"), chosen):
        layers.insert(0, _checked(saved, Path(chosen["resume"]), "resume"))
    else:
        for layer in layers:
            layer.pop("resume", None)
    chosen = _merged(layers)
    if flags.get("task") or not chosen.get("env"):
        layers.insert(0, _bundled_task(flags.get("task") or "ant", chosen))
        chosen = _merged(layers)
    layers.insert(0, _recipe(chosen))
    values = _merged(layers)
    if args := values.get("env_args"):
        by_flag = "model" in (flags.get("env_args") or {})
        folder = Path("" if by_flag else config_file or "").expanduser().parent
        values["env_args"] = anchored_arguments(values["env"], args, folder)
    notes = _fit_batch(values, layers)
    if _WARM_UP in values and _WARM_UP not in chosen:  # a recipe's is at most a tenth of the run
        iterations = values["num_timesteps"] // steps_per_iteration(values)
        values[_WARM_UP] = min(values[_WARM_UP], iterations // 10)
    return values, notes


def named_options(flags: Mapping[str, Any], config_file: str | None) -> Values:
    """Returns the options that this command was given, without a recipe's or a resumed run's."""
    return _merged(_named_layers(flags, config_file))


def _named_layers(flags: Mapping[str, Any], config_file: str | None) -> list[Values]:
    given = {name: x for name, x in flags.items() if name in _FIELDS}
    layers = [_from_file(Path(config_file).expanduser(), given)] if config_file else []
    layers.append(
        _anchored(given, Path()) | {k: given[k] for k in given.keys() & {"out", "resume"}}
    )
    return [{k: x for k, x in each.items() if (k, x) != ("env", None)} for each in layers]


def _bundled_task(name: str, chosen: Values) -> Values:
    if chosen.get("env") not in (None, name):
        raise UsageError(f"`task`: {name} has its own env, but `env` is {chosen['env']}")
    task = {"env": name, "env_shift": recipes.BUNDLED_TASKS[name]}
    if _loads_whole(chosen) or chosen.get("network_factory"):
        return task
    return task | {"base": name if bundled(name) else str(BUNDLED[name])}


def _recipe(chosen: Values) -> Values:
    """Returns the env's recipe, without its network if the user brings one."""
    own, folder = recipes.recipe_for(chosen["env"])
    own = _checked(own, folder, "env")
    general = dict(recipes.GENERAL)
    if own.get("network_factory"):
        general = {name: x for name, x in general.items() if name not in ARCHITECTURE}
    recipe = general | own | recipes.machine_recipe(chosen)
    if recipes.takes_the_rate((own | chosen).get("optimizer")):
        chosen = chosen | {"optimizer": None}  # so it gets the rates that the default would
    if chosen.get("base") or _inits_whole(chosen):
        users_own = own if ":" in chosen["env"] else {}  # ours and Playground's are for scratch
        given = {name: x for name, x in users_own.items() if name != "network_factory"} | chosen
        recipe |= recipes.fine_tuning_recipe(given, recipe) | users_own
    if names_robot(chosen["env"]):
        recipe |= robot_recipe(chosen, bool(chosen.get("base") or _inits_whole(chosen)))
    recipe = recipes.sized_for_device(recipe, chosen)
    recipe |= recipes.teaching_recipe(chosen, recipe)
    dropped: set[str] = set()
    if chosen.get("base"):
        dropped = {"network_factory", "distribution_type", "init_from", "freeze"}
        if ":" not in chosen["env"]:  # the base and the env say what is read
            dropped |= {"policy_obs_key", "value_obs_key"}
    elif chosen.get("network_factory") not in (None, own.get("network_factory")):
        dropped = {*ARCHITECTURE, "init_from", "freeze"}
    elif _loads_whole(chosen) and not own.get("network_factory"):
        dropped = {*ARCHITECTURE} | (
            {"normalize_observations"} if chosen.get("init_from") else set()
        )
    return {name: x for name, x in recipe.items() if name not in dropped}


def _inits_whole(values: Values) -> bool:
    return any(not split_modules(spec)[1] for spec in values.get("init_from", ()))


def _loads_whole(values: Values) -> bool:
    return _inits_whole(values) or bool(values.get("restore_checkpoint_path"))


def _fit_batch(values: Values, layers: list[Values]) -> list[str]:
    """Fits a `batch_size` that the user never chose to `num_envs`, and returns a note of it."""
    rank = {name: i for i, layer in enumerate(layers) for name in layer}
    envs, minibatches = values["num_envs"], values["num_minibatches"]
    size = nearest_multiple(values["batch_size"], envs // math.gcd(envs, minibatches))
    if size == values["batch_size"] or rank["batch_size"] > 0:
        return []
    note = f"`batch_size` is {size}, to fit `num_envs` {envs} and `num_minibatches` {minibatches}"
    note += recipes.lost_updates(values, size)
    values["batch_size"] = size
    return [note]


def _from_file(path: Path, given: Values) -> Values:
    values = read_config(path, "config")
    for name in values.pop(PYTHON_OBJECTS, ()):
        if name not in given:
            raise UsageError(
                f"`config`: that run got `{name}` as a Python object, which the file can't hold. "
                f"Give it here, or take it out of the file's {PYTHON_OBJECTS} to go without."
            )
    for name in values.keys() & _FIELDS.keys():
        if _FIELDS[name].metadata["kind"] is python_object and values[name] != "none":
            raise UsageError(f"`config`: {name} is a Python object, which no file can hold")
    refuse_empty_entries(values, _FIELDS, (values | given).get("resume"))
    return _checked(values, path.parent if path.is_file() else Path(), "config")


def _checked(values: Values, folder: Path, option: str) -> Values:
    values = {"network_factory" if name == "network" else name: x for name, x in values.items()}
    for name in values.keys() & _ONLY_FLAGS:
        raise UsageError(f"`{option}`: {name} can't be set here; give it as a flag")
    for name in values.keys() - _FIELDS.keys():
        section = " Options stand at the top, under no [section]." * isinstance(values[name], dict)
        raise UsageError(
            f"`{option}`: there is no option {name!r}.{suggestion(name, _FIELDS)}{section}"
        )
    try:
        return _anchored(checked_values(values, _FIELDS), folder)
    except UsageError as error:
        raise UsageError(f"`{option}`: {error}") from None


def _anchored(values: Values, folder: Path) -> Values:
    """Makes paths hold from anywhere, since the saved config may be used elsewhere."""
    references = {name: reference_of(_FIELDS[name]) for name in values}
    return values | {k: x.anchored(values[k], folder) for k, x in references.items() if x}


def _merged(layers: list[Values]) -> Values:
    values: Values = {}
    for layer in layers:
        values = laid_over(values, with_both_physics(layer))
    return values
