"""Tuned options for an env: ours, MuJoCo Playground's, or those of the env's own class."""

import importlib
import inspect
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ppo_freeze.config.optimizers import AtLearningRate, load_optimizer
from ppo_freeze.config.references import names_robot
from ppo_freeze.config.train import OPTIONS, steps_per_iteration
from ppo_freeze.errors import UsageError
from ppo_freeze.imports import load_object, quietly

# Each is named for its env, and for the bundled base that was trained there before the damage.
BUNDLED_TASKS = {"ant": "strength:hip_1+ankle_1=0.2", "humanoid": "strength:right_knee=0.3"}

# For an env that has no recipe, and beneath each of ours.
GENERAL: dict[str, Any] = {
    "num_timesteps": 5_000_000,
    "episode_length": 1000,
    "num_envs": 512,
    "batch_size": 64,
    "num_minibatches": 8,
    "unroll_length": 16,
    "num_updates_per_batch": 4,
    "learning_rate": 1e-3,
    "discounting": 0.97,
    "clipping_epsilon": 0.2,
    "entropy_cost": 1e-3,
    "reward_scaling": 0.1,
    "normalize_observations": True,
    "policy_hidden_layer_sizes": (128, 128),
    "value_hidden_layer_sizes": (128, 128),
    "num_evals": 6,
    "deterministic_eval": True,
}

# docs/performance.md has what each of these scores.
_POSITIONAL = {"backend": "positional"}
_FAR_SIGHTED = {  # for those that gain by diving forward, and pay for it much later
    "num_timesteps": 2_000_000,
    "discounting": 0.995,
    "entropy_cost": 1e-2,
    "learning_rate": 5e-4,
    "unroll_length": 32,
    "num_envs": 256,
    "batch_size": 32,
}
# With short unrolls, a far-sighted critic learns mostly from its own guesses, and can diverge.
_LONG_UNROLLS = {"unroll_length": 64, "batch_size": 16, "discounting": 0.99}
BRAX: dict[str, dict[str, Any]] = {
    # A rare state can give the ant one huge gradient, after which it never walks again.
    "ant": _POSITIONAL | {"num_timesteps": 2_000_000, "max_grad_norm": 1.0},
    "halfcheetah": _POSITIONAL | {"num_timesteps": 1_000_000},
    "hopper": _POSITIONAL | _FAR_SIGHTED,
    "humanoid": _POSITIONAL | {"num_timesteps": 2_000_000, "learning_rate": 5e-4},
    "inverted_pendulum": _POSITIONAL
    | _LONG_UNROLLS
    | {"num_timesteps": 500_000, "num_envs": 64, "learning_rate": 5e-4},
    "reacher": _POSITIONAL
    | {
        "num_timesteps": 2_000_000,
        "action_repeat": 4,
        "discounting": 0.95,
        "reward_scaling": 5.0,
        "learning_rate": 3e-4,
    },
    "walker2d": _POSITIONAL
    | _FAR_SIGHTED
    | {"num_timesteps": 4_000_000, "action_repeat": 2, "learning_rate": 1e-3},
}


# Playground's recipes for its robots are made for a GPU. These sizes take a laptop minutes.
_LAPTOP = {
    "num_timesteps": 5_000_000,
    "num_evals": 6,
    "num_envs": 512,
    "batch_size": 64,
    "num_minibatches": 8,
    "unroll_length": 16,
    "num_updates_per_batch": 4,
    "learning_rate": 1e-3,
    "clipping_epsilon": 0.2,
}
_SMALL_NETWORKS = {f"{x}_hidden_layer_sizes": (128, 128) for x in ("policy", "value")}
_NAMING_LAYERS: tuple[str, ...] = ("init_from", "freeze", "unfreeze", "module_learning_rates")
_NAMING_LAYERS += ("post_update_fn",)  # by their labels

# A GPU's sizes over a laptop's. It takes as many gradient steps, in half as many iterations.
_GPU_FACTORS = {"num_envs": 4, "batch_size": 2, "num_minibatches": 2, "num_timesteps": 2}

