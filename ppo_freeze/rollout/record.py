"""Recording a policy's episodes as demonstrations."""

from typing import Any

import jax
import numpy as np
from brax.training.agents.ppo.networks import PPONetworks

from ppo_freeze.errors import RunError
from ppo_freeze.networks.observations import Statistics
from ppo_freeze.networks.policy import Policy
from ppo_freeze.networks.residual import units_of
from ppo_freeze.params.tree import Tree
from ppo_freeze.sim.episodes import EnvState, Episodes


def record(
    episodes: Episodes,
    networks: PPONetworks,
    statistics: Statistics,
    policy: Tree,
    key: jax.Array,
    noise: float,
) -> dict[str, np.ndarray]:
    """Returns one episode for each env, one after the other, with a row a step.

    The env gets the deterministic action plus Gaussian `noise`, and the row holds the action
    without it: a clone then also sees how the policy recovers from mistakes. An episode
    that breaks is left out.
    """

    actor = Policy.of(networks)
    deviation = noise * units_of(actor.distribution).shares.astype(np.float32)

    def step(carry: tuple[EnvState, Any], key: jax.Array) -> tuple[Any, Any]:
        envs, state = carry
        obs = envs.state.obs
        action, state = actor.act(statistics, policy, obs, state)
        shaken = action + deviation * jax.random.normal(key, action.shape)
        envs, outcome = episodes.step(envs, shaken)
        return (envs, state), (obs, action, outcome._replace(totals={}))

    @jax.jit
    def run(models: Any, keys: jax.Array) -> Any:
        first = episodes.start(models, keys[0]), actor.initial_state((episodes.size,))
        return jax.lax.scan(step, first, keys[1:])[1]

    assert episodes.episode_length
    keys = jax.random.split(key, 1 + -(-episodes.episode_length // episodes.action_repeat))
    steps = run(episodes.env.models, keys)
    obs, actions, outcome = jax.tree.map(lambda x: np.asarray(x).swapaxes(0, 1), steps)
    kept = np.cumsum(outcome.ended, axis=1) == outcome.ended
    broken = (kept & outcome.broken).any(axis=1)
    if broken.all():
        raise RunError(f"all {len(broken)} episodes ended in a NaN or an infinity")
    kept &= ~broken[:, None]  # the steps before a NaN are suspect too
    timeouts = outcome.out_of_time | outcome.cut
    columns = {
        **{
            jax.tree_util.keystr(path, simple=True, separator="/"): x
            for path, x in jax.tree.leaves_with_path({"observations": obs})
        },
        "actions": actions,
        "rewards": outcome.reward,
        **({"success": outcome.success > 0} if episodes.success else {}),
        "terminals": outcome.ended & ~timeouts,
        "timeouts": timeouts,
        "episode": np.indices(kept.shape, np.int32)[0],
    }
    return {name: column[kept] for name, column in columns.items()}
