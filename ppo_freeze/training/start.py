"""Where a run starts from: its networks, and the weights that are loaded into them."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from brax.envs.base import Env
from brax.training.acme.running_statistics import RunningStatisticsState
from brax.training.agents.ppo.networks import PPONetworks, make_ppo_networks

from ppo_freeze.config.options import checked
from ppo_freeze.config.policy_source import PolicySource
from ppo_freeze.config.run import Config
from ppo_freeze.errors import UsageError, warn
from ppo_freeze.memory import check_weights_fit
from ppo_freeze.networks import normalizer
from ppo_freeze.networks.built_in import BuiltInNetworks
from ppo_freeze.networks.clipping import ClippedExcept
from ppo_freeze.networks.description import Description, Factory, build, describe, is_altered
from ppo_freeze.networks.function import compare_functions
from ppo_freeze.networks.imported_critic import why_unused
from ppo_freeze.networks.modules import CONSTANTS, NEW_INPUTS
from ppo_freeze.networks.outputs import check_outputs
from ppo_freeze.networks.reading import shapes_of
from ppo_freeze.networks.residual import (
    BASE_MODULES,
    RESIDUAL,
    base_digest,
    has_residual,
    residual_bound,
    with_residual_of,
)
from ppo_freeze.networks.wider import HINT, Columns, narrowed, widening
from ppo_freeze.params.load import load_into
from ppo_freeze.params.select import covering_paths
from ppo_freeze.params.tree import PPONetworkParams, leaves_of, weights_of
from ppo_freeze.sim.legged.env import LeggedRobot
from ppo_freeze.sim.legged.observation import Observer
from ppo_freeze.sim.wrappers import core_of
from ppo_freeze.store.policy import SavedPolicy, read_policy
from ppo_freeze.store.weights import Weights, as_weights
from ppo_freeze.training import limits, widen

_RESIDUAL_SCALE = f"policy/{RESIDUAL}/scale ({CONSTANTS})"  # every saved residual has this leaf


class Source(NamedTuple):
    """Weights to load."""

    option: str
    label: str
    weights: Weights
    saved: SavedPolicy | None  # None if they were given as arrays
    modules: Mapping[str, str] | None = None  # from its names to the network's; None loads all


@dataclasses.dataclass
class Start:
    """The networks and their first weights, and where each of those came from."""

    networks: Any
    description: Description
    params: PPONetworkParams
    normalizer: RunningStatisticsState
    observation_counts: Any
    origins: dict[str, str]  # for each leaf that isn't fresh, where it came from
    normalizer_origins: dict[normalizer.Key, str]
    notes: list[str]
    clipped_except: dict[normalizer.Key, list[int]]  # for each key that is clipped
    loaded_obs_keys: set[str] = dataclasses.field(default_factory=set)  # that saved policies read
    widened: frozenset[str] = frozenset()  # the weights that were given new inputs
    behind_adapters: frozenset[str] = frozenset()  # those that `lora` keeps frozen


def read_sources(config: Config) -> list[Source]:
    """Returns the weights to load, in order: a later one overrides an earlier."""
    options = config.networks

    def read(option: str, source: PolicySource) -> Source:
        saved = read_policy(source, option, assume=options.assume)
        return Source(option, source.name, saved.weights, saved, source.modules)

    sources = []
    if options.restore_checkpoint_path:
        sources.append(read("restore_checkpoint_path", options.restore_checkpoint_path))
    if options.restore_params is not None:
        weights = checked("restore_params", as_weights, options.restore_params)
        sources.append(Source("restore_params", "restore_params", weights, None))
    sources += [read("init_from", source) for source in options.init_from]
    reads_others = config.architecture.base or config.teaching.teacher is not None
    if options.assume and not (reads_others or any(source.saved for source in sources)):
        warn("`assume` has no effect, since no checkpoint is read")
    return sources


def whole_policy(sources: list[Source]) -> SavedPolicy | None:
    """Returns the saved policy that is loaded whole, whose network is the default one."""
    whole = [source.saved for source in sources if source.saved and not source.modules]
    return whole[-1] if whole else None


def begin(
    config: Config, factory: Factory | None, sources: list[Source], env: Env, obs_shapes: Any
) -> Start:
    """Makes the networks, with the keys that Brax would use, and loads the sources into them."""
    core, action_size = core_of(env), int(env.action_size)
    observer = core.observer if isinstance(core, LeggedRobot) else None
    whole = whole_policy(sources)
    resumed = whole if sources and sources[-1].option == "resume" else None
    notes = []
    if whole and whole.assumed and (whole.is_graph_file or not factory):
        notes.append(whole.assumption_note())
    if whole and not factory:
        factory = whole.description.factory()
    factory = factory or make_ppo_networks
    sizes = jax.tree.map(lambda x: x.shape, obs_shapes), action_size
    if whole and whole.is_graph_file and not config.networks.widen:
        _check_graph(next(each for each in sources if each.saved is whole), *sizes)
    normalized = config.normalization.normalize_observations
    columns = widen.columns_in(observer) if config.networks.widen else None
    as_saved = whole and whole.description.observation_size == shapes_of(sizes[0])
    with widening(whole.description.columns if columns and whole and as_saved else columns):
        networks = build(factory, *sizes, normalized)
    altered = resumed.description.altered if resumed else is_altered(networks, normalized)
    description = Description(*describe(factory, networks), *sizes, normalized, altered=altered)

    @jax.jit
    def init(key: jax.Array) -> PPONetworkParams:
        policy_key, value_key = jax.random.split(key)
        policy = networks.policy_network.init(policy_key)
        return PPONetworkParams(policy, networks.value_network.init(value_key))

    key = jax.random.split(jax.random.PRNGKey(config.sizes.seed))[0]
    statistics = normalizer.fresh(obs_shapes, config.normalization)
    shapes, counts = init.eval_shape(key), normalizer.counts_of(statistics)
    check_weights_fit(shapes)
    check_outputs(networks, statistics, shapes, obs_shapes, action_size)
    params = init(key)
    start = Start(networks, description, params, statistics, counts, {}, {}, notes, {})
    if _clips(config, networks, observer):
        start.clipped_except = {key: [] for key in normalizer.keys_of(statistics)}
    if getattr(networks, "pretrained", False):
        critic = "imported_critic" in description.options
        base = [
            leaf.name
            for leaf in leaves_of(params)
            if leaf.path[1] in BASE_MODULES or (critic and leaf.path[0] == "value")
        ]
        start.origins = dict.fromkeys(base, "the base")
    for options in (
        description.base_spec,
        whole.description.options if whole else {},
    ):
        start.loaded_obs_keys |= {x for name, x in options.items() if name.endswith("obs_key")}
    if whole and not config.output.resume:
        compare_functions(whole.description.base_spec, description.base_spec)
    for source in sources:
        try:
            _load(start, source, config, obs_shapes, columns)
        except UsageError as error:
            raise UsageError(f"`{source.option}`: {source.label}: {error}") from None
    start.widened |= {x.name for x in weights_of(start.params) if NEW_INPUTS in x.path}
    widened = start.widened or description.options.get("widen")
    if config.networks.widen and not (widened or config.output.resume):
        raise UsageError("`widen`: no policy is loaded that takes fewer inputs than the env gives")
    _settle_residual(start, config, env, bool(resumed))
    _note_base(start, whole, bool(resumed))
    _settle_clipping(start, resumed)
    return start


def _settle_residual(start: Start, config: Config, env: Env, resumed: bool) -> None:
    """Gives the residual its limits. One that was loaded keeps the range that it had."""
    policy = start.params.policy
    is_new = has_residual(policy) and _RESIDUAL_SCALE not in start.origins
    if is_new:
        env_range = limits.range_of(env, config)
        policy = limits.with_range(policy, env_range, start.description)
        if isinstance(start.networks, BuiltInNetworks) and not start.networks.bound_given:
            policy = limits.with_default_bound(policy, env, env_range, start.description, config)
    policy = limits.with_asked_bound(policy, config, resumed)
    start.params = start.params.replace(policy=policy)


def _note_base(start: Start, whole: SavedPolicy | None, resumed: bool) -> None:
    """Records which base a residual's bound is measured from, since that base may train too."""
    digest = whole.description.base_digest if whole else None
    if not (digest or resumed) and residual_bound(start.params.policy) is not None:
        digest = base_digest(start.params.policy)
    start.description = dataclasses.replace(start.description, base_digest=digest)


