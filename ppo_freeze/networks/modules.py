"""The parts of our own networks: flax modules, the specs of their shapes, and their options."""

import dataclasses
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from brax.training.agents.ppo.networks import PPONetworks
from brax.training.distribution import ParametricDistribution
from brax.training.networks import ACTIVATION
from flax import linen as nn
from flax import struct

from ppo_freeze.config import kinds
from ppo_freeze.config.options import checked
from ppo_freeze.errors import UsageError, unknown
from ppo_freeze.networks.chunks import Queue
from ppo_freeze.networks.normalizer import clipping_std
from ppo_freeze.networks.observations import Preprocess, Statistics
from ppo_freeze.networks.policy import Apply, with_applies
from ppo_freeze.networks.units import Units
from ppo_freeze.onnx.spec import GraphSpec
from ppo_freeze.params.tree import CONSTANTS, Tree, leaves_of

NEW_INPUTS = "NewInputs_0"
_LARGEST_INPUT = 1e3  # of a residual, for what no normalizer has brought within a few deviations


@dataclasses.dataclass(frozen=True)
class BaseSpec:
    """The shape of a base policy."""

    observation_size: int
    action_size: int
    encoder_sizes: tuple[int, ...]
    activation: str = "swish"
    squash: str = "tanh"  # or "softsign" or "none": how the last layer is brought within bounds
    # Each action's bounds, or None for none. A squashed action spans them.
    low: tuple[float, ...] | None = None
    high: tuple[float, ...] | None = None
    obs_key: str = "state"  # which entry it reads, when observations are a dict
    clipped_except: tuple[int, ...] | None = None  # see `ClippedExcept`
    chunk: int = 1  # how many steps it plans at once
    center: tuple[float, ...] | None = None  # these two are a clone's `Units`
    units: tuple[float, ...] | None = None


@dataclasses.dataclass(frozen=True)
class FunctionSpec:
    """What a checkpoint keeps of a function as a base: enough to ask for it, and to check it."""

    function: str  # its name
    action_size: int
    sample: list[float]  # its action for one fixed observation
    obs_key: str = "state"  # what a residual and a critic read by default
    low: None = None  # it has no bounds
    high: None = None
    chunk: int = 1


Spec = BaseSpec | GraphSpec
_LEFT_OUT = {"clipped_except": None, "chunk": 1, "center": None, "units": None, "script": None}


def spec_of(fields: Mapping[str, Any]) -> Spec:
    """Returns either kind of base, from its fields as JSON holds them."""
    if "nodes" in fields:
        return GraphSpec(**fields)
    frozen: dict[str, Any] = {k: tuple(x) if isinstance(x, list) else x for k, x in fields.items()}
    return BaseSpec(**frozen)


def fields_of_spec(spec: Spec | FunctionSpec) -> dict[str, Any]:
    """Returns what a checkpoint holds of a base. It doesn't speak of what the base lacks."""
    fields = dataclasses.asdict(spec)
    for name, absent in _LEFT_OUT.items():
        if name in fields and fields[name] == absent:
            del fields[name]
    return fields


@dataclasses.dataclass(frozen=True)
class MemorySpec:
    cell: str  # "lstm" or "gru"
    size: int

    def initial_state(self) -> Tree:
        """Returns a GRU's hidden state, or an LSTM's cell and hidden states."""
        zeros = np.zeros(self.size, np.float32)
        return (zeros, zeros) if self.cell == "lstm" else zeros


def memory_spec(cell: str, size: int) -> MemorySpec:
    """Returns the options `memory` and `memory_size`, checked."""
    cell = checked("memory", kinds.choice("lstm", "gru"), cell)
    return MemorySpec(cell, checked("memory_size", kinds.integer(1, 2**16), size))


def stateless(networks: PPONetworks) -> PPONetworks:
    """Returns the networks, made to work on a copy of their variables' containers.

    An nnx module writes statistics and counts into the variables that it is merged from.
    """
    if "flax.nnx" not in sys.modules:
        return networks

    def apply(inner: Apply, statistics: Statistics, variables: Tree, *inputs: Tree) -> Any:
        leaves = [x.value if x.is_weight else jnp.asarray(x.value) for x in leaves_of(variables)]
        copy = jax.tree.unflatten(jax.tree.structure(variables), leaves)
        return inner(statistics, copy, *inputs)

    return with_applies(networks, apply)


