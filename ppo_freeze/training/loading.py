"""Loading saved weights and normalizers into a run's networks."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import jax
import numpy as np

from ppo_freeze.config.options import checked
from ppo_freeze.config.policy_source import PolicySource
from ppo_freeze.config.run import Config
from ppo_freeze.errors import UsageError, warn
from ppo_freeze.networks.base import HINT, Columns
from ppo_freeze.networks.description import Description
from ppo_freeze.networks.modules import NEW_INPUTS, BuiltInNetworks
from ppo_freeze.networks.normalizer import Normalizer, count_of
from ppo_freeze.networks.observations import Key, ObservationSpec, by_key, narrowed, shapes_in
from ppo_freeze.networks.residual import (
    RESIDUAL,
    has_residual,
    residual_constants,
    why_critic_is_unused,
    with_residual_of,
)
from ppo_freeze.networks.units import converted_head
from ppo_freeze.params.load import load_into
from ppo_freeze.params.select import covering_paths
from ppo_freeze.params.tree import (
    BASE_MODULES,
    CONSTANTS,
    PPONetworkParams,
    Tree,
    leaves_of,
    weights_of,
)
from ppo_freeze.store.policy import SavedPolicy, read_policy
from ppo_freeze.store.weights import Weights, as_weights
from ppo_freeze.training import widen
from ppo_freeze.training.networks import Initialization

_RESIDUAL_SCALE = f"policy/{RESIDUAL}/scale ({CONSTANTS})"  # every saved residual has this leaf


class WeightSource(NamedTuple):
    """Weights to load, and the option that asked for them."""

    option: str
    label: str
    weights: Weights
    saved: SavedPolicy | None  # None if they were given as arrays
    modules: Mapping[str, str] | None = None  # from its names to the network's; None loads all


def read_sources(config: Config) -> list[WeightSource]:
    """Returns the weights to load, in order: a later one overrides an earlier."""
    options = config.networks

    def read(option: str, source: PolicySource) -> WeightSource:
        saved = read_policy(source, option, assume=options.assume)
        return WeightSource(option, source.name, saved.weights, saved, source.modules)

    sources = []
    if options.restore_checkpoint_path:
        sources.append(read("restore_checkpoint_path", options.restore_checkpoint_path))
    if options.restore_params is not None:
        weights = checked("restore_params", as_weights, options.restore_params)
        sources.append(WeightSource("restore_params", "restore_params", weights, None))
    sources += [read("init_from", source) for source in options.init_from]
    reads_others = config.architecture.base or config.teaching.teacher is not None
    if options.assume and not (reads_others or any(source.saved for source in sources)):
        warn("`assume` has no effect, since no checkpoint is read")
    return sources


def whole_policy(sources: list[WeightSource]) -> SavedPolicy | None:
    """Returns the saved policy that is loaded whole, whose network is the default one."""
    whole = [source.saved for source in sources if source.saved and not source.modules]
    return whole[-1] if whole else None


def check_graph_fits(
    sources: list[WeightSource], obs_spec: ObservationSpec, action_size: int
) -> None:
    """Refuses an imported file that is loaded whole and doesn't fit the env."""
    whole = whole_policy(sources)
    if not (whole and whole.is_graph_file):
        return
    graph = whole.description.graph
    assert graph
    shapes = shapes_in(obs_spec)
    try:
        graph.fitted(shapes, action_size)
    except UsageError as error:
        option = next(source.option for source in sources if source.saved is whole)
        wider = narrowed(shapes, graph.obs_key, graph.observation_size)
        hint = f".\n  {HINT}" if wider and action_size == graph.action_size else ""
        raise UsageError(f"`{option}`: {error}{hint}") from None


def load_sources(
    initial: Initialization,
    sources: list[WeightSource],
    config: Config,
    obs_spec: ObservationSpec,
    columns: Columns | None,
) -> None:
    """Loads each source's weights and normalizer into `initial`, and warns of what doesn't fit."""
    for source in sources:
        try:
            _load(initial, source, config, obs_spec, columns)
        except UsageError as error:
            raise UsageError(f"`{source.option}`: {source.label}: {error}") from None
    initial.widened |= {leaf.name for leaf in weights_of(initial.params) if NEW_INPUTS in leaf.path}
    widened = initial.widened or initial.description.options.get("widen")
    if config.networks.widen and not (widened or config.output.resume):
        raise UsageError("`widen`: no policy is loaded that takes fewer inputs than the env gives")


