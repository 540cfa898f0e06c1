"""What is exported: a policy's deterministic action, as a function of only what it reads."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from brax.training.acme.running_statistics import RunningStatisticsState
from brax.training.agents.ppo.networks import PPONetworks
from flax.traverse_util import flatten_dict, unflatten_dict

from ppo_freeze.errors import UsageError, brief
from ppo_freeze.jaxprs import trace
from ppo_freeze.networks.policy import Policy
from ppo_freeze.onnx.graph import NamedArrays
from ppo_freeze.onnx.spec import GraphSpec
from ppo_freeze.params.tree import Tree

_LONE_INPUT, _OUTPUT = "obs", "action"


class Controller:
    """Raw observations to actions. Inputs are float32, and have names even if there is one.

    Attributes:
        inputs: the shape of one observation, for each key that the action depends on. The keys of
            nested dicts are joined by slashes.
        states: the shape of each part of the memory. Each is flat, and starts as zeros.
        base_states: for the states of an imported base, their names here by those in its file.
        outputs: the name of the action, then of each state's next value.
        program: the computation for a batch of one.
        variables: the policy's weights and constants.
    """

    def __init__(
        self,
        networks: PPONetworks,
        normalizer: RunningStatisticsState,
        variables: Tree,
        obs_shapes: Any,
    ) -> None:
        self._policy = Policy.of(networks)
        self._normalizer = normalizer
        self.variables = variables
        self.takes_dict = isinstance(obs_shapes, Mapping)
        nested = obs_shapes if self.takes_dict else {_LONE_INPUT: obs_shapes}
        self._paths = {"/".join(path): path for path in flatten_dict(nested)}
        self._shapes = flatten_dict(nested, sep="/")
        self._first = jax.tree.map(np.asarray, self._policy.initial_state())
        self.states: dict[str, tuple[int, ...]] = {}
        self.base_states: dict[str, str] = {}
        for number, (path, x) in enumerate(jax.tree.leaves_with_path(self._first)):
            name = self._unused(f"state_{number}")
            self.states[name] = (x.size,)
            if getattr(networks, "kind", None) == "base" and path[0].key == "base":
                self.base_states[path[1].key] = name
        self.outputs = [self._unused(x) for x in (_OUTPUT, *(f"next_{x}" for x in self.states))]
        shapes = self._shapes | self.states
        one = {key: jax.ShapeDtypeStruct((1, *x), jnp.float32) for key, x in shapes.items()}
        try:
            self.program = trace(self.step, one)
        except (KeyError, TypeError, ValueError) as error:
            raise UsageError(
                f"the policy doesn't run on float32 observations of shapes {self._shapes}: "
                f"{brief(error)}"
            ) from error
        read = [name for name, slot in self.program.inputs.items() if slot]
        self.inputs = {name: self._shapes[name] for name in read if name in self._shapes}
        if not self.inputs:
            raise UsageError("the policy's action depends on no observation")

    def step(self, given: NamedArrays) -> list[jax.Array]:
        """Returns the `outputs` for a batch. Keys that a module sees but has no use for are 0."""
        size = len(next(iter(given.values())))
        obs = {
            key: given[key] if key in given else jnp.zeros((size, *shape), jnp.float32)
            for key, shape in self._shapes.items()
        }
        # A state is exported as its difference from the initial one, so that zeros start it.
        firsts, structure = jax.tree.flatten(self._first)
        state = []
        for name, first in zip(self.states, firsts, strict=True):
            difference = jnp.reshape(given[name], (size, *first.shape))
            state.append(_plus(difference.astype(first.dtype), first))
        with jax.default_matmul_precision("highest"):  # accelerators otherwise round to 3 digits
            action, after = self._policy.act(
                self._normalizer,
                self.variables,
                self.as_argument(obs),
                jax.tree.unflatten(structure, state),
            )
        outputs = [action]
        for part, first in zip(jax.tree.leaves(after), firsts, strict=True):
            outputs.append(_plus(part.astype(jnp.float32), -1.0 * first).reshape(size, -1))
        return outputs

    def keys_of(self, base: GraphSpec) -> list[str]:
        """Returns the inputs that an imported base reads, in its order."""
        return (base.obs_keys or []) if self.takes_dict else list(self.inputs)

    def _unused(self, name: str) -> str:
        """Returns the name, changed until no observation and no state has it."""
        while name in self._shapes or name in self.states:
            name = f"next_{name}"
        return name

    def as_argument(self, obs: NamedArrays) -> Any:
        """Returns observations as the env gives them: a dict, or one array."""
        nested = unflatten_dict({self._paths[name]: x for name, x in obs.items()})
        return nested if self.takes_dict else nested[_LONE_INPUT]

    def as_named(self, argument: Any) -> NamedArrays:
        """Undoes `as_argument`."""
        return flatten_dict(argument, sep="/") if self.takes_dict else {_LONE_INPUT: argument}


def _plus(x: jax.Array, offset: np.ndarray) -> jax.Array:
    return x + offset.astype(x.dtype) if offset.any() else x
