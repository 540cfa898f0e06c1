"""From a caller's env and options to a running batch, on the fastest physics that fits."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from ppo_freeze.errors import UsageError
from ppo_freeze.sim.batched import Vectorized, Wrapped
from ppo_freeze.sim.episodes import Episodes, observation_shapes
from ppo_freeze.sim.fused import FusionError, fuse
from ppo_freeze.sim.layers import core_of, with_core

_FEW_FREEDOMS = 3  # degrees of freedom


class Running(NamedTuple):
    episodes: Episodes
    fused: bool
    physics: str  # which, and why if it isn't the fastest


@dataclasses.dataclass(frozen=True)
class Simulation:
    """How to run an env. The fields mean what the options of the same names do."""

    episode_length: int | None
    action_repeat: int = 1
    fused_physics: str = "auto"
    randomization_fn: Callable[..., Any] | None = None
    wrap_env: bool = True
    wrap_env_fn: Callable[..., Any] | None = None
    announce: Callable[[str], None] = lambda message: None
    _made: dict[Any, Any] = dataclasses.field(default_factory=dict, init=False, repr=False)

    def observation_shapes(self, env: Any, size: int) -> Any:
        """One env's. This is quick, since it builds no physics."""
        return self._once(self._observation_shapes, env, size)

    def run(self, env: Any, size: int, key: jax.Array, num_devices: int = 1) -> Running:
        """`size` envs for each device. `key` draws their models, if they are randomized."""
        if self.randomization_fn:
            return self._run(env, size, num_devices, key)
        return self._once(self._run, env, size, num_devices, key=key)

    def _once(self, make: Callable[..., Any], env: Any, *sizes: int, **unkeyed: Any) -> Any:
        """Tracing an env takes seconds, which seeds after the first are spared."""
        name = make.__name__, id(env), sizes
        if name not in self._made:
            self._made[name] = env, make(env, *sizes, **unkeyed)  # the env, so that its id lasts
        return self._made[name][1]

    def _observation_shapes(self, env: Any, size: int) -> Any:
        plain = dataclasses.replace(self, randomization_fn=None)
        batched = plain._batched(with_core(env), size, jax.random.PRNGKey(0), 1)
        start = jax.eval_shape(batched.reset, [], jax.ShapeDtypeStruct((size, 2), "uint32"))
        return observation_shapes(start, size)

    def _run(self, env: Any, size: int, num_devices: int, key: jax.Array) -> Running:
        reason = "as asked"
        if self.fused_physics != "off":
            try:
                fused = with_core(env, lambda core: fuse(core, self.announce))
                if self.fused_physics == "auto":
                    _check_worthwhile(core_of(fused))
                episodes = self._episodes(fused, size, key, num_devices)
                if not core_of(fused).fusion.used:
                    raise FusionError("the env's step never calls pipeline_step or mjx.step")
                return Running(episodes, True, "fused into one native kernel")
            except FusionError as error:
                if self.fused_physics == "on":
                    raise UsageError(f"`fused_physics` is on, but {error}") from None
                reason = f"so slower: {error}"
        episodes = self._episodes(with_core(env), size, key, num_devices)
        return Running(episodes, False, f"through XLA, not fused, {reason}")

    def _episodes(self, env: Any, size: int, key: jax.Array, num_devices: int) -> Episodes:
        batched = self._batched(env, size, key, num_devices)
        return Episodes(batched, size, self.episode_length, self.action_repeat)

    def _batched(
        self, env: Any, size: int, key: jax.Array, num_devices: int
    ) -> Vectorized | Wrapped:
        if not self.wrap_env:
            return Wrapped(env)
        if self.wrap_env_fn:
            keys, randomize = jax.random.split(key, size), self.randomization_fn
            wrapped = self.wrap_env_fn(
                env,
                episode_length=self.episode_length,
                action_repeat=self.action_repeat,
                randomization_fn=functools.partial(randomize, rng=keys) if randomize else None,
            )
            return Wrapped(wrapped)
        keys = jax.random.split(key, size * num_devices) if self.randomization_fn else key
        return Vectorized(env, self.randomization_fn, keys)


def _check_worthwhile(fused: Any) -> None:
    """XLA steps the smallest MJX models over half as fast, and spares them a kernel's build."""
    if jax.default_backend() != "cpu":
        raise FusionError("on a GPU the kernel is untried, and needs `fused_physics` on")
    if getattr(fused, "backend", "mjx") == "mjx" and fused.fusion.nominal.nv <= _FEW_FREEDOMS:
        raise FusionError("a model this small gains little, so its kernel needs `fused_physics` on")
