"""A base that plans a chunk of actions, as a policy with memory: a queue and the place in it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppo_freeze.config import kinds
from ppo_freeze.config.options import checked
from ppo_freeze.errors import UsageError
from ppo_freeze.params.tree import Tree

NOT_CHUNKED = "`execute_steps` is for a policy that plans a chunk of several actions"


@dataclasses.dataclass(frozen=True)
class Queue:
    """Hands out the first `steps` actions of a chunk, one at a time, and then takes a new chunk."""

    steps: int
    action_size: int

    def initial_state(self) -> dict[str, np.ndarray]:
        """Returns an empty queue: the actions that are still due, end to end, and their number."""
        waiting = np.zeros((self.steps - 1) * self.action_size, np.float32)
        return {"waiting": waiting, "count": np.zeros(1, np.float32)} if waiting.size else {}

    def step(
        self, chunk: jax.Array, state: Tree, planner: tuple[Tree, Tree]
    ) -> tuple[jax.Array, Tree, Tree]:
        """Returns the action that is due, the next state, and the next state of the planner.

        Args:
            chunk: the actions that were planned from the newest observation, end to end.
            state: the queue's.
            planner: the base's own memory before and after that plan. It moves on only with a
                plan that is used.
        """
        size = self.action_size
        if not state:
            return chunk[..., :size], state, planner[1]
        is_empty = state["count"] < 0.5
        shifted = jnp.concatenate([state["waiting"], jnp.zeros_like(chunk[..., :size])], axis=-1)
        due = jnp.where(is_empty, chunk[..., : self.steps * size], shifted)
        count = jnp.where(is_empty, self.steps, state["count"]) - 1
        memory = jax.tree.map(lambda old, new: jnp.where(is_empty, new, old), *planner)
        return due[..., :size], {"waiting": due[..., size:], "count": count}, memory


def queue_for(chunk: int, execute_steps: int | None, action_size: int) -> Queue:
    """Returns the queue of a base that plans `chunk` steps. By default it uses them all."""
    if execute_steps is None:
        return Queue(chunk, action_size)
    steps = checked("execute_steps", kinds.integer(), execute_steps)
    if chunk == 1:
        raise UsageError(NOT_CHUNKED)
    if steps > chunk:
        raise UsageError(f"`execute_steps`: the policy plans {chunk} steps, not {steps}")
    return Queue(steps, action_size)


def chunks_in_words(options: Mapping[str, Any]) -> str:
    """Returns how a network with these options plans, or nothing if it acts step by step."""
    chunk = options.get("spec", {}).get("chunk", 1)
    steps = options.get("execute_steps", chunk)
    return f"the base plans {chunk} steps, and again after {steps}" if chunk > 1 else ""
