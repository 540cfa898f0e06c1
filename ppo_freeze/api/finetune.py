"""`finetune`: the command `train`, with its recipes."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ppo_freeze.api.closing import with_checks
from ppo_freeze.api.command import Result, command
from ppo_freeze.api.compile_cache import drop_unshared_cache
from ppo_freeze.api.run import Run
from ppo_freeze.config import kinds
from ppo_freeze.config.commands import Cluster, Presets, Rollouts
from ppo_freeze.config.options import is_plain, options_of
from ppo_freeze.config.policy_source import PolicySource
from ppo_freeze.config.run import Config
from ppo_freeze.config.settings import Origin, Setting
from ppo_freeze.config.train import OPTIONS, Task
from ppo_freeze.console import FLAGS, Console
from ppo_freeze.params.tree import BASE_MODULES
from ppo_freeze.resolve.architecture import choose_factory, own_factory
from ppo_freeze.resolve.run import resolve_finetune
from ppo_freeze.store.config_file import (
    CONFIG,
    PYTHON_OBJECTS,
    loads_weights,
    read_config,
    seed_folder,
)
from ppo_freeze.store.run_folder import summary_record
from ppo_freeze.training import cluster, seeds
from ppo_freeze.training.run import Trained, run

_TO_RUN_AGAIN = options_of([Task, Rollouts]).keys() - {"physics"}


@command
def finetune(env: Any = None, **options: Any) -> "Run | DryRun":
    """Trains a policy as `ppo-freeze train` does, and returns the `Run`.

    Each flag is a keyword. What you leave out comes from the recipe for the env and the job, not
    from the defaults in this signature: `dry_run=True` shows each value and where it came from.
    With no env, it repairs the bundled ant.

    `env` may be an env, `optimizer` any optax optimizer, and `freeze` a tree of labels. `base`,
    `init_from` and `teacher` may be a run, or a policy that `load_policy` has opened. Where a flag
    takes `file.py:name`, a keyword also takes the object. `None` unsets an option.

        run = finetune("Go1JoystickFlatTerrain", base="go1_policy.onnx",
                       env_shift="strength:FR_calf=0.2", freeze=["Encoder_0", "BCModel_0"])

    **An env object** gets the recipe of its class. The run folder can name it for later commands
    if its class and arguments make the same env again, which is not so for a wrapped env, or for a
    class in a script or a notebook. `config.toml` lists what it can't name under `python_objects`.
    The `Run` still holds those, but give them again to resume or to use the folder alone. With
    `out=None` there is no folder.

    **A base that fails** stops the run at step 0. It fails if, without the shift, it falls within
    a quarter of the time limit and within 250 steps on average. On a legged robot's file it also
    fails if its velocity error is over 85% of that of a robot that only stands. A run with a
    teacher, an `eval_env` or no evaluation is never stopped.

    **A residual's default bound** is the largest of 1, `residual_scale`, 2.5 times
    `init_noise_std`, and half the widest range that the base and the env leave an action. A range
    doesn't count on a legged robot's file, or if it is a clip at 100 or more. A second repair with
    `init_from` trains the same residual under the same bound, and one on the first's export adds
    its own.

    **Clipping.** Normalized observations are also clipped at 5 deviations in networks with a
    memory, in entries that `widen` adds, in students, and in networks trained on a legged robot's
    file. The last two are not if `save_checkpoint_path` is set, since Brax would not clip them.

    **Resuming** with another env, shift or episode length makes `initial_return` None, and `best`
    then ranks only the new env's checkpoints. A run keeps its physics, unless a flag or a missing
    compiler changes that. Installed packages are not tracked for changes, as the run's files are.
    """
    is_dry, hosts = Presets.pick(options).dry_run, Cluster.pick(options)
    if not is_dry and cluster.join(hosts):
        drop_unshared_cache()
    job = resolve_finetune({"env": env, **options})
    if is_dry:
        with_yours = job
        if job.config.settings.origin("optimizer") is Origin.RECIPE:  # which has its own budget
            with_yours = resolve_finetune({"env": env, **options, "optimizer": "adam"})
        return DryRun(job.config.with_schedules(), job.notes, with_yours.config.gradient_steps)
    for note in job.notes:
        Console(job.config.output.verbose).note(note)
    made, config = job.start()
    safeguards = config.safeguards
    has_base = _has_a_base(config)
    guarded = has_base and not safeguards.base_may_fail and not config.teaching.teacher
    trained = run(made, config, functools.partial(choose_factory, config), guarded=guarded)
    if has_base and safeguards.check and config.sizes.num_timesteps:
        trained = with_checks(trained, made, config, _objects(config))
    return _as_run(trained, config)


def _has_a_base(config: Config) -> bool:
    """Returns whether the run starts from a policy that acts, and not only from some layers."""
    networks, folder = config.networks, config.output.folder
    if config.architecture.base or networks.restore_checkpoint_path or networks.restore_params:
        return True
    loaded = set()
    for source in networks.init_from:
        loaded |= set(source.modules.values() if source.modules else BASE_MODULES)
    if loaded.issuperset(BASE_MODULES):
        return True
    if not (folder and config.output.resume):
        return False
    objects = read_config(folder / CONFIG, "resume").get(PYTHON_OBJECTS, ())
    return loads_weights({PYTHON_OBJECTS: objects})  # which it no longer needs


def _as_run(trained: Trained, config: Config) -> Run:
    # Absolute, since a notebook may change its directory while it holds the run.
    folder = config.output.folder and config.output.folder.absolute()
    objects = _objects(config)

    def of_seed(seed: int, path: Path | None) -> Run:
        summary, saved = trained.summaries.get(seed, {}), trained.policies[seed]
        last = PolicySource(str(path or "the run"), opened=saved, objects=objects)
        source = PolicySource(str(path), objects=objects) if path else last
        return Run(path, summary_record(summary), source, last)

    if config.sizes.num_seeds == 1:
        return of_seed(config.sizes.seed, folder)
    each = {x: of_seed(x, folder and seed_folder(folder, x)) for x in trained.policies}
    summary = seeds.summary_of(trained.summaries) if trained.summaries else {}
    return Run(folder, summary_record(summary), None, None, each)


def _objects(config: Config) -> dict[str, Any]:
    """Returns what the run's policy needs to be run again, and no folder holds."""
    objects: dict[str, Any] = {}
    if not config.output.folder:
        objects["episodes"] = config.evaluation.num_eval_envs
    for name, value in config.settings.only(_TO_RUN_AGAIN).items():
        if not (config.output.folder and is_plain(value)):
            objects[name] = value
    if "env_args" in objects:
        objects["env"] = config.task.env
    base = config.architecture.base
    if factory := config.networks.network_factory:
        objects["network_factory"] = own_factory(factory, config.architecture)
    elif base and base.is_function:
        objects["base"] = base.load_function("base")
    return objects


