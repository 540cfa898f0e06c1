"""The weights that a run started from, in the network of the policy that it became."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ppo_freeze.config.policy_source import PolicySource
from ppo_freeze.errors import UsageError, warn
from ppo_freeze.networks.mlp import as_base
from ppo_freeze.networks.modules import NEW_INPUTS
from ppo_freeze.networks.residual import has_residual, with_residual_scale
from ppo_freeze.params.load import load_into
from ppo_freeze.params.tree import BASE_MODULES, Tree, weights_of
from ppo_freeze.report.records import Records, covers
from ppo_freeze.store.config_file import CHECKPOINTS, PYTHON_OBJECTS
from ppo_freeze.store.policy import SavedPolicy, read_policy, step_name

_ADDED = ("ResidualPolicy_0", "Noise_0", NEW_INPUTS)  # on a base, with no effect at first


class StartingWeights(NamedTuple):
    normalizer: Any
    policy: Tree
    origin: str


class NoBaseError(UsageError):
    """The run started from pretrained weights that can't be had."""


def base_of(saved: SavedPolicy, policy: Tree) -> StartingWeights | None:
    """Returns what a policy started from; None if it was trained from scratch or in no run of PPO.

    `policy` is the variables of `saved`, in the containers that its network expects.
    """
    if not saved.path and not saved.step and not has_residual(policy):
        return None
    if not saved.path:
        raise NoBaseError("the run has no folder that would say where it began")
    checkpoint = saved.path.absolute().parent
    records = Records(checkpoint.parent.parent, checkpoint)
    fresh_residual = has_residual(policy) and not _may_load_a_residual(records.config)
    if fresh_residual and _base_stayed_frozen(records, policy):
        return StartingWeights(
            saved.weights.normalizer, _bare(policy), "this policy without its residual"
        )
    if not (checkpoint.parent.name == CHECKPOINTS and records.resume):
        if has_residual(policy):
            raise NoBaseError("the policy lies in no run folder that would say where it began")
        return None
    if not records.pretrained:
        return None
    try:
        # Where it is still kept, this is exact, whatever has become of the files that were named.
        first = read_policy(checkpoint.with_name(step_name(0)), "run").weights
        return StartingWeights(
            first.normalizer, load_into(policy, first.policy).tree, "the run's step 0"
        )
    except UsageError:
        return _named(records.config, saved, policy)


def _may_load_a_residual(config: Mapping[str, Any]) -> bool:
    """Returns whether the run may have gone on from an earlier repair, which is then its base."""
    objects = set(config.get(PYTHON_OBJECTS, ()))
    loaders = {"init_from", "restore_checkpoint_path", "restore_params"}
    if config.get("restore_checkpoint_path") or objects & loaders:
        return True
    for source in config.get("init_from", ()):
        modules = PolicySource.with_modules(source).modules
        if not modules or not all(name.endswith(BASE_MODULES) for name in modules.values()):
            return True
    return False


def _base_stayed_frozen(records: Records, policy: Tree) -> bool:
    frozen, moved = records.resume.get("frozen", ()), records.summary.get("moved") or {}
    return all(
        covers(frozen, f"policy/{leaf.name}") and not moved.get(f"policy/{leaf.module}")
        for leaf in weights_of(policy)
        if leaf.module in BASE_MODULES
    )


def _named(config: Mapping[str, Any], saved: SavedPolicy, policy: Tree) -> StartingWeights:
    """Reads the base from the file that the config names.

    Of several, the last overrode the rest.
    """
    sources = [(option, config.get(option)) for option in ("base", "restore_checkpoint_path")]
    sources += [("init_from", path) for path in config.get("init_from", ())]
    named = [(option, path) for option, path in sources if path]
    if not named:
        raise NoBaseError("the run got its weights in Python, and its step 0 is no longer kept")
    option, path = named[-1]
    if ":" in path and not Path(path).exists() and Path(path.rpartition(":")[0]).exists():
        raise NoBaseError(f"the run took only {path}, and its step 0 is no longer kept")
    try:
        source = read_policy(path, option, assume=config.get("assume"))
        variables = source.weights.policy
        if option == "base":
            variables = as_base(source.description, *source.weights[:2])[1]
        loaded = load_into(policy, variables)
    except UsageError as error:
        cause = str(error).partition("\n")[0].removeprefix(f"`{option}`: ")
        raise NoBaseError(f"the run started from {path}, but {cause}") from None
    fresh = {leaf.module for leaf in weights_of(policy) if leaf.name not in loaded.names}
    if missing := fresh.difference(_ADDED):
        raise NoBaseError(f"the run started from {path}, which has no {min(missing)}")
    start = _bare(loaded.tree) if fresh and has_residual(policy) else loaded.tree
    warn(f"the run's step 0 is no longer kept, so its base is {path} as that is now")
    return StartingWeights(_normalizer(saved, source), start, path)


def _bare(policy: Tree) -> Tree:
    return with_residual_scale(policy, np.float32(0))


def _normalizer(saved: SavedPolicy, source: SavedPolicy) -> Any:
    """Returns the source's statistics for each key that they fit, and fresh ones for the rest."""
    key = source.description.options.get("policy_obs_key") or "state"

    def taken(ours: Any, theirs: Any, blank: float, name: str = key) -> Any:
        if isinstance(ours, Mapping):
            return {each: taken(x, theirs, blank, each) for each, x in ours.items()}
        value: Any = theirs.get(name) if isinstance(theirs, Mapping) else theirs
        fits = source.description.normalize_observations and np.shape(value) == ours.shape
        return value if fits else np.full_like(ours, blank)

    ours, theirs = saved.weights.normalizer, source.weights.normalizer
    return ours.replace(mean=taken(ours.mean, theirs.mean, 0), std=taken(ours.std, theirs.std, 1))
