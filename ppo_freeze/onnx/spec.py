"""An imported graph as a base policy, and which observations go to which of its inputs."""

import dataclasses
import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax.typing import ArrayLike

from ppo_freeze.errors import UsageError, unknown
from ppo_freeze.onnx.graph import (
    ArrayLiteral,
    Leaf,
    NamedArrays,
    Node,
    Port,
    ScriptForm,
    Shape,
    StartFlag,
    State,
    from_literal,
    results_of,
    run,
    shape_of,
)
from ppo_freeze.onnx.operators.basic import DTYPES, Array
from ppo_freeze.params.tree import Tree


@dataclasses.dataclass(frozen=True, eq=False)
class GraphSpec:
    """The shape of an imported policy. Each field is as JSON holds it."""

    inputs: list[Port]  # the observations that the action depends on
    output: Port
    nodes: list[Node]
    literals: dict[str, ArrayLiteral]  # the constants that are part of the graph, such as shapes
    leaves: dict[str, Leaf]  # the other constants: weights and statistics
    shell: str  # the file with its policy taken out, for an export to go back into. See `shell_of`
    low: list[float] | None = None
    high: list[float] | None = None
    obs_keys: list[str] | None = None  # what it reads of a dict; None: whatever fits
    obs_key: str = "state"  # what a residual and a critic read by default
    states: list[State] = dataclasses.field(default_factory=list)  # none if feed-forward
    start_flags: list[StartFlag] = dataclasses.field(default_factory=list)  # among the `literals`
    trained_keys: list[str] | None = None  # what it read in training, if its file tells
    chunk: int = 1  # how many steps it plans at once
    script: ScriptForm | None = None  # if it came from TorchScript

    @property
    def observation_size(self) -> int:
        return math.prod(joined_shape(self.inputs))

    @property
    def action_size(self) -> int:
        return math.prod(self.output["shape"]) // self.chunk

    def as_chunked(self) -> Self:
        """Returns the spec as one that plans several steps, if its output is [steps, action].

        Rows with bounds of their own are no steps, but the parts of one action.
        """
        shape = self.output["shape"]
        if len(shape) != 2 or shape[0] == 1:
            return self
        low, high = (end and end[: shape[1]] for end in (self.low, self.high))
        if (self.low, self.high) != (low and low * shape[0], high and high * shape[0]):
            return self
        return dataclasses.replace(self, chunk=shape[0], low=low, high=high)

    def _as_one_action(self) -> Self:
        low, high = self.low and self.low * self.chunk, self.high and self.high * self.chunk
        return dataclasses.replace(self, chunk=1, low=low, high=high)

    def fitted(self, shapes: Shape | Mapping[str, Any], action_size: int) -> Self:
        """Returns the spec with its keys chosen for an env. One of other sizes raises.

        An env that takes the whole of a chunk at once shows that it is one action, such as
        [legs, joints].
        """
        if self.chunk > 1 and action_size == self.chunk * self.action_size:
            return self._as_one_action().fitted(shapes, action_size)
        wanted = joined_shape(self.inputs)
        spec = self
        if isinstance(shapes, Mapping):
            keys = self._keys_in(shapes, batched=False)
            # An MLP makes little of an image, so another key comes first.
            own = sorted(keys, key=lambda key: key != "state")
            usual = [key for key in (*own, "state") if key in shapes]
            first = min(usual, key=lambda key: key.startswith("pixels/"))
            spec = dataclasses.replace(self, obs_keys=keys, obs_key=first)
        elif _leading_axes(shapes, wanted, batched=False) is None:
            raise UsageError(
                f"it takes {'x'.join(map(str, wanted))} observations and gives {self.action_size} "
                f"actions, but the env has {'x'.join(map(str, shapes))} and {action_size}"
            )
        if action_size != self.action_size:
            raise UsageError(f"it gives {self.action_size} actions, but the env has {action_size}")
        return spec

    def joined(self, obs: ArrayLike | Mapping[str, ArrayLike]) -> jax.Array:
        """Returns a caller's array or dict of arrays as the flat rows that `act` takes."""
        if isinstance(obs, Mapping):
            shapes = {key: jnp.asarray(x).shape for key, x in obs.items()}
            parts = [jnp.asarray(obs[key]) for key in self._keys_in(shapes, batched=True)]
        else:
            parts = [jnp.asarray(obs)]
        if len(parts) not in (1, len(self.inputs)):
            parts = [self._end_to_end(parts)]
        wanted = [joined_shape(self.inputs)] if len(parts) == 1 else self._shapes
        rows = []
        for part, shape in zip(parts, wanted, strict=True):
            leading = _leading_axes(part.shape, shape, batched=True)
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

    def initial_state(self) -> dict[str, np.ndarray]:
        """Returns one env's state at the start of an episode: a flat array for each input."""
        state = {}
        for each in self.states:
            port, initial = each["input"], each["initial"]
            value = from_literal(initial) if initial else np.zeros(port["shape"])
            state[port["name"]] = value.astype(np.float32).ravel()
        return state

    def given(
        self, variables: Tree, row: Array, state: NamedArrays | None = None
    ) -> dict[str, Array]:
        """Returns the tensors that no node computes, for one flat observation and one state.

        The state is by default the initial one.
        """
        values: dict[str, Array] = {k: from_literal(x) for k, x in self.literals.items()}
        for name, leaf in self.leaves.items():
            values[name] = functools.reduce(operator.getitem, leaf["path"], variables)
        for port in self.inputs:
            size = math.prod(port["shape"])
            part, row = row[:size], row[size:]
            values[port["name"]] = part.reshape(shape_of(port)).astype(DTYPES[port["dtype"]])
        if state is None:
            state = self.initial_state()
        for each in self.states:
            port = each["input"]
            part = state[port["name"]].reshape(port["shape"])
            values[port["name"]] = part.astype(DTYPES[port["dtype"]])
        return values

    def act(self, variables: Tree, rows: jax.Array) -> jax.Array:
        """Returns a feed-forward graph's actions for flat observations with any leading axes."""
        if self.states:
            raise UsageError("the policy is recurrent, so it needs its state: call `step`")
        return self.step(variables, rows, {})[0]

    def step(
        self, variables: Tree, rows: jax.Array, state: NamedArrays
    ) -> tuple[jax.Array, dict[str, jax.Array]]:
        """Returns the actions and the next state, with the leading axes that all inputs share.

        A chunk's actions lie end to end.

        The graph sees a batch of one, as most were exported with. Under `vmap`, each of its
        layers is still one matrix product for the whole batch.
        """
        outputs = {each["input"]["name"]: each["output"] for each in self.states}

        def one(row: jax.Array, state: NamedArrays) -> tuple[Any, dict[str, Any]]:
            values = run(self.nodes, self.given(variables, row, state))
            return values[self.output["name"]], {name: values[x] for name, x in outputs.items()}

        flat = {name: state[name].reshape(-1, state[name].shape[-1]) for name in outputs}
        actions, after = jax.vmap(one)(rows.reshape(-1, self.observation_size), flat)
        after = {name: x.reshape(state[name].shape).astype("float32") for name, x in after.items()}
        return actions.reshape(*rows.shape[:-1], self.chunk * self.action_size), after

    def input_statistics(self, variables: Tree) -> tuple[np.ndarray, np.ndarray] | None:
        """Returns the mean and deviation that the first nodes standardize the one input by."""
        if len(self.inputs) > 1:
            return None
        zero = self.given(variables, np.zeros(self.observation_size, np.float32))
        one = self.given(variables, np.ones(self.observation_size, np.float32))
        name = self.inputs[0]["name"]
        for node in self.nodes:
            affine = node["op"] in ("Add", "Sub", "Mul", "Div") and node["inputs"][0] == name
            if affine and node["inputs"][1] in (*self.literals, *self.leaves):
                zero |= results_of(node, zero)
                one |= results_of(node, one)
                name = node["outputs"][0]
        offset = np.ravel(zero[name])
        slope = np.ravel(one[name] - zero[name])
        if slope.size != self.observation_size or not slope.all():
            return None
        return -offset / slope, 1 / np.abs(slope)

    def _keys_in(self, shapes: Mapping[str, Shape], batched: bool) -> list[str]:
        """Returns the keys that were chosen, or else those of its training, or any that fit."""
        trained = self.trained_keys or []
        known = not self.obs_keys and trained and set(trained) <= shapes.keys()
        if known and _are_fed_by(self.inputs, [shapes[key] for key in trained], batched):
            return trained
        return _matching_keys(self.inputs, shapes, self.obs_keys, batched)

    def _end_to_end(self, parts: list[jax.Array]) -> jax.Array:
        leading = _shared_axes([part.shape for part in parts], self.observation_size, batched=True)
        rows = [jax.lax.collapse(part, len(leading or ())) for part in parts]
        return jnp.concatenate(rows, axis=-1)

    @property
    def _shapes(self) -> list[tuple[int, ...]]:
        return [tuple(port["shape"]) for port in self.inputs]