def _clips(config: Config, networks: PPONetworks, observer: Observer | None) -> bool:
    """Returns whether the networks clip what a new normalizer gives them.

    Brax's networks and the user's are left as Brax would run them, unless they are meant for a
    robot or learn from a teacher, and are not saved for Brax.
    """
    if isinstance(networks, BuiltInNetworks):
        return True
    beyond_brax = observer is not None or config.teaching.teacher is not None
    return beyond_brax and not config.output.save_checkpoint_path


def _settle_clipping(start: Start, resumed: SavedPolicy | None) -> None:
    """Makes the networks clip, and their description say so. A resumed run clips as it did."""
    if residual_bound(start.params.policy) is not None:  # wherever its statistics came from
        start.clipped_except = {key: [] for key in normalizer.keys_of(start.normalizer)}
    clipped_except: ClippedExcept = None
    if resumed:
        clipped_except = resumed.description.clipped_except
    elif start.description.normalize_observations and start.clipped_except:
        keyed = {key: x for key, x in start.clipped_except.items() if key is not None}
        clipped_except = dict(sorted(keyed.items())) or start.clipped_except[None]
    start.description = dataclasses.replace(start.description, clipped_except=clipped_except)
    start.networks = start.description.clipping(start.networks)


def _check_graph(source: Source, shapes: Any, action_size: int) -> None:
    graph = source.saved and source.saved.description.graph
    assert graph
    try:
        graph.fitted(shapes, action_size)
    except UsageError as error:
        wider = narrowed(shapes, graph.obs_key, graph.observation_size)
        hint = f".\n  {HINT}" if wider and action_size == graph.action_size else ""
        raise UsageError(f"`{source.option}`: {error}{hint}") from None


