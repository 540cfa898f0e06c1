"""The flags that shape a network, and the factory that they add up to."""

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping
from typing import Any

from ppo_freeze.config import kinds, references
from ppo_freeze.config.options import Options, fields_of, option
from ppo_freeze.errors import UsageError
from ppo_freeze.imports import load_object, quietly

_sizes = kinds.listed(kinds.integer(1, 2**16))


@dataclasses.dataclass(frozen=True)
class Architecture(Options):
    """The network: MLPs, a memory, or a residual on --base. What isn't set is the factory's own"""

    base: str | None = option(
        None, references.base, "put a residual on this policy, or on a function: file.py:name"
    )
    policy_hidden_layer_sizes: tuple[int, ...] | None = option(None, _sizes, "such as 128,128")
    value_hidden_layer_sizes: tuple[int, ...] | None = option(None, _sizes, "such as 128,128")
    activation: str | None = option(None, kinds.text, "swish, relu, tanh, elu, ...")
    memory: str | None = option(
        None,
        kinds.choice("lstm", "gru"),
        "give the policy, or the residual, and the critic an lstm or a gru",
    )
    memory_size: int | None = option(None, kinds.integer(1, 2**16), "its width; by default 128")
    distribution_type: str | None = option(
        None, kinds.choice("tanh_normal", "normal"), "of Brax's MLP: tanh_normal or normal"
    )
    init_noise_std: float | None = option(
        None, kinds.real(above=True), "the starting noise of a residual or a normal distribution"
    )
    policy_obs_key: str | None = option(None, kinds.text, "what the policy reads of a dict")
    value_obs_key: str | None = option(
        None,
        kinds.text,
        "what the critic reads of a dict; for a base, privileged_state if there is one",
    )


ARCHITECTURE = fields_of([Architecture])
_PRIVILEGED = "privileged_state"


def network_factory(values: Mapping[str, Any]) -> Callable[..., Any] | None:
    """Returns the factory that the options add up to, or None if none speaks of the network."""
    with quietly():
        from brax.training.networks import ACTIVATION

        from ppo_freeze.networks.built_in import activation_name
        from ppo_freeze.networks.description import bind_factory
        from ppo_freeze.policies import make_residual_networks

    keywords = _keywords(values)
    if "activation" in keywords:
        keywords["activation"] = ACTIVATION[activation_name(keywords["activation"])]
    if values.get("network_factory"):
        return functools.partial(
            load_object(values["network_factory"], "network_factory"), **keywords
        )
    if "memory_size" in keywords and "memory" not in keywords:
        raise UsageError("`memory_size` needs `memory`")
    if "base" in keywords:
        if "distribution_type" in keywords or values.get("use_distributional_critic"):
            raise UsageError("`base`: a residual has a normal distribution and a plain critic")
        keywords["base"] = base_function(values) or keywords["base"]
        return functools.partial(make_residual_networks, assume=values.get("assume"), **keywords)
    if "init_noise_std" in keywords and keywords.get("distribution_type") != "normal":
        raise UsageError("`init_noise_std` needs `base`, or `distribution_type` normal")
    if "memory" in keywords:
        if values.get("use_distributional_critic"):
            raise UsageError("`use_distributional_critic`: a critic with `memory` is a plain one")
        return bind_factory("recurrent", keywords)
    if values.get("use_distributional_critic") and (keywords or not values.get("init_from")):
        keywords["use_distributional_critic"] = True
    return bind_factory("brax_mlp", keywords) if keywords else None


def base_function(values: Mapping[str, Any]) -> Callable[..., Any] | None:
    """Returns the function that `base` names, or None if it names none."""
    base = values.get("base", "")
    return load_object(base, "base") if references.names_code(base) else None


def fine_tuning_factory(values: Mapping[str, Any], sources: list[Any]) -> Callable[..., Any] | None:
    """Returns the factory for a run from `base` or `init_from`, which loads these `sources`.

    The critic of a base or of an imported graph reads `privileged_state` if the env has it. A
    critic that is loaded, as on resuming, goes on reading what it did.
    """
    whole = [each.saved for each in sources if each.saved and not each.modules]
    if values.get("base"):
        factory = network_factory(values)
    elif whole and whole[-1].description.graph:
        factory = _graph_factory(values, whole[-1])
    else:
        return network_factory(values)
    if values.get("value_obs_key"):
        return factory
    critics = [each.saved for each in sources if each.saved and each.weights.value is not None]
    key = critics[-1].description.options.get("value_obs_key") if critics else _PRIVILEGED

    def make(observation_size: Any, *args: Any, **keywords: Any) -> Any:
        assert factory
        if isinstance(observation_size, Mapping) and key in observation_size:
            keywords["value_obs_key"] = key
        return factory(observation_size, *args, **keywords)

    return make


def _graph_factory(values: Mapping[str, Any], saved: Any) -> Callable[..., Any]:
    """Returns an imported policy's factory. Flags shape only what it lacks: critic and noise."""
    from ppo_freeze.networks.description import bind_factory

    keywords, options = _keywords(values), saved.description.options
    lacking = {"value_hidden_layer_sizes", "value_obs_key"}
    lacking |= {"activation", "init_noise_std"} if saved.is_graph_file else set()
    for name in sorted(keywords.keys() - lacking):
        if json.loads(json.dumps(keywords[name])) != options.get(name):
            raise UsageError(
                f"`{name}`: `init_from` takes the imported policy as it is. `base` puts a residual "
                "on it, and `assume` policy_obs_key=KEY chooses what it reads"
            )
    if values.get("use_distributional_critic"):
        raise UsageError("`use_distributional_critic`: an imported policy gets a plain critic")
    return bind_factory("base", options | keywords)


def _keywords(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: values[name] for name in ARCHITECTURE if values.get(name) is not None}