def _leading_axes(shape: Shape, wanted: Sequence[int], batched: bool) -> Shape | None:
    """Returns the axes in front of an array of shape `wanted`, or None if `shape` doesn't fit.

    A flat array of the same size fits too. An image with its axes in another order does not.
    Only a `batched` array may have leading axes. One that isn't also fits a flat `wanted`.
    """
    size = math.prod(wanted)
    if not batched:
        ours, theirs = _squeezed(wanted), _squeezed(shape)
        either_is_flat = min(len(ours), len(theirs)) == 1
        fits = ours == theirs or (either_is_flat and math.prod(shape) == size)
        return () if fits else None
    for form in (tuple(wanted) or (1,), _squeezed(wanted) or (1,), (size,)):
        if shape[-len(form) :] == form:
            return shape[: -len(form)]
    return None


def _squeezed(shape: Sequence[int]) -> Shape:
    return tuple(n for n in shape if n != 1)


def joined_shape(ports: Sequence[Port]) -> Shape:
    """Returns the shape of one array for all the inputs. Several lie in it end to end."""
    if len(ports) == 1:
        return tuple(ports[0]["shape"]) or (1,)
    return (sum(math.prod(port["shape"]) for port in ports),)


def _shared_axes(shapes: Sequence[Shape], size: int, batched: bool) -> Shape | None:
    """Returns the leading axes of arrays whose other axes hold `size` entries in all, or None."""
    most = min(map(len, shapes)) if batched else 0
    for rank in reversed(range(most + 1)):
        leading = {shape[:rank] for shape in shapes}
        if len(leading) == 1 and sum(math.prod(shape[rank:]) for shape in shapes) == size:
            return leading.pop()
    return None