def _saved_key(start: Start, source: Source, key: normalizer.Key, keys: Collection[Any]) -> Any:
    """Returns which of a source's `keys` stands for ours. An array is what the policy reads."""
    reads = source.saved and source.saved.description.options.get("policy_obs_key")
    if None in keys and key == (start.description.options.get("policy_obs_key") or "state"):
        return None
    return (reads or "state") if key is None and None not in keys else key


def _growth(start: Start, source: Source, columns: Columns | None) -> widen.Growth:
    saved = source.saved
    shapes = (
        saved.description.observation_size if saved else _shapes(source.weights.normalizer.mean)
    )
    then, now = map(normalizer.by_key, (shapes, start.description.observation_size))
    growth = {}
    for key, shape in now.items():
        before = then.get(_saved_key(start, source, key, then))
        if before and widen.has_grown(before, shape):
            found = columns(key, before[0]) if columns else None
            growth[key] = widen.Grown(np.array(found or range(before[0])), shape[0])
    return growth


def _load(
    start: Start, source: Source, config: Config, obs_shapes: Any, columns: Columns | None
) -> None:
    ours, with_critic = start.description, config.networks.restore_value_fn
    critic = source.saved and source.saved.description.options.get("imported_critic")
    if critic and with_critic and "imported_critic" not in ours.options:
        with_critic = False
        if not source.modules:
            warn(f"`{source.option}`: {why_unused(critic, ours.observation_size, ours.options)}")
    saved = PPONetworkParams(source.weights.policy, source.weights.value if with_critic else None)
    growth, fit = _growth(start, source, columns), None
    if growth and config.networks.widen:
        fit = widen.zero_rows(
            start.networks,
            start.normalizer,
            start.params,
            saved,
            source.modules,
            obs_shapes,
            growth,
        )
    try:
        start.params, names, unused, resized = load_into(start.params, saved, source.modules, fit)
    except UsageError as error:
        raise UsageError(f"{error}.\n  {HINT}" if growth and not fit else error) from None
    if _RESIDUAL_SCALE in names:
        policy = with_residual_of(source.weights.policy, start.params.policy)
        start.params = start.params.replace(policy=policy)
    start.widened |= resized
    start.origins |= dict.fromkeys(names, source.label)
    complaints = list(_differences(start.description, source, names))
    if unused:
        paths = ", ".join(covering_paths(leaves_of(saved), unused))
        (start.notes if source.modules else complaints).append(f"unused in {source.label}: {paths}")
    if source.option != "init_from":
        left = {
            x.name for x in weights_of(start.params) if x.path[0] == "policy"
        } - start.origins.keys()
        if left:
            paths = ", ".join(covering_paths(weights_of(start.params), left))
            complaints.append(f"{source.label} has no {paths}, so they start fresh")
    if not source.saved or source.saved.description.normalize_observations or source.saved.assumed:
        hold = config.normalization.hold_normalizer is not False
        complaints += _load_normalizer(start, source, growth if fit else {}, hold)
    for complaint in complaints:
        warn(f"`{source.option}`: {complaint}")


