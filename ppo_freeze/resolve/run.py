"""From the caller's options to a run's complete config.

The layers, each of which wins over those before it: the defaults, the recipes, a bundled task, the
run that is resumed, a config file, and the caller's flags or keywords.
"""

import dataclasses
import os
import re
import secrets
import time
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from brax.envs.base import Env

from ppo_freeze.config.commands import Presets
from ppo_freeze.config.inputs import code_inputs
from ppo_freeze.config.kinds import python_object
from ppo_freeze.config.references import anchored_arguments, names_robot
from ppo_freeze.config.run import Config
from ppo_freeze.config.settings import (
    Origin,
    Settings,
    checked_file,
    checked_values,
    overlay,
    with_env_if_set,
)
from ppo_freeze.config.train import OPTIONS, TASK, Task
from ppo_freeze.errors import UsageError, unknown
from ppo_freeze.params.tree import BASE_MODULES
from ppo_freeze.pretrained import BUNDLED, bundled
from ppo_freeze.resolve.envs import EnvObject, make_env, policy_of
from ppo_freeze.resolve.tuning import fitted, loads_whole, recipe_for
from ppo_freeze.sim.legged.files import read_robot
from ppo_freeze.sim.source import EnvSource, source_of
from ppo_freeze.store.config_file import (
    PYTHON_OBJECTS,
    has_checkpoint,
    read_config,
    resumed_options,
    seed_folders,
)
from ppo_freeze.store.inputs import RobotFiles
from ppo_freeze.store.policy import latest_inputs

TASKS = tomllib.loads(Path(__file__).with_name("tasks.toml").read_text("utf-8"))
# What else a run may start from, so that a robot's own policy is not wanted.
_OTHER_STARTS = (
    *("init_from", "restore_checkpoint_path", "restore_params"),
    *("network_factory", "teacher", "resume"),
)


@dataclasses.dataclass(frozen=True)
class Job:
    """A run that is resolved. Its env has been made only if the recipes had to look at it."""

    config: Config
    env_object: EnvObject | None = None
    notes: tuple[str, ...] = ()  # on what was adjusted
    made: tuple[Task, Env] | None = None

    def start(self) -> tuple[Env, Config]:
        """Makes the env. Returns it, and the config with the user's files as they now were read."""
        if self.env_object:
            env = self.env_object.shifted(self.config.task.env_shift)
            inputs = self.env_object.inputs()
        else:
            if self.made and self.made[0] == self.config.task:
                env = self.made[1]
            else:
                env = make_env(self.config.task, self._robot_files())
            source = source_of(env)
            inputs = source.inputs if source else {}
        inputs = code_inputs(self.config.settings.without(TASK)) | inputs
        return env, dataclasses.replace(self.config, inputs=inputs)

    def _robot_files(self) -> RobotFiles | None:
        """A resumed robot is the one that was saved, unless the caller names it again."""
        run = self.config.output.folder
        if not (run and self.config.output.resume and has_checkpoint(run)):
            return None
        run = next(iter(seed_folders(run)), run)
        return RobotFiles.to_restore(latest_inputs(run), run, self.config.settings.named)


def resolve_finetune(keywords: Mapping[str, Any]) -> Job:
    """Resolves the keywords of `finetune`, which are the flags of the command `train`."""
    presets, given = Presets.pick(keywords), _callers(keywords)
    env_object = EnvObject.of(given)
    layers = [given]
    if presets.config:
        layers.insert(0, _from_file(Path(presets.config).expanduser(), given))
    chosen = _over_resumed_run(overlay(*layers))
    if env_object:
        chosen = overlay(chosen.without(["env_args"]), env_object.settings())
    if presets.task or "env" not in chosen:
        chosen = overlay(_bundled_task(presets.task, chosen), chosen)
    if args := chosen.get("env_args"):  # a robot's files are relative to where they were named
        folder = Path(presets.config).expanduser().parent if presets.config else Path()
        own = anchored_arguments(chosen["env"], given.get("env_args") or {})
        chosen = chosen.changed("env_args", anchored_arguments(chosen["env"], args | own, folder))
    chosen = overlay(_robots_policy(chosen), chosen)

    source = env_object.source if env_object else None
    if not env_object:
        source = EnvSource(chosen["env"], args=chosen.get("env_args") or {})
    made = None

    def make(task: Task) -> Env:
        nonlocal made
        made = task, make_env(task)
        return made[1]

    recipe = recipe_for(source, env_object, chosen, make)
    if chosen.get("resume"):
        # The run takes nothing from a newer recipe, unless its env is named for the first time.
        is_new = "env" in given and "backend" not in chosen
        recipe = recipe.only(["backend"] if is_new else [])
    settings, notes = fitted(overlay(recipe, chosen))

    if not settings.keys() & {"out", "resume"}:
        folder_name = _new_folder(source.name if source else type(settings["env"]).__name__)
        settings = overlay(settings, Settings.of({"out": folder_name}, Origin.DERIVED))
    return Job(Config.of(settings), env_object, tuple(notes), made)