def _are_fed_by(ports: Sequence[Port], shapes: Sequence[Shape], batched: bool) -> bool:
    """Returns whether arrays fit the inputs: one for each, or else all of them end to end."""
    if len(shapes) == 1:
        return _leading_axes(shapes[0], joined_shape(ports), batched) is not None
    if len(shapes) != len(ports):
        return _shared_axes(shapes, math.prod(joined_shape(ports)), batched) is not None
    pairs = zip(shapes, ports, strict=True)
    return all(_leading_axes(shape, port["shape"], batched) is not None for shape, port in pairs)


def _matching_keys(
    ports: Sequence[Port], shapes: Mapping[str, Shape], chosen: Sequence[str] | None, batched: bool
) -> list[str]:
    """Returns a key of `shapes` for each input, or keys that hold them all end to end."""
    takes = ", ".join(f"{port['name']} {tuple(port['shape'])}" for port in ports)
    has = ", ".join(f"{key} {shape}" for key, shape in shapes.items())
    if chosen:
        for key in chosen:
            if key not in shapes:
                raise UsageError(unknown("observation", key, shapes))
        if not _are_fed_by(ports, [shapes[key] for key in chosen], batched):
            raise UsageError(
                f"the policy reads {takes} from {'+'.join(chosen)}, but is given {has}"
            )
        return list(chosen)
    options = _candidate_keys(ports, shapes, batched)
    if not all(options):
        message = f"the policy takes {takes}, but the observations are {has}"
        if len(shapes) > len(ports):
            message += ".\n  If it reads several end to end, give `assume` policy_obs_key=KEY+KEY"
        raise UsageError(message)
    keys = ["state" if "state" in each else each[0] for each in options]
    clear = all(len(each) == 1 or "state" in each for each in options)
    if not clear or len(set(keys)) < len(keys):
        raise UsageError(
            f"the policy takes {takes}, which the observations fit in several ways: {has}.\n"
            f"  Choose with `assume` policy_obs_key={'+'.join(['KEY'] * len(keys))}"
        )
    return keys


def _candidate_keys(
    ports: Sequence[Port], shapes: Mapping[str, Shape], batched: bool
) -> list[list[str]]:
    """Returns the keys that each input could read, or else one list of those that fit them all."""

    def fitting(wanted: Sequence[int]) -> list[str]:
        return [k for k, x in shapes.items() if _leading_axes(x, wanted, batched) is not None]

    options = []
    for port in ports:
        keys = fitting(port["shape"])
        options.append([port["name"]] if port["name"] in keys else keys)
    for _ in ports:  # a key that one input must have is no option for the others
        taken = [keys[0] for keys in options if len(keys) == 1]
        for keys in options:
            if len(keys) > 1:
                keys[:] = [key for key in keys if key not in taken]
    if all(options) and len(set().union(*options)) >= len(ports):
        return options
    return [fitting(joined_shape(ports))]