@dataclasses.dataclass(frozen=True, repr=False)
class DryRun(Result):
    """The config that a run would have.

    Attributes:
        gradient_steps: how many the whole run takes if you give it an optimizer, which is what a
            schedule inside that counts.
    """

    config: Config
    notes: tuple[str, ...]
    gradient_steps: int

    def show(self, console: Console) -> None:
        settings, rows = self.config.settings.settings, []
        for name, option in OPTIONS.items():
            setting = settings.get(name, Setting(option.default, Origin.DEFAULT))
            rows.append((name, _spelt(setting.value), _origin(setting)))
        console.table(("option", "value", "from"), rows, numbers=None)
        steps = f" {self.config.gradient_steps:,} gradient steps in all"
        if self.gradient_steps != self.config.gradient_steps:
            steps += f", or {self.gradient_steps:,} with an optimizer of yours"
        console.say(steps)
        for note in self.notes:
            console.note(f" {note}")
        inits_whole = any(not source.modules for source in self.config.networks.init_from)
        if inits_whole and "normalize_observations" not in settings:
            console.note(" `normalize_observations` will be as in the policy of `init_from`")


def _spelt(value: Any) -> str:
    """Returns a value as a flag would spell it."""
    if value is None or isinstance(value, bool):
        return str(value).lower()
    if type(value) is tuple and value and type(value[0]) is tuple:  # a schedule
        return ",".join(f"{level:g}@{step}" for step, level in value)
    if type(value) in (tuple, list):
        return ",".join(map(_spelt, value)) or "[]"
    if isinstance(value, Mapping):
        return ",".join(f"{name}={entry}" for name, entry in value.items()) or "[]"
    if is_plain(value) or isinstance(value, PolicySource):
        return str(value)
    return kinds.shown(value)


def _origin(setting: Setting) -> str:
    if setting.origin is Origin.CALLER and not FLAGS.get():
        return "keyword"
    return f"{setting.origin.value} {setting.where}".strip()
