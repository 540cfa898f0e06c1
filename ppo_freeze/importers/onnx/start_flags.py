"""Inputs that tell a recurrent graph of an episode's start, such as `episode_starts` or `masks`.

Such a flag only clears the state. We clear the state ourselves, so the flag becomes a constant that
says that the episode goes on, and it is no part of the observation.
"""

import dataclasses
import math
import re

import jax
import numpy as np

from ppo_freeze.errors import UsageError
from ppo_freeze.networks.graph.elementwise import DTYPES
from ppo_freeze.networks.graph.inputs import Port, StartFlag
from ppo_freeze.networks.graph.program import as_literal
from ppo_freeze.onnx.spec import GraphSpec
from ppo_freeze.params.tree import Tree

_USUAL_NAMES = r"episode_?starts?|is_(first|init)|first|resets?|dones?"
_SPREADS = np.array([[0.01], [0.1], [1.0]])  # small ones too, so that not all results saturate


def without_start_flags(spec: GraphSpec, variables: Tree) -> GraphSpec:
    """Returns the graph with such inputs set aside. They are told by what they do."""
    if not spec.states:
        return spec
    for port in spec.inputs:
        if math.prod(port["shape"]) != 1 or len(spec.inputs) == 1:
            continue
        at_start = _value_at_start(spec, variables, port)
        if at_start is not None:
            spec = _set_aside(spec, StartFlag(input=port, at_start=at_start))
        elif re.fullmatch(_USUAL_NAMES, port["name"].lower()):
            raise UsageError(
                f"its input {port['name']} seems to mark an episode's start, but it does not "
                "just set the state to zero. Export the policy without it"
            )
    return spec


def _value_at_start(spec: GraphSpec, variables: Tree, port: Port) -> int | None:
    """Returns the input's value, 0 or 1, that does just what a state of zeros does, if one does."""
    generator, step = np.random.default_rng(0), jax.jit(spec.step)
    rows = _SPREADS * generator.standard_normal((len(_SPREADS), spec.observation_size))
    column = sum(math.prod(x["shape"]) for x in spec.inputs[: spec.inputs.index(port)])
    sizes = {name: x.size for name, x in spec.initial_state().items()}
    states = {k: _SPREADS * generator.standard_normal((len(_SPREADS), n)) for k, n in sizes.items()}
    zeros = jax.tree.map(np.zeros_like, states)

    def results(flag: int, state: dict[str, np.ndarray]) -> np.ndarray:
        flagged = np.where(np.arange(spec.observation_size) == column, flag, rows)
        return np.hstack(jax.tree.leaves(step(variables, flagged, state)))

    for at_start in (1, 0):
        fresh = results(1 - at_start, zeros)
        clears = np.allclose(results(at_start, states), fresh, atol=1e-6)
        remembers = not np.allclose(results(1 - at_start, states), fresh, atol=1e-6)
        if clears and remembers:
            return at_start
    return None


def _set_aside(spec: GraphSpec, flag: StartFlag) -> GraphSpec:
    port = flag["input"]
    shape = [1] * port["batched"] + port["shape"]
    going_on = np.full(shape, 1 - flag["at_start"], DTYPES[port["dtype"]])
    return dataclasses.replace(
        spec,
        inputs=[each for each in spec.inputs if each != port],
        literals=spec.literals | {port["name"]: as_literal(going_on)},
        start_flags=[*spec.start_flags, flag],
    )
