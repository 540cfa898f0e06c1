"""What a reader returns, the ways to make that, and the `assume` option that it is given."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from brax.training.acme import running_statistics

from ppo_freeze.config import kinds
from ppo_freeze.errors import UsageError, unknown, warn
from ppo_freeze.networks.description import Description
from ppo_freeze.networks.modules import activation_name
from ppo_freeze.onnx.spec import GraphSpec, joined_shape
from ppo_freeze.params.tree import Tree
from ppo_freeze.store.weights import Weights

TO_ONNX = "Export the policy to ONNX with torch.onnx.export."


def _shape(value: Any) -> tuple[int, ...]:
    """Returns the shape of one observation, from a number, `6x45` or a list."""
    sizes = value if isinstance(value, list | tuple) else str(value).split("x")
    return tuple(map(kinds.integer(high=2**24), sizes))


# How each assumption is read.
KINDS: dict[str, kinds.Kind] = {
    "activation": activation_name,
    "last_activation": lambda x: "linear" if str(x).lower() == "none" else activation_name(x),
    "normalize_observations": kinds.switch,
    "tanh_squash": kinds.switch,
    "mean_clip_scale": lambda x: None if str(x).lower() == "none" else kinds.real(above=True)(x),
    "policy_obs_key": kinds.text,
    "value_obs_key": kinds.text,
    "output": kinds.text,
    "chunked": kinds.switch,
    "critic": kinds.switch,
    "state": kinds.text,
    "observation_size": _shape,
}


class Imported(NamedTuple):
    """What each reader returns. `from_function` and `from_graph` make one."""

    weights: Weights
    description: Description
    assumed: dict[str, Any]  # what the file doesn't record, and the value that was taken


def from_function(
    act: Callable[[jax.Array], jax.Array],
    observation_size: int,
    assume: Mapping[str, Any],
    assumed: dict[str, Any] | None = None,
) -> Imported:
    """Returns a feed-forward policy that is written as a JAX function of one flat observation.

    The arrays that it multiplies by and their biases become the weights of `Encoder_0` and
    `BCModel_0`, as an ONNX file's do. Its other arrays, such as a mean, never train.
    """
    # Only now, since onnx is slow to import.
    from ppo_freeze.onnx.from_jax.translate import function_to_model
    from ppo_freeze.onnx.to_jax.translate import read_export

    model = function_to_model(act, observation_size)
    spec, variables = read_export(model.SerializeToString(), pairs={}, initial={})
    return from_graph(spec, variables, assume, assumed or {})


def from_graph(
    spec: GraphSpec, variables: Tree, assume: Mapping[str, Any], assumed: dict[str, Any]
) -> Imported:
    """Returns a graph as a base policy, which has no critic, no noise and no normalizer of ours."""
    if "policy_obs_key" in assume:
        spec = dataclasses.replace(spec, obs_keys=assume["policy_obs_key"].split("+"))
    if assume.get("chunked", True):
        spec = spec.as_chunked()
    shape = joined_shape(spec.inputs)
    options = {"spec": vars(spec), "policy_hidden_layer_sizes": None}
    description = Description("base", options, shape, spec.action_size, False)
    unused = running_statistics.init_state(np.zeros(shape[-1], np.float32))
    return Imported(Weights(unused, variables, None), description, assumed)


@contextlib.contextmanager
def reading(path: Path, assume: Mapping[str, Any], takes: Collection[str]) -> Iterator[None]:
    """Warns of assumptions other than those that a format `takes`, and names `path` in errors."""
    warn_of_unused(assume, takes, path)
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def assumptions(assume: Any) -> dict[str, Any]:
    """Returns the `assume` option, checked."""
    try:
        given = kinds.table(kinds.python_object)(assume or {})
        for name in given:
            if name not in KINDS:
                raise UsageError(unknown("assumption", name, KINDS))
        return {name: KINDS[name](value) for name, value in given.items()}
    except UsageError as error:
        raise UsageError(f"`assume`: {str(error).removeprefix('`activation`: ')}") from None


def warn_of_unused(assume: Collection[str], used: Collection[str], path: Path) -> None:
    """Warns of unused assumptions.

    It is no error, since one `assume` serves all of a run's files.
    """
    for name in sorted(set(assume) - set(used)):
        warn(f"`assume`: {name} has no effect on {path}, which takes {', '.join(used) or 'none'}")
