"""What is exported: a policy's deterministic action, as a function of only what it reads."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from ppo_freeze.errors import UsageError, brief
from ppo_freeze.export.program import trace
from ppo_freeze.params.tree import Tree

Named = Mapping[str, Any]  # an array for each of a controller's inputs

_LONE_INPUT, _OUTPUT = "obs", "action"


class Controller:
    """Raw observations to actions. Inputs are float32, and have names even if there is one.

    Attributes:
        inputs: the shape of one observation, for each key that the action depends on. The keys of
            nested dicts are joined by slashes.
        output: the action's name.
        program: the computation for a batch of one.
    """

    def __init__(self, networks: Any, normalizer: Any, variables: Tree, obs_shapes: Any) -> None:
        self._networks, self._weights = networks, (normalizer, variables)
        self.takes_dict = isinstance(obs_shapes, Mapping)
        nested = obs_shapes if self.takes_dict else {_LONE_INPUT: obs_shapes}
        self._paths = {"/".join(path): path for path in flatten_dict(nested)}
        self._shapes = flatten_dict(nested, sep="/")
        one = {key: jax.ShapeDtypeStruct((1, *x), jnp.float32) for key, x in self._shapes.items()}
        try:
            self.program = trace(self.act, one)
        except (KeyError, TypeError, ValueError) as error:
            raise UsageError(
                f"the policy doesn't run on float32 observations of shapes {self._shapes}: "
                f"{brief(error)}"
            ) from error
        self.inputs = {key: self._shapes[key] for key, x in self.program.inputs.items() if x}
        if not self.inputs:
            raise UsageError("the policy's action depends on no observation")
        self.output = _OUTPUT
        while self.output in self.inputs:
            self.output = f"next_{self.output}"

    def act(self, obs: Named) -> jax.Array:
        """The actions for a batch. A module may look at keys that it has no use for: they are 0."""
        size = len(next(iter(obs.values())))
        whole = {
            key: obs[key] if key in obs else jnp.zeros((size, *shape), jnp.float32)
            for key, shape in self._shapes.items()
        }
        with jax.default_matmul_precision("highest"):  # accelerators otherwise round to 3 digits
            logits = self._networks.policy_network.apply(*self._weights, self.as_argument(whole))
            return self._networks.parametric_action_distribution.mode(logits)

    def as_argument(self, obs: Named) -> Any:
        """As the env gives observations: a dict, or one array."""
        nested = unflatten_dict({self._paths[name]: x for name, x in obs.items()})
        return nested if self.takes_dict else nested[_LONE_INPUT]

    def as_named(self, argument: Any) -> Named:
        """The inverse of `as_argument`."""
        return flatten_dict(argument, sep="/") if self.takes_dict else {_LONE_INPUT: argument}
