"""The flags that shape a network, and the factory that they add up to."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from ppo_freeze import kinds
from ppo_freeze.errors import UsageError
from ppo_freeze.imports import load_object, quietly
from ppo_freeze.options import Options, fields_of, option

_sizes = kinds.listed(kinds.integer(1, 2**16))


@dataclasses.dataclass(frozen=True)
class Architecture(Options):
    """The network: Brax's MLPs, or a residual on --base. What isn't set is the factory's own"""

    base: str | None = option(None, kinds.text, "put a residual on this pretrained policy")
    policy_hidden_layer_sizes: tuple[int, ...] | None = option(None, _sizes, "such as 128,128")
    value_hidden_layer_sizes: tuple[int, ...] | None = option(None, _sizes, "such as 128,128")
    activation: str | None = option(None, kinds.text, "swish, relu, tanh, elu, ...")
    distribution_type: str | None = option(
        None, kinds.choice("tanh_normal", "normal"), "of Brax's MLP: tanh_normal or normal"
    )
    init_noise_std: float | None = option(
        None, kinds.real(above=True), "the starting noise of a residual or a normal distribution"
    )
    policy_obs_key: str | None = option(None, kinds.text, "what the policy reads of a dict")
    value_obs_key: str | None = option(None, kinds.text, "what the critic reads of a dict")


ARCHITECTURE = fields_of([Architecture])


def network_factory(values: Mapping[str, Any]) -> Callable[..., Any] | None:
    """None if no option says anything of the network."""
    with quietly():
        from brax.training.networks import ACTIVATION

        from ppo_freeze.networks.description import activation_name, bind_factory
        from ppo_freeze.policies import make_residual_networks

    keywords = {name: values[name] for name in ARCHITECTURE if values.get(name) is not None}
    if "activation" in keywords:
        keywords["activation"] = ACTIVATION[activation_name(keywords["activation"])]
    if values.get("network_factory"):
        return functools.partial(
            load_object(values["network_factory"], "network_factory"), **keywords
        )
    if "base" in keywords:
        if "distribution_type" in keywords or values.get("use_distributional_critic"):
            raise UsageError("`base`: a residual has a normal distribution and a plain critic")
        return functools.partial(make_residual_networks, assume=values.get("assume"), **keywords)
    if "init_noise_std" in keywords and keywords.get("distribution_type") != "normal":
        raise UsageError("`init_noise_std` needs `base`, or `distribution_type` normal")
    if values.get("use_distributional_critic") and (keywords or not values.get("init_from")):
        keywords["use_distributional_critic"] = True
    return bind_factory("brax_mlp", keywords) if keywords else None
