"""How far a kernel's env step is from XLA's.

Random actions visit the states, long enough to fall and touch things, and each body's position is
compared. For scale, XLA is also compared with itself when the state is off in its last bit.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.results import Row
from ppo_freeze.sim.batched import Vectorized
from ppo_freeze.sim.dynamics import Dynamics
from ppo_freeze.sim.fused.check import with_fields
from ppo_freeze.sim.simulation import Simulation

MEDIAN, WORST = 1e-5, 1e-3


class WithPositions:
    """Puts the bodies' positions among the metrics, so that a lean state keeps them."""

    def __init__(self, env: Any) -> None:
        self.env, self.action_size = env, env.action_size

    def reset(self, rng: jax.Array) -> Any:
        return self._noted(self.env.reset(rng))

    def step(self, state: Any, action: jax.Array) -> Any:
        return self._noted(self.env.step(state, action))

    def _noted(self, state: Any) -> Any:
        data = state.data if hasattr(state, "data") else state.pipeline_state
        positions = data.xpos if hasattr(data, "xpos") else data.x.pos
        return state.replace(metrics={**state.metrics, "positions": positions})


def gap_between(one: Any, other: Any) -> np.ndarray:
    """For each env, the largest difference in a body's position."""
    return np.abs(one.metrics["positions"] - other.metrics["positions"]).max(axis=(1, 2))


def random_gears(system: Any, rng: jax.Array) -> tuple[Any, Any]:
    def draw(key: jax.Array) -> jax.Array:
        gear = system.actuator.gear
        return gear * jax.random.uniform(key, gear.shape, minval=0.5, maxval=1.5)

    in_axes = jax.tree.map(lambda _: None, system).tree_replace({"actuator.gear": 0})
    return system.tree_replace({"actuator.gear": jax.vmap(draw)(rng)}), in_axes


def step_on_xla(plain: Vectorized, size: int) -> Callable[..., Any]:
    """Returns the plain env's step, from a state of the kernel's."""
    dynamics = Dynamics(plain, size)

    def step(state: Any, *args: Any) -> Any:
        blank = jax.tree.map(jnp.zeros_like, dynamics.state)
        return dynamics.step(with_fields(blank, state), *args)

    return step


def differences(
    env: Any, randomization_fn: Callable[..., Any] | None = None, size: int = 16, steps: int = 60
) -> np.ndarray:
    """For each visited state, the largest difference in a link's position after one step.

    The first row is the kernel's from XLA, and the second that of XLA from a nudged state.
    """
    key = jax.random.PRNGKey(0)
    env = WithPositions(env)
    fused = Simulation(steps, 1, "fused", randomization_fn).run(env, size, key).episodes.dynamics
    plain = Vectorized(env, randomization_fn, jax.random.split(key, size))
    quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
    step_fused, step_plain = quick_jit(fused.step), jax.jit(step_on_xla(plain, size))
    state, found = quick_jit(fused.reset)(plain.models, jax.random.split(key, size)), []
    rng = np.random.default_rng(0)

    def nudged(x: Any) -> np.ndarray:
        toward = np.float32(2) * x * rng.integers(2, size=x.shape, dtype=np.int8)
        return np.nextafter(x, toward) if x.dtype.kind == "f" else x

    for action in np.random.default_rng(0).uniform(-1, 1, (steps, size, env.action_size)):
        args = plain.models, action.astype(np.float32), np.zeros(size, np.float32)
        field = "data" if hasattr(state, "data") else "pipeline_state"
        near = state.replace(**{field: jax.tree.map(nudged, getattr(state, field))})
        theirs, from_near = (step_plain(each, *args)[0] for each in (state, near))
        state = step_fused(state, *args)[0]
        found.append([gap_between(other, theirs) for other in (state, from_near)])
    return np.concatenate(found, axis=1)


def figures(env: Any) -> Row:
    """MJX's solver stops early, so there the rarest hundredth of the states may be further off."""
    found, own = differences(env)
    gaps = {
        "median": float(np.median(found)),
        "p99": float(np.quantile(found, 0.99)),
        "worst": float(found.max()),
        "own_worst": float(own.max()),
    }
    rare = gaps["p99" if hasattr(env, "mj_model") else "worst"]
    if gaps["median"] <= MEDIAN and rare <= WORST:
        return gaps
    return gaps | {"failed": "the kernel differs from XLA"}
