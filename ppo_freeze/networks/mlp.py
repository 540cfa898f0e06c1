"""Reading the weights of Brax's MLPs: their shape, and the same function as a base."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ppo_freeze.errors import UsageError
from ppo_freeze.networks.description import Description
from ppo_freeze.networks.observations import Statistics, has_keys
from ppo_freeze.networks.residual import has_residual
from ppo_freeze.params.tree import BASE_MODULES, CONSTANTS, Tree

_NOISE = {"std_param": "scalar", "std_logparam": "log", "Dense_1": None}  # None: state-dependent


def mlp_options(policy: Tree, value: Tree) -> dict[str, Any] | None:
    """Returns what the weights show of `make_ppo_networks`' options, or None if not its own."""
    layers = _policy_layers(policy)
    if not layers:
        return None
    noise = next((name for name in _NOISE if name in policy["params"]), None)
    options: dict[str, Any] = {
        "policy_hidden_layer_sizes": [len(layer["bias"]) for layer in layers[:-1]],
        "distribution_type": "normal" if noise else "tanh_normal",
        "action_size": len(layers[-1]["bias"]) // (1 if noise else 2),
        "input_sizes": {"policy_obs_key": len(layers[0]["kernel"])},
    }
    if noise:
        options["noise_std_type"] = _NOISE[noise] or "scalar"
        options["state_dependent_std"] = _NOISE[noise] is None
    modules = _modules(value)
    if critic := _stack(modules.get("MLP_0", modules)):
        options["value_hidden_layer_sizes"] = [len(layer["bias"]) for layer in critic[:-1]]
        options["input_sizes"]["value_obs_key"] = len(critic[0]["kernel"])
        if "MLP_0" in modules:
            options |= {"use_distributional_critic": True, "num_quantiles": len(critic[-1]["bias"])}
    return options


def as_base(
    description: Description, statistics: Statistics, policy: Tree, *, option: str = "base"
) -> tuple[dict[str, Any], Tree]:
    """Returns a saved policy as a base's spec, and the variables of its two modules."""
    options = description.options
    if description.kind == "base" and not (has_residual(policy) or options.get("widen")):
        variables = {}
        for collection, modules in policy.items():
            variables[collection] = {k: modules[k] for k in BASE_MODULES if k in modules}
        return options["spec"], variables
    layers = _policy_layers(policy)
    if not description.kind.startswith("brax_mlp") or not layers:
        if has_residual(policy):
            what = "already has a residual"
        elif options.get("widen"):
            what = "was widened"
        else:
            what = "is neither cloned nor an MLP"
        raise UsageError(
            f"`{option}`: this policy {what}. Go on training it with train's `init_from`, "
            "or make a base of it with the collect and bc commands."
        )
    *hidden, head = layers
    size = description.action_size
    key = description.policy_obs_key
    squash = "tanh" if description.kind == "brax_mlp" else "none"
    bound = 1.0
    if options.get("distribution_type") == "normal":
        bound = options.get("mean_clip_scale") or 0
        squash = "softsign" if bound else "none"
    width = len(layers[0]["kernel"])
    spec = {
        "observation_size": width,
        "action_size": size,
        "encoder_sizes": [len(layer["bias"]) for layer in hidden],
        "activation": options["activation"],
        "squash": squash,
        "obs_key": key,
    }
    if squash != "none":
        spec |= {"low": [-bound] * size, "high": [bound] * size}
    constants: Tree = {"mean": np.zeros(width, np.float32), "std": np.ones(width, np.float32)}
    if description.normalize_observations:
        constants = {"mean": statistics.mean, "std": statistics.std}
        if has_keys(statistics.mean):
            constants = {name: x[key] for name, x in constants.items()}
        spared = description.clipped_except
        spec["clipped_except"] = spared.get(key) if isinstance(spared, Mapping) else spared
    encoder = {f"Dense_{i}": dict(layer) for i, layer in enumerate(hidden)}
    # Under tanh_normal, the second half of the last layer is the noise.
    params = {"BCModel_0": {"Dense_0": {name: x[..., :size] for name, x in head.items()}}}
    if encoder:
        params["Encoder_0"] = encoder
    return spec, {"params": params, CONSTANTS: {"Encoder_0": constants}}


def _policy_layers(policy: Tree) -> list[Any]:
    modules = _modules(policy)
    if modules.keys() - _NOISE.keys() == {"MLP_0", "Dense_0"} and len(modules) == 3:
        hidden = _stack(modules["MLP_0"])
        return [*hidden, modules["Dense_0"]] if hidden else []
    return _stack(modules)


def _modules(variables: Tree) -> Mapping[str, Any]:
    return variables.get("params", {}) if isinstance(variables, Mapping) else {}


def _stack(modules: Mapping[str, Any]) -> list[Any]:
    """Returns the layers of Brax's `MLP` in order, or none if `modules` holds anything else."""
    names = [f"hidden_{i}" for i in range(len(modules))]
    plain = all(modules.get(name, {}).keys() == {"kernel", "bias"} for name in names)
    return [modules[name] for name in names] if plain else []