class Encoder(nn.Module):
    """Raw observations to features, through the statistics that it was trained with."""

    spec: BaseSpec

    @nn.compact
    def __call__(self, obs: jax.Array) -> jax.Array:
        mean = self.variable(CONSTANTS, "mean", jnp.zeros, obs.shape[-1]).value
        std = self.variable(CONSTANTS, "std", jnp.ones, obs.shape[-1]).value
        if self.spec.clipped_except is not None:
            std = clipping_std(obs, mean, std, self.spec.clipped_except)
        x = (obs - mean) / std
        for size in self.spec.encoder_sizes:
            x = ACTIVATION[self.spec.activation](nn.Dense(size)(x))
        return x


class BCModel(nn.Module):
    """Features to an action, or to a chunk of them, end to end."""

    spec: BaseSpec

    @nn.compact
    def __call__(self, features: jax.Array) -> jax.Array:
        spec = self.spec
        x = nn.Dense(spec.chunk * spec.action_size)(features)
        if spec.units:
            head = Units.of_spec(vars(spec)).of_head(spec.squash, spec.chunk)
            x = jnp.asarray(head.center, x.dtype) + jnp.asarray(head.size, x.dtype) * x
        if spec.squash == "none":
            return x
        low, high = (jnp.array(np.tile(end or (), spec.chunk)) for end in (spec.low, spec.high))
        squashed = jnp.tanh(x) if spec.squash == "tanh" else nn.soft_sign(x)
        return (high + low) / 2 + (high - low) / 2 * squashed


class Memory(nn.Module):
    """One step of an LSTM or a GRU. Its input is passed on beside its output."""

    spec: MemorySpec

    @nn.compact
    def __call__(self, x: jax.Array, state: Tree) -> tuple[jax.Array, Tree]:
        cell = nn.OptimizedLSTMCell if self.spec.cell == "lstm" else nn.GRUCell
        state, output = cell(self.spec.size, name=self.spec.cell)(state, x)
        return jnp.concatenate([x, output], axis=-1), state


class ResidualPolicy(nn.Module):
    """The base's action with a correction that is zero at first, and the noise to explore with.

    Its constants say how it acts. `scale` multiplies the correction, which then stays within
    `bound`. The base's action is first clipped to `low` and `high`, or no correction and no noise
    could bring one that is far outside back. `center`, `unit` and `share` are the base's `Units`.
    Each but `scale` is off if it is absent.
    """

    sizes: Sequence[int]
    activation: str
    constants: Mapping[str, np.ndarray]  # those of a new residual
    init_noise_std: np.ndarray
    memory: MemorySpec | None

    @nn.compact
    def __call__(
        self, obs: jax.Array, base_action: jax.Array, state: Tree
    ) -> tuple[jax.Array, jax.Array, Tree]:
        if self.is_initializing():
            for name, value in self.constants.items():
                self.put_variable(CONSTANTS, name, jnp.asarray(value, jnp.float32))
        constants = self.variables[CONSTANTS]
        if "low" in constants:
            base_action = jnp.clip(base_action, constants["low"], constants["high"])
        seen = base_action
        if "unit" in constants:
            seen = (base_action - constants["center"]) / constants["unit"]
        x = jnp.concatenate([obs, seen], axis=-1)
        if "bound" in constants:
            x = jnp.clip(jnp.where(jnp.isnan(x), 0, x), -_LARGEST_INPUT, _LARGEST_INPUT)
        if self.memory:
            x, state = Memory(self.memory)(x, state)
        for size in self.sizes:
            x = ACTIVATION[self.activation](nn.Dense(size)(x))
        residual = nn.Dense(base_action.shape[-1], kernel_init=nn.initializers.zeros)(x)
        residual *= constants["scale"]
        if "bound" in constants:  # not a clip, beyond which it would have no gradient
            residual = constants["bound"] * jnp.tanh(residual / constants["bound"])
        if "share" in constants:
            residual *= constants["share"]
        return base_action + residual, Noise(self.init_noise_std)(base_action), state


class Noise(nn.Module):
    """A learned standard deviation for each action, the same in every state."""

    initial: float | np.ndarray  # one for all, or one for each

    @nn.compact
    def __call__(self, action: jax.Array) -> jax.Array:
        init = nn.initializers.constant(jnp.log(self.initial))
        log_std = self.param("log_std", init, action.shape[-1:])
        return jnp.broadcast_to(jnp.exp(log_std), action.shape)


class BasePolicy(nn.Module):
    """`Encoder_0` and `BCModel_0`: raw observations to a flat chunk. Cloning trains this."""

    spec: Spec

    @nn.compact
    def __call__(self, raw: jax.Array) -> jax.Array:
        return _base_action(self, self.spec, raw, {})[0]


