"""An imported graph as a base policy."""

import dataclasses
import functools
import math
import operator
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from ppo_freeze.errors import UsageError
from ppo_freeze.networks.graph import program
from ppo_freeze.networks.graph.elementwise import DTYPES
from ppo_freeze.networks.graph.inputs import (
    Port,
    Shape,
    StartFlag,
    State,
    are_fed_by,
    joined_shape,
    leading_axes,
    matching_keys,
    shared_axes,
)
from ppo_freeze.params.tree import Tree


@dataclasses.dataclass(frozen=True, eq=False)
class GraphSpec:
    """The shape of an imported policy. Each field is as JSON holds it."""

    inputs: list[Port]  # the observations that the action depends on
    output: Port
    nodes: list[program.Node]
    literals: dict[str, Any]  # the constants that are part of the graph, such as shapes
    leaves: dict[str, Any]  # for each other constant, its `path` in the variables and its `shape`
    shell: str  # the ONNX model in base64, without the nodes of the action and of the states
    low: list[float] | None = None
    high: list[float] | None = None
    obs_keys: list[str] | None = None  # what it reads of a dict; None: whatever fits
    obs_key: str = "state"  # what a residual and a critic read by default
    states: list[State] = dataclasses.field(default_factory=list)  # none if feed-forward
    start_flags: list[StartFlag] = dataclasses.field(default_factory=list)  # among the `literals`
    trained_keys: list[str] | None = None  # what it read in training, if its file tells

    @property
    def observation_size(self) -> int:
        return math.prod(joined_shape(self.inputs))

    @property
    def action_size(self) -> int:
        return math.prod(self.output["shape"])

    def fitted(self, shapes: Any, action_size: int) -> Self:
        """Returns the spec with its keys chosen for an env. One of other sizes raises."""
        wanted, spec = joined_shape(self.inputs), self
        if isinstance(shapes, Mapping):
            keys = self._keys_in(shapes, batched=False)
            # An MLP makes little of an image, so another key comes first.
            own = sorted(keys, key=lambda key: key != "state")
            usual = [key for key in (*own, "state") if key in shapes]
            first = min(usual, key=lambda key: key.startswith("pixels/"))
            spec = dataclasses.replace(self, obs_keys=keys, obs_key=first)
        elif leading_axes(shapes, wanted, batched=False) is None:
            raise UsageError(
                f"it takes {'x'.join(map(str, wanted))} observations and gives {self.action_size} "
                f"actions, but the env has {'x'.join(map(str, shapes))} and {action_size}"
            )
        if action_size != self.action_size:
            raise UsageError(f"it gives {self.action_size} actions, but the env has {action_size}")
        return spec

    def joined(self, obs: Any) -> jax.Array:
        """Returns a caller's array or dict of arrays as the flat rows that `act` takes."""
        parts = [obs]
        if isinstance(obs, Mapping):
            shapes = {key: jnp.asarray(x).shape for key, x in obs.items()}
            parts = [obs[key] for key in self._keys_in(shapes, batched=True)]
        if len(parts) not in (1, len(self.inputs)):
            parts = [self._end_to_end([jnp.asarray(part) for part in parts])]
        wanted = [joined_shape(self.inputs)] if len(parts) == 1 else self._shapes
        rows = []
        for part, shape in zip(map(jnp.asarray, parts), wanted, strict=True):
            leading = leading_axes(part.shape, shape, batched=True)
            if leading is None:
                raise UsageError(
                    f"the policy takes observations of shape {shape}, got {part.shape}"
                )
            rows.append(part.reshape(*leading, math.prod(shape)))
        if len({row.shape[:-1] for row in rows}) > 1:
            raise UsageError("the observations must all have the same leading axes")
        return jnp.concatenate(rows, axis=-1)

    def blank_variables(self) -> Tree:
        """Returns zeros in the arrangement of the graph's variables."""
        blank = {tuple(x["path"]): jnp.zeros(x["shape"], "float32") for x in self.leaves.values()}
        return traverse_util.unflatten_dict(blank)

    def initial_state(self) -> dict[str, Any]:
        """Returns one env's state at the start of an episode: a flat array for each input."""
        state = {}
        for each in self.states:
            port, initial = each["input"], each["initial"]
            value = program.from_literal(initial) if initial else np.zeros(port["shape"])
            state[port["name"]] = value.astype(np.float32).ravel()
        return state

    def given(
        self, variables: Tree, row: Any, state: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """Returns the tensors that no node computes, for one flat observation and one state.

        The state is by default the initial one.
        """
        values: dict[str, Any] = {k: program.from_literal(x) for k, x in self.literals.items()}
        for name, leaf in self.leaves.items():
            values[name] = functools.reduce(operator.getitem, leaf["path"], variables)
        for port, shape in zip(self.inputs, self._shapes, strict=True):
            part, row = row[: math.prod(shape)], row[math.prod(shape) :]
            part = part.reshape((1,) * port["batched"] + shape)
            values[port["name"]] = part.astype(DTYPES[port["dtype"]])
        state = self.initial_state() if state is None else state
        for port in (each["input"] for each in self.states):
            part = state[port["name"]].reshape(port["shape"])
            values[port["name"]] = part.astype(DTYPES[port["dtype"]])
        return values

    def act(self, variables: Tree, rows: jax.Array) -> jax.Array:
        """Returns a feed-forward graph's actions for flat observations with any leading axes."""
        if self.states:
            raise UsageError("the policy is recurrent, so it needs its state: call `step`")
        return self.step(variables, rows, {})[0]

    def step(
        self, variables: Tree, rows: jax.Array, state: Mapping[str, Any]
    ) -> tuple[jax.Array, dict[str, jax.Array]]:
        """Returns the actions and the next state, with the leading axes that all inputs share.

        The graph sees a batch of one, as most were exported with. Under `vmap`, each of its
        layers is still one matrix product for the whole batch.
        """
        outputs = {each["input"]["name"]: each["output"] for each in self.states}

        def one(row: jax.Array, state: Mapping[str, Any]) -> tuple[jax.Array, dict[str, Any]]:
            values = program.run(self.nodes, self.given(variables, row, state))
            return values[self.output["name"]], {name: values[x] for name, x in outputs.items()}

        flat = {name: state[name].reshape(-1, state[name].shape[-1]) for name in outputs}
        actions, after = jax.vmap(one)(rows.reshape(-1, self.observation_size), flat)
        after = {name: x.reshape(state[name].shape).astype("float32") for name, x in after.items()}
        return actions.reshape(*rows.shape[:-1], self.action_size), after

    def _keys_in(self, shapes: Mapping[str, Shape], batched: bool) -> list[str]:
        """Returns the keys that were chosen, or else those of its training, or any that fit."""
        trained = self.trained_keys or []
        known = not self.obs_keys and trained and set(trained) <= shapes.keys()
        if known and are_fed_by(self.inputs, [shapes[key] for key in trained], batched):
            return trained
        return matching_keys(self.inputs, shapes, self.obs_keys, batched)

    def _end_to_end(self, parts: list[jax.Array]) -> jax.Array:
        leading = shared_axes([part.shape for part in parts], self.observation_size, batched=True)
        rows = [jax.lax.collapse(part, len(leading or ())) for part in parts]
        return jnp.concatenate(rows, axis=-1)

    @property
    def _shapes(self) -> list[tuple[int, ...]]:
        return [tuple(port["shape"]) for port in self.inputs]