def resolve_train(env: Env, keywords: Mapping[str, Any]) -> Config:
    """Resolves the keywords of Brax's `train`. It has no recipes, and takes the env as it is."""
    source = source_of(env)
    task = Settings.of(source.options() if source else {"env": env}, Origin.CALLER)
    settings = _over_resumed_run(overlay(_callers(keywords), task))
    settings = overlay(settings.without(TASK), task)
    if settings.get("base"):  # here it is inside the `network_factory`, so the caller has named it
        settings = overlay(settings, Settings.of({"base": settings["base"]}, Origin.CALLER))
    inputs = code_inputs(settings.without(TASK)) | (source.inputs if source else {})
    return dataclasses.replace(Config.of(settings), inputs=inputs)


def _callers(keywords: Mapping[str, Any]) -> Settings:
    values = {name: value for name, value in keywords.items() if name in OPTIONS}
    anchored = checked_values(values, OPTIONS, Path())
    # These are never saved, and messages show them as the caller wrote them.
    folders: dict[str, Any] = {name: values[name] for name in ("out", "resume") if name in values}
    return with_env_if_set(Settings.of(anchored | checked_values(folders, OPTIONS), Origin.CALLER))


def _from_file(path: Path, given: Settings) -> Settings:
    values = read_config(path, "config")
    for name in values.pop(PYTHON_OBJECTS, ()):
        if name not in given:
            raise UsageError(
                f"`config`: that run got `{name}` as a Python object, which the file can't hold. "
                f"Give it here, or take it out of the file's {PYTHON_OBJECTS} to go without."
            )
    for name, value in values.items():
        if name in OPTIONS and OPTIONS[name].kind is python_object and value != "none":
            raise UsageError(f"`config`: {name} is a Python object, which no file can hold")
    try:
        values = checked_file(values, path.parent if path.is_file() else Path())
    except UsageError as error:
        raise UsageError(f"`config`: {error}") from None
    return with_env_if_set(Settings.of(values, Origin.FILE, path))


def _over_resumed_run(chosen: Settings) -> Settings:
    """Lays the options over those of the run that they resume, if there is one yet."""
    resume = chosen.get("resume")
    saved = resumed_options(resume, chosen.get("out"), chosen)
    if not (resume and saved):
        return chosen.without(["resume"])
    try:
        saved = checked_file(saved, Path(resume))
    except UsageError as error:
        raise UsageError(f"`resume`: {error}") from None
    return overlay(with_env_if_set(Settings.of(saved, Origin.RUN, resume)), chosen)


def _bundled_task(name: str | None, chosen: Settings) -> Settings:
    name = (name or next(iter(TASKS))).lower()
    if name not in TASKS:
        raise UsageError(f"`task`: {unknown('task', name, TASKS)}")
    task = dict(TASKS[name])
    if chosen.get("env", task["env"]) != task["env"]:
        raise UsageError(f"`task`: {name} has its own env, but `env` is {chosen['env']}")
    if loads_whole(chosen) or chosen.get("network_factory"):
        del task["base"]
    elif not bundled(task["base"]):  # a folder of the user's has that name
        task["base"] = str(BUNDLED[task["base"]])
    return Settings.of(task, Origin.TASK, name)


def _robots_policy(chosen: Settings) -> Settings:
    """Returns the policy that a robot's file names as a frozen base, for a run with no other.

    A base that is given in its place is frozen too.
    """
    env, args = chosen["env"], chosen.get("env_args") or {}
    if not names_robot(env) or not os.path.exists(env) or any(map(chosen.get, _OTHER_STARTS)):
        return Settings()
    values: dict[str, Any] = {} if chosen.get("lora") else {"freeze": BASE_MODULES}
    if "base" not in chosen:
        values["base"] = policy_of(env, args)
        is_wanted = bool(values["base"])
    elif "policy" in args:
        raise UsageError("`env_args`: its policy has no effect beside `base`")
    else:
        base = OPTIONS["base"].loaded(chosen["base"])
        has_own = read_robot(env, args).description.robot.policy
        is_wanted = bool(base and has_own and not base.is_function)
    return Settings.of(values if is_wanted else {}, Origin.TASK, Path(env).name)


def _new_folder(env: str) -> str:
    """Returns a folder's name. Its random end keeps apart runs that start in the same second."""
    name = re.sub(r"\W+", "_", Path(env).stem if names_robot(env) else env.rpartition(":")[2])
    return f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
