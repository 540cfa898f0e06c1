"""A policy together with its weights, for a user to call."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ppo_freeze.config.policy_source import PolicySource
from ppo_freeze.errors import UsageError, unknown
from ppo_freeze.networks.policy import Policy
from ppo_freeze.networks.reading import leading_axes
from ppo_freeze.params.tree import Tree


class BoundPolicy:
    """From raw observations, with any leading axes, to actions.

    `policy(obs)` gives the actions of a policy with no memory. `initial_state` and `step` work for
    any policy.
    """

    source: PolicySource  # if `load_policy` made it: how other functions take it up

    def __init__(
        self,
        policy: Policy,
        normalizer: Any,
        variables: Tree,
        obs_shapes: Any,
        arrange: Callable[[Any], Any] = lambda obs: obs,
        deterministic: bool = True,
    ) -> None:
        """`arrange` turns a caller's observations into those that the network takes."""
        self._policy, self.obs_shapes, self._arrange = policy, obs_shapes, arrange
        self.distribution = policy.distribution
        self._deterministic = deterministic
        self._act = jax.jit(lambda *inputs: policy.act(normalizer, variables, *inputs))

    def __call__(self, obs: Any, key: jax.Array | None = None) -> jax.Array:
        if self._policy.has_memory:
            raise UsageError(
                "this policy has a memory. Begin each episode with state = policy.initial_state(), "
                "then call action, state = policy.step(obs, state)"
            )
        return self.step(obs, (), key)[0]

    def initial_state(self, batch_shape: int | Sequence[int] = ()) -> Any:
        """Returns the state at the start of an episode, for a batch of this shape."""
        shape = (batch_shape,) if isinstance(batch_shape, int) else tuple(batch_shape)
        return self._policy.initial_state(shape)

    def step(self, obs: Any, state: Any, key: jax.Array | None = None) -> tuple[jax.Array, Any]:
        """Returns the actions and the next state. A policy that samples needs a random `key`."""
        if key is None and not self._deterministic:
            raise UsageError("this policy samples, so it needs step(obs, state, key)")
        try:
            return self._step(self._arrange(obs), state, None if self._deterministic else key)
        except KeyError as error:
            raise UsageError(unknown("observation", error.args[0], obs)) from None

    def _step(self, obs: Any, state: Any, key: jax.Array | None) -> tuple[jax.Array, Any]:
        if not self._policy.has_memory:
            return self._act(obs, (), key)[0], state
        leading = leading_axes(obs, self.obs_shapes)
        rows = jax.tree.map(
            lambda x: jnp.reshape(x, (math.prod(leading), *jnp.shape(x)[len(leading) :])),
            (obs, self._broadcast(state, leading)),
        )
        return jax.tree.map(lambda x: x.reshape(*leading, *x.shape[1:]), self._act(*rows, key))

    def _broadcast(self, state: Any, leading: tuple[int, ...]) -> Any:
        """Returns a state for each observation. One env's stands for all."""
        wanted = self.initial_state(leading)
        try:
            return jax.tree.map(lambda like, x: jnp.broadcast_to(x, like.shape), wanted, state)
        except (TypeError, ValueError):
            raise UsageError(
                f"these observations need the state that initial_state({leading}) gives, of shapes "
                f"{jax.tree.map(jnp.shape, wanted)}, but got {jax.tree.map(jnp.shape, state)}"
            ) from None


def recurrent_inference_fn(policy: Policy, obs_shapes: Any) -> Callable[..., BoundPolicy]:
    """Returns a `make_policy` like Brax's, whose policies have `initial_state` and `step`."""

    def make_policy(params: Any, deterministic: bool = False) -> BoundPolicy:
        return BoundPolicy(policy, params[0], params[1], obs_shapes, deterministic=deterministic)

    return make_policy