def has_new_residual(initial: Initialization) -> bool:
    """Returns whether the policy has a residual that was loaded from nowhere."""
    return has_residual(initial.params.policy) and _RESIDUAL_SCALE not in initial.origins


def _load(
    initial: Initialization,
    source: WeightSource,
    config: Config,
    obs_spec: ObservationSpec,
    columns: Columns | None,
) -> None:
    saved = _params_to_load(initial.description, source, config)
    growth = _growth(initial, source, columns)
    fit = None
    if growth and config.networks.widen:
        fit = widen.zero_rows(initial, saved, source.modules, obs_spec, growth)
    try:
        loaded = load_into(initial.params, saved, source.modules, fit)
    except UsageError as error:
        raise UsageError(f"{error}.\n  {HINT}" if growth and not fit else error) from None
    initial.params = loaded.tree
    left_over = loaded.unused
    if _RESIDUAL_SCALE in loaded.names:
        policy = with_residual_of(source.weights.policy, initial.params.policy)
        initial.params = initial.params.replace(policy=policy)
        left_over -= {f"policy/{RESIDUAL}/{x} ({CONSTANTS})" for x in residual_constants(policy)}
    initial.widened |= loaded.resized
    initial.origins |= dict.fromkeys(loaded.names, source.label)

    complaints = _differences(initial.description, source, loaded.names)
    if left_over:
        paths = ", ".join(covering_paths(leaves_of(saved), left_over))
        unused = f"unused in {source.label}: {paths}"
        if source.modules:
            initial.notes.append(unused)
        else:
            complaints.append(unused)
    if source.option != "init_from":
        weights = weights_of(initial.params)
        missing = {
            leaf.name for leaf in weights if leaf.path[0] == "policy"
        } - initial.origins.keys()
        if missing:
            paths = ", ".join(covering_paths(weights, missing))
            complaints.append(f"{source.label} has no {paths}, so they start fresh")
    if not source.saved or source.saved.description.normalize_observations or source.saved.assumed:
        hold = config.normalization.hold_normalizer is not False
        complaints += _load_normalizer(initial, source, growth if fit else {}, hold)
    for complaint in complaints:
        warn(f"`{source.option}`: {complaint}")


def _params_to_load(ours: Description, source: WeightSource, config: Config) -> PPONetworkParams:
    """Returns the source's policy, with its critic if that is wanted and has a place here."""
    with_critic = config.networks.restore_value_fn
    critic = source.saved and source.saved.description.options.get("imported_critic")
    if critic and with_critic and "imported_critic" not in ours.options:
        with_critic = False
        if not source.modules:
            reason = why_critic_is_unused(critic, ours.observation_size, ours.options)
            warn(f"`{source.option}`: {reason}")
    return PPONetworkParams(
        _in_units_of(ours, source), source.weights.value if with_critic else None
    )


def _in_units_of(ours: Description, source: WeightSource) -> Tree:
    """Returns the source's policy, whose last layer gives the same actions in our network."""
    policy = source.weights.policy
    old, new = source.saved.description.base_spec if source.saved else {}, ours.base_spec
    same = all(old.get(name) == new.get(name) for name in ("center", "units"))
    if same or "encoder_sizes" not in old:
        return policy
    head = converted_head(policy["params"]["BCModel_0"]["Dense_0"], old, new)
    return {**policy, "params": {**policy["params"], "BCModel_0": {"Dense_0": head}}}


def _saved_key(
    initial: Initialization, source: WeightSource, key: Key, saved_keys: Collection[Key]
) -> Key:
    """Returns which of a source's keys stands for ours. One array is what the policy reads."""
    if None in saved_keys:
        return None if key == initial.description.policy_obs_key else key
    if key is None:
        return source.saved.description.policy_obs_key if source.saved else "state"
    return key


