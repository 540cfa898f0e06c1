"""Policies that Brax saved: checkpoint folders, and pickles, of which nothing is run."""

import inspect
import json
import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from brax.training.acme import running_statistics
from brax.training.agents.ppo.networks import make_ppo_networks
from brax.training.types import UInt64

from ppo_freeze.errors import UsageError, brief, warn
from ppo_freeze.importers.imported import KINDS, Imported, warn_of_unused
from ppo_freeze.networks.description import FACTORIES, Description, plain_options
from ppo_freeze.networks.mlp import mlp_options
from ppo_freeze.params.tree import PPONetworkParams
from ppo_freeze.store.arrays import DamagedError, read_arrays
from ppo_freeze.store.weights import Weights, as_weights

PPO_CONFIG, _BC_CONFIG = "ppo_network_config.json", "bc_network_config.json"
OUR_KEY = "ppo_freeze_network"  # in a config that we wrote

# What weights can't show, and what is assumed of it.
_DEFAULTS = {
    "activation": "swish",
    "normalize_observations": True,
    "tanh_squash": True,
    "mean_clip_scale": None,
    "policy_obs_key": "state",
    "value_obs_key": "state",
}
_MAX_PICKLE_BYTES = 2**33


def read(path: Path, assume: Mapping[str, Any]) -> Imported:
    """Returns the policy in a checkpoint folder, or in a pickle of `brax.io.model.save_params`."""
    tree = read_arrays(path) if path.is_dir() else _read_pickle(path)
    try:
        weights = as_weights(tree)
    except UsageError as error:
        raise UsageError(f"{path} holds no policy: {error}") from None
    return Imported(weights, *_describe(path, weights, assume))


def _describe(
    path: Path, weights: Weights, assume: Mapping[str, Any]
) -> tuple[Description, dict[str, Any]]:
    """Returns the network at `path`, and what had to be assumed of it."""
    warn_of_unused(assume, _DEFAULTS, path)
    config = _read_config(path)
    recorded = dict(config.get("network_factory_kwargs", {}))
    if config:
        recorded["normalize_observations"] = config["normalize_observations"]
    shape = mlp_options(weights.policy, weights.value)
    if OUR_KEY in config:
        ours = Description(**config[OUR_KEY])
        # A user's own factory often only wraps Brax's, so weights that look like that may be tried.
        if ours.kind != "custom" or not (shape and ours.options.items() <= shape.items()):
            warn_of_unused(assume.keys() & _DEFAULTS.keys(), {}, path)
            return ours, {}
    if OUR_KEY in config or ((path / PPO_CONFIG).exists() and "activation" in recorded):
        recorded["tanh_squash"] = True  # Brax's own PPO networks have no other choice
    for name in assume.keys() & recorded.keys():
        if assume[name] != KINDS[name](recorded[name]):
            warn(f"`assume`: {path} records {name}={recorded[name]}, so that is used")

    sizes = config.get("observation_size") or weights.normalizer.mean
    observation_size = _shapes(sizes)
    usual = _usual_facts(shape, observation_size)
    assumed = {name: assume.get(name, x) for name, x in usual.items() if name not in recorded}

    facts = {**recorded, **assumed}
    normalized = bool(facts.pop("normalize_observations"))
    kind = "brax_mlp" if facts.pop("tanh_squash", True) else "brax_mlp_unsquashed"
    if not shape:
        kind = "brax_vision" if "cnn_output_channels" in facts else "custom"
    factory = FACTORIES["brax_vision"] if kind == "brax_vision" else make_ppo_networks
    known = inspect.signature(factory).parameters
    options = {name: x for name, x in {**(shape or {}), **facts}.items() if name in known}
    action_size = int(config.get("action_size") or (shape or {}).get("action_size", 0))
    options.pop("action_size", None)
    options = {} if kind == "custom" else plain_options(options)
    return Description(kind, options, observation_size, action_size, normalized), assumed


def _usual_facts(mlp: dict[str, Any] | None, observation_size: Any) -> dict[str, Any]:
    """Returns the usual value of each fact that this network needs and its weights can't show."""
    needed = ["normalize_observations"]
    if mlp:
        needed.append("activation")
        needed.append("mean_clip_scale" if mlp["distribution_type"] == "normal" else "tanh_squash")
    usual = {name: _DEFAULTS[name] for name in needed}
    if mlp and isinstance(observation_size, Mapping):
        for name, width in mlp["input_sizes"].items():
            fitting = [key for key, size in observation_size.items() if size == (width,)]
            usual[name] = "state"
            if fitting and "state" not in fitting:
                usual[name] = fitting[0]
    return usual


def _read_config(path: Path) -> dict[str, Any]:
    for file in (path / PPO_CONFIG, path / _BC_CONFIG):
        if file.is_file():
            try:
                config = json.loads(file.read_bytes())
                bool(config["normalize_observations"])
            except (ValueError, KeyError, TypeError) as error:
                raise DamagedError(f"{file} is damaged: {brief(error)}") from error
            return config
    return {}


def _shapes(sizes: Any) -> Any:
    """Returns shapes from the sizes that Brax writes.

    Those are a number, a list, `{"shape": ...}`, an array, or a dict of any of these.
    """
    if isinstance(sizes, Mapping):
        if sizes.keys() == {"shape", "dtype"}:
            return tuple(sizes["shape"])
        return {key: _shapes(size) for key, size in sizes.items()}
    return sizes.shape if isinstance(sizes, np.ndarray) else tuple(np.ravel(sizes).tolist())


def _jax_array(make: Callable[..., Any], args: Any, state: Any, _: Any) -> np.ndarray:
    array = make(*args)
    array.__setstate__(state)
    return array


_NUMPY = {
    (f"numpy.{core}.{module}", name): getattr(getattr(np._core, module), name)  # type: ignore[attr-defined]
    for core in ("core", "_core")
    for module, name in [
        ("multiarray", "_reconstruct"),
        ("multiarray", "scalar"),
        ("numeric", "_frombuffer"),
    ]
}
_ALLOWED: dict[tuple[str, str], Any] = {
    **_NUMPY,
    ("numpy", "ndarray"): np.ndarray,
    ("numpy", "dtype"): lambda code, *_: _numeric_dtype(code),
    ("jax._src.array", "_reconstruct_array"): _jax_array,
    ("flax.core.frozen_dict", "FrozenDict"): dict,
    ("brax.training.types", "UInt64"): UInt64,
    ("brax.training.agents.ppo.losses", "PPONetworkParams"): PPONetworkParams,
    **{
        (running_statistics.__name__, name): getattr(running_statistics, name)
        for name in ("RunningStatisticsState", "NormalizationMode")
    },
}


def _read_pickle(path: Path) -> Any:
    if path.stat().st_size > _MAX_PICKLE_BYTES:
        raise UsageError(
            f"{path} is larger than the limit of {_MAX_PICKLE_BYTES >> 30} GiB for a pickle"
        )
    try:
        with path.open("rb") as file:
            return _Unpickler(file).load()
    except UsageError as error:
        raise UsageError(f"{path} is refused: {error}") from None
    except Exception as error:  # unpickling other bytes can raise anything
        raise UsageError(
            f"{path} is no pickle from brax.io.model.save_params: {brief(error)}"
        ) from error


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED:
            raise UsageError(
                f"it names {module}.{name}; only arrays and Brax's containers are read"
            )
        return _ALLOWED[module, name]


def _numeric_dtype(code: str) -> np.dtype[Any]:
    if np.dtype(code).kind not in "biuf":
        raise UsageError(f"it holds an array of {np.dtype(code).name}, not of numbers")
    return np.dtype(code, copy=True)