def _differences(ours: Description, source: Source, names: frozenset[str]) -> Iterator[str]:
    """Yields the ways in which the same weights would compute something else here."""
    if not source.saved:
        return
    theirs, assumed = source.saved.description, source.saved.assumed
    bare_base = theirs.kind == "base" and all(name.split("/")[1] in BASE_MODULES for name in names)
    if bare_base or (theirs.kind == "base" and theirs.options["policy_hidden_layer_sizes"] is None):
        return  # a base has its own statistics and activation
    then = {"normalize_observations": theirs.normalize_observations, **theirs.options}
    now = {"normalize_observations": ours.normalize_observations, **ours.options}
    for name in ("normalize_observations", "activation", "mean_clip_scale"):
        if name in then.keys() & now.keys() - assumed.keys() and then[name] != now[name]:
            yield f"{source.label} was trained with {name}={then[name]}, not {now[name]}"


def _load_normalizer(
    start: Start, source: Source, growth: widen.Growth, hold: bool
) -> Iterator[str]:
    """Takes each key that fits, unless the source gives only some modules and the key is taken."""
    ours, theirs = start.normalizer, source.weights.normalizer
    unscaled = all(np.all(x == 1) for x in jax.tree.leaves(theirs.std))
    if unscaled and normalizer.count_of(theirs) == 0:
        return
    fields, saved = (
        [normalizer.by_key(x) for x in (each.mean, each.std, each.summed_variance, counts)]
        for each, counts in (
            (ours, start.observation_counts),
            (theirs, normalizer.counts_of(theirs)),
        )
    )
    first, means = not start.normalizer_origins, saved[0]
    for key, mean in fields[0].items():
        match = _saved_key(start, source, key, means)
        if key in growth and match in means and len(means[match]) == len(growth[key].old):
            wider = widen.wider_statistics([x[match] for x in saved], growth[key], hold)
            for values, x in zip(saved, wider, strict=True):
                values[match] = x
        if match not in means or _shapes(means[match]) != _shapes(mean):
            if start.description.normalize_observations and not source.modules:
                yield f"the normalizer of {source.label} doesn't fit {key or 'this env'}"
        elif source.modules and key in start.normalizer_origins:
            same = jax.tree.all(jax.tree.map(np.array_equal, means[match], mean))
            if start.description.normalize_observations and not same:
                yield (
                    f"{source.label} was trained behind another normalizer than "
                    f"{start.normalizer_origins[key]}, whose is used"
                )
        else:
            for field, values in zip(fields, saved, strict=True):
                field[key] = jax.tree.map(
                    lambda x, like: np.asarray(x, like.dtype), values[match], field[key]
                )
            start.normalizer_origins[key] = source.label
            _clip_as_saved(start, source, key, match, growth)
    if source.label in start.normalizer_origins.values():
        mean, std, sums, start.observation_counts = (field.get(None, field) for field in fields)
        count = theirs.count if first or not source.modules else ours.count
        start.normalizer = ours.replace(mean=mean, std=std, summed_variance=sums, count=count)


def _clip_as_saved(
    start: Start, source: Source, key: normalizer.Key, match: normalizer.Key, growth: widen.Growth
) -> None:
    """Clips loaded statistics as their policy did, so that it acts the same, and new entries."""
    spared = None
    if source.saved:
        spared = normalizer.by_key(source.saved.description.clipped_except).get(match)
    elif isinstance(start.networks, BuiltInNetworks):
        spared = []
    if key in growth:
        old = growth[key].old
        spared = (old if spared is None else old[spared]).tolist()
    start.clipped_except.pop(key, None)
    if spared is not None:
        start.clipped_except[key] = spared


def _shapes(tree: Any) -> Any:
    return jax.tree.map(np.shape, tree)