# A policy that works is kept near where it starts. One whose robot has changed must move.
_CAUTIOUS = {"critic_warmup_iterations": 10, "learning_rate": 1e-4}
_CAUTIOUS_KL = {"pretrained_kl_cost": 0.1, "max_kl": 0.03}
_REPAIR = {"num_timesteps": 1_500_000, "num_evals": 5, "critic_warmup_iterations": 3}
_REPAIR_NOISE, _UNSHIFTED_SHARE = 0.2, 0.19
# Each is a rate by the share of the steps that is done.
_REPAIR_RATES = {1 / 3: 1e-3, 1: 1e-4}
_TEACHING_RATES = {0.5: 2e-3, 1: 1e-4}
_TUNED_REPAIRS: dict[str, dict[str, Any]] = {  # what differs for the bundled tasks' robots
    "ant": {
        "num_timesteps": 2_500_000,  # one gait for both robots takes longer to find
        "rates": {0.16: 1e-3, 0.52: 3e-4, 1: 5e-5},
        "init_noise_std": 0.4,  # its base has little left to lose
        "discounting": 0.96,
        "critic_warmup_iterations": 0,
    },
    "humanoid": _LONG_UNROLLS
    | {"num_envs": 128, "num_timesteps": 500_000, "learning_rate": 3e-4}
    | {"init_noise_std": 0.1, "critic_warmup_iterations": 5}
    | {"unshifted_share": 0.0},  # it keeps its old skill as it is
}


def takes_the_rate(optimizer: str | None) -> bool:
    """Returns whether the optimizer takes the run's `learning_rate`, as the default Adam does."""
    return not optimizer or isinstance(load_optimizer(optimizer, "optimizer"), AtLearningRate)


