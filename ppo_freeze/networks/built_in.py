"""What our own network factories share."""

from collections.abc import Callable
from typing import Any

from brax.training import networks
from brax.training.agents.ppo.networks import PPONetworks
from flax import struct

from ppo_freeze.config import kinds
from ppo_freeze.config.options import checked
from ppo_freeze.errors import UsageError, unknown


@struct.dataclass
class BuiltInNetworks(PPONetworks):
    """Brax's three parts, and the name and options of the factory that makes them again."""

    kind: str = struct.field(pytree_node=False)
    options: dict[str, Any] = struct.field(pytree_node=False)
    # The policy, its distribution and its preprocessor as that factory had them.
    as_made: tuple[Any, Any, Callable[..., Any]] = struct.field(pytree_node=False)
    pretrained: bool = struct.field(pytree_node=False, default=False)  # whether it has a base
    bound_given: bool = struct.field(pytree_node=False, default=False)  # of its residual


def checked_sizes(policy: Any, value: Any) -> dict[str, Any]:
    """Returns the two lists of hidden layers, under their options' names."""
    given = {"policy_hidden_layer_sizes": policy, "value_hidden_layer_sizes": value}
    return {name: checked(name, kinds.listed(kinds.integer()), x) for name, x in given.items()}


def activation_name(activation: Any) -> str:
    """Returns one name for an activation of Brax's table, given by name or as the function."""
    function = networks.ACTIVATION.get(activation) if isinstance(activation, str) else activation
    for name, known in reversed(networks.ACTIVATION.items()):  # so that silu is called swish
        if known is function:
            return name
    label = getattr(activation, "__name__", str(activation))
    raise UsageError(f"`activation`: {unknown('activation', label, networks.ACTIVATION)}")
