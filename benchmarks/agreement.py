"""How far fused physics is from XLA's after one env step, for each of Brax's envs.

    python benchmarks/agreement.py [ENV ...]

Random actions visit the states, long enough to fall and touch things. Each link's position is
compared. Exits with 1 unless the median is within 1e-5 and the worst within 1e-3.
"""

import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import ppo_freeze
from ppo_freeze.sim.simulation import Simulation

MEDIAN, WORST = 1e-5, 1e-3


def random_gears(system: Any, rng: jax.Array) -> tuple[Any, Any]:
    def draw(key: jax.Array) -> jax.Array:
        gear = system.actuator.gear
        return gear * jax.random.uniform(key, gear.shape, minval=0.5, maxval=1.5)

    in_axes = jax.tree.map(lambda _: None, system).tree_replace({"actuator.gear": 0})
    return system.tree_replace({"actuator.gear": jax.vmap(draw)(rng)}), in_axes


def differences(
    env: Any, randomization_fn: Callable[..., Any] | None = None, size: int = 16, steps: int = 60
) -> np.ndarray:
    """For each visited state, the largest difference in a link's position after one step."""
    key = jax.random.PRNGKey(0)
    fused, plain = (
        Simulation(steps, 1, physics, randomization_fn).run(env, size, key).episodes
        for physics in ("on", "off")
    )
    step_fused, step_plain = (jax.jit(each.step) for each in (fused, plain))
    fleet, found = jax.jit(fused.start)(fused.env.models, key), []
    for action in np.random.default_rng(0).uniform(-1, 1, (steps, size, env.action_size)):
        theirs, (fleet, _) = step_plain(fleet, action)[0], step_fused(fleet, action)
        positions = [each.state.pipeline_state.x.pos for each in (fleet, theirs)]
        found.append(np.abs(np.subtract(*positions)).max(axis=(1, 2)))
    return np.concatenate(found)


def main(names: list[str]) -> int:
    from brax import envs

    cases = [
        (name, backend, None)
        for name in names or sorted(envs._envs.keys() - {"fast"})  # which has no physics
        for backend in ("positional", "spring")
    ]
    failed = False
    for name, backend, randomize in [*cases, (*cases[0][:2], random_gears), (*cases[1][:2], random_gears)]:
        label = f"{name}, {backend}{', random gears' if randomize else ''}"
        try:
            env = ppo_freeze.load_env(name, backend)
        except ValueError as error:
            print(f"{label}: Brax doesn't run it: {error}")
            continue
        found = differences(env, randomize)
        agrees = np.median(found) <= MEDIAN and found.max() <= WORST
        failed |= not agrees
        verdict = "" if agrees else f"  DIFFERS, in {np.sum(~(found <= WORST))} of {len(found)}"
        print(f"{label}: median {np.median(found):.1e}, worst {found.max():.1e}{verdict}", flush=True)
        jax.clear_caches()
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