def machine_recipe(chosen: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what changes in the recipe of one of Playground's robots on a CPU."""
    if _suite(chosen["env"]) not in ("locomotion", "manipulation") or not _on_cpu():
        return {}
    # Options that name the layers of Playground's networks need those networks.
    named = any(chosen.get(name) for name in _NAMING_LAYERS)
    named |= ":" in (chosen.get("optimizer") or "")  # the user's own may have labels
    if named and not chosen.get("base"):
        return _laptop_sizes(chosen)
    return _laptop_sizes(chosen) | _SMALL_NETWORKS


def sized_for_device(recipe: Mapping[str, Any], chosen: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the recipe, with a GPU's sizes if it is one of our laptop's and runs on a GPU.

    It stays as it is if the user has chosen a batch, or fewer envs or steps than a GPU's.
    """
    env = chosen["env"]
    if _on_cpu() or ":" in env or (_suite(env) and not _is_repair(chosen)):
        return dict(recipe)
    sizes = {name: factor * recipe[name] for name, factor in _GPU_FACTORS.items()}
    wanted = {**sizes, **chosen}
    fewer = any(wanted[name] < sizes[name] for name in ("num_envs", "num_timesteps"))
    if fewer or chosen.keys() & {"batch_size", "num_minibatches", "unroll_length"}:
        return dict(recipe)
    # Still more envs make more minibatches, since larger ones would mean fewer gradient steps.
    sizes["num_minibatches"] *= wanted["num_envs"] // sizes["num_envs"]
    rate, stretch = recipe["learning_rate"], _GPU_FACTORS["num_timesteps"]
    if isinstance(rate, tuple) and "num_timesteps" not in chosen:
        rate = tuple((stretch * step, value) for step, value in rate)
    return {**recipe, **sizes, "learning_rate": rate}


def lost_updates(values: Mapping[str, Any], batch_size: int) -> str:
    """Returns the end of a note, if this `batch_size` costs a fifth or more of the updates."""

    def count(values: Mapping[str, Any]) -> int:
        iterations = math.ceil(values["num_timesteps"] / steps_per_iteration(values))
        epochs = values.get("num_updates_per_batch") or OPTIONS["num_updates_per_batch"].default
        return iterations * epochs * values["num_minibatches"]

    before, after = count(values), count({**values, "batch_size": batch_size})
    if after >= 0.8 * before:
        return ""
    return (
        f". That leaves {after:,} gradient steps of {before:,}: "
        "for more, raise `num_timesteps` or `num_minibatches`"
    )


def fine_tuning_recipe(chosen: Mapping[str, Any], scratch: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what changes in an env's recipe when the run starts from a trained policy."""
    # A network of the user's may have no such noise, and no KL. A base replaces the recipe's.
    built_in = not (chosen if chosen.get("base") else {**scratch, **chosen}).get("network_factory")
    recipe: dict[str, Any] = {"entropy_cost": 0.0}
    if _is_repair(chosen):
        return recipe | _repair_recipe(chosen, built_in)
    if chosen["env"] in BRAX:
        recipe |= {"num_timesteps": 1_500_000, "num_evals": 5}
    if built_in and chosen.get("base"):
        recipe["init_noise_std"] = 0.1
    return recipe | _CAUTIOUS | (_CAUTIOUS_KL if built_in else {})


def _repair_recipe(chosen: Mapping[str, Any], built_in: bool) -> dict[str, Any]:
    """Returns the recipe for a base in a shifted env. Its rate falls as it goes."""
    suite, tuned = _suite(chosen["env"]), dict(_TUNED_REPAIRS.get(chosen["env"], {}))
    # A repair is too short for Playground's large batches, on a GPU too.
    recipe: dict[str, Any] = _laptop_sizes(chosen) | _SMALL_NETWORKS if suite else {}
    recipe |= _REPAIR | {"init_noise_std": _REPAIR_NOISE, "learning_rate": 1e-3}
    too_few = round(_UNSHIFTED_SHARE * _envs_a_device(chosen)) == 0
    recipe["unshifted_share"] = 0.0 if too_few else _UNSHIFTED_SHARE
    if suite == "locomotion":  # its rewards are multiplied by the time step
        recipe["reward_scaling"] = 10.0
    steps = {**recipe, **tuned, **chosen}["num_timesteps"]
    recipe |= _falling(tuned.pop("rates", _REPAIR_RATES), steps, chosen)
    wrapped = chosen.get("wrap_env_fn") or not chosen.get("wrap_env", True)
    unfit = {"init_noise_std": not built_in, "unshifted_share": wrapped}
    return {name: x for name, x in (recipe | tuned).items() if not unfit.get(name)}


def _envs_a_device(chosen: Mapping[str, Any]) -> float:
    import jax

    local = min(jax.local_device_count(), chosen.get("max_devices_per_host") or math.inf)
    return chosen.get("num_envs", GENERAL["num_envs"]) / (local * jax.process_count())


def _falling(rates: Mapping[float, float], steps: int, chosen: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the `learning_rate` over so many steps, unless the user has seen to the rate."""
    if not steps or chosen.get("optimizer") or chosen.get("learning_rate_schedule"):
        return {}
    return {"learning_rate": tuple({int(at * steps): x for at, x in rates.items()}.items())}


def teaching_recipe(chosen: Mapping[str, Any], recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what changes under a teacher. The rate has fallen by the time that PPO begins."""
    if not chosen.get("teacher"):
        return {}
    steps = chosen.get("distill_steps", {**recipe, **chosen}["num_timesteps"] // 2)
    changes = {"distill_steps": steps, "entropy_cost": 0.0, "pretrained_kl_cost": 0.0}
    changes |= _falling(_TEACHING_RATES, steps, chosen)
    return changes | ({"critic_warmup_iterations": 0} if steps else {})


def _laptop_sizes(chosen: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a laptop's sizes.

    A user's `batch_size` keeps Playground's minibatches, which it may be meant to fit.
    """
    kept = {"num_minibatches"} if "batch_size" in chosen else set()
    return {name: x for name, x in _LAPTOP.items() if name not in kept}


def _is_repair(chosen: Mapping[str, Any]) -> bool:
    return bool((chosen.get("base") or chosen.get("lora")) and chosen.get("env_shift"))


def _on_cpu() -> bool:
    import jax

    return jax.default_backend() == "cpu"


def _suite(env: str) -> str | None:
    with quietly():
        from ppo_freeze.sim.load import playground_suite

    return playground_suite(env)


def recipe_for(env: str) -> tuple[dict[str, Any], Path]:
    """Returns what differs from `GENERAL`, and the folder that paths in it are relative to."""
    if ":" in env and not names_robot(env):
        source = load_object(env, "env")
        recipe = getattr(source, "recipe", {})
        if not isinstance(recipe, Mapping):
            raise UsageError(f"`env`: the `recipe` of {env} must be a dict of options")
        defined = source if inspect.isclass(source) or inspect.isfunction(source) else type(source)
        return dict(recipe), Path(inspect.getfile(defined)).parent if recipe else Path()
    suite = _suite(env)
    return _playground_recipe(env, suite) if suite else BRAX.get(env, {}), Path()


def _playground_recipe(env: str, suite: str) -> dict[str, Any]:
    """Returns Playground's recipe.

    It was tuned for Brax's trainer, so what it leaves out takes Brax's defaults.
    """
    tuned = importlib.import_module(f"mujoco_playground.config.{suite}_params")
    recipe = tuned.brax_ppo_config(env, "jax").to_dict()
    network = recipe.pop("network_factory", {})
    # It makes up for Brax's wrapper, whose episodes all start from the env's first state.
    resets = recipe.pop("num_resets_per_eval", 0)
    # Brax rounds up to whole iterations between any two resets, which can add half to the budget.
    unit = max(recipe["num_evals"] - 1, 1) * max(resets, 1) * steps_per_iteration(recipe)
    recipe["num_timesteps"] = math.ceil(recipe["num_timesteps"] / unit) * unit
    brax = {name: OPTIONS[name].default if name in OPTIONS else None for name in GENERAL}
    return brax | {"deterministic_eval": True} | recipe | network