def _growth(initial: Initialization, source: WeightSource, columns: Columns | None) -> widen.Growth:
    """Returns the observations that have more entries than they had for the source."""
    if source.saved:
        then = by_key(source.saved.description.observation_size)
    else:
        then = by_key(_shapes(source.weights.normalizer.mean))
    growth = {}
    for key, shape in by_key(initial.description.observation_size).items():
        before = then.get(_saved_key(initial, source, key, then))
        if before and widen.has_grown(before, shape):
            found = columns(key, before[0]) if columns else None
            growth[key] = widen.Grown(np.array(found or range(before[0])), shape[0])
    return growth


def _differences(ours: Description, source: WeightSource, names: frozenset[str]) -> list[str]:
    """Returns the ways in which the same weights would compute something else here."""
    if not source.saved:
        return []
    theirs = source.saved.description
    if theirs.kind == "base":
        only_base = all(name.split("/")[1] in BASE_MODULES for name in names)
        if only_base or theirs.options["policy_hidden_layer_sizes"] is None:
            return []  # a base has its own statistics and activation
    then = {"normalize_observations": theirs.normalize_observations, **theirs.options}
    now = {"normalize_observations": ours.normalize_observations, **ours.options}
    differences = []
    for name in ("normalize_observations", "activation", "mean_clip_scale"):
        known = name in then and name in now and name not in source.saved.assumed
        if known and then[name] != now[name]:
            differences.append(
                f"{source.label} was trained with {name}={then[name]}, not {now[name]}"
            )
    return differences


def _load_normalizer(
    initial: Initialization, source: WeightSource, growth: widen.Growth, hold: bool
) -> list[str]:
    """Takes each key that fits, unless the source gives only some modules and the key is taken.

    Returns what to warn of.
    """
    statistics = source.weights.normalizer
    unscaled = all(np.all(x == 1) for x in jax.tree.leaves(statistics.std))
    if unscaled and count_of(statistics) == 0:
        return []
    ours = initial.normalizer.split()
    theirs = Normalizer.of(statistics).split()
    is_first = not initial.normalizer_origins
    complaints = []
    for key, own in ours.items():
        match = _saved_key(initial, source, key, theirs)
        if key in growth and match in theirs and len(theirs[match].mean) == len(growth[key].old):
            theirs[match] = widen.wider_statistics(theirs[match], growth[key], hold)
        saved = theirs.get(match)
        if saved is None or _shapes(saved.mean) != _shapes(own.mean):
            if not source.modules:
                complaints.append(
                    f"the normalizer of {source.label} doesn't fit {key or 'this env'}"
                )
        elif source.modules and key in initial.normalizer_origins:
            if not jax.tree.all(jax.tree.map(np.array_equal, saved.mean, own.mean)):
                complaints.append(
                    f"{source.label} was trained behind another normalizer than "
                    f"{initial.normalizer_origins[key]}, whose is used"
                )
        else:
            ours[key] = jax.tree.map(lambda x, like: np.asarray(x, like.dtype), saved, own)
            initial.normalizer_origins[key] = source.label
            _clip_as_saved(initial, source, key, match, growth)
    if source.label in initial.normalizer_origins.values():
        counted = statistics if is_first or not source.modules else initial.normalizer.statistics
        initial.normalizer = initial.normalizer.replaced(ours, counted.count)
    return complaints if initial.description.normalize_observations else []


def _clip_as_saved(
    initial: Initialization, source: WeightSource, key: Key, match: Key, growth: widen.Growth
) -> None:
    """Clips loaded statistics as their policy did, so that it acts the same, and new entries."""
    spared = None
    if source.saved:
        spared = by_key(source.saved.description.clipped_except).get(match)
    elif isinstance(initial.networks, BuiltInNetworks):
        spared = []
    if key in growth:
        old = growth[key].old
        spared = (old if spared is None else old[spared]).tolist()
    initial.clipped_except.pop(key, None)
    if spared is not None:
        initial.clipped_except[key] = spared


def _shapes(tree: Tree) -> Tree:
    return jax.tree.map(np.shape, tree)