class Actor(nn.Module):
    """A base as a stochastic policy: with `ResidualPolicy_0`, or else with only `Noise_0`."""

    spec: Spec | FunctionSpec
    residual_sizes: Sequence[int] | None
    activation: str
    residual_constants: Mapping[str, np.ndarray]
    init_noise_std: np.ndarray
    memory: MemorySpec | None  # of the residual
    queue: Queue
    columns: Sequence[int] | None  # the base's entries of a wider input; None: the first

    @nn.nowrap
    def initial_state(self) -> dict[str, Any]:
        """Returns one env's state, in which a part with no memory is empty."""
        base = self.spec.initial_state() if isinstance(self.spec, GraphSpec) else {}
        residual = self.memory.initial_state() if self.memory else {}
        return {"base": base, "queue": self.queue.initial_state(), "residual": residual}

    @nn.compact
    def __call__(self, raw: jax.Array, normalized: jax.Array, state: Tree) -> tuple[Tree, Tree]:
        """Returns the actions' mean and deviation, and the next state."""
        action, base = _base_action(self, self.spec, self._own(raw, normalized), state["base"])
        queue = state["queue"]
        if self.spec.chunk > 1:
            action, queue, base = self.queue.step(action, queue, (state["base"], base))
        state = {**state, "base": base, "queue": queue}
        if self.residual_sizes is None:
            return (action, Noise(self.init_noise_std)(action)), state
        action, std, memory = ResidualPolicy(
            self.residual_sizes,
            self.activation,
            self.residual_constants,
            self.init_noise_std,
            self.memory,
        )(normalized, action, state["residual"])
        return (action, std), {**state, "residual": memory}

    @nn.nowrap
    def _own(self, raw: jax.Array, normalized: jax.Array) -> jax.Array:
        """Returns the base's input, without the entries that the observation has gained.

        If no residual reads those, a layer that starts at zero adds them to that input.
        """
        if isinstance(self.spec, FunctionSpec) or raw.shape[-1] == self.spec.observation_size:
            return raw
        size = self.spec.observation_size
        columns = np.array(self.columns or range(size))
        own = _entries(raw, columns)
        if self.residual_sizes is not None:
            return own
        gained = _entries(normalized, np.delete(np.arange(normalized.shape[-1]), columns))
        layer = nn.Dense(size, use_bias=False, kernel_init=nn.initializers.zeros, name=NEW_INPUTS)
        return own + layer(gained)


def _entries(x: jax.Array, columns: np.ndarray) -> jax.Array:
    """Returns `x[..., columns]`, as a slice where it is one."""
    if (np.diff(columns) == 1).all():
        return x[..., columns[0] : columns[-1] + 1]
    return x[..., columns]


def _base_action(
    parent: nn.Module, spec: Spec | FunctionSpec, raw: jax.Array, state: Tree
) -> tuple[jax.Array, Tree]:
    """Returns the base's flat chunk and next state. Its modules become children of `parent`."""
    if isinstance(spec, FunctionSpec):  # the caller has applied it, since it reads all the keys
        return raw, state
    if isinstance(spec, BaseSpec):
        return BCModel(spec)(Encoder(spec)(raw)), state
    if parent.is_initializing():
        for collection, modules in spec.blank_variables().items():
            for name, leaves in modules.items():
                parent.put_variable(collection, name, leaves)
    return spec.step(parent.variables, raw, state)


@struct.dataclass
class BuiltInNetworks(PPONetworks):
    """Brax's three parts, and the name and options of the factory that makes them again."""

    kind: str = struct.field(pytree_node=False)
    options: dict[str, Any] = struct.field(pytree_node=False)
    # The policy, its distribution and its preprocessor as that factory had them.
    as_made: tuple[Any, ParametricDistribution, Preprocess] = struct.field(pytree_node=False)
    pretrained: bool = struct.field(pytree_node=False, default=False)  # whether it has a base
    bound_given: bool = struct.field(pytree_node=False, default=False)  # of its residual


def checked_sizes(policy: Sequence[int], value: Sequence[int]) -> dict[str, Any]:
    """Returns the two lists of hidden layers, under their options' names."""
    given = {"policy_hidden_layer_sizes": policy, "value_hidden_layer_sizes": value}
    return {name: checked(name, kinds.listed(kinds.integer()), x) for name, x in given.items()}


def activation_name(activation: str | Callable[..., Any]) -> str:
    """Returns one name for an activation of Brax's table, given by name or as the function."""
    function = ACTIVATION.get(activation) if isinstance(activation, str) else activation
    for name, known in reversed(ACTIVATION.items()):  # so that silu is called swish
        if known is function:
            return name
    label = getattr(activation, "__name__", str(activation))
    raise UsageError(f"`activation`: {unknown('activation', label, ACTIVATION)}")
