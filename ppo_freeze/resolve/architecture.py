"""The network factory that the options of the architecture add up to."""

import functools
import json
from collections.abc import Mapping
from typing import Any

from brax.training.networks import ACTIVATION

from ppo_freeze.config.run import Config
from ppo_freeze.config.settings import Origin
from ppo_freeze.config.train import ARCHITECTURE, Architecture
from ppo_freeze.errors import UsageError
from ppo_freeze.networks.chunks import NOT_CHUNKED
from ppo_freeze.networks.description import Factory, bind_factory
from ppo_freeze.networks.modules import activation_name
from ppo_freeze.policies import make_residual_networks
from ppo_freeze.store.policy import SavedPolicy
from ppo_freeze.training.loading import WeightSource, whole_policy

_PRIVILEGED = "privileged_state"


def choose_factory(config: Config, sources: list[WeightSource]) -> Factory | None:
    """Returns the factory of a run that loads these sources.

    None means the network of the policy that is loaded whole, or else Brax's default.
    """
    architecture, whole = config.architecture, whole_policy(sources)
    if config.networks.network_factory:
        return own_factory(config.networks.network_factory, architecture)
    if _is_as_saved(config, sources):
        return None
    if architecture.memory_size and not architecture.memory:
        raise UsageError("`memory_size` needs `memory`")
    if architecture.base:
        return _with_critics_key(_residual_factory(config), config, sources)
    if config.networks.init_from and whole and whole.description.graph:
        return _with_critics_key(_graph_factory(config, whole), config, sources)
    if architecture.execute_steps:
        if not whole:
            raise UsageError(NOT_CHUNKED)
        return _graph_factory(config, whole.executing(architecture.execute_steps))
    return _plain_factory(config)


def own_factory(factory: Factory, architecture: Architecture) -> Factory:
    """Returns the user's factory, which gets each option of the architecture as a keyword."""
    keywords = _keywords(architecture)
    if architecture.base:
        base = architecture.base
        keywords["base"] = base.function or (base if base.opened else base.name)
    return functools.partial(factory, **keywords)


def _is_as_saved(config: Config, sources: list[WeightSource]) -> bool:
    """Returns whether a resumed checkpoint describes the network, so that no base is read."""
    if not any(source.option == "resume" for source in sources):
        return False
    base = config.architecture.base
    if base and base.is_function:
        return False
    return all(config.settings.origin(name) is not Origin.CALLER for name in ARCHITECTURE)


def _residual_factory(config: Config) -> Factory:
    keywords, base = _keywords(config.architecture), config.architecture.base
    assert base
    if "distribution_type" in keywords or config.objective.use_distributional_critic:
        raise UsageError("`base`: a residual has a normal distribution and a plain critic")
    keywords["base"] = base.load_function("base") if base.is_function else base
    return functools.partial(make_residual_networks, assume=config.networks.assume, **keywords)


def _plain_factory(config: Config) -> Factory | None:
    """Returns Brax's MLPs or networks with a memory, or None if no option speaks of either."""
    keywords = _keywords(config.architecture)
    distributional = config.objective.use_distributional_critic
    if "init_noise_std" in keywords and keywords.get("distribution_type") != "normal":
        raise UsageError("`init_noise_std` needs `base`, or `distribution_type` normal")
    if "memory" in keywords:
        if distributional:
            raise UsageError("`use_distributional_critic`: a critic with `memory` is a plain one")
        return bind_factory("recurrent", keywords)
    if distributional and (keywords or not config.networks.init_from):
        keywords["use_distributional_critic"] = True
    return bind_factory("brax_mlp", keywords) if keywords else None


def _graph_factory(config: Config, saved: SavedPolicy) -> Factory:
    """Returns an imported policy's factory. Options shape only what it lacks: critic and noise."""
    keywords, options = _set_options(config.architecture), saved.description.options
    lacking = {"value_hidden_layer_sizes", "value_obs_key", "execute_steps"}
    if saved.is_graph_file:
        lacking |= {"activation", "init_noise_std"}
    for name in sorted(keywords.keys() - lacking):
        if json.loads(json.dumps(keywords[name])) != options.get(name):
            raise UsageError(
                f"`{name}`: `init_from` takes the imported policy as it is. `base` puts a residual "
                "on it, and `assume` policy_obs_key=KEY chooses what it reads"
            )
    if config.objective.use_distributional_critic:
        raise UsageError("`use_distributional_critic`: an imported policy gets a plain critic")
    return bind_factory("base", options | keywords)


def _with_critics_key(factory: Factory, config: Config, sources: list[WeightSource]) -> Factory:
    """Makes a new critic read `privileged_state`, if the env has it and the user chose no key.

    A critic that is loaded, as on resuming, goes on reading what it did.
    """
    if config.architecture.value_obs_key:
        return factory
    key = _PRIVILEGED
    for source in sources:
        if source.saved and source.weights.value is not None:
            key = source.saved.description.options.get("value_obs_key", "")

    def make(observation_size: Any, *args: Any, **keywords: Any) -> Any:
        if isinstance(observation_size, Mapping) and key in observation_size:
            keywords["value_obs_key"] = key
        return factory(observation_size, *args, **keywords)

    return make


def _set_options(architecture: Architecture) -> dict[str, Any]:
    return {name: value for name, value in vars(architecture).items() if value is not None}


def _keywords(architecture: Architecture) -> dict[str, Any]:
    """Returns the options that are set, as Brax's factories take them."""
    keywords = _set_options(architecture)
    if architecture.activation:
        keywords["activation"] = ACTIVATION[activation_name(architecture.activation)]
    return keywords
