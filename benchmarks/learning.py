"""What each recipe scores, and with --peer what Brax's trainer scores on the same recipe.

    python benchmarks/learning.py ant reacher --peer

Brax's trainer gets our fused env, to save time. Both policies are scored by one evaluator: the
mean deterministic return of 512 episodes, from the same starts.
"""

import argparse
import inspect
import statistics
from typing import Any

import jax
from curves import Job
from peer import brax_train, machine, ppo, use_cache

import ppo_freeze
from ppo_freeze.sim.simulation import Simulation
from ppo_freeze.training.schedule import RunSchedule


class OnKernels:
    """One env on our fused physics, for another trainer to `vmap`."""

    def __init__(self, env: Any) -> None:
        simulation = Simulation(1, physics="fused")
        self._one = simulation.run(env, 1, jax.random.PRNGKey(0)).episodes.dynamics
        self.action_size, self.unwrapped = env.action_size, self

    def reset(self, rng: jax.Array) -> Any:
        return jax.tree.map(lambda x: x[0], self._one.reset([], rng[None]))

    def step(self, state: Any, action: jax.Array) -> Any:
        own = state.replace(info={name: state.info[name] for name in self._one.state.info})
        own, action, steps = jax.tree.map(lambda x: x[None], (own, action, state.info["steps"]))
        following = jax.tree.map(lambda x: x[0], self._one.step(own, [], action, steps)[0])
        return following.replace(info=state.info | following.info)


def measure(name: str, seeds: int, peer: bool, steps: str | None, config_file: str | None) -> None:
    budget = {"num_timesteps": steps} if steps else {}
    job = Job(env=name, config=config_file, num_evals=1, run_evals=False, **budget)
    env, options, score = job.env, job.train_keywords(), job.scorer(512, seed=1000)
    options["num_timesteps"] = RunSchedule(job.config).last_step  # so that both round alike
    untrained = ppo_freeze.train(env, **options | {"num_timesteps": 0, "verbose": False})[1]

    print(f"{name}, {options['num_timesteps']:,} steps; untrained {score(untrained):.1f}")
    trainers = {"ours": lambda seed: ppo_freeze.train(env, seed=seed, verbose=False, **options)}
    if peer:
        assert options.keys() <= inspect.signature(ppo.train).parameters.keys()
        trainers["Brax"] = lambda seed: brax_train(OnKernels(env), seed=seed, **options)
    for label, train in trainers.items():
        scores = [score(train(seed)[1]) for seed in range(seeds)]
        listed = ", ".join(f"{each:.1f}" for each in scores)
        print(f"  {label}: mean {statistics.mean(scores):.1f} ({listed})", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="+")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", help="instead of the recipe's budget")
    parser.add_argument("--config", help="a TOML file of options that replace the recipe's")
    parser.add_argument("--peer", action="store_true")
    arguments = parser.parse_args()
    use_cache()
    print(machine())
    for each in arguments.envs:
        measure(each, arguments.seeds, arguments.peer, arguments.steps, arguments.config)
