"""What freezing saves: an update with `freeze`, against `optax.set_to_zero` behind a global clip.

    python benchmarks/freezing.py

The encoder has four layers of 1,024, the head two of 128, and a minibatch 1,024 rows. Both sides
run the encoder forward, which in `train` only the rollout does.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import optax
from brax.training.networks import MLP
from peer import machine

import ppo_freeze

ENCODER, HEAD = MLP([1024] * 4, activate_final=True), MLP([128, 128, 8])


def loss(params: Any, obs: jax.Array) -> jax.Array:
    return (HEAD.apply(params["Head_0"], ENCODER.apply(params["Encoder_0"], obs)) ** 2).mean()


def seconds(update: Callable[..., Any], params: Any, state: Any, obs: jax.Array) -> float:
    update, times = jax.jit(update, donate_argnums=(0, 1)), []
    params = jax.tree.map(lambda x: x.copy(), params)
    for _ in range(21):
        began = time.perf_counter()
        params, state = jax.block_until_ready(update(params, state, obs))
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


if __name__ == "__main__":
    key = jax.random.PRNGKey(0)
    obs = jax.random.normal(key, (1024, 256))
    features, encoder = ENCODER.init_with_output(key, obs)
    params = {"Encoder_0": encoder, "Head_0": HEAD.init(key, features)}
    step = ppo_freeze.GradientStep(optax.adam(1e-3), params, freeze="Encoder_0", max_grad_norm=1)
    by_label = optax.multi_transform(
        {"zero": optax.set_to_zero(), "adam": optax.adam(1e-3)},
        {"Encoder_0": "zero", "Head_0": "adam"},
    )
    plain = optax.chain(optax.clip_by_global_norm(1), by_label)

    def plain_update(params: Any, state: Any, obs: jax.Array) -> Any:
        updates, state = plain.update(jax.grad(loss)(params, obs), state)
        return optax.apply_updates(params, updates), state

    ours = seconds(lambda *args: step(loss, *args)[:2], params, step.init(params), obs)
    theirs = seconds(plain_update, params, plain.init(params), obs)
    print(machine())
    print(f"{ours * 1e3:.1f} ms against {theirs * 1e3:.1f} ms, {theirs / ours:.1f} times")
